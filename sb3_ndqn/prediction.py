"""What a model answers when a user shows it observations."""

import warnings
from typing import Any

import numpy as np
import torch as th
from stable_baselines3.common.vec_env import VecEnv

from sb3_ndqn.acting.epsilon import epsilon_greedy
from sb3_ndqn.common.observation_checks import check_observation
from sb3_ndqn.common.spaces import Observation, by_key
from sb3_ndqn.envs import masks as mask_sources
from sb3_ndqn.envs.recipe import build_env, require_fit
from sb3_ndqn.masking import MaskingAlgorithm
from sb3_ndqn.networks.ensemble import vote
from sb3_ndqn.networks.q_network import head_q_values

State = tuple[np.ndarray, ...] | None


class PredictingAlgorithm(MaskingAlgorithm):
    ensemble: Any
    _explores_by_epsilon_alone = False

    def predict(
        self,
        observation: Observation,
        state: State = None,
        episode_start: np.ndarray | None = None,
        deterministic: bool = False,
        action_masks: np.ndarray | None = None,
    ) -> tuple[np.ndarray, State]:
        """The best legal actions. Unless `deterministic`, noise is on, and each is random at the `exploration_rate`.

        An ensemble votes if `deterministic`. If not, each env follows a head that `state` keeps to its episode's end.
        """
        masks, is_greedy = None, deterministic or self._explores_by_epsilon_alone
        if action_masks is None and not self._is_masked and (is_greedy or self.ensemble == 1):
            self._check(observation)
            self._runner.wait()
            actions, state = self.policy.predict(observation, state, episode_start, is_greedy)
        else:
            tensor, is_batch = self._as_input(observation)
            masks = self._masks_to_obey(observation, action_masks, len(next(iter(by_key(tensor).values()))))
            actions, state = self._choose(tensor, state, episode_start, is_greedy, masks)
            actions = actions if is_batch else actions.squeeze(0)
        if not deterministic:
            rate, space = self.exploration_rate, self._actions.flat
            actions = epsilon_greedy(actions.ravel, rate, actions.size, space, np.random, masks)[0].reshape(
                actions.shape
            )
        return self._actions.decode(actions), state

    @th.no_grad()
    def q_values(self, observation: Observation) -> np.ndarray:
        """Float32 Q-values: [actions] for one observation, [batch, actions] for a batch."""
        tensor, is_batch = self._as_input(observation)
        values = self.policy.q_net(tensor).float().numpy(force=True)
        return values if is_batch else values[0]

    def value_and_advantages(self, observation: Observation) -> tuple[np.ndarray, np.ndarray]:
        """The mean Q-value, and each action's lead over it. In a dueling network, these are its two streams."""
        q_values = self.q_values(observation)
        value = q_values.mean(axis=-1)
        return value, q_values - value[..., None]

    def make_env(self, n_envs: int = 1, seed: int | None = None, vec_env_cls: Any = None, **env_kwargs: Any) -> VecEnv:
        """The env that the model was trained on, with its wrappers, frame stack and frozen normalisation."""
        return self._make_env(n_envs, seed, vec_env_cls, None, **env_kwargs)

    def _make_env(self, *args: Any, **env_kwargs: Any) -> VecEnv:
        if self.env is not None:
            self._record_env()
        if self._env_recipe is None:
            raise ValueError(
                "This model does not record its env, as it was not trained by the Zoo or on a plain registered env. "
                "Build the env yourself, or give the ndqn command its id with --env."
            )
        env = build_env(self._env_recipe, self._normalization, *args, **env_kwargs)
        require_fit(env, self)
        return env

    def _check(self, observation: Observation) -> None:
        # VecNormalize turns whole numbers into fractions, and leaves their space as it was.
        is_normalized = self._vec_normalize_env or self._normalization or self._last_original_obs is not None
        check_observation(observation, self.observation_space, bool(is_normalized))

    def _as_input(self, observation: Observation) -> tuple[Any, bool]:
        self._check(observation)
        self._runner.wait()
        self.policy.set_training_mode(False)
        return self.policy.obs_to_tensor(observation)

    def _masks_to_obey(self, observation: Observation, given: Any, rows: int) -> np.ndarray | None:
        given = getattr(observation, "action_masks", None) if given is None else given
        if given is not None:
            return mask_sources.require_legal_action(self._actions.masks(given, rows))
        if mask_sources.has_mask_key(self.observation_space):
            return mask_sources.require_legal_action(self._masks_in(observation, rows))
        if self._has_mask_method:
            warnings.warn(
                "This model was trained with action masks, and without them it may choose an illegal action. "
                "Pass action_masks to predict, or play on model.make_env().",
                stacklevel=3,
            )
        return None

    @th.no_grad()
    def _choose(
        self, obs: Any, state: State, episode_start: np.ndarray | None, deterministic: bool, masks: np.ndarray | None
    ) -> tuple[np.ndarray, State]:
        q_values = head_q_values(self.policy.q_net, obs, None if deterministic else np.random).cpu()
        if masks is not None:
            q_values = q_values.masked_fill(th.from_numpy(~masks)[:, None], -th.inf)
        if deterministic or self.ensemble == 1:
            return vote(q_values).numpy() + self._actions.first, state
        heads = np.random.randint(q_values.shape[1], size=len(q_values))
        if state is not None:
            heads = state[0] if episode_start is None else np.where(episode_start, heads, state[0])
        return q_values.numpy()[np.arange(len(heads)), heads].argmax(axis=1) + self._actions.first, (heads,)
