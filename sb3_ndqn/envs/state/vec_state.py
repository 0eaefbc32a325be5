"""Saving and restoring a vector env: exactly where it can be done, and otherwise what can be kept."""

from collections.abc import Callable
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

from stable_baselines3.common.running_mean_std import RunningMeanStd
from stable_baselines3.common.vec_env import SubprocVecEnv, VecEnv, VecNormalize, unwrap_vec_normalize

from sb3_ndqn.aliases import StateDict
from sb3_ndqn.envs.atari.vec_env import NativeAtariVecEnv
from sb3_ndqn.envs.atari.whole_games import abandon_games
from sb3_ndqn.envs.masks import MaskReader, mask_source
from sb3_ndqn.envs.state.attributes import dump_attributes, load_attributes
from sb3_ndqn.envs.state.edits import Build, Restored, Stack, warn_of_differences
from sb3_ndqn.envs.state.monitor_files import dump_monitors, forgive_writers, load_monitors, reread_monitors
from sb3_ndqn.envs.state.resumable import ResumableEnv, capture_env, fingerprint_env, restore_env
from sb3_ndqn.envs.vec_envs import layers_of, members_have, members_of
from sb3_ndqn.spaces.masks import flags_in
from sb3_ndqn.spaces.observations import by_key

_Builds = list[list[Build]]  # of the vector wrappers, and then of each member's layers
_BEFORE_RESET: WeakKeyDictionary[VecEnv, list[list[StateDict]]] = WeakKeyDictionary()
_AS_BUILT: WeakKeyDictionary[VecEnv, _Builds] = WeakKeyDictionary()


def note_settings(env: VecEnv) -> None:
    """Note how the program has built the env, before `learn` resets it. A resume tells edits from state by that."""
    _BEFORE_RESET[env] = _fingerprints(env)
    _AS_BUILT.pop(env, None)


def capture_vec_env(env: VecEnv) -> StateDict:
    """Return all of the env that can be saved. If that is not everything, the "obstacle" says why."""
    *wrappers, base = layers = layers_of(env)
    captured = [call(capture_env) for call in _callers(base)]
    obstacles = [obstacle for _, obstacle in captured]
    native = base.state_dict() if isinstance(base, NativeAtariVecEnv) else None
    if native is None and not captured:
        advice = " unless its envs are wrapped in ResumableEnv" * isinstance(base, SubprocVecEnv)
        obstacles.append(f"{type(base).__name__} cannot save its state{advice}")
    inner = [part for member in vars(base).get("envs", ()) for part in (member, getattr(member, "unwrapped", None))]
    attributes, obstacle = dump_attributes(wrappers, wrappers, links=[base, *inner])
    masks = MaskReader(env, "info").info_masks if mask_source(env) == "info" else None
    return {
        "obstacle": next(filter(None, [*obstacles, obstacle]), None),
        "restart": None,
        "as_built": _as_built(env),
        "members": [state for state, _ in captured],
        "native": native,
        "wrappers": attributes,
        "seeds": list(getattr(base, "_seeds", ())),
        "info_masks": masks and [None if mask is None else flags_in(mask) for mask in masks],
        "monitors": dump_monitors(layers),
        "statistics": dump_statistics(unwrap_vec_normalize(env)),
    }


def capture_failed_vec_env(env: VecEnv, earlier: StateDict, seconds_later: float, reason: str) -> StateDict:
    """Stand in for the state of an env that broke: its `earlier` one, with the present Monitor rows and statistics."""
    members = [each | {"monitors": reread_monitors(each["monitors"], seconds_later)} for each in earlier["members"]]
    return earlier | {
        "restart": reason,
        "members": members,
        "monitors": reread_monitors(earlier["monitors"], seconds_later),
        "statistics": dump_statistics(unwrap_vec_normalize(env)),
    }


