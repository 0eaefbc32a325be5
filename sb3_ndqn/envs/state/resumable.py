"""Saving and restoring a stack: one env with its wrappers, or a vector env with its own.

These functions may run in a worker, which an exception would end. So they return their failures.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import cloudpickle
import gymnasium as gym
from ale_py import AtariEnv
from stable_baselines3.common.vec_env import VecEnv

from sb3_ndqn.aliases import StateDict
from sb3_ndqn.encoding.references import unpickle
from sb3_ndqn.envs.atari.emulator import dump_ale_state, load_ale_state
from sb3_ndqn.envs.atari.vec_env import NativeAtariVecEnv
from sb3_ndqn.envs.games.both_seats import BothSeatsEnv
from sb3_ndqn.envs.games.self_play import SelfPlayEnv
from sb3_ndqn.envs.games.team import TeamVecEnv
from sb3_ndqn.envs.state.attributes import dump_attributes, load_attributes, saves_itself
from sb3_ndqn.envs.state.edits import Build, EditKeeper
from sb3_ndqn.envs.vec_envs import layers_of

# These keep their whole state in attributes. Another env's attributes may only point into a simulator.
_PLAIN_ENVS = ("gymnasium.envs.classic_control.", "gymnasium.envs.toy_text.", "sb3_ndqn.envs.exploration.sparse")


class ResumableEnv(gym.Wrapper):
    """Lets snapshots reach an env in a SubprocVecEnv. It must be the outermost wrapper."""

    def call_on_layers(self, function: Callable[..., Any], *arguments: object) -> Any:
        """Call the function with a list of the wrappers inside this one, and of their env."""
        return function(layers_of(self.env), *arguments)


class Restored(NamedTuple):
    obstacle: str | None  # why the stack is not back where it was
    edited: set[str]  # the paths of attributes that the program builds otherwise now, and that keep its values
    overruled: set[str]  # and of those that have the snapshot's


def fingerprint_stack(layers: list[Any]) -> dict[str, str]:
    return _edit_keeper(layers).fingerprints()


def capture_stack(layers: list[Any]) -> tuple[StateDict, str | None]:
    """Return all that can be saved, and the obstacle if that is not everything."""
    *wrappers, base = layers
    state: StateDict = {"own": None, "emulator": None}
    try:
        state |= _dump_base(base)
    except Exception as error:  # a user's state_dict can raise anything
        state["attributes"], _ = dump_attributes(wrappers, layers, links=list(vars(base).values()))
        return state, f"{type(base).__name__} cannot save its state ({error})"
    members = vars(base).get("envs", []) if isinstance(base, VecEnv) else []
    links = [*members, *(getattr(member, "unwrapped", None) for member in members)]
    state["attributes"], obstacle = dump_attributes(layers if _is_plain(base) else wrappers, layers, links)
    return state, obstacle


def restore_stack(layers: list[Any], state: StateDict, then: Build | None, now: Build) -> Restored:
    """Load what `capture_stack` gave. The snapshot's run built the stack as `then` says, and this one as `now` does."""
    base, keeper, edits = layers[-1], _edit_keeper(layers), (set[str](), set[str]())
    try:
        try:
            _load_layers(layers, state)
        finally:  # a load that failed halfway must not undo edits either
            edits = edits if then is None else keeper.put_back(then, now)
        if state["emulator"] is not None and not isinstance(base, NativeAtariVecEnv):
            if any(path.startswith("0 ") for path in edits[0]):
                raise ValueError("its arguments have changed")  # ALE's state would bring back the old mode
            load_ale_state(base.ale, state["emulator"], base.load_game)
    except Exception as error:  # unpickling a user's object can raise anything
        return Restored(f"{type(base).__name__} cannot restore its state ({error})", *edits)
    return Restored(None, *edits)


def _load_layers(layers: list[Any], state: StateDict) -> None:
    base = layers[-1]
    if state["attributes"] is not None:
        load_attributes(layers, state["attributes"])
    if state["own"] is not None:
        base.np_random, own = unpickle(state["own"])
        base.load_state_dict(own)
    if isinstance(base, NativeAtariVecEnv):
        base.load_state_dict(state["emulator"])


def _dump_base(base: Any) -> StateDict:
    """Return the part of the innermost layer's state that is not in its attributes."""
    if isinstance(base, VecEnv) and not isinstance(base, TeamVecEnv):
        return {"emulator": base.state_dict()} if isinstance(base, NativeAtariVecEnv) else {}
    if saves_itself(base):
        return {"own": cloudpickle.dumps((base.np_random, base.state_dict()))}
    if not _is_plain(base):
        raise TypeError("it has no state_dict and load_state_dict methods")
    if not isinstance(base, AtariEnv):  # type: ignore[misc]
        return {}
    if base.ale.getFloat("repeat_action_probability") > 0:
        raise TypeError("ALE does not save the action that is sticking")
    return {"emulator": dump_ale_state(base.ale.cloneState(include_rng=True))}


def _is_plain(base: object) -> bool:
    """Tell whether the attributes of the innermost env are saved, as those of wrappers are."""
    is_known = isinstance(base, AtariEnv) or type(base).__module__.startswith(_PLAIN_ENVS)  # type: ignore[misc]
    return is_known and not saves_itself(base)


def _edit_keeper(layers: list[Any]) -> EditKeeper:
    *wrappers, base = layers
    game = layers_of(base.game) if isinstance(base, SelfPlayEnv | BothSeatsEnv | TeamVecEnv) else []
    return EditKeeper(layers, []) if _is_plain(base) else EditKeeper(wrappers, [base, *game])
