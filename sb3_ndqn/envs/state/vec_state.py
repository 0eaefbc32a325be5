"""Saving and restoring a vector env: exactly where it can be done, and otherwise what can be kept."""

import warnings
from typing import Any
from weakref import WeakKeyDictionary

from stable_baselines3.common.running_mean_std import RunningMeanStd
from stable_baselines3.common.vec_env import (
    DummyVecEnv,
    SubprocVecEnv,
    VecEnv,
    VecNormalize,
    unwrap_vec_normalize,
)

from sb3_ndqn.aliases import StateDict
from sb3_ndqn.envs.atari.vec_env import NativeAtariVecEnv
from sb3_ndqn.envs.atari.whole_games import abandon_games
from sb3_ndqn.envs.masks import has_info_masks, info_masks, set_info_masks
from sb3_ndqn.envs.state.attributes import dump_what_pickles, load_attributes
from sb3_ndqn.envs.state.edits import Build, Differences, Stack
from sb3_ndqn.envs.state.monitor_files import dump_monitors, forgive_writers, load_monitors, reread_monitors
from sb3_ndqn.envs.state.resumable import ResumableEnv
from sb3_ndqn.envs.vec_envs import layers_of, members_have
from sb3_ndqn.spaces.masks import flags_in
from sb3_ndqn.spaces.observations import by_key

_Restored = tuple[Differences, str | None]  # the second is any obstacle
_Builds = list[list[Build]]  # of the vector wrappers, and then of each member's layers
_BUILT_OTHERWISE = "the envs are not built as they were"
_BEFORE_RESET: WeakKeyDictionary[VecEnv, list[list[StateDict]]] = WeakKeyDictionary()
_AS_BUILT: WeakKeyDictionary[VecEnv, _Builds] = WeakKeyDictionary()


def note_settings(env: VecEnv) -> None:
    """Note how the program has built the env, before `learn` resets it. A resume tells edits from state by that."""
    _BEFORE_RESET[env] = _fingerprints(env)
    _AS_BUILT.pop(env, None)


def capture_vec_env(env: VecEnv) -> StateDict:
    """Return all of the env that can be saved. If that is not everything, the "obstacle" says why."""
    *wrappers, base = layers = layers_of(env)
    captured = [_call(base, index, "capture_env") for index in _members(base)]
    obstacles = [obstacle for _, obstacle in captured]
    native = base.state_dict() if isinstance(base, NativeAtariVecEnv) else None
    if native is None and not captured:
        advice = " unless its envs are wrapped in ResumableEnv" * isinstance(base, SubprocVecEnv)
        obstacles.append(f"{type(base).__name__} cannot save its state{advice}")
    inner = [part for member in vars(base).get("envs", ()) for part in (member, getattr(member, "unwrapped", None))]
    attributes, obstacle = dump_what_pickles(wrappers, wrappers, links=[base, *inner])
    return {
        "obstacle": next(filter(None, [*obstacles, obstacle]), None),
        "restart": None,
        "as_built": _as_built(env),
        "members": [state for state, _ in captured],
        "native": native,
        "wrappers": attributes,
        "seeds": list(getattr(base, "_seeds", ())),
        "info_masks": _dump_info_masks(env),
        "monitors": dump_monitors(layers),
        "statistics": dump_statistics(unwrap_vec_normalize(env)),
    }


def capture_failed_vec_env(env: VecEnv, earlier: StateDict, seconds_later: float, reason: str) -> StateDict:
    """For an env that broke in mid-step, or whose worker is gone: its `earlier` state, in which to start new episodes.

    The Monitor rows and the statistics are the present ones.
    """
    members = [each | {"monitors": reread_monitors(each["monitors"], seconds_later)} for each in earlier["members"]]
    return earlier | {
        "restart": reason,
        "members": members,
        "monitors": reread_monitors(earlier["monitors"], seconds_later),
        "statistics": dump_statistics(unwrap_vec_normalize(env)),
    }


def holds_emulator(state: StateDict) -> bool:
    return state["native"] is not None or any(member["emulator"] is not None for member in state["members"])


def dump_statistics(normalizer: VecNormalize | None) -> StateDict:
    """No array is copied, as an update replaces them."""
    return {name: vars(statistic).copy() for name, statistic in _statistics(normalizer).items()}


def load_statistics(normalizer: VecNormalize | None, state: StateDict) -> None:
    for name, statistic in _statistics(normalizer).items():
        vars(statistic).update(state.get(name, {}))  # an edited program may keep more of them


def forgive_monitors(env: VecEnv) -> None:
    """Make a Monitor file that cannot be written a warning."""
    layers = layers_of(env)
    forgive_writers(layers)
    for index in _members(layers[-1]):
        _call(layers[-1], index, "forgive_monitors")


