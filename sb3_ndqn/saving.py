"""Saving and loading: SB3's methods, made atomic and checked."""

import inspect
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Self

import torch as th
from stable_baselines3.common.save_util import save_to_pkl
from stable_baselines3.common.type_aliases import GymEnv

from sb3_ndqn import settings as options
from sb3_ndqn.envs.recipe import Recipe, keeping_types, normalization_of, recipe_of
from sb3_ndqn.learning.metrics import require_finite_weights
from sb3_ndqn.persistence import model_file
from sb3_ndqn.persistence.atomic import PathOrFile, atomic_write, open_to_read
from sb3_ndqn.persistence.replay_file import read_replay, write_replay
from sb3_ndqn.persistence.training_state import capture_guides
from sb3_ndqn.persistence.weights_file import read_weights, write_weights
from sb3_ndqn.replay.buffer import CompressedReplayBuffer
from sb3_ndqn.replay.factory import make_replay_buffer
from sb3_ndqn.training import TrainingAlgorithm


class SavingAlgorithm(TrainingAlgorithm):
    _env_recipe: Recipe | None = None
    _normalization: dict[str, Any] | None = None

    def get_parameters(self) -> dict[str, dict]:
        self._runner.wait()
        return super().get_parameters()

    def set_parameters(
        self, load_path_or_dict: Any, exact_match: bool = True, device: th.device | str = "auto"
    ) -> None:
        self._runner.wait()
        super().set_parameters(load_path_or_dict, exact_match, device)
        self._learner.metrics.clear()

    def save(
        self, path: PathOrFile, exclude: Iterable[str] | None = None, include: Iterable[str] | None = None
    ) -> None:
        """Write SB3's zip. A save that fails, or whose weights have diverged, leaves the old file as it was."""
        self._refuse_if_diverged()
        if self.env is not None:
            self._record_env()
        self._saved_guides = capture_guides(self)  # as arrays, so that the zip names no class of ours
        try:
            with atomic_write(path, ".zip") as file:
                super().save(file, exclude, include)
        finally:
            del self._saved_guides

    @classmethod
    def load(
        cls,
        path: PathOrFile,
        env: GymEnv | None = None,
        device: th.device | str = "auto",
        custom_objects: dict[str, Any] | None = None,
        print_system_info: bool = False,
        force_reset: bool = True,
        **kwargs: Any,
    ) -> Self:
        """Open a zip saved by NDQN or by SB3's DQN. `kwargs` replace saved settings."""
        known = {*options.CHECKS, *inspect.signature(cls).parameters}
        with open_to_read(path, ".zip") as file:
            settings = model_file.settings_for_loading(file, path, kwargs, known)
            return super().load(file, env, device, custom_objects, print_system_info, force_reset, **settings)

    def save_weights(self, path: str | Path) -> None:
        """Write the Q-network alone as safetensors, which holds no pickle and so is safe to take from a stranger."""
        self._refuse_if_diverged()
        write_weights(self, path)

    def load_weights(self, path: str | Path) -> None:
        """Read such a file into both networks of a model with the same spaces and network settings."""
        self._runner.wait()
        read_weights(self, path)
        self._learner.metrics.clear()

    def save_replay_buffer(self, path: PathOrFile) -> None:
        """Write the replay, still compressed. Only a `replay_buffer_class` of the user's is pickled."""
        with atomic_write(path, ".pkl") as file:
            if isinstance(self.replay_buffer, CompressedReplayBuffer):
                write_replay(file, self.replay_buffer)
            else:
                save_to_pkl(file, self.replay_buffer)

    def load_replay_buffer(self, path: PathOrFile, truncate_last_traj: bool = True) -> None:
        """Read a replay saved by NDQN or by SB3's DQN. Returns are built with this model's `n_steps` and `gamma`."""
        with open_to_read(path, ".pkl") as file:
            if not issubclass(self.replay_buffer_class or CompressedReplayBuffer, CompressedReplayBuffer):
                return super().load_replay_buffer(file, truncate_last_traj)
            buffer: Any = make_replay_buffer(self)  # a bad file must leave the present one whole
            read_replay(file, path, buffer)
        if truncate_last_traj:
            buffer.end_episodes()
        self.replay_buffer = buffer

    def _record_env(self) -> None:
        """A loaded model keeps its record if it trains on under wrappers that cannot be told from outside."""
        assert self.env is not None
        self._env_recipe = keeping_types(recipe_of(self.env)) or self._env_recipe
        self._normalization = normalization_of(self._vec_normalize_env)

    def _refuse_if_diverged(self) -> None:
        self._record_metrics()
        require_finite_weights(self.policy)

    def _excluded_save_params(self) -> list[str]:
        rebuilt = [
            "q_net",
            "q_net_target",
            "batch_norm_stats",
            "batch_norm_stats_target",
            "_learner",
            "_runner",
            "_clock",
            "_until_learn_ends",
            "_explorer",
            "_explores_by_epsilon_alone",
            "_guides",
            "_actions",
            "_acted_under",
            "_acting_max_q",
            "_update_rng",
            "_background_checked",
        ]
        return [*super()._excluded_save_params(), *rebuilt]

    def _get_torch_save_params(self) -> tuple[list[str], list[str]]:
        return ["policy", "policy.optimizer"], []
