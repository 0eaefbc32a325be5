"""All that the rest of a run depends on, as one state for each part. This is the model's share of a snapshot."""

import pickle
import random
import time
from collections import deque
from typing import Any

import cloudpickle
import numpy as np
import torch as th
from stable_baselines3.common.type_aliases import TrainFrequencyUnit

from sb3_ndqn.aliases import StateDict
from sb3_ndqn.envs.state.vec_state import restore_vec_env
from sb3_ndqn.envs.vec_envs import seed_if_able
from sb3_ndqn.learning.metrics import require_finite_weights
from sb3_ndqn.persistence.foreign_replay import capture_foreign, restore_foreign
from sb3_ndqn.persistence.replay_file import replay_content, restore_replay
from sb3_ndqn.persistence.weights_file import require_same_shapes
from sb3_ndqn.replay.buffer import CompressedReplayBuffer

_OF_UPDATES = ("num_timesteps", "_num_timesteps_at_start", "_n_updates", "_current_progress_remaining")
_OF_EPISODES = ("_episode_num", "exploration_rate", "_last_obs", "_last_original_obs")


def capture_run(model: Any, env: StateDict | None, rollout: tuple[int, int] | None) -> StateDict:
    """Return the state by reference. Raises DivergenceError rather than keep a ruined model.

    :param env: The env's state, which the caller brings, as an env that has failed cannot be asked. Offline it is None.
    :param rollout: The steps and episodes of a rollout that is under way, and that a resume is to finish
    """
    parts, buffer = model.parts, model.replay_buffer
    parts.trainer.runner.wait()
    parts.metrics.require_finite()  # without taking the means, or the log would depend on when snapshots fall
    require_finite_weights(model.policy)
    if env is not None and model._has_actors:
        env = env | {"restart": "the envs of actors are not saved"}
    return {
        "run": {
            "counters": {name: getattr(model, name) for name in (*_OF_UPDATES, *_OF_EPISODES)},
            "episodes": cloudpickle.dumps((model.ep_info_buffer, model.ep_success_buffer)),
            "elapsed_ns": time.time_ns() - model.start_time,
            "is_offline": parts.pacer.is_offline,
            "rollout": rollout,
            "has_masks": parts.masks.apply,
        },
        "parameters": model.get_parameters(),
        "replay": replay_content(buffer) if isinstance(buffer, CompressedReplayBuffer) else capture_foreign(buffer),
        "env": env,
        "actors": {"env_calls": model._original_for_actors().calls_of_run() if model._has_actors else []},
        "random": capture_random(model),
        "auto": {"head_start": model._chooser.head_start},
        **{name: part.state_dict() for name, part in parts.stateful().items()},
    }


def require_same_call(model: Any, state: StateDict, name: object) -> None:
    """Refuse the state of another call of `learn` or `learn_offline`, before anything is changed."""
    calls = {True: "learn_offline", False: "learn"}
    then = calls[state["run"]["is_offline"]], state["run"]["counters"]["_num_timesteps_at_start"]
    now = calls[model.parts.pacer.is_offline], model.num_timesteps
    if then != now:
        raise ValueError(
            f"{name} is from a call of `{then[0]}` that began at step {then[1]}, and this call of `{now[0]}` begins at "
            f"step {now[1]}. Give each call a snapshot folder of its own."
        )


def restore_run(model: Any, state: StateDict, name: object) -> str | None:
    """Put a model that is about to learn back into `state`. If its episodes must restart, return why."""
    require_same_shapes(name, state["parameters"]["policy"], model.policy)
    run = state["run"]
    if run["has_masks"] and model._own_loop is not None and not run["is_offline"]:
        model._own_loop.expect_masks()
    if isinstance(state["replay"], dict):
        restore_replay(state["replay"], name, model.replay_buffer)
    else:
        restore_foreign(state["replay"], model.replay_buffer)
    model.set_parameters(state["parameters"])
    vars(model).update({key: run["counters"][key] for key in _OF_UPDATES})
    model.start_time = time.time_ns() - run["elapsed_ns"]
    obstacle = None if run["is_offline"] else _restore_episodes(model, state)
    restore_random(model, state["random"])
    for part_name, part in model.parts.stateful().items():
        part.load_state_dict(state[part_name])
    with model._choosing() as chooser:
        chooser.recall_head_start(state["auto"]["head_start"])
    if obstacle is not None:
        _restart_episodes(model)
    return obstacle


def _restore_episodes(model: Any, state: StateDict) -> str | None:
    run = state["run"]
    vars(model).update({key: run["counters"][key] for key in _OF_EPISODES})
    games, successes = pickle.loads(run["episodes"])
    model.ep_info_buffer = deque(games, model._stats_window_size)
    model.ep_success_buffer = deque(successes, model._stats_window_size)
    model.parts.pacer.unfinished_rollout = run["rollout"]
    if state["env"]["restart"] and model.train_freq.unit is TrainFrequencyUnit.STEP:
        # It may have stopped within a rollout, and must still end on its budget.
        steps = (model.num_timesteps - model._num_timesteps_at_start) // model.n_envs % model.train_freq.frequency
        model.parts.pacer.unfinished_rollout = (steps, 0) if steps else None
    obstacle = restore_vec_env(model.env, state["env"])
    for name, call in state["actors"]["env_calls"] if model.actors else ():  # actors get the env as it was built
        model._original_for_actors().note_call(name, call)
    return "the envs of actors are not saved" if model.actors else obstacle


def _restart_episodes(model: Any) -> None:
    seed_if_able(model.env, int(model.parts.actor.rng.integers(2**31)))  # or the first episodes would repeat
    model._last_obs = model.env.reset()
    if (normalizer := model.get_vec_normalize_env()) is not None:
        model._last_original_obs = normalizer.get_original_obs()
    if hasattr(model.replay_buffer, "truncate_last_trajectory"):  # as HER's buffer has
        model.replay_buffer.truncate_last_trajectory()
    model._episodes_restarted()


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
