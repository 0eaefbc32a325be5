"""Saving and restoring a vector env: exactly where it can be done, and otherwise what can be kept."""

import time
import warnings
from collections.abc import Callable, Iterable
from typing import Any

from stable_baselines3.common.running_mean_std import RunningMeanStd
from stable_baselines3.common.vec_env import SubprocVecEnv, VecEnv, VecNormalize, unwrap_vec_normalize

from sb3_ndqn.aliases import StateDict
from sb3_ndqn.envs.adapters.playing import abandon_games
from sb3_ndqn.envs.atari.vec_env import NativeAtariVecEnv
from sb3_ndqn.envs.games.team import TeamVecEnv
from sb3_ndqn.envs.masks import MaskReader, mask_source
from sb3_ndqn.envs.state.edits import Build
from sb3_ndqn.envs.state.monitor_files import dump_monitors, forgive_writers, load_monitors, reread_monitors
from sb3_ndqn.envs.state.resumable import ResumableEnv, capture_stack, fingerprint_stack, restore_stack
from sb3_ndqn.envs.vec_envs import layers_of, members_have, members_of
from sb3_ndqn.spaces.masks import flags_in
from sb3_ndqn.spaces.observations import by_key

_EDITED = (
    "The program has changed {} since the run began, and the run goes on with the change. "
    "If it is a random draw, seed it so that a resume finds the same env."
)
_OVERRULED = (
    "The program has built {} otherwise than at the run's start, and the run goes on with the snapshot's. "
    "That is right for a random draw. If it is an edit, choose another snapshot folder."
)


class EnvState:
    """Gives a vector env a state. Make it before `learn` resets the env, as it notes how the program has built that."""

    def __init__(self, env: VecEnv) -> None:
        self._env = env
        self._base = layers_of(env)[-1]
        self._builds = [Build(fingerprints=each, played=None) for each in _on_stacks(env, fingerprint_stack)]
        self.latest: StateDict | None = None  # what `state_dict` last returned
        self._latest_at = 0.0

    def state_dict(self) -> StateDict:
        """Return all of the env that can be saved. If that is not everything, the "obstacle" says why."""
        env, base = self._env, self._base
        stacks, obstacles = map(list, zip(*_on_stacks(env, capture_stack), strict=True))
        if len(stacks) == 1 and not isinstance(base, NativeAtariVecEnv | TeamVecEnv):
            advice = " unless its envs are wrapped in ResumableEnv" * isinstance(base, SubprocVecEnv)
            obstacles.append(f"{type(base).__name__} cannot save its state{advice}")
        masks = MaskReader(env, "info").info_masks if mask_source(env) == "info" else None
        self._latest_at = time.monotonic()
        self.latest = {
            "obstacle": next(filter(None, obstacles), None),
            "restart": None,
            "stacks": stacks,
            "as_built": self._as_built(),
            "monitors": _on_stacks(env, dump_monitors),
            "seeds": list(getattr(base, "_seeds", ())),
            "info_masks": masks and [None if mask is None else flags_in(mask) for mask in masks],
            "statistics": dump_statistics(unwrap_vec_normalize(env)),
        }
        return self.latest

    def state_after_failure(self, reason: str) -> StateDict:
        """Stand in for the state of an env that broke: the `latest`, with the present Monitor rows and statistics."""
        assert self.latest is not None
        monitors = [reread_monitors(files, time.monotonic() - self._latest_at) for files in self.latest["monitors"]]
        statistics = dump_statistics(unwrap_vec_normalize(self._env))
        return self.latest | {"restart": reason, "monitors": monitors, "statistics": statistics}

    def load_state_dict(self, state: StateDict) -> str | None:
        """Return None if the env is back where it was. Otherwise say why not, and the caller must reset the env."""
        env, now, then = self._env, self._as_built(), state["as_built"]
        _on_stacks(env, load_monitors, state["monitors"])
        obstacles, edited, overruled = zip(*_on_stacks(env, restore_stack, state["stacks"], then, now), strict=True)
        load_statistics(unwrap_vec_normalize(env), state["statistics"])  # last, as they may be newer than the wrappers
        _warn_of(edited, _EDITED)
        _warn_of(overruled, _OVERRULED)
        if len(now) != len(then):
            obstacles += ("the envs are not built as they were",)
        if state["info_masks"] is None and mask_source(env) == "info":
            obstacles += ("the snapshot lacks the action masks of the env's infos",)
        if obstacle := next(filter(None, [state["restart"], state["obstacle"], *obstacles]), None):
            abandon_games(env)
            return obstacle
        if all(then) and not any(edited):
            self._builds = then  # what was drawn at random is the first build's again
        if state["info_masks"] is not None:
            MaskReader(env, "info").info_masks = state["info_masks"]
        self._base._seeds = state["seeds"]
        return None

    def _as_built(self) -> list[Build]:
        """Describe the env as `learn` found it. The first call comes just after its reset, or for an unused env."""
        if self._builds[0]["played"] is None:
            for build, after in zip(self._builds, _on_stacks(self._env, fingerprint_stack), strict=True):
                build["played"] = [path for path, before in build["fingerprints"].items() if before != after.get(path)]
        return self._builds


def holds_emulator(state: StateDict) -> bool:
    return any(stack["emulator"] is not None for stack in state["stacks"])


def forgive_monitors(env: VecEnv) -> None:
    """Make a Monitor file that cannot be written a warning."""
    _on_stacks(env, forgive_writers)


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


def _on_stacks(env: VecEnv, function: Callable[..., Any], *columns: Iterable[Any]) -> list[Any]:
    """Call the function on the vector env's layers, then on those of each env in reach. `columns` hold arguments."""
    base, members = layers_of(env)[-1], members_of(env)
    has_workers = isinstance(base, SubprocVecEnv) and members_have(base, "call_on_layers")
    results = []
    for index, *row in zip(range(-1, base.num_envs if has_workers else len(members)), *columns, strict=False):
        if index < 0:
            results.append(function(layers_of(env), *row))
        elif has_workers:
            results += base.env_method("call_on_layers", function, *row, indices=index)
        else:
            member = members[index]
            results.append(function(layers_of(member.env if isinstance(member, ResumableEnv) else member), *row))
    return results


def _warn_of(paths: Iterable[set[str]], message: str) -> None:
    if names := sorted({path.partition(" ")[2].rstrip("=") for each in paths for path in each}):
        warnings.warn(message.format(", ".join(names)), stacklevel=1)
