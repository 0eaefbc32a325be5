"""All that the rest of a run depends on, as one state for each part. This is the content of a snapshot."""

import random
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch as th
from stable_baselines3.common.type_aliases import TrainFrequencyUnit

from sb3_ndqn.aliases import StateDict
from sb3_ndqn.envs.state.vec_state import EnvState
from sb3_ndqn.envs.vec_envs import seed_if_able
from sb3_ndqn.learning.metrics import require_finite_weights
from sb3_ndqn.persistence.callback_state import CallbackState
from sb3_ndqn.persistence.curves import Curves
from sb3_ndqn.persistence.foreign_replay import capture_foreign, restore_foreign
from sb3_ndqn.persistence.platform import describe_platform, platform_change
from sb3_ndqn.persistence.replay_file import replay_content, restore_replay
from sb3_ndqn.persistence.weights_file import require_same_shapes
from sb3_ndqn.replay.buffer import CompressedReplayBuffer
from sb3_ndqn.run.attributes import configure
from sb3_ndqn.run.run import Run
from sb3_ndqn.run.settings import RunSettings

_ACTORS_RESTART = "the envs of actors are not saved"


class RunState:
    """Gathers the states of a run's parts, and puts them back. Make it before any callback has changed a setting.

    :param env: The state of the training env, or None offline
    :param callbacks: The states of the run's callbacks, by their names
    """

    def __init__(self, model: Any, env: EnvState | None, callbacks: dict[str, CallbackState]) -> None:
        self._model = model
        self._run: Run = model.training_run
        self._env = env
        self._callbacks = callbacks
        self._settings = RunSettings(model)
        self._curves = Curves(model)
        self._has_started = False
        self._finish_restoring: Callable[[], None] | None = None

    def state_dict(self, env: StateDict | None, rollout: tuple[int, int] | None = None) -> StateDict:
        """Return the state by reference. Raise DivergenceError rather than keep a ruined model.

        :param env: The env's state, which the caller brings, as an env that has failed cannot be asked
        :param rollout: The steps and episodes of a rollout that is under way, and that a resume is to finish
        """
        run, buffer = self._run, self._run.replay_buffer
        state = run.state_dict()
        run.metrics.require_finite()  # without taking the means, or the log would depend on when snapshots fall
        require_finite_weights(run.policy)
        state["progress"]["unfinished_rollout"] = rollout
        return state | {
            "parameters": self._model.get_parameters(),
            "replay": replay_content(buffer) if isinstance(buffer, CompressedReplayBuffer) else capture_foreign(buffer),
            "has_masks": run.masks.apply,
            "env": env | {"restart": _ACTORS_RESTART} if env and run.crew.is_at_work else env,
            "own_loop": run.own_loop and run.own_loop.source.state_dict(),
            "random": _generator_states(self._model),
            "head_start": run.choices.head_start,
            "settings": self._settings.state_dict(),
            "platform": describe_platform(self._model.device, run.backend, env),
            "log": self._curves.state_dict(),
            "callbacks": {name: callback.state_dict() for name, callback in self._callbacks.items()},
        }

    def load_state_dict(self, state: StateDict, name: object) -> None:
        """Put a model that is about to learn back into the state of the file `name`. Callbacks follow at `start`."""
        model, run = self._model, self._run
        _require_same_call(run, state["progress"], name)
        self._settings.require_no_undone_edit(state["settings"], name)
        require_same_shapes(name, state["parameters"]["policy"], run.policy)
        self._restore_parts(state, name)
        restart = None if self._env is None else _restore_env(run, self._env, state["env"])
        _restore_generators(model, state["random"])
        configure(model, run.choices.for_resumed_run(run.config, state["head_start"]))
        if restart is not None:
            _restart_episodes(run, model.env)
        self._settings.load_state_dict(state["settings"])
        configure(model, run.choices.for_findings(run.config, run.gauge.findings))
        self._curves.load_state_dict(state["log"])
        change = platform_change(state["platform"], describe_platform(model.device, run.backend, state["env"]))
        obstacle = change if restart is None else f"{restart}, so the episodes restart"
        if obstacle is not None:
            warnings.warn(f"This resume is not exact: {obstacle}.", stacklevel=2)
        rest = state["callbacks"], _generator_states(model), obstacle is None, restart is not None
        self._finish_restoring = partial(self._restore_callbacks, *rest)

    def start(self) -> None:
        """Finish a resume once the callbacks have started, which sets their attributes afresh. This acts only once."""
        if self._has_started:
            return
        self._has_started = True
        for callback in self._callbacks.values():
            callback.note_start()
        if self._finish_restoring is not None:
            self._finish_restoring()
            self._finish_restoring = None  # it holds the callbacks' saved states

    def _restore_parts(self, state: StateDict, name: object) -> None:
        run = self._run
        if run.own_loop is not None and state["own_loop"] is not None and self._env is not None:
            run.own_loop.source.load_state_dict(state["own_loop"])
            if state["has_masks"] and not run.masks.apply:
                run.expect_masks()
        if isinstance(state["replay"], dict):
            restore_replay(state["replay"], name, self._model.replay_buffer)
        else:
            restore_foreign(state["replay"], run.replay_buffer)
        self._model.set_parameters(state["parameters"])
        run.load_state_dict(state)

    def _restore_callbacks(self, states: StateDict, generators: StateDict, is_exact: bool, restarted: bool) -> None:
        for name, callback in self._callbacks.items():
            if name in states:
                callback.load_state_dict(states[name])
        for callback in self._callbacks.values():
            callback.note_resume(is_exact, restarted)
        if self._env is not None:
            self._env.state_dict()  # for a snapshot after the env's failure, which starts from its latest state
        _restore_generators(self._model, generators)


