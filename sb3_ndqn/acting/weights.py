"""The weights that play: the online network's or their running average, or a copy while updates run beside acting."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import deepcopy
from functools import partial
from typing import cast

import numpy as np
import torch as th
from stable_baselines3.common.policies import BasePolicy
from torch import nn

from sb3_ndqn.aliases import StateDict
from sb3_ndqn.devices import upload
from sb3_ndqn.native.evaluator import Evaluator
from sb3_ndqn.networks.network import Random, as_network
from sb3_ndqn.networks.torch_private import player_of, q_net_of
from sb3_ndqn.networks.watch import Tether
from sb3_ndqn.spaces.observations import by_key, from_keys

# Early on, the average spans about a tenth of the updates so far, so that it soon forgets the random first weights.
_EARLY_SHORTENING = 9


class PlayingWeights:
    """Computes the Q-values by which a policy plays, on the kernels if it `may_use_kernels` and they apply."""

    def __init__(self, policy: BasePolicy, may_use_kernels: bool) -> None:
        self.policy = policy
        self._evaluator = Evaluator() if may_use_kernels else None
        self._held: nn.Module | None = None
        self._to_held: Tether | None = None
        self._to_average: Tether | None = None

    @property
    def network(self) -> nn.Module:
        return player_of(self.policy) if self._held is None else self._held

    def values(
        self, batch: object, rng: Random | None = None, states: np.ndarray | None = None
    ) -> tuple[np.ndarray, np.ndarray | None]:
        """Return each head's Q-values, [B, K, A], and the states that follow a recurrent network's `states`.

        :param batch: Observations, as arrays or tensors
        :param rng: For the noise of noisy layers. Without it, their mean weights act.
        """
        if evaluator := self._evaluator:
            if states is None and (values := evaluator.by_head(self.network, batch, rng)) is not None:
                return values, None
            if states is not None and (both := evaluator.step(self.network, batch, states, rng)) is not None:
                return both
        if self._held is None:
            self.policy.set_training_mode(False)
        network = as_network(self.network)
        device = self.policy.device
        tensors = from_keys({key: th.as_tensor(part, device=device) for key, part in by_key(batch).items()})
        with th.no_grad():
            if states is None:
                return network.by_head(tensors, rng).float().numpy(force=True), None
            q_values, following = network.step(tensors, upload(states, device), rng)
        return q_values.numpy(force=True), following.numpy(force=True)

    def bound_pass(self, batch: np.ndarray) -> Callable[[np.ndarray, Random], np.ndarray] | None:
        """Return a quicker way to the Q-values of batches of this shape, if there is one, while the network stays."""
        return self._evaluator.bound_pass(self.network, batch) if self._evaluator else None

    def hold(self) -> None:
        """Until the next call or `release`, play with a copy of the weights as they are now."""
        source = player_of(self.policy)
        if self._held is not None and cast(Tether, self._to_held).joins(source, self._held):
            cast(Tether, self._to_held).pull()
        else:
            self._held = resting_copy(source)
            self._to_held = Tether(source, self._held)

    def release(self) -> None:
        self._held = self._to_held = None

    def follow_layers(self) -> None:
        """Start the average afresh if the user has given the online network other layers. No update may be running."""
        online, average = q_net_of(self.policy), player_of(self.policy)
        if average is not online and not (self._to_average and self._to_average.joins(online, average)):
            if repr(online) != repr(average):
                average = self.policy.q_net_average = resting_copy(online)
            self._to_average = Tether(online, average)

    def averaging(self, done: int, count: int, horizon: int) -> Callable[[], None]:
        """Return the job that moves the average, for a round of `count` updates that follows `done` others."""
        return partial(cast(Tether, self._to_average).pull, share_of_round(done, count, horizon))

    def state_dict(self) -> StateDict:
        """Return the held copy. The other weights are the policy's."""
        return {} if self._held is None else dict(self._held.state_dict())

    def load_state_dict(self, state: StateDict) -> None:
        self.release()
        if state:
            self.hold()
            self.network.load_state_dict(state)


def share_of_round(done: int, count: int, horizon: int) -> float:
    rate = max(1 / max(horizon, 1), _EARLY_SHORTENING / (done + _EARLY_SHORTENING))
    return 1 - (1 - rate) ** count


def resting_copy(network: nn.Module) -> nn.Module:
    """Copy a network, for a use in which it is never trained."""
    return deepcopy(network).eval().requires_grad_(False)


@contextmanager
def passing_changes_on(policy: nn.Module) -> Iterator[None]:
    """Copy to the average any tensor that the block changes in the online network alone, so that the change plays."""
    online, average = q_net_of(policy), player_of(policy)
    before = [] if average is online else [deepcopy(network.state_dict()) for network in (online, average)]
    yield
    if before:
        trained, played = online.state_dict(), average.state_dict()
        for key in trained.keys() & played.keys():
            is_left_out = th.equal(played[key], before[1][key]) and played[key].shape == trained[key].shape
            if is_left_out and not th.equal(trained[key], before[0][key]):
                played[key].copy_(trained[key])
