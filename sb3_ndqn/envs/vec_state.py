"""Saving and restoring a vector env: exactly where it can be done, and otherwise what can be kept."""

from typing import Any

from stable_baselines3.common.running_mean_std import RunningMeanStd
from stable_baselines3.common.vec_env import (
    DummyVecEnv,
    SubprocVecEnv,
    VecEnv,
    VecEnvWrapper,
    VecNormalize,
    unwrap_vec_normalize,
)

from sb3_ndqn.common.aliases import StateDict
from sb3_ndqn.common.masks import flat_mask
from sb3_ndqn.common.spaces import by_key
from sb3_ndqn.envs.attributes import (
    dump_attributes,
    dump_monitors,
    forgive_writers,
    load_attributes,
    load_monitors,
    reread_monitors,
)
from sb3_ndqn.envs.masks import has_info_masks, has_mask_method, info_masks, set_info_masks, why_unfit
from sb3_ndqn.envs.native_atari import NativeAtariVecEnv
from sb3_ndqn.envs.resumable import ResumableEnv

_BUILT_OTHERWISE = "the envs are not built as they were"


def capture_vec_env(env: VecEnv) -> StateDict:
    layers = _layers(env)
    base = layers[-1]
    members = [_call(base, index, "capture_env") for index in range(env.num_envs)] if _reaches_members(base) else []
    obstacles = [member["obstacle"] for member in members if "obstacle" in member]
    native = None
    if isinstance(base, NativeAtariVecEnv):
        try:
            native = base.state_dict()
        except NotImplementedError as error:
            obstacles.append(f"{type(base).__name__} cannot save its state ({error})")
    elif not members:
        advice = " unless its envs are wrapped in ResumableEnv" * isinstance(base, SubprocVecEnv)
        obstacles.append(f"{type(base).__name__} cannot save its state{advice}")
    try:
        wrappers = dump_attributes(layers[:-1], layers[:-1])
    except Exception as error:  # pickling a user's wrapper can raise anything
        wrappers = None
        obstacles.append(f"a VecEnv wrapper cannot save its state ({error})")
    return {
        "obstacle": next(iter(obstacles), None),
        "members": members,
        "native": native,
        "wrappers": wrappers,
        "seeds": list(base._seeds),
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
    return state.get("native") is not None or any("emulator" in member.get("state", ()) for member in state["members"])


def dump_statistics(normalizer: VecNormalize | None) -> StateDict:
    """No array is copied, as an update replaces them."""
    return {name: vars(statistic).copy() for name, statistic in _statistics(normalizer).items()}


def load_statistics(normalizer: VecNormalize | None, state: StateDict) -> None:
    for name, statistic in _statistics(normalizer).items():
        vars(statistic).update(state.get(name, {}))


def forgive_monitors(env: VecEnv) -> None:
    """Make a Monitor file that cannot be written a warning."""
    layers = _layers(env)
    forgive_writers(layers)
    for index in range(env.num_envs) if _reaches_members(layers[-1]) else ():
        _call(layers[-1], index, "forgive_monitors")


def restore_vec_env(env: VecEnv, state: StateDict) -> str | None:
    """Returns None if the env is back where it was. Otherwise it says why not, and the caller must reset the env."""
    layers = _layers(env)
    base = layers[-1]
    load_monitors(layers, state["monitors"])
    obstacle = _restore_native(base, state) if isinstance(base, NativeAtariVecEnv) else _restore_members(base, state)
    obstacle = obstacle or _restore_wrappers(layers, state) or _restore_info_masks(env, state)
    load_statistics(unwrap_vec_normalize(env), state["statistics"])  # last, as they may be newer than the wrappers
    return state.get("restart", obstacle)


def _restore_wrappers(layers: list[VecEnv], state: StateDict) -> str | None:
    try:
        load_attributes(layers[:-1], layers[:-1], state["wrappers"])
    except Exception as error:
        return f"a VecEnv wrapper cannot restore its state ({error})"
    layers[-1]._seeds = state["seeds"]
    return None


def _dump_info_masks(env: VecEnv) -> list[Any] | None:
    if not has_info_masks(env) or why_unfit(env) is not None:
        return None
    return [None if mask is None else flat_mask(mask) for mask in info_masks(env)]


def _restore_info_masks(env: VecEnv, state: StateDict) -> str | None:
    if "info_masks" not in state and has_info_masks(env) and not has_mask_method(env):
        return "the snapshot lacks the action masks of the env's infos"
    if state.get("info_masks") is not None:
        set_info_masks(env, state["info_masks"])
    return None


def _restore_members(base: VecEnv, state: StateDict) -> str | None:
    obstacle = state["obstacle"]
    if not _reaches_members(base) or len(state["members"]) != base.num_envs:
        return obstacle or _BUILT_OTHERWISE
    for index, member in enumerate(state["members"]):
        _call(base, index, "restore_monitors", member["monitors"])
        obstacle = obstacle or _call(base, index, "restore_env", member["state"])
    return obstacle


def _restore_native(base: NativeAtariVecEnv, state: StateDict) -> str | None:
    if state["obstacle"] or state.get("native") is None:
        return state["obstacle"] or _BUILT_OTHERWISE
    try:
        base.load_state_dict(state["native"])
    except Exception as error:  # ALE may refuse the state of another of its versions
        return f"{type(base).__name__} cannot restore its state ({error})"
    return None


def _layers(env: VecEnv) -> list[VecEnv]:
    return [env, *_layers(env.venv)] if isinstance(env, VecEnvWrapper) else [env]


def _reaches_members(base: VecEnv) -> bool:
    return isinstance(base, DummyVecEnv) or (isinstance(base, SubprocVecEnv) and base.has_attr("capture_env"))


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