def _require_same_call(run: Run, progress: StateDict, name: object) -> None:
    calls = {True: "learn_offline", False: "learn"}
    then = calls[progress["is_offline"]], progress["first"]
    now = calls[run.progress.call.is_offline], run.progress.position
    if then != now:
        raise ValueError(
            f"{name} is from a call of `{then[0]}` that began at step {then[1]}, and this call of `{now[0]}` begins at "
            f"step {now[1]}. Give each call a snapshot folder of its own."
        )


def _restore_env(run: Run, env: EnvState, state: StateDict) -> str | None:
    """Put the env back, and return why its episodes must restart, if they must."""
    progress, (length, unit) = run.progress, run.config.train_freq
    if state["restart"] and unit is TrainFrequencyUnit.STEP:
        # The run may have stopped within a rollout, and must still end on its budget.
        steps = (progress.steps - progress.call.first) // run.n_envs % length
        progress.unfinished_rollout = (steps, 0) if steps else None
    obstacle = env.load_state_dict(state)
    return _ACTORS_RESTART if run.crew.is_at_work else obstacle


def _restart_episodes(run: Run, env: Any) -> None:
    seed_if_able(env, int(run.player.rng.integers(2**31)))  # or the first episodes would repeat
    run.progress.obs = env.reset()
    if run.normalizer is not None:
        run.progress.raw_obs = run.normalizer.get_original_obs()
    if run.own_loop is not None:
        run.own_loop.source.end_episode()
    if hasattr(run.replay_buffer, "truncate_last_trajectory"):  # as HER's buffer has
        run.replay_buffer.truncate_last_trajectory()
    run.restart_episodes()


def _generator_states(model: Any) -> StateDict:
    """Return the state of the generators that are not a part's own."""
    return {
        "python": random.getstate(),
        "numpy": np.random.get_state(legacy=False),
        "torch": th.get_rng_state(),
        "cuda": th.cuda.get_rng_state(model.device) if model.device.type == "cuda" else None,
        "action_space": model.action_space.np_random.bit_generator.state,
    }


def _restore_generators(model: Any, state: StateDict) -> None:
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])
    th.set_rng_state(state["torch"])
    if state["cuda"] is not None and model.device.type == "cuda":
        th.cuda.set_rng_state(state["cuda"], model.device)
    model.action_space.np_random.bit_generator.state = state["action_space"]
