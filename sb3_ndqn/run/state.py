"""All that the rest of a run depends on, as one state for each part. This is the model's share of a snapshot."""

import random
from typing import Any

import numpy as np
import torch as th
from stable_baselines3.common.type_aliases import TrainFrequencyUnit

from sb3_ndqn.aliases import StateDict
from sb3_ndqn.envs.state.vec_state import EnvState
from sb3_ndqn.envs.vec_envs import seed_if_able
from sb3_ndqn.learning.metrics import require_finite_weights
from sb3_ndqn.persistence.foreign_replay import capture_foreign, restore_foreign
from sb3_ndqn.persistence.replay_file import replay_content, restore_replay
from sb3_ndqn.persistence.weights_file import require_same_shapes
from sb3_ndqn.replay.buffer import CompressedReplayBuffer
from sb3_ndqn.run.attributes import configure
from sb3_ndqn.run.run import Run

_ACTORS_RESTART = "the envs of actors are not saved"


def capture_run(model: Any, env: StateDict | None, rollout: tuple[int, int] | None) -> StateDict:
    """Return the state by reference. Raises DivergenceError rather than keep a ruined model.

    :param env: The env's state, which the caller brings, as an env that has failed cannot be asked. Offline it is None.
    :param rollout: The steps and episodes of a rollout that is under way, and that a resume is to finish
    """
    run: Run = model.training_run
    buffer, state = run.replay_buffer, run.state_dict()
    run.metrics.require_finite()  # without taking the means, or the log would depend on when snapshots fall
    require_finite_weights(run.policy)
    state["progress"]["unfinished_rollout"] = rollout
    return state | {
        "parameters": model.get_parameters(),
        "replay": replay_content(buffer) if isinstance(buffer, CompressedReplayBuffer) else capture_foreign(buffer),
        "has_masks": run.masks.apply,
        "env": env | {"restart": _ACTORS_RESTART} if env and run.crew.is_at_work else env,
        "own_loop": run.own_loop and run.own_loop.source.state_dict(),
        "random": capture_random(model),
        "head_start": run.choices.head_start,
    }


def require_same_call(run: Run, state: StateDict, name: object) -> None:
    """Refuse the state of another call of `learn` or `learn_offline`, before anything is changed."""
    calls = {True: "learn_offline", False: "learn"}
    then = calls[state["progress"]["is_offline"]], state["progress"]["first"]
    now = calls[run.progress.call.is_offline], run.progress.position
    if then != now:
        raise ValueError(
            f"{name} is from a call of `{then[0]}` that began at step {then[1]}, and this call of `{now[0]}` begins at "
            f"step {now[1]}. Give each call a snapshot folder of its own."
        )


def restore_run(model: Any, state: StateDict, name: object, env: EnvState | None) -> str | None:
    """Put a model that is about to learn back into `state`. If its episodes must restart, return why."""
    run: Run = model.training_run
    is_offline = run.progress.call.is_offline
    require_same_shapes(name, state["parameters"]["policy"], run.policy)
    if run.own_loop is not None and state["own_loop"] is not None and not is_offline:
        run.own_loop.source.load_state_dict(state["own_loop"])
        if state["has_masks"] and not run.masks.apply:
            run.expect_masks()
    if isinstance(state["replay"], dict):
        restore_replay(state["replay"], name, model.replay_buffer)
    else:
        restore_foreign(state["replay"], run.replay_buffer)
    run.use(run.env, run.replay_buffer)
    model.set_parameters(state["parameters"])
    run.load_state_dict(state)
    obstacle = None if env is None else _restore_env(run, env, state["env"])
    restore_random(model, state["random"])
    configure(model, run.choices.for_resumed_run(run.config, state["head_start"]))
    if obstacle is not None:
        _restart_episodes(run, model.env)
    return obstacle


def _restore_env(run: Run, env: EnvState, state: StateDict) -> str | None:
    progress, (length, unit) = run.progress, run.config.train_freq
    if state["restart"] and unit is TrainFrequencyUnit.STEP:
        # The run may have stopped within a rollout, and must still end on its budget.
        steps = (progress.steps - progress.call.first) // run.n_envs % length
        progress.unfinished_rollout = (steps, 0) if steps else None
    obstacle = env.load_state_dict(state)
    return _ACTORS_RESTART if run.crew.is_at_work else obstacle


def _restart_episodes(run: Run, env: Any) -> None:
    seed_if_able(env, int(run.actor.rng.integers(2**31)))  # or the first episodes would repeat
    run.progress.obs = env.reset()
    if run.normalizer is not None:
        run.progress.raw_obs = run.normalizer.get_original_obs()
    if run.own_loop is not None:
        run.own_loop.source.end_episode()
    if hasattr(run.replay_buffer, "truncate_last_trajectory"):  # as HER's buffer has
        run.replay_buffer.truncate_last_trajectory()
    run.restart_episodes()


def capture_random(model: Any) -> StateDict:
    """Return the state of the generators that are not a part's own."""
    return {
        "python": random.getstate(),
        "numpy": np.random.get_state(legacy=False),
        "torch": th.get_rng_state(),
        "cuda": th.cuda.get_rng_state(model.device) if model.device.type == "cuda" else None,
        "action_space": model.action_space.np_random.bit_generator.state,
    }


def restore_random(model: Any, state: StateDict) -> None:
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])
    th.set_rng_state(state["torch"])
    if state["cuda"] is not None and model.device.type == "cuda":
        th.cuda.set_rng_state(state["cuda"], model.device)
    model.action_space.np_random.bit_generator.state = state["action_space"]
