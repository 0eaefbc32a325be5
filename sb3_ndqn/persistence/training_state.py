"""All that the rest of a model's training depends on."""

import io
import pickle
import random
import time
from typing import Any

import cloudpickle
import numpy as np
import torch as th

from sb3_ndqn.envs.vec_state import capture_vec_env, restore_vec_env
from sb3_ndqn.persistence.archive import Streamed
from sb3_ndqn.persistence.replay_file import replay_content, restore_replay
from sb3_ndqn.persistence.weights_file import require_same_shapes
from sb3_ndqn.replay.buffer import CompressedReplayBuffer

_COUNTERS = (
    *("num_timesteps", "_num_timesteps_at_start", "_n_calls", "_n_updates", "_episode_num"),
    *("exploration_rate", "_current_progress_remaining", "_last_obs", "_last_original_obs", "_updates_paused_until"),
)


def capture_training(model: Any) -> dict[str, Any]:
    """The state between two rollouts, by reference. Raises DivergenceError rather than keep a ruined model."""
    model._refuse_if_diverged()
    return {
        "parameters": model.get_parameters(),
        "replay": _capture_replay(model),
        "counters": {name: getattr(model, name) for name in _COUNTERS},
        "episodes": cloudpickle.dumps((model.ep_info_buffer, model.ep_success_buffer)),
        "elapsed_ns": time.time_ns() - model.start_time,
        "random": capture_random(model),
        "guides": capture_guides(model),
        "env": capture_vec_env(model.env),
        "threads": th.get_num_threads(),
    }


def restore_training(model: Any, state: dict[str, Any], name: object) -> str | None:
    """Put a model that is about to learn back into `state`. Returns the reason if that is not exact."""
    if (started := state["counters"]["_num_timesteps_at_start"]) != model.num_timesteps:
        raise ValueError(
            f"{name} is from a call of `learn` that began at step {started}, and this one begins at step "
            f"{model.num_timesteps}. Give each call a snapshot folder of its own."
        )
    require_same_shapes(name, state["parameters"]["policy"], model.policy.state_dict())
    if isinstance(state["replay"], bytes):
        model.load_replay_buffer(io.BytesIO(state["replay"]), truncate_last_traj=state["env"]["obstacle"] is not None)
    else:
        restore_replay(state["replay"], name, model.replay_buffer)
    model.set_parameters(state["parameters"])
    vars(model).update(state["counters"])
    model.ep_info_buffer, model.ep_success_buffer = pickle.loads(state["episodes"])
    model.start_time = time.time_ns() - state["elapsed_ns"]
    obstacle = restore_vec_env(model.env, state["env"])
    restore_random(model, state["random"])
    restore_guides(model, state.get("guides", {}))
    if obstacle is not None:
        _restart_episodes(model)
        return f"{obstacle}, so the episodes restart"
    if model.parallel:
        return "acting runs in parallel"
    if state["threads"] != th.get_num_threads():
        return f"torch had {state['threads']} threads and now has {th.get_num_threads()}"
    return None


def _capture_replay(model: Any) -> Any:
    if isinstance(model.replay_buffer, CompressedReplayBuffer):
        return replay_content(model.replay_buffer)
    return Streamed(lambda file: pickle.dump(model.replay_buffer, file, pickle.HIGHEST_PROTOCOL))


def capture_guides(model: Any) -> dict[str, Any]:
    return {guide.name: guide.state_dict() for guide in model._guides}


def restore_guides(model: Any, states: dict[str, Any]) -> None:
    """A guide that the saved run did not have starts afresh."""
    for guide in model._guides:
        if guide.name in states:
            guide.load_state_dict(states[guide.name])


def capture_random(model: Any) -> dict[str, Any]:
    return {
        "python": random.getstate(),
        "numpy": np.random.get_state(legacy=False),
        "torch": th.get_rng_state(),
        "cuda": th.cuda.get_rng_state(model.device) if model.device.type == "cuda" else None,
        "exploration": model._explorer.state_dict(),
        "updates": model._update_rng.bit_generator.state,
        "action_space": model.action_space.np_random.bit_generator.state,
    }


def restore_random(model: Any, state: dict[str, Any]) -> None:
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])
    th.set_rng_state(state["torch"])
    if state["cuda"] is not None and model.device.type == "cuda":
        th.cuda.set_rng_state(state["cuda"], model.device)
    model._explorer.load_state_dict(state["exploration"])
    if "updates" in state:
        model._update_rng.bit_generator.state = state["updates"]
    model.action_space.np_random.bit_generator.state = state["action_space"]


def _restart_episodes(model: Any) -> None:
    model.env.seed(int(model._explorer.rng.integers(2**31)))  # the first seed would repeat the first episodes
    model._last_obs = model.env.reset()
    if model._vec_normalize_env is not None:
        model._last_original_obs = model._vec_normalize_env.get_original_obs()
    model._episodes_restarted()
