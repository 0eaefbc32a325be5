"""Choosing actions for observations that a user shows the model."""

import numpy as np
import torch as th
from numpy.typing import ArrayLike
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.dqn.policies import DQNPolicy

from sb3_ndqn.acting.epsilon import epsilon_greedy
from sb3_ndqn.acting.recurrent import joined, parted
from sb3_ndqn.acting.weights import PlayingWeights
from sb3_ndqn.networks.ensemble import vote
from sb3_ndqn.networks.network import as_network
from sb3_ndqn.networks.q_network import state_width
from sb3_ndqn.overrides import is_stock
from sb3_ndqn.spaces.actions import Actions
from sb3_ndqn.spaces.masks import Masks
from sb3_ndqn.spaces.observations import Observation, by_key

State = tuple[np.ndarray, ...] | None
_STOCK_CONVERSION = {"obs_to_tensor": BasePolicy.obs_to_tensor}


class Predictor:
    """Draws from NumPy's global generator, as SB3 does, and so leaves the generators of training alone."""

    def __init__(self, policy: DQNPolicy, actions: Actions, masks: Masks, may_use_kernels: bool) -> None:
        self.weights = PlayingWeights(policy, may_use_kernels)
        self.actions = actions
        self.masks = masks

    def predict(
        self,
        obs: Observation,
        state: State,
        episode_start: np.ndarray | None,
        given_masks: ArrayLike | None,
        epsilon: float | None,
        is_overridden: bool = False,
    ) -> tuple[np.ndarray, State]:
        """Return the env's actions, which are deterministic if `epsilon` is None.

        :param is_overridden: Whether the policy has a way of the user's to choose. Masks take precedence over it.
        """
        if _is_empty_batch(obs):
            return self.actions.decode(np.zeros((0, *self.actions.index_shape), np.int64)), state
        masks, deterministic = None, epsilon is None
        if is_overridden and not self.masks.concern(obs, given_masks):
            actions, state = self.weights.policy.predict(obs, state, episode_start, deterministic)
        else:
            values, is_batch, state = values_by_head(self.weights, obs, state, episode_start, deterministic)
            if (masks := self.masks.to_obey(obs, given_masks, len(values))) is not None:
                values = np.where(masks[:, None], values, -np.inf)
            if values.shape[1] == 1:
                actions = self.actions.best(values[:, 0])
            elif deterministic:
                actions = vote(th.from_numpy(values), as_network(self.weights.network).branches).numpy()
            else:
                values, state = _follow_heads(values, state, episode_start)
                actions = self.actions.best(values)
            actions = self.actions.from_index(actions if is_batch else actions.squeeze(0))
        if epsilon is not None:
            rows = actions.reshape(-1, *self.actions.index_shape)
            chosen, _ = epsilon_greedy(lambda: rows, epsilon, len(rows), self.actions, np.random, masks)
            actions = chosen.reshape(actions.shape)
        return self.actions.decode(np.asarray(actions)), state

    def q_values(self, obs: Observation, state: State = None, episode_start: np.ndarray | None = None) -> np.ndarray:
        """Return torch's Q-values, which for an ensemble are the mean of its heads'."""
        if _is_empty_batch(obs):
            return np.zeros((0, self.actions.count), np.float32)
        on_torch = PlayingWeights(self.weights.policy, may_use_kernels=False)
        values, is_batch, _ = values_by_head(on_torch, obs, state, episode_start, deterministic=True)
        return (values if is_batch else values[0]).mean(axis=-2)


def values_by_head(
    weights: PlayingWeights, obs: Observation, state: State, episode_start: np.ndarray | None, deterministic: bool
) -> tuple[np.ndarray, bool, State]:
    """Return the Q-values as [B, K, A], whether `obs` was a batch, and the state that follows."""
    weights.policy.set_training_mode(False)
    batch, is_batch = _as_batch(weights.policy, obs)
    width = state_width(weights.network)
    states = joined(state, episode_start, len(next(iter(by_key(batch).values()))), width) if width else None
    values, following = weights.values(batch, None if deterministic else np.random, states)
    return values, is_batch, state if following is None else parted(following)


def _as_batch(policy: BasePolicy, obs: Observation) -> tuple[object, bool]:
    """Do what the policy's `obs_to_tensor` does, but leave as arrays the observations that have the space's shape."""
    shape = policy.observation_space.shape
    if isinstance(obs, np.ndarray | np.integer | int) and is_stock(policy, _STOCK_CONVERSION):
        array = np.array(obs)
        if array.shape == shape:
            return array[None], False
        if array.ndim and array.shape[1:] == shape:
            return array, True
    return policy.obs_to_tensor(obs)


def _is_empty_batch(obs: Observation) -> bool:
    if isinstance(obs, dict):
        return bool(obs) and all(map(_has_no_rows, obs.values()))
    return _has_no_rows(obs)


def _has_no_rows(values: object) -> bool:
    return values.shape[:1] == (0,) if isinstance(values, np.ndarray) else isinstance(values, list) and not values


def _follow_heads(q_values: np.ndarray, state: State, episode_start: np.ndarray | None) -> tuple[np.ndarray, State]:
    """Keep each env on one head of an ensemble until its episode ends. [B, K, A] -> [B, A]."""
    heads = np.random.randint(q_values.shape[1], size=len(q_values))
    if state is not None:
        heads = state[0] if episode_start is None else np.where(episode_start, heads, state[0])
    return q_values[np.arange(len(heads)), heads], (heads,)