def restore_vec_env(env: VecEnv, state: StateDict) -> str | None:
    """Return None if the env is back where it was. Otherwise say why not, and the caller must reset the env."""
    *wrappers, base = layers = layers_of(env)
    load_monitors(layers, state["monitors"])
    now = _as_built(env)
    then = [[Build(*layer) for layer in stack] for stack in state["as_built"] or [[]] * len(now)]
    results = [*_restore_base(base, state, then[1:], now[1:]), _restore_wrappers(wrappers, state, then[0], now[0])]
    load_statistics(unwrap_vec_normalize(env), state["statistics"])  # last, as they may be newer than the wrappers
    warn_of_differences(results)
    obstacle = next(filter(None, [state["restart"], state["obstacle"], *(each.obstacle for each in results)]), None)
    if obstacle is None and state["as_built"] is not None and not any(each.edited for each in results):
        _AS_BUILT[env] = then  # what was drawn at random is the first build's again
    if obstacle is None and state["info_masks"] is None and mask_source(env) == "info":
        obstacle = "the snapshot lacks the action masks of the env's infos"
    if obstacle is not None:
        abandon_games(env)
        return obstacle
    if state["info_masks"] is not None:
        MaskReader(env, "info").info_masks = state["info_masks"]
    base._seeds = state["seeds"]
    return None


def holds_emulator(state: StateDict) -> bool:
    return state["native"] is not None or any(member["emulator"] is not None for member in state["members"])


def forgive_monitors(env: VecEnv) -> None:
    """Make a Monitor file that cannot be written a warning."""
    forgive_writers(layers := layers_of(env))
    for call in _callers(layers[-1]):
        call(forgive_writers)


def dump_statistics(normalizer: VecNormalize | None) -> StateDict:
    """Return the normaliser's running statistics. No array is copied, as an update replaces them."""
    return {name: vars(statistic).copy() for name, statistic in _statistics(normalizer).items()}


def load_statistics(normalizer: VecNormalize | None, state: StateDict) -> None:
    for name, statistic in _statistics(normalizer).items():
        vars(statistic).update(state.get(name, {}))  # an edited program may keep more of them


def _statistics(normalizer: VecNormalize | None) -> dict[str, RunningMeanStd]:
    if normalizer is None:
        return {}
    observations = by_key(normalizer.obs_rms) if normalizer.norm_obs else {}
    return {"returns": normalizer.ret_rms} | {f"observations {key}": rms for key, rms in observations.items()}


def _callers(base: VecEnv) -> list[Callable[..., Any]]:
    """Return `ResumableEnv.call_on_layers` for each env inside, or nothing if they are out of reach."""
    if isinstance(base, SubprocVecEnv) and members_have(base, "call_on_layers"):
        return [partial(_call_in_worker, base, index) for index in range(base.num_envs)]
    members = [each if isinstance(each, ResumableEnv) else ResumableEnv(each) for each in members_of(base)]
    return [member.call_on_layers for member in members]


def _call_in_worker(base: VecEnv, index: int, *arguments: object) -> Any:
    return base.env_method("call_on_layers", *arguments, indices=index)[0]


def _fingerprints(env: VecEnv) -> list[list[StateDict]]:
    *wrappers, base = layers_of(env)
    return [Stack(wrappers).fingerprints(), *(call(fingerprint_env) for call in _callers(base))]


def _as_built(env: VecEnv) -> _Builds:
    """Describe the env as `learn` found it. The first call comes just after its reset, or for an unused env."""
    if env not in _AS_BUILT:
        after = _fingerprints(env)
        stacks = zip(_BEFORE_RESET.pop(env, after), after, strict=True)
        _AS_BUILT[env] = [list(map(Build.around_reset, *stack)) for stack in stacks]
    return _AS_BUILT[env]


def _restore_base(base: VecEnv, state: StateDict, then: _Builds, now: _Builds) -> list[Restored]:
    if isinstance(base, NativeAtariVecEnv) and state["native"] is not None:
        try:
            base.load_state_dict(state["native"])
        except (ValueError, KeyError) as error:  # another machine may keep its screens in another form
            return [Restored([], [], f"{type(base).__name__} cannot restore its state ({error})")]
        return []
    if not now or len(now) != len(state["members"]):
        return [Restored([], [], "the envs are not built as they were")]
    return [call(restore_env, *own) for call, *own in zip(_callers(base), state["members"], then, now, strict=True)]


def _restore_wrappers(wrappers: list[VecEnv], state: StateDict, then: list[Build], now: list[Build]) -> Restored:
    result = Restored([], [])
    if state["wrappers"] is None:
        return result._replace(obstacle="the snapshot lacks the VecEnv wrappers")
    try:
        Stack(wrappers).load_keeping_edits(partial(load_attributes, wrappers, state["wrappers"]), then, now, result)
    except Exception as error:  # unpickling a user's wrapper can raise anything
        return result._replace(obstacle=f"a VecEnv wrapper cannot restore its state ({error})")
    return result
