"""All that the rest of a model's training depends on, as a snapshot lays it out."""

import io
import pickle
import random
import time
from collections.abc import Mapping
from contextlib import suppress
from functools import reduce
from operator import getitem
from typing import Protocol

import cloudpickle
import numpy as np
import torch as th
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm

from sb3_ndqn.common.aliases import StateDict
from sb3_ndqn.envs.vec_state import restore_vec_env
from sb3_ndqn.persistence.archive import Streamed
from sb3_ndqn.persistence.replay_file import replay_content, restore_replay
from sb3_ndqn.persistence.weights_file import require_same_shapes
from sb3_ndqn.replay.buffer import CompressedReplayBuffer

_COUNTERS = (
    *("num_timesteps", "_num_timesteps_at_start", "_n_updates", "_episode_num"),
    *("exploration_rate", "_current_progress_remaining", "_last_obs", "_last_original_obs"),
)
# Where version 1 keeps a key of a part's state. Any other goes under "parts".
_PLACES = {
    ("actor", "explorer"): ("random", "exploration"),
    ("actor", "guides"): ("guides",),
    ("trainer", "rng"): ("random", "updates"),
    ("pacer", "calls"): ("counters", "_n_calls"),
    ("pacer", "paused_until"): ("counters", "_updates_paused_until"),
}


class Stateful(Protocol):
    def state_dict(self) -> StateDict: ...

    def load_state_dict(self, state: StateDict) -> None: ...


def capture_training(model: OffPolicyAlgorithm, parts: Mapping[str, Stateful]) -> StateDict:
    """The state between two rollouts, by reference. The caller adds "env", as one that has failed cannot be asked."""
    state = {
        "parameters": model.get_parameters(),
        "replay": _capture_replay(model),
        "counters": {name: getattr(model, name) for name in _COUNTERS},
        "episodes": cloudpickle.dumps((model.ep_info_buffer, model.ep_success_buffer)),
        "elapsed_ns": time.time_ns() - model.start_time,
        "random": capture_random(model),
        "threads": th.get_num_threads(),
    }
    for name, part in parts.items():
        for key, value in part.state_dict().items():
            *folders, last = _place(name, key)
            reduce(lambda folder, inner: folder.setdefault(inner, {}), folders, state)[last] = value
    return state


def restore_training(
    model: OffPolicyAlgorithm, parts: Mapping[str, Stateful], state: StateDict, name: object
) -> str | None:
    """Put a model that is about to learn back into `state`. If its env cannot follow, returns why not."""
    assert model.env is not None
    if (started := state["counters"]["_num_timesteps_at_start"]) != model.num_timesteps:
        raise ValueError(
            f"{name} is from a call of `learn` that began at step {started}, and this one begins at step "
            f"{model.num_timesteps}. Give each call a snapshot folder of its own."
        )
    require_same_shapes(name, state["parameters"]["policy"], model.policy.state_dict())
    if isinstance(model.replay_buffer, CompressedReplayBuffer) and isinstance(state["replay"], dict):
        restore_replay(state["replay"], name, model.replay_buffer)
    else:
        restarts = state["env"]["obstacle"] is not None or "restart" in state["env"]
        model.load_replay_buffer(io.BytesIO(state["replay"]), truncate_last_traj=restarts)
    model.set_parameters(state["parameters"])
    vars(model).update({key: state["counters"][key] for key in _COUNTERS})
    model.ep_info_buffer, model.ep_success_buffer = pickle.loads(state["episodes"])
    model.start_time = time.time_ns() - state["elapsed_ns"]
    obstacle = restore_vec_env(model.env, state["env"])
    restore_random(model, state["random"])
    for part_name, part in parts.items():
        own = part.state_dict()
        for key in own:
            with suppress(KeyError):  # what an older snapshot lacks starts afresh
                own[key] = reduce(getitem, _place(part_name, key), state)
        part.load_state_dict(own)
    return obstacle


def capture_random(model: OffPolicyAlgorithm) -> StateDict:
    """The generators that are not a part's own."""
    return {
        "python": random.getstate(),
        "numpy": np.random.get_state(legacy=False),
        "torch": th.get_rng_state(),
        "cuda": th.cuda.get_rng_state(model.device) if model.device.type == "cuda" else None,
        "action_space": model.action_space.np_random.bit_generator.state,
    }


def restore_random(model: OffPolicyAlgorithm, state: StateDict) -> None:
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])
    th.set_rng_state(state["torch"])
    if state["cuda"] is not None and model.device.type == "cuda":
        th.cuda.set_rng_state(state["cuda"], model.device)
    model.action_space.np_random.bit_generator.state = state["action_space"]


def _place(part: str, key: str) -> tuple[str, ...]:
    return _PLACES.get((part, key), ("parts", part, key))


def _capture_replay(model: OffPolicyAlgorithm) -> StateDict | Streamed:
    if isinstance(model.replay_buffer, CompressedReplayBuffer):
        return replay_content(model.replay_buffer)
    return Streamed(lambda file: pickle.dump(model.replay_buffer, file, pickle.HIGHEST_PROTOCOL))
