"""Transitions from one of SB3's vector envs."""

import operator
import traceback
import warnings
from functools import partial
from typing import cast

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv, unwrap_vec_normalize

from sb3_ndqn.aliases import Info, StateDict
from sb3_ndqn.envs.adapters.gym_vector import PHASE, TERMINATED, TRUNCATED
from sb3_ndqn.envs.adapters.in_process import is_stock_dummy, step_dummy
from sb3_ndqn.envs.adapters.last_step import members_in_process, step_keeping_last
from sb3_ndqn.envs.masks import (
    find_masks,
    info_masks,
    mask_reader,
    members_have_masks,
    missing_from_infos,
    step_following_infos,
    vector_mask_method,
)
from sb3_ndqn.envs.source import EnvFailedError, Outcome
from sb3_ndqn.envs.state.vec_state import dump_statistics, load_statistics
from sb3_ndqn.envs.steps import final_observations
from sb3_ndqn.spaces.actions import Actions
from sb3_ndqn.spaces.checks import choice_counts
from sb3_ndqn.spaces.masks import FINAL_KEY, Masks, mask_in, mask_keys, require_legal_action
from sb3_ndqn.spaces.observations import Observation, all_finite, by_key
from sb3_ndqn.transition import Transition


class VecEnvSource:
    """Make it once the env has been reset, as only then do masks in its infos show."""

    def __init__(self, env: VecEnv, actions: Actions, masks: Masks) -> None:
        self.env = env
        self._masks = masks
        self._normalizer = normalizer = unwrap_vec_normalize(env)
        # The replay normalises when it samples, unless a later wrapper, such as a frame stack, has reshaped them.
        self._can_store_raw = normalizer is not None and normalizer.observation_space == env.observation_space
        self._acted_under: np.ndarray | None = None
        self._statistics_before: StateDict = {}
        self._is_first_step = True
        self._awaiting_reset: list[int] = []
        self._choices = _choices_of(env.observation_space)
        self._members = members_in_process(env)
        find_masks(masks, env)
        self._ask_for_masks = mask_reader(env, masks.in_info)
        normalized_keys = normalizer.norm_obs_keys or () if normalizer is not None and normalizer.norm_obs else ()
        if scaled := set(normalized_keys) & set(mask_keys(env.observation_space)):
            raise ValueError(
                f"VecNormalize would turn {min(scaled)} into nonsense. List the other keys in norm_obs_keys."
            )
        # Under a vector wrapper's own method, the final masks that the envs inside report may allow too much.
        self._trusts_final_masks = vector_mask_method(env) is None or not members_have_masks(env)
        self._is_stock_dummy = is_stock_dummy(env)

    @property
    def stores_raw(self) -> bool:
        return self._can_store_raw and self._normalizer is not None and self._normalizer.norm_obs

    def turn(self) -> None:
        return None

    def masks(self, obs: Observation) -> np.ndarray | None:
        if self._is_first_step:  # `collect` checks all later observations
            self._require_choices(obs, "after its reset")
            self._is_first_step = False
        if self._masks.apply:
            legal = self._current_masks(obs)
            for index in self._awaiting_reset:  # the last observation may allow nothing, and the action is ignored
                legal[index] = True
            self._acted_under = require_legal_action(legal)
            if self._masks.in_info and not self._awaiting_reset:
                self._masks.remember(obs, self._acted_under)
        return self._acted_under

    def step(self, actions: np.ndarray) -> Outcome:
        if self._is_stock_dummy and not self._masks.has_method:
            return step_dummy(cast(DummyVecEnv, self.env), actions)
        step = partial(step_keeping_last, self._members, partial(self._step, actions))
        return step_following_infos(self.env, step) if self._masks.in_info else step()

    def collect(
        self, obs: Observation, actions: np.ndarray, outcome: Outcome, step: int
    ) -> tuple[Transition, Observation]:
        arrived, rewards, dones, infos = outcome
        if not self._masks.apply and mask_in(infos[0]) is not None:
            raise missing_from_infos()
        unnormalize = None
        if (normalizer := self._normalizer) is not None:
            rewards = normalizer.get_original_reward()
            if self.stores_raw:
                arrived, unnormalize = cast(Observation, normalizer.get_original_obs()), normalizer.unnormalize_obs
        next_obs = final_observations(arrived, dones, infos, unnormalize)
        try:
            if next_obs is not arrived:
                require_finite("observation", arrived, step)
            if isinstance(next_obs, dict) or not (all_finite(next_obs) and all_finite(rewards)):
                require_finite("observation", next_obs, step)
                require_finite("reward", rewards, step)
            if self._choices:
                self._require_choices(next_obs, f"at step {step}")
                if next_obs is not arrived:
                    self._require_choices(arrived, f"at step {step}")
        except ValueError:
            load_statistics(normalizer, self._statistics_before)  # a model saved with that NaN would be useless
            raise
        transition = Transition(obs, actions, rewards, next_obs, dones, infos)
        if self._acted_under is not None:
            transition = transition._replace(masks=self._acted_under, next_masks=self._masks_after(transition))
            self._awaiting_reset = [at for at, info in enumerate(infos) if info.get(PHASE) in (TERMINATED, TRUNCATED)]
        return transition, arrived

    def log(self, logger: Logger) -> None:
        pass

    def _step(self, actions: np.ndarray) -> Outcome:
        if self._is_stock_dummy:
            return step_dummy(cast(DummyVecEnv, self.env), actions)
        if self._normalizer is not None:
            self._statistics_before = dump_statistics(self._normalizer)
        obs, rewards, dones, infos = self.env.step(actions)
        return Outcome(cast(Observation, obs), rewards, np.asarray(dones, bool), infos)

    def _require_choices(self, obs: Observation, when: str) -> None:
        """A network has an input for each choice of a discrete space, and none for other numbers."""
        for key, (space, counts) in self._choices.items():
            for env, row in enumerate(by_key(obs)[key].reshape(self.env.num_envs, -1).tolist()):
                if min(row) < 0 or any(map(operator.ge, row, counts)):
                    where = f" (key {key!r})" if isinstance(obs, dict) else ""
                    raise ValueError(
                        f"Env {env} returned the observation {row}{where} {when}, which lies outside {space}. "
                        "Fix the env, or widen its observation_space."
                    )

    def _current_masks(self, obs: Observation) -> np.ndarray:
        if self._masks.has_method:
            return self._masks.legal(self._ask_for_masks(), self.env.num_envs)
        return self._masks.in_observations(obs, self.env.num_envs)

    def _masks_after(self, transition: Transition) -> np.ndarray:
        masks = self._current_masks(transition.next_obs)
        if self._masks.has_method:  # which speaks of the next episode, where one was cut short
            for index, info in enumerate(transition.infos):
                if info.get("TimeLimit.truncated") or FINAL_KEY in info:
                    masks[index] = self._final_mask(index, info)
        return masks

    def _final_mask(self, index: int, info: Info) -> np.ndarray | bool:
        """All false if it is unknown, so that the replay backs up no value from that state."""
        mask = info.get(FINAL_KEY) if self._trusts_final_masks else None
        if mask is None and self._masks.in_info:
            mask = mask_in(info)
            if isinstance(mask, np.ndarray) and mask is info_masks(self.env)[index]:
                mask = None  # a worker's reset has written into it
        if mask is not None:
            return self._masks.legal(mask, 1)[0]
        warnings.warn(
            "The action mask at a time limit is unknown, so no value is backed up from that state. Wrap each env in "
            f"sb3_ndqn.envs.ReportFinalMask, or give that mask in the last step's info[{FINAL_KEY!r}].",
            stacklevel=1,
        )
        return False


def _choices_of(space: spaces.Space) -> dict[str, tuple[spaces.Space, list[int]]]:
    """Each discrete part of the observations, with the number of choices of each of its numbers."""
    return {
        key: (part, choice_counts(part))
        for key, part in by_key(space).items()
        if isinstance(part, spaces.Discrete | spaces.MultiDiscrete)
    }


def came_from_env(error: BaseException | None) -> bool:
    """Whether the training env raised it, or gave what was refused. The model and its replay are whole then."""
    asking = [method.__code__ for method in (VecEnvSource.masks, VecEnvSource.step, VecEnvSource.collect)]
    frames = traceback.walk_tb(error.__traceback__) if isinstance(error, Exception) else ()
    return isinstance(error, EnvFailedError) or any(frame.f_code in asking for frame, _ in frames)


def require_finite(what: str, batch: Observation, step: int) -> None:
    for key, values in by_key(batch).items():
        if not all_finite(values):
            where = f" (key {key!r})" if isinstance(batch, dict) else ""
            raise ValueError(
                f"Env {np.argwhere(~np.isfinite(values))[0, 0]} returned a NaN or infinite {what}{where} at step "
                f"{step}, which would turn every weight into NaN. Fix the env or its wrappers."
            )
