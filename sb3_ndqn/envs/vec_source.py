"""The Source that steps one of SB3's vector envs, and checks what the env gives."""

import operator
import warnings
from functools import partial
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.vec_env import VecEnv, unwrap_vec_normalize

from sb3_ndqn.aliases import Info, StateDict
from sb3_ndqn.envs.adapters.gym_vector import PHASE, TERMINATED, TRUNCATED
from sb3_ndqn.envs.adapters.last_step import stepper_for
from sb3_ndqn.envs.games.amendments import amendment_for
from sb3_ndqn.envs.masks import SOME_INFOS_LACK_MASKS, MaskReader, find_masks
from sb3_ndqn.envs.source import EnvFailedError, Outcome, Source
from sb3_ndqn.envs.state.vec_state import dump_statistics, load_statistics
from sb3_ndqn.envs.vec_envs import final_observations
from sb3_ndqn.infos import digest_of, eventful
from sb3_ndqn.spaces.actions import Actions, choice_counts
from sb3_ndqn.spaces.masks import FINAL_KEY, Masks, mask_in, mask_keys
from sb3_ndqn.spaces.observations import FEW, Observation, all_finite, by_key
from sb3_ndqn.transition import Transition

_FROM_ENV = "ndqn_came_from_env"  # marks an exception, which keeps its type so that users can catch their env's own


def came_from_env(error: BaseException | None) -> bool:
    """Tell whether the training env raised the error, or gave what was refused. The model and replay are whole then."""
    return isinstance(error, EnvFailedError) or hasattr(error, _FROM_ENV)