def restore_vec_env(env: VecEnv, state: StateDict) -> str | None:
    """Returns None if the env is back where it was. Otherwise it says why not, and the caller must reset the env."""
    *wrappers, base = layers = layers_of(env)
    load_monitors(layers, state["monitors"])
    now = _as_built(env)
    then = [[Build(*layer) for layer in stack] for stack in state["as_built"] or [[]] * len(now)]
    results = [*_restore_base(base, state, then[1:], now[1:]), _restore_wrappers(wrappers, state, then[0], now[0])]
    load_statistics(unwrap_vec_normalize(env), state["statistics"])  # last, as they may be newer than the wrappers
    obstacle = state["restart"] or state["obstacle"] or next((found for _, found in results if found), None)
    edited = sorted({name for found, _ in results for name in found.edited})
    _report(edited, restored=sorted({name for found, _ in results for name in found.restored}))
    if not edited and obstacle is None and state["as_built"] is not None:
        _AS_BUILT[env] = then  # what was drawn at random is the first build's again
    if obstacle := obstacle or _restore_info_masks(env, state):
        abandon_games(env)
    else:
        base._seeds = state["seeds"]
    return obstacle


def _report(edited: list[str], restored: list[str]) -> None:
    if edited:
        warnings.warn(
            f"The program has changed {', '.join(edited)} since the run began, and the run goes on with the change. "
            "If it is a random draw, seed it so that a resume finds the same env.",
            stacklevel=1,
        )
    if restored:
        warnings.warn(
            f"The program has built {', '.join(restored)} otherwise than at the run's start, and the run goes on with "
            "the snapshot's. That is right for a random draw. If it is an edit, choose another snapshot folder.",
            stacklevel=1,
        )


def _fingerprints(env: VecEnv) -> list[list[StateDict]]:
    *wrappers, base = layers_of(env)
    return [Stack(wrappers).fingerprints(), *(_call(base, index, "fingerprint_env") for index in _members(base))]


def _as_built(env: VecEnv) -> _Builds:
    """It is first asked just after the reset of `learn`. An evaluation's env has not been noted, nor used by then."""
    if env not in _AS_BUILT:
        after = _fingerprints(env)
        stacks = zip(_BEFORE_RESET.pop(env, after), after, strict=True)
        _AS_BUILT[env] = [list(map(Build.around_reset, *stack)) for stack in stacks]
    return _AS_BUILT[env]


def _restore_base(base: VecEnv, state: StateDict, then: _Builds, now: _Builds) -> list[_Restored]:
    if isinstance(base, NativeAtariVecEnv):
        return [(Differences([], []), _restore_native(base, state["native"]))]
    if not now or len(now) != len(state["members"]):
        return [(Differences([], []), _BUILT_OTHERWISE)]
    results = []
    for index, member in enumerate(state["members"]):
        _call(base, index, "restore_monitors", member["monitors"])
        results.append(_call(base, index, "restore_env", member, then[index], now[index]))
    return results


def _restore_wrappers(wrappers: list[VecEnv], state: StateDict, then: list[Build], now: list[Build]) -> _Restored:
    found = Differences([], [])
    if state["wrappers"] is None:
        return found, "the snapshot lacks the VecEnv wrappers"
    try:
        with Stack(wrappers).keeping_edits(then, now) as found:
            load_attributes(wrappers, wrappers, state["wrappers"])
    except Exception as error:  # unpickling a user's wrapper can raise anything
        return found, f"a VecEnv wrapper cannot restore its state ({error})"
    return found, None


def _dump_info_masks(env: VecEnv) -> list[Any] | None:
    if not has_info_masks(env):
        return None
    return [None if mask is None else flags_in(mask) for mask in info_masks(env)]


def _restore_info_masks(env: VecEnv, state: StateDict) -> str | None:
    if state["info_masks"] is not None:
        set_info_masks(env, state["info_masks"])
    elif has_info_masks(env):
        return "the snapshot lacks the action masks of the env's infos"
    return None


def _restore_native(base: NativeAtariVecEnv, state: StateDict | None) -> str | None:
    if state is None:
        return _BUILT_OTHERWISE
    try:
        base.load_state_dict(state)
    except (ValueError, KeyError) as error:  # another machine may keep its screens in another form
        return f"{type(base).__name__} cannot restore its state ({error})"
    return None


def _members(base: VecEnv) -> range:
    """The indices of the envs inside, or none if they are out of reach."""
    reaches = isinstance(base, DummyVecEnv) or (isinstance(base, SubprocVecEnv) and members_have(base, "capture_env"))
    return range(base.num_envs if reaches else 0)


def _call(base: VecEnv, index: int, method: str, *args: Any) -> Any:
    if not isinstance(base, DummyVecEnv):
        return base.env_method(method, *args, indices=index)[0]
    member = base.envs[index]
    return getattr(member if isinstance(member, ResumableEnv) else ResumableEnv(member), method)(*args)


def _statistics(normalizer: VecNormalize | None) -> dict[str, RunningMeanStd]:
    if normalizer is None:
        return {}
    observations = by_key(normalizer.obs_rms) if normalizer.norm_obs else {}
    return {"returns": normalizer.ret_rms} | {f"observations {key}": rms for key, rms in observations.items()}
