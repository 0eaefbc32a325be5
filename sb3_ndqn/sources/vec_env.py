"""Transitions from one of SB3's vector envs."""

import traceback
import warnings
from collections.abc import Callable
from functools import partial
from typing import cast

import numpy as np
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv, unwrap_vec_normalize

from sb3_ndqn.common.actions import Actions
from sb3_ndqn.common.aliases import Info, StateDict
from sb3_ndqn.common.masks import FINAL_KEY, KEY, Masks, flat_mask, require_legal_action
from sb3_ndqn.common.spaces import Observation, all_finite, by_key
from sb3_ndqn.common.transition import Transition
from sb3_ndqn.envs.masks import current_masks, find_masks, follow_infos, reporting_final_masks, why_unfit
from sb3_ndqn.envs.steps import final_observations
from sb3_ndqn.envs.vec_state import dump_statistics, load_statistics
from sb3_ndqn.sources.in_process import is_stock_dummy, step_dummy
from sb3_ndqn.sources.source import EnvFailedError, Outcome


class VecEnvSource:
    """Make it once the env has been reset, as only then do masks in its infos show.

    `against_masks` names what would keep training from obeying masks. Those in infos are then ignored, with a warning.
    """

    def __init__(self, env: VecEnv, actions: Actions, masks: Masks, against_masks: str | None = None) -> None:
        self.env = env
        self._actions, self._masks = actions, masks
        self._normalizer = normalizer = unwrap_vec_normalize(env)
        # The replay normalises when it samples, unless a later wrapper, such as a frame stack, has reshaped them.
        self._can_store_raw = normalizer is not None and normalizer.observation_space == env.observation_space
        self._acted_under: np.ndarray | None = None
        self._statistics_before: StateDict = {}
        self._step: Callable[[np.ndarray], Outcome] = (
            partial(step_dummy, cast(DummyVecEnv, env)) if is_stock_dummy(env) else self._step_as_usual
        )
        find_masks(masks, env)
        self._expects_no_masks = not masks.apply
        if masks.in_info and (reason := against_masks or why_unfit(env)) is not None:
            masks.in_info = masks.has_method = False
            _warn_of_ignored_masks(reason)
        if masks.apply and normalizer is not None and normalizer.norm_obs and KEY in (normalizer.norm_obs_keys or ()):
            raise ValueError(f"VecNormalize would turn {KEY} into nonsense. List the other keys in norm_obs_keys.")

    @property
    def stores_raw(self) -> bool:
        return self._can_store_raw and self._normalizer is not None and self._normalizer.norm_obs

    def turn(self) -> None:
        return None

    def masks(self, obs: Observation) -> np.ndarray | None:
        if self._masks.apply:
            self._acted_under = require_legal_action(self._current_masks(obs))
            if self._masks.in_info:
                self._masks.remember(obs, self._acted_under)
        return self._acted_under

    def step(self, actions: np.ndarray) -> Outcome:
        if not self._masks.has_method:
            return self._step(actions)
        with reporting_final_masks(self.env, self._masks.in_info):
            outcome = self._step(actions)
        if self._masks.in_info:
            follow_infos(self.env, outcome.dones, outcome.infos)
        return outcome

    def collect(
        self, obs: Observation, actions: np.ndarray, outcome: Outcome, step: int
    ) -> tuple[Transition, Observation]:
        arrived, rewards, dones, infos = outcome
        if self._expects_no_masks and KEY in infos[0]:
            self._expects_no_masks = False
            _warn_of_ignored_masks("`step` gives one and `reset` does not")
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
        except ValueError:
            load_statistics(normalizer, self._statistics_before)  # a model saved with that NaN would be useless
            raise
        transition = Transition(obs, actions, rewards, next_obs, dones, infos)
        if self._acted_under is not None:
            transition = transition._replace(masks=self._acted_under, next_masks=self._masks_after(transition))
        return transition, arrived

    def log(self, logger: Logger) -> None:
        pass

    def _step_as_usual(self, actions: np.ndarray) -> Outcome:
        if self._normalizer is not None:
            self._statistics_before = dump_statistics(self._normalizer)
        return Outcome._make(self.env.step(actions))

    def _current_masks(self, obs: Observation) -> np.ndarray:
        if self._masks.has_method:
            return self._actions.masks(current_masks(self.env, self._masks.in_info), self.env.num_envs)
        return self._masks.in_observations(obs, self.env.num_envs)

    def _masks_after(self, transition: Transition) -> np.ndarray:
        masks = self._current_masks(transition.next_obs)
        if self._masks.has_method:  # which now speaks of the next episode
            for index in np.flatnonzero(transition.timeouts):
                masks[index] = self._final_mask(transition.infos[index])
        return masks

    def _final_mask(self, info: Info) -> np.ndarray | bool:
        if (mask := info.get(FINAL_KEY, info.get(KEY) if self._masks.in_info else None)) is not None:
            return self._actions.masks(flat_mask(mask), 1)[0]
        advice = "Wrap each env in sb3_ndqn.envs.ReportFinalMask."
        warnings.warn(
            "The action mask at a time limit is unknown, so the target there takes all actions as legal. "
            + ("Give it in the info of an episode's last step too." if self._masks.in_info else advice),
            stacklevel=1,
        )
        return True


def _warn_of_ignored_masks(reason: str) -> None:
    warnings.warn(
        f"The env's info[{KEY!r}] is ignored, as {reason}. So training may take illegal actions.", stacklevel=1
    )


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
