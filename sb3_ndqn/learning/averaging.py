"""Keeping the policy's third network at a running average of the online one."""

from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy

import torch as th
from torch import nn

from sb3_ndqn.networks import torch_private
from sb3_ndqn.networks.watch import Watch

# Early on, the average spans about a tenth of the updates so far, so that it soon forgets the random first weights.
_EARLY_SHORTENING = 9


def share_of_round(done: int, count: int, horizon: int) -> float:
    """How far the average moves for a round of `count` updates that follows `done` others."""
    rate = max(1 / max(horizon, 1), _EARLY_SHORTENING / (done + _EARLY_SHORTENING))
    return 1 - (1 - rate) ** count


def resting_copy(network: nn.Module) -> nn.Module:
    """One that is never trained."""
    return deepcopy(network).eval().requires_grad_(False)


@contextmanager
def passing_changes_on(policy: nn.Module) -> Iterator[None]:
    """A tensor that the block changes in the online network alone is then copied to the average, so that it plays."""
    online, average = torch_private.q_net_of(policy), torch_private.player_of(policy)
    before = [] if average is online else [deepcopy(network.state_dict()) for network in (online, average)]
    yield
    if before:
        trained, played = online.state_dict(), average.state_dict()
        for key in trained.keys() & played.keys():
            is_left_out = th.equal(played[key], before[1][key]) and played[key].shape == trained[key].shape
            if is_left_out and not th.equal(trained[key], before[0][key]):
                played[key].copy_(trained[key])


class Averager:
    def __init__(self, policy: nn.Module) -> None:
        self._policy = policy
        self._watches: tuple[Watch, Watch] | None = None
        self._weights = 0  # how many of a watch's tensors are learnt

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_watches": None}  # they know addresses

    def follow_layers(self) -> None:
        """Start the average afresh if the user has given the online network other layers. No update may be running."""
        online, average = torch_private.q_net_of(self._policy), torch_private.player_of(self._policy)
        if self._watches is None or not (self._watches[0].follows(online) and self._watches[1].follows(average)):
            if repr(online) != repr(average):
                average = self._policy.q_net_average = resting_copy(online)
            self._watches, self._weights = (Watch(online), Watch(average)), len(list(online.parameters()))

    @th.no_grad()
    def move(self, share: float) -> None:
        """Buffers, such as batch statistics, are not learnt, and so are copied."""
        assert self._watches is not None
        (online, average), weights = (watch.tensors for watch in self._watches), self._weights
        torch_private.lerp_each(average[:weights], online[:weights], share)
        if online[weights:]:
            torch_private.copy_each(average[weights:], online[weights:])
