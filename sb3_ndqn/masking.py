"""Action masks in training: the legal actions of each step, and notes of them for the targets."""

import warnings
from typing import Any

import numpy as np
from gymnasium.spaces import flatdim
from stable_baselines3.common.callbacks import BaseCallback, EvalCallback
from stable_baselines3.common.vec_env import VecEnv

from sb3_ndqn.common.actions import Actions
from sb3_ndqn.common.spaces import Observation
from sb3_ndqn.envs import masks
from sb3_ndqn.envs.steps import timeouts
from sb3_ndqn.persistence.callback_state import walk_callbacks
from sb3_ndqn.replay.buffer import CompressedReplayBuffer
from sb3_ndqn.replay.factory import mask_notes, refuse_own_buffer
from sb3_ndqn.saving import SavingAlgorithm


class MaskingAlgorithm(SavingAlgorithm):
    _actions: Actions
    _has_mask_method: bool
    _mask_width = 0  # of the key's flags in one frame, or 0 for all of them
    _acted_under: np.ndarray | None = None

    @property
    def _is_masked(self) -> bool:
        return self._has_mask_method or masks.has_mask_key(self.observation_space)

    def _setup_learn(self, *args: Any, **kwargs: Any) -> tuple[int, BaseCallback]:
        if self.env is not None:
            self._has_mask_method = masks.has_mask_method(self.env)
        if self._is_masked:
            self._prepare_for_masks()
        total, callback = super()._setup_learn(*args, **kwargs)
        for each in walk_callbacks(callback):
            if isinstance(each, EvalCallback):
                self._until_learn_ends.callback(masks.attach_masks(each.eval_env))
        return total, callback

    def _prepare_for_masks(self) -> None:
        if not isinstance(self.replay_buffer, CompressedReplayBuffer):
            refuse_own_buffer(type(self.replay_buffer), "action masks")
        self.replay_buffer.keep_notes(mask_notes(self))
        if self.env is not None and masks.has_mask_key(space := self.env.unwrapped.observation_space):
            self._mask_width = flatdim(space[masks.KEY])  # type: ignore[index]
        normalizer = self._vec_normalize_env
        if normalizer is not None and normalizer.norm_obs and masks.KEY in (normalizer.norm_obs_keys or ()):
            raise ValueError(
                f"VecNormalize would turn {masks.KEY} into nonsense. List the other keys in norm_obs_keys."
            )

    def _masks_in(self, obs: Any, rows: int) -> np.ndarray:
        flags = np.asarray(obs[masks.KEY]).reshape(rows, -1)
        return self._actions.masks(flags[:, -self._mask_width :], rows)  # a frame stack stacks the masks too

    def _current_masks(self, obs: Observation) -> np.ndarray:
        if not self._has_mask_method:
            return self._masks_in(obs, self.n_envs)
        return self._actions.masks(self.env.env_method(masks.METHOD), self.n_envs)  # type: ignore[union-attr]

    def _masks_for_acting(self) -> np.ndarray | None:
        if self._is_masked:
            self._acted_under = masks.require_legal_action(self._current_masks(self._last_obs))  # type: ignore[arg-type]
            return self._acted_under
        return None

    def _step(self, env: VecEnv, actions: np.ndarray) -> Any:
        if not self._has_mask_method:
            return env.step(actions)
        with masks.reporting_final_masks(env):
            return env.step(actions)

    def _add_to_replay(self, replay_buffer: Any, *transition: Any) -> None:
        super()._add_to_replay(replay_buffer, *transition)
        if not self._is_masked or self._acted_under is None:
            return
        _, next_obs, _, _, dones, infos = transition
        following, timed_out = self._current_masks(next_obs), timeouts(infos)
        if self._has_mask_method:
            for index in np.flatnonzero(timed_out):
                following[index] = self._final_mask(infos[index])
        # A terminal state is worth nothing whatever its mask. So is one at a time limit with no action left.
        is_stuck = dones & ~following.any(axis=1)
        replay_buffer.timeouts[replay_buffer.pos - 1, is_stuck] = 0
        following |= (is_stuck | (dones & ~timed_out))[:, None]
        replay_buffer.annotate(illegal=np.packbits(~self._acted_under, 1), next_illegal=np.packbits(~following, 1))

    def _final_mask(self, info: dict[str, Any]) -> np.ndarray | bool:
        if masks.FINAL_KEY in info:
            return self._actions.masks(info[masks.FINAL_KEY], 1)[0]
        warnings.warn(
            "The action mask at a time limit is unknown, so the target there takes all actions as legal. "
            "Wrap each env in sb3_ndqn.envs.ReportFinalMask.",
            stacklevel=1,
        )
        return True