class VecEnvSource(Source):
    """Steps a vector env that has been reset already, as only then do masks in its infos show."""

    def __init__(self, env: VecEnv, actions: Actions, masks: Masks) -> None:
        self.env = env
        self._actions = actions
        self._masks = masks
        self.amend = amendment_for(env)
        find_masks(masks, env)
        self._reader = MaskReader(env, masks.source)
        step = stepper_for(env, masks.source is not None)
        self._step: Any = partial(self._reader.step, step) if masks.source == "info" else step
        self._normalizer: Any = unwrap_vec_normalize(env)
        normalized = self._normalizer.norm_obs_keys if self._normalizer and self._normalizer.norm_obs else None
        for key in set(normalized or ()).intersection(mask_keys(env.observation_space)):
            raise ValueError(f"VecNormalize would turn {key} into nonsense. List the other keys in norm_obs_keys.")
        # The replay normalises when it samples, unless a later wrapper, such as a frame stack, has reshaped them.
        self._can_store_raw = getattr(self._normalizer, "observation_space", None) == env.observation_space
        self._statistics_before: StateDict = {}
        self._is_first_step = True
        self._acted_under: np.ndarray | None = None
        self._awaiting_reset: list[int] = []
        self._choices = {
            key: choice_counts(part)
            for key, part in by_key(env.observation_space).items()
            if isinstance(part, spaces.Discrete | spaces.MultiDiscrete)
        }

    @property
    def stores_raw(self) -> bool:
        return self._can_store_raw and self._normalizer.norm_obs

    def masks(self, obs: Observation) -> np.ndarray | None:
        try:
            if self._is_first_step:  # `collect` checks all later observations
                self._require_choices(obs, "after its reset")
                self._is_first_step = False
            if self._masks.apply:
                legal = self._legal(obs)
                if self._awaiting_reset:  # the last observation may allow nothing, and the action is ignored
                    legal[self._awaiting_reset] = True
                self._acted_under = self._actions.require_legal(legal)
                if self._masks.source == "info" and not self._awaiting_reset:
                    self._masks.remember(obs, legal)
        except Exception as error:
            vars(error)[_FROM_ENV] = True
            raise
        return self._acted_under

    def step(self, actions: np.ndarray) -> Outcome:
        if self._normalizer is not None:
            self._statistics_before = dump_statistics(self._normalizer)
        try:
            return self._step(actions)
        except Exception as error:
            vars(error)[_FROM_ENV] = True
            raise

    def collect(
        self, obs: Observation, actions: np.ndarray, outcome: Outcome, step: int
    ) -> tuple[Transition, Observation]:
        arrived, rewards, dones, infos = outcome
        unnormalize = None
        if (normalizer := self._normalizer) is not None:
            rewards = normalizer.get_original_reward()
            if self.stores_raw:
                arrived, unnormalize = normalizer.get_original_obs(), normalizer.unnormalize_obs
        try:
            next_obs = final_observations(arrived, dones, infos, unnormalize)
            if next_obs is not arrived:
                self._require_sound(arrived, rewards, step)
            if self._choices or isinstance(next_obs, dict) or not (all_finite(next_obs) and all_finite(rewards)):
                self._require_sound(next_obs, rewards, step)
            transition = self._with_masks(Transition(obs, actions, rewards, next_obs, dones, infos))
            return transition if self.amend is None else self.amend(transition), arrived
        except Exception as error:
            load_statistics(normalizer, self._statistics_before)  # a model saved with a NaN in them would be useless
            vars(error)[_FROM_ENV] = True
            raise

    def _with_masks(self, step: Transition) -> Transition:
        infos = step.infos
        if self._acted_under is None:
            if not digest_of(infos) and mask_in(infos[0]) is not None:
                raise ValueError(SOME_INFOS_LACK_MASKS)
            return step
        self._awaiting_reset = [at for at, info in eventful(infos) if info.get(PHASE) in (TERMINATED, TRUNCATED)]
        return step._replace(masks=self._acted_under, next_masks=self._legal_after(step.next_obs, infos))

    def _require_sound(self, obs: Observation, rewards: np.ndarray, step: int) -> None:
        require_finite("observation", obs, step)
        require_finite("reward", rewards, step)
        self._require_choices(obs, f"at step {step}")

    def _require_choices(self, obs: Observation, when: str) -> None:
        """Refuse numbers outside a discrete space, for which the network has no input."""
        for key, counts in self._choices.items():
            rows = by_key(obs)[key].reshape(self.env.num_envs, -1)
            if rows.size > FEW and rows.min() >= 0 and (rows < counts).all():
                continue
            for env, row in enumerate(rows.tolist()):
                if min(row) < 0 or any(map(operator.ge, row, counts)):
                    where = f" (key {key!r})" if isinstance(obs, dict) else ""
                    raise ValueError(
                        f"Env {env} returned the observation {row}{where} {when}, which lies outside "
                        f"{by_key(self.env.observation_space)[key]}. Fix the env, or widen its observation_space."
                    )

    def _legal(self, obs: Observation) -> np.ndarray:
        if self._masks.source is not None:
            return self._actions.masks(self._reader.read(), self.env.num_envs)
        return self._masks.in_observations(obs, self.env.num_envs)

    def _legal_after(self, next_obs: Observation, infos: list[Info]) -> np.ndarray:
        legal = self._legal(next_obs)
        if self._masks.source is None or not (finals := self._reader.final_masks(infos)):
            return legal
        legal[list(finals)] = False  # their present masks are the next episode's
        if known := {env: mask for env, mask in finals.items() if mask is not None}:
            legal[list(known)] = self._masks.legal(list(known.values()), len(known))
        if len(known) < len(finals):
            warnings.warn(
                "The action mask at a time limit is unknown, so no value is backed up from that state. Wrap each env "
                f"in sb3_ndqn.envs.ReportFinalMask, or give that mask in the last step's info[{FINAL_KEY!r}].",
                stacklevel=1,
            )
        return legal


def require_finite(what: str, batch: Observation, step: int) -> None:
    for key, values in by_key(batch).items():
        if not all_finite(values):
            where = f" (key {key!r})" if isinstance(batch, dict) else ""
            raise ValueError(
                f"Env {np.argwhere(~np.isfinite(values))[0, 0]} returned a NaN or infinite {what}{where} at step "
                f"{step}, which would turn every weight into NaN. Fix the env or its wrappers."
            )
