"""The adapter from Gymnasium's vector envs to SB3's."""

import time
from collections.abc import Callable, Sequence
from copy import deepcopy
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv
from gymnasium.vector.utils import concatenate, create_empty_array
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import VecEnv
from stable_baselines3.common.vec_env.base_vec_env import VecEnvIndices

from sb3_ndqn.aliases import Info
from sb3_ndqn.envs.adapters.plain_spaces import in_space
from sb3_ndqn.envs.vec_envs import call_intercepting, layers_of
from sb3_ndqn.spaces.layout import Layout
from sb3_ndqn.spaces.masks import FINAL_KEY, KEY, METHOD, flags_in, mask_in
from sb3_ndqn.spaces.observations import Observation, by_key, from_keys
from sb3_ndqn.transition import Infos

PHASE = "autoreset_phase"  # in each info of an env that spends a step on each reset: one of the four below
RUNNING, TERMINATED, TRUNCATED, RESETTING = "running", "terminated", "truncated", "resetting"
_TIMEOUT = "TimeLimit.truncated"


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
        self._unreported: dict[int, Info] = {}  # the last info of each env that awaits its reset

    def reset(self) -> Observation:
        obs, infos = self.vector_env.reset(seed=self._seeds[0], options=self._options[0] or None)
        self.reset_infos = _split(infos, self.num_envs)
        self._first_mask = deepcopy(mask_in(self.reset_infos[0]))
        self._reset_seeds()
        self._reset_options()
        self._scores[:], self._lengths[:], self._unreported = 0, 0, {}
        return self._converted(obs)

    def step_async(self, actions: np.ndarray) -> None:
        space: Any = self.action_space
        columns: Any = create_empty_array(space, self.num_envs) if space.shape is None else None
        self._actions = actions if columns is None else concatenate(space, actions, columns)

    def step_wait(self) -> Any:
        batch, rewards, terminated, truncated, batched_infos = self.vector_env.step(self._actions)
        obs, infos = self._converted(batch), _split(batched_infos, self.num_envs)
        terminated, dones = np.array(terminated, bool), np.logical_or(terminated, truncated)
        rewards = np.array(rewards, np.float64)
        rewards[list(self._unreported)] = 0
        self._scores += rewards
        self._lengths += 1
        for index in np.flatnonzero(dones).tolist():
            infos[index] = self._last_info(index, obs, infos[index], not terminated[index])
        if self._is_late:
            dones = self._report_late(infos, dones)
        elif self._mode is not AutoresetMode.SAME_STEP and dones.any():
            self._reset_members(obs, dones)
        for info in infos:
            info.setdefault(_TIMEOUT, False)
        return obs, rewards.astype(np.float32), dones, infos

    def _last_info(self, index: int, obs: Observation, info: Info, is_timeout: bool) -> Info:
        if self._mode is AutoresetMode.SAME_STEP:
            if "final_obs" not in info:
                raise ValueError(
                    "The vector env declares AutoresetMode.SAME_STEP, but an episode ended without info['final_obs']. "
                    "Add that, or correct metadata['autoreset_mode']."
                )
            final, self.reset_infos[index] = self._converted(info.pop("final_obs")), info
            info = info.pop("final_info", {}) | {key: info.pop(key) for key in ("episode",) if key in info}
            if self._own_mask_method is not None:  # the mask that a member reported may allow too much
                info.pop(FINAL_KEY, None)
        else:
            final = from_keys({key: part[index].copy() for key, part in by_key(obs).items()})
            if is_timeout and self._has_mask_method and (self._own_mask_method is not None or FINAL_KEY not in info):
                info[FINAL_KEY] = self.env_method(METHOD)[index]
        # The env's own record lies under any reward wrappers. But a partial reset clears that of all members.
        if "episode" not in info or self._mode is AutoresetMode.DISABLED:
            seconds = round(time.time() - self._started, 6)
            info["episode"] = {"r": float(self._scores[index]), "l": int(self._lengths[index]), "t": seconds}
        self._scores[index] = self._lengths[index] = 0
        return info | {"terminal_observation": final, _TIMEOUT: is_timeout}

    def _reset_members(self, obs: Observation, dones: np.ndarray) -> None:
        """Reset the envs that are done. Gymnasium would give them an empty dict as options, and not None."""
        reset = partial(self.vector_env.reset, options=_NoneIfEmpty(reset_mask=dones.copy()))
        batch, batched_infos = call_intercepting(reset, self.envs_in_process, "reset", _reset_plainly)
        for key, part in by_key(self._converted(batch)).items():
            by_key(obs)[key][dones] = part[dones]
        for index, info in enumerate(_split(batched_infos, self.num_envs)):
            if dones[index]:
                self.reset_infos[index] = info

    def _report_late(self, infos: Infos, ended: np.ndarray) -> np.ndarray:
        dones = np.zeros(self.num_envs, bool)
        for index, info in enumerate(infos):
            if index in self._unreported:
                self.reset_infos[index], self._lengths[index], dones[index] = info, 0, True
                infos[index] = self._unreported.pop(index) | {PHASE: RESETTING}
            elif ended[index]:
                self._unreported[index] = info
                infos[index] = {PHASE: TRUNCATED if info[_TIMEOUT] else TERMINATED}
                infos[index] |= self._masks_while_waiting(info)
            else:
                info[PHASE] = RUNNING
        return dones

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
            # A last state may allow no action, yet one must be sent for the step that resets.
            return [flags_in(mask) | (index in self._unreported) for index, mask in enumerate(masks)]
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


def _split(infos: Any, count: int) -> Infos:
    """Make an info for each env. Gymnasium has a column for each key, and under `_key` the envs that gave it."""
    if not isinstance(infos, dict):
        return deepcopy(list(infos))
    rows: Infos = [{} for _ in range(count)]
    for key, column in infos.items():
        if isinstance(key, str) and key.startswith("_") and key[1:] in infos:
            continue
        if isinstance(column, dict):
            column = _split(column, count)
        elif isinstance(column, np.ndarray) and column.shape[:1] == (count,):
            column = column.copy()
        elif not isinstance(column, list | tuple) or len(column) != count:
            column = [column] * count
        given = infos.get(f"_{key}")
        for index in range(count) if given is None else np.flatnonzero(given):
            rows[index][key] = column[index]
    return rows
