"""The adapter from Gymnasium's vector envs to SB3's."""

import time
from collections.abc import Callable, Sequence
from copy import deepcopy
from functools import partial
from itertools import compress
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv
from gymnasium.vector.utils import concatenate, create_empty_array
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import VecEnv
from stable_baselines3.common.vec_env.base_vec_env import VecEnvIndices

from sb3_ndqn.aliases import Info
from sb3_ndqn.envs.adapters.batched_infos import BatchedInfos
from sb3_ndqn.envs.adapters.plain_spaces import in_space
from sb3_ndqn.envs.vec_envs import call_intercepting, layers_of
from sb3_ndqn.infos import TIMEOUT, Digest, Ends, LazyInfos
from sb3_ndqn.spaces.layout import Layout
from sb3_ndqn.spaces.masks import FINAL_KEY, KEY, METHOD, NAMES, flag_rows, flags_in, mask_in
from sb3_ndqn.spaces.observations import Observation, by_key, from_keys

PHASE = "autoreset_phase"  # in each info of an env that spends a step on each reset: one of the four below
RUNNING, TERMINATED, TRUNCATED, RESETTING = "running", "terminated", "truncated", "resetting"
_EVENTS = ("episode", TIMEOUT, FINAL_KEY)  # the keys that training looks for in the info of any env
_READ = (*_EVENTS, *NAMES, "is_success")  # and all those of the env's own that it reads
_NO_ENDS = Ends(np.zeros(0, int), np.zeros(0, bool), {}, [])


