"""Choosing actions for observations that a user shows the model."""

from collections.abc import Callable
from typing import cast

import numpy as np
import torch as th
from numpy.typing import ArrayLike
from stable_baselines3.dqn.policies import DQNPolicy
from torch import nn

from sb3_ndqn.acting.epsilon import epsilon_greedy
from sb3_ndqn.acting.recurrent import joined, parted
from sb3_ndqn.devices import upload
from sb3_ndqn.networks.ensemble import vote
from sb3_ndqn.networks.network import as_network
from sb3_ndqn.networks.q_network import QNetwork, state_width
from sb3_ndqn.networks.torch_private import player_of
from sb3_ndqn.spaces.actions import Actions
from sb3_ndqn.spaces.masks import Masks
from sb3_ndqn.spaces.observations import Observation, by_key

State = tuple[np.ndarray, ...] | None
QuickValues = Callable[[nn.Module, Observation], tuple[np.ndarray, bool] | None]


class Predictor:
    """It draws from NumPy's global generator, as SB3 does, and so leaves those of training alone."""

    def __init__(self, actions: Actions, masks: Masks, quick_values: QuickValues) -> None:
        self._actions, self._masks, self._quick_values = actions, masks, quick_values

    def predict(
        self,
        policy: DQNPolicy,
        obs: Observation,
        state: State,
        episode_start: np.ndarray | None,
        given_masks: ArrayLike | None,
        epsilon: float | None,
        is_stock: bool,
    ) -> tuple[np.ndarray, State]:
        """The env's actions. With `epsilon` None, they are deterministic.

        `is_stock` is whether the policy's methods are ours.
        """
        if _is_empty_batch(obs):
            return self._actions.decode(np.zeros(0, np.int64)), state
        masks, deterministic = None, epsilon is None
        if is_stock and (quick := self._quick_values(player_of(policy), obs)) is not None:
            policy.set_training_mode(False)
            values, is_batch = quick
            if (masks := self._masks.to_obey(obs, given_masks, len(values))) is not None:
                values = np.where(masks, values, -np.inf)
            actions = self._actions.from_index((values if is_batch else values[0]).argmax(-1))
        elif not self._masks.concern(obs, given_masks) and (deterministic or as_network(player_of(policy)).heads == 1):
            actions, state = policy.predict(obs, state, episode_start, deterministic)
        else:
            q_values, is_batch, state = values_by_head(policy, obs, state, episode_start, deterministic)
            if (masks := self._masks.to_obey(obs, given_masks, len(q_values))) is not None:
                q_values = q_values.masked_fill(th.from_numpy(~masks)[:, None], -th.inf)
            if deterministic or q_values.shape[1] == 1:
                actions = vote(q_values).numpy()
            else:
                actions, state = _follow_heads(q_values.numpy(), state, episode_start)
            actions = self._actions.from_index(actions if is_batch else actions.squeeze(0))
        if epsilon is not None:
            chosen, _ = epsilon_greedy(actions.ravel, epsilon, actions.size, self._actions.flat, np.random, masks)
            actions = chosen.reshape(actions.shape)
        return self._actions.decode(np.asarray(actions)), state

    @th.no_grad()
    def q_values(
        self, policy: DQNPolicy, obs: Observation, state: State = None, episode_start: np.ndarray | None = None
    ) -> np.ndarray:
        if _is_empty_batch(obs):
            return np.zeros((0, self._actions.count), np.float32)
        if state_width(player_of(policy)):
            by_head, is_batch, _ = values_by_head(policy, obs, state, episode_start, deterministic=True)
            values = by_head[:, 0].numpy()
        else:
            policy.set_training_mode(False)
            tensor, is_batch = policy.obs_to_tensor(obs)
            values = player_of(policy)(tensor).float().numpy(force=True)
        return values if is_batch else values[0]


def _is_empty_batch(obs: Observation) -> bool:
    if isinstance(obs, dict):
        return bool(obs) and all(map(_has_no_rows, obs.values()))
    return _has_no_rows(obs)


def _has_no_rows(values: object) -> bool:
    return values.shape[:1] == (0,) if isinstance(values, np.ndarray) else isinstance(values, list) and not values


@th.no_grad()
def values_by_head(
    policy: DQNPolicy, obs: Observation, state: State, episode_start: np.ndarray | None, deterministic: bool
) -> tuple[th.Tensor, bool, State]:
    """The Q-values as [B, K, A], whether `obs` was a batch, and the state, which a recurrent network moves on."""
    policy.set_training_mode(False)
    (tensor, is_batch), rng = policy.obs_to_tensor(obs), None if deterministic else np.random
    if not (width := state_width(network := player_of(policy))):
        return as_network(network).by_head(tensor, rng).cpu(), is_batch, state
    states = joined(state, episode_start, len(next(iter(by_key(tensor).values()))), width)
    q_values, following = cast(QNetwork, network).step(tensor, upload(states, policy.device), rng)
    return q_values.cpu(), is_batch, parted(following.numpy(force=True))


def _follow_heads(q_values: np.ndarray, state: State, episode_start: np.ndarray | None) -> tuple[np.ndarray, State]:
    """Each env keeps to one head of an ensemble until its episode ends."""
    heads = np.random.randint(q_values.shape[1], size=len(q_values))
    if state is not None:
        heads = state[0] if episode_start is None else np.where(episode_start, heads, state[0])
    return q_values[np.arange(len(heads)), heads].argmax(axis=1), (heads,)
