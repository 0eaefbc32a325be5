"""Saving and restoring one env with its wrappers. Failures are returned, as an exception would end a worker."""

from collections.abc import Callable
from functools import partial
from typing import Any

import cloudpickle
import gymnasium as gym
from ale_py import AtariEnv

from sb3_ndqn.aliases import StateDict
from sb3_ndqn.encoding.references import unpickle
from sb3_ndqn.envs.atari.emulator import dump_ale_state, load_ale_state
from sb3_ndqn.envs.games.self_play import SelfPlayEnv
from sb3_ndqn.envs.state.attributes import dump_attributes, load_attributes, saves_itself
from sb3_ndqn.envs.state.edits import Build, Restored, Stack
from sb3_ndqn.envs.state.monitor_files import dump_monitors, load_monitors
from sb3_ndqn.envs.vec_envs import layers_of

# These keep their whole state in attributes. Another env's attributes may only point into a simulator.
_PLAIN_ENVS = ("gymnasium.envs.classic_control.", "gymnasium.envs.toy_text.", "sb3_ndqn.envs.sparse")


class ResumableEnv(gym.Wrapper):
    """Lets snapshots reach an env in a SubprocVecEnv. It must be the outermost wrapper."""

    def call_on_layers(self, function: Callable[..., Any], *arguments: object) -> Any:
        """Call the function with a list of the wrappers inside this one, and of their env."""
        return function(layers_of(self.env), *arguments)


def fingerprint_env(layers: list[Any]) -> list[StateDict]:
    return _stack_of(layers).fingerprints()


def capture_env(layers: list[Any]) -> tuple[StateDict, str | None]:
    """Return all that can be saved, and the obstacle if that is not everything."""
    *wrappers, base = layers
    state: StateDict = {"monitors": dump_monitors(layers), "own": None, "emulator": None}
    try:
        state |= _dump_base(base)
    except Exception as error:  # a user's state_dict can raise anything
        state["attributes"], _ = dump_attributes(wrappers, layers, links=list(vars(base).values()))
        return state, f"{type(base).__name__} cannot save its state ({error})"
    state["attributes"], obstacle = dump_attributes(layers if _is_plain(base) else wrappers, layers)
    return state, obstacle


def restore_env(layers: list[Any], state: StateDict, then: list[Build], now: list[Build]) -> Restored:
    """Load what `capture_env` gave. The snapshot's run built the env as `then` says, and this one as `now` does."""
    base = layers[-1]
    load_monitors(layers, state["monitors"])
    result = Restored([], [])
    try:
        _stack_of(layers).load_keeping_edits(partial(_load_layers, layers, state), then, now, result)
        if state["emulator"] is not None:
            if any(name.startswith(f"{type(base).__name__}.") for name in result.edited):
                raise ValueError("its arguments have changed")  # ALE's state would bring back the old mode
            load_ale_state(base.ale, state["emulator"], base.load_game)
    except Exception as error:
        return result._replace(obstacle=f"{type(base).__name__} cannot restore its state ({error})")
    return result


def _load_layers(layers: list[Any], state: StateDict) -> None:
    if state["attributes"] is not None:
        load_attributes(layers, state["attributes"])
    if state["own"] is not None:
        layers[-1].np_random, own = unpickle(state["own"])
        layers[-1].load_state_dict(own)


def _is_plain(base: object) -> bool:
    """Tell whether the attributes of the innermost env are saved, as those of wrappers are."""
    is_known = isinstance(base, AtariEnv) or type(base).__module__.startswith(_PLAIN_ENVS)  # type: ignore[misc]
    return is_known and not saves_itself(base)


def _dump_base(base: Any) -> StateDict:
    """Return the part of the innermost env's state that is not in its attributes."""
    if saves_itself(base):
        return {"own": cloudpickle.dumps((base.np_random, base.state_dict()))}
    if not _is_plain(base):
        raise TypeError("it has no state_dict and load_state_dict methods")
    if not isinstance(base, AtariEnv):  # type: ignore[misc]
        return {}
    if base.ale.getFloat("repeat_action_probability") > 0:
        raise TypeError("ALE does not save the action that is sticking")
    return {"emulator": dump_ale_state(base.ale.cloneState(include_rng=True))}


def _stack_of(layers: list[Any]) -> Stack:
    *wrappers, base = layers
    game = layers_of(base.game) if isinstance(base, SelfPlayEnv) else []
    return Stack(layers) if _is_plain(base) else Stack(wrappers, self_saving=[base, *game])