class GymVecEnv(VecEnv):
    """Makes a vector env of Gymnasium's record episodes as `Monitor` does, and reset in the step that reports an end.

    In `NEXT_STEP` mode, an env that cannot reset its members singly starts an episode only by stepping all of them.
    The end is then reported a step late, and the `Realigner` keeps that step out of the replay.
    """

    def __init__(self, env: VectorEnv) -> None:
        self.vector_env = env
        base: Any = env.unwrapped
        self._members: Any = base if isinstance(base, SyncVectorEnv | AsyncVectorEnv) else None
        self.envs_in_process = list(base.envs) if isinstance(base, SyncVectorEnv) else []
        self._mode = _autoreset_mode(env)
        # Wrappers may refuse or mishandle a partial reset. Workers without shared memory would reset a second time.
        resets_singly = env is self._members and getattr(base, "shared_memory", True)
        self._is_late = self._mode is AutoresetMode.NEXT_STEP and not resets_singly
        self.ndqn_layout, space = Layout.of(env.single_observation_space)
        super().__init__(env.num_envs, space, env.single_action_space)
        methods = (getattr(layer, METHOD, None) for layer in layers_of(env))
        self._own_mask_method: Any = next(filter(callable, methods), None)  # which gives a mask for each env
        self._has_mask_method = self._own_mask_method is not None or self.has_attr(METHOD)
        self._first_mask: object = None  # from the infos of the last reset
        self._started = time.time()
        self._scores, self._lengths = np.zeros(self.num_envs), np.zeros(self.num_envs, int)
        self._unreported = _NO_ENDS  # the episodes whose envs await their reset
        self.step_infos = BatchedInfos({}, self.num_envs)  # as the latest step gave them
        self.followed_masks: list[Any] | None = None  # what a MaskReader has made of those since the last reset

    def reset(self) -> Observation:
        obs, infos = self.vector_env.reset(seed=self._seeds[0], options=self._options[0] or None)
        self.reset_infos = BatchedInfos(infos, self.num_envs).split(range(self.num_envs))
        self._first_mask = deepcopy(mask_in(self.reset_infos[0]))
        self.followed_masks = None
        self._reset_seeds()
        self._reset_options()
        self._scores[:], self._lengths[:], self._unreported = 0, 0, _NO_ENDS
        return self._converted(obs)

    def step_async(self, actions: np.ndarray) -> None:
        space: Any = self.action_space
        columns: Any = create_empty_array(space, self.num_envs) if space.shape is None else None
        self._actions = actions if columns is None else concatenate(space, actions, columns)

    def step_wait(self) -> Any:
        batch, rewards, terminated, truncated, batched = self.vector_env.step(self._actions)
        obs = self._converted(batch)
        infos = self.step_infos = BatchedInfos(batched, self.num_envs)
        rewards, terminated = np.array(rewards, np.float64), np.asarray(terminated, bool)
        dones = terminated | np.asarray(truncated, bool)
        self._lengths += 1
        if (resetting := self._unreported.envs).size:
            rewards[resetting], dones[resetting], self._lengths[resetting] = 0, False, 0
        self._scores += rewards
        ends = self._ends(dones.nonzero()[0], terminated, obs, infos)
        if self._is_late:
            return obs, rewards.astype(np.float32), *self._report_late(ends, infos)
        ready = ends.infos
        if self._mode is not AutoresetMode.SAME_STEP and ready:
            self._reset_members(obs, dones)
        return obs, rewards.astype(np.float32), dones, self._lazy(infos, lambda: ready)

    def _lazy(self, infos: BatchedInfos, own: Callable[[], dict[int, Info]], digest: Digest | None = None) -> LazyInfos:
        """Return the step's infos. `own` makes the dicts of the envs whose episode ends."""
        defaults: Info = {PHASE: RUNNING, TIMEOUT: False} if self._is_late else {TIMEOUT: False}

        def build_few() -> dict[int, Info]:
            few = own()
            others = list(({0} | infos.envs_with(_EVENTS)) - few.keys())  # the first shows which keys all have
            few = few | dict(zip(others, infos.split(others, defaults), strict=True))
            return {env: few[env] for env in sorted(few)}

        return LazyInfos(self.num_envs, partial(infos.split, range(self.num_envs), defaults), build_few, digest)

    def _ends(self, envs: np.ndarray, terminated: np.ndarray, obs: Observation, infos: BatchedInfos) -> Ends:
        """Close the episodes of these envs."""
        if not envs.size:
            return _NO_ENDS
        seconds = round(time.time() - self._started, 6)
        totals = zip(self._scores[envs].tolist(), self._lengths[envs].tolist(), strict=True)
        games: list[Info] = [{"r": score, "l": length, "t": seconds} for score, length in totals]
        self._scores[envs] = self._lengths[envs] = 0
        finals = from_keys({key: part.take(envs, axis=0) for key, part in by_key(obs).items()})
        return Ends(envs, ~terminated[envs], finals, games, partial(self._last_infos, infos), infos.lacks(_READ))

    def _last_infos(self, infos: BatchedInfos, ends: Ends) -> dict[int, Info]:
        """Return the info of each env that has ended, as SB3 would give it."""
        envs, timeouts = ends.envs.tolist(), ends.timeouts.tolist()
        last = dict(zip(envs, infos.split(envs), strict=True))
        if self._mode is AutoresetMode.SAME_STEP:
            finals = [self._final_in(info) for info in last.values()]
            last = {env: self._before_reset(env, info) for env, info in last.items()}
        else:
            finals = _rows(ends.finals)
            if self._has_mask_method:
                self._add_final_masks({env: last[env] for env in compress(envs, timeouts)})
        # The env's own record lies under any reward wrappers. But a partial reset clears that of all members.
        trusts_record = self._mode is not AutoresetMode.DISABLED
        for info, final, is_timeout, game in zip(last.values(), finals, timeouts, ends.games, strict=True):
            if not (trusts_record and "episode" in info):
                info["episode"] = game
            info["terminal_observation"] = final
            info[TIMEOUT] = is_timeout
        return last

    def _final_in(self, info: Info) -> Observation:
        if "final_obs" not in info:
            raise ValueError(
                "The vector env declares AutoresetMode.SAME_STEP, but an episode ended without info['final_obs']. "
                "Add that, or correct metadata['autoreset_mode']."
            )
        return self._converted(info.pop("final_obs"))

    def _before_reset(self, env: int, info: Info) -> Info:
        """Keep the info of a reset in `SAME_STEP` mode, and return that of the step, which lies within it."""
        self.reset_infos[env] = info
        last = info.pop("final_info", {}) | {key: info.pop(key) for key in ("episode",) if key in info}
        if self._own_mask_method is not None:  # the mask that a member reported may allow too much
            last.pop(FINAL_KEY, None)
        return last

    def _add_final_masks(self, timed_out: dict[int, Info]) -> None:
        lacking = [env for env, info in timed_out.items() if self._own_mask_method is not None or FINAL_KEY not in info]
        masks = self.env_method(METHOD) if lacking else []
        for env in lacking:
            timed_out[env][FINAL_KEY] = masks[env]

    def _reset_members(self, obs: Observation, dones: np.ndarray) -> None:
        """Reset the envs that are done. Gymnasium would give them an empty dict as options, and not None."""
        reset = partial(self.vector_env.reset, options=_NoneIfEmpty(reset_mask=dones.copy()))
        batch, batched = call_intercepting(reset, self.envs_in_process, "reset", _reset_plainly)
        for key, part in by_key(self._converted(batch)).items():
            by_key(obs)[key][dones] = part[dones]
        self._note_resets(np.flatnonzero(dones).tolist(), BatchedInfos(batched, self.num_envs))

    def _note_resets(self, envs: Sequence[int], infos: BatchedInfos) -> None:
        for env, info in zip(envs, infos.split(envs), strict=True):
            self.reset_infos[env] = info

    def _report_late(self, ends: Ends, infos: BatchedInfos) -> tuple[np.ndarray, LazyInfos]:
        """Hold back this step's ends, and return the `dones` and infos that report those of the step before."""
        reported = self._unreported
        self._note_resets(reported.envs.tolist(), infos)
        dones, timeouts = np.zeros(self.num_envs, bool), np.zeros(self.num_envs, bool)
        dones[reported.envs] = True
        timeouts[reported.envs] = reported.timeouts
        has_masks = self._has_mask_method or self._first_mask is not None
        if not has_masks and reported.is_all and infos.lacks(_READ):
            lazy = self._lazy(infos, partial(self._late_infos, reported, ends), Digest(timeouts, reported, ends))
        else:
            ready = self._late_infos(reported, ends)  # now, while the envs' masks are those of their last states
            lazy = self._lazy(infos, lambda: ready)
        self._unreported = ends
        return dones, lazy

    def _late_infos(self, reported: Ends, waiting: Ends) -> dict[int, Info]:
        infos = {env: info | {PHASE: RESETTING} for env, info in reported.infos.items()}
        for env, info in waiting.infos.items():
            infos[env] = {PHASE: TRUNCATED if info[TIMEOUT] else TERMINATED, TIMEOUT: False}
            if FINAL_KEY in info or self._first_mask is not None:
                infos[env] |= self._masks_while_waiting(info)
        return infos

    def _masks_while_waiting(self, info: Info) -> Info:
        """Return the last state's mask, all false if unknown, and any valid one for the action that a reset ignores."""
        final = info.get(FINAL_KEY, mask_in(info))
        if self._has_mask_method or self._first_mask is None:
            return {FINAL_KEY: final} if FINAL_KEY in info else {}
        return {KEY: self._first_mask, FINAL_KEY: np.zeros_like(flags_in(self._first_mask)) if final is None else final}

    def _converted(self, obs: Any) -> Observation:
        return in_space(obs, self.ndqn_layout, self.observation_space)

    def close(self) -> None:
        self.vector_env.close()

    def get_images(self) -> Sequence[np.ndarray | None]:
        return list(self.vector_env.render() or ())  # type: ignore[arg-type]

    def has_attr(self, attr_name: str) -> bool:
        if attr_name == METHOD and self._own_mask_method is not None:
            return True
        if self._members is None:
            return hasattr(self.vector_env.unwrapped, attr_name)
        return all(self._members.call("has_wrapper_attr", attr_name))

    def get_attr(self, attr_name: str, indices: VecEnvIndices = None) -> list[Any]:
        if attr_name == "render_mode" or self._members is None:
            return [getattr(self.vector_env.unwrapped, attr_name) for _ in self._get_indices(indices)]
        self._require(attr_name)
        values = self._members.call("get_wrapper_attr", attr_name)
        return [values[index] for index in self._get_indices(indices)]

    def set_attr(self, attr_name: str, value: Any, indices: VecEnvIndices = None) -> None:
        self._require_all(indices)
        if self._members is None:
            setattr(self.vector_env.unwrapped, attr_name, value)
        else:
            self._members.set_attr(attr_name, [value] * self.num_envs)

    def env_method(self, method_name: str, *args: Any, indices: VecEnvIndices = None, **kwargs: Any) -> list[Any]:
        self._require_all(indices)
        if method_name == METHOD and self._has_mask_method:
            masks = self._own_mask_method() if self._own_mask_method else self._members.call(METHOD)
            flags = flag_rows(masks, self.num_envs)
            flags[self._unreported.envs] = True  # a last state may allow nothing, yet the reset needs an action
            return list(flags)
        self._require(method_name)
        if self._members is None:  # its method answers for all
            return [getattr(self.vector_env.unwrapped, method_name)(*args, **kwargs)] * self.num_envs
        return list(self._members.call(method_name, *args, **kwargs))

    def env_is_wrapped(self, wrapper_class: type[gym.Wrapper], indices: VecEnvIndices = None) -> list[bool]:
        return [wrapper_class is Monitor for _ in self._get_indices(indices)]

    def _require(self, name: str) -> None:
        if not self.has_attr(name):  # asking for it would end the workers
            raise AttributeError(f"The envs of {self.vector_env} have no attribute {name!r}.")

    def _require_all(self, indices: VecEnvIndices) -> None:
        if list(self._get_indices(indices)) != list(range(self.num_envs)):
            raise ValueError("A vector env of Gymnasium's addresses all its envs at once. Leave out indices.")


def _rows(obs: Observation) -> list[Observation]:
    """Split a batch of observations into single ones."""
    if not isinstance(obs, dict):
        return list(obs)
    return [dict(zip(obs, parts, strict=True)) for parts in zip(*obs.values(), strict=True)]


def _reset_plainly(_: gym.Env, reset: Callable[..., Any], seed: int | None = None, options: Info | None = None) -> Any:
    return reset(seed=seed, options=options or None)


class _NoneIfEmpty(dict):
    """Options that reach a worker process as None, if they are empty."""

    def __reduce__(self) -> tuple[type, tuple[Any, ...]]:
        return (dict, (dict(self),)) if self else (type(None), ())


def _autoreset_mode(env: VectorEnv) -> AutoresetMode:
    """Prefer the env's own attribute, as vector envs may share one `metadata` with the mode of the last one built."""
    declared = env.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP)
    if env.metadata is not env.unwrapped.metadata:  # a wrapper has declared its own
        return AutoresetMode(declared)
    return AutoresetMode(getattr(env.unwrapped, "autoreset_mode", declared))
