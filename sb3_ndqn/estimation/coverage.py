"""How often the log's own policy took each action, in rows like each of its rows."""

import numpy as np
import torch as th
from torch import nn

_UPDATES, _BATCH, _WIDTH, _RATE = 500, 256, 64, 0.01
_HASTE = 10  # lets the share of an action that is never random fall to nothing within those updates
_RAREST = 0.01  # of the chance that an action would have under uniform choices


class _Behaviour(nn.Module):
    """A rule that reads the row, mixed with random actions that do not. Alone, a softmax would miss rare ones."""

    def __init__(self, inputs: int, actions: int) -> None:
        super().__init__()
        self.rule = nn.Sequential(nn.Linear(inputs, _WIDTH), nn.Tanh(), nn.Linear(_WIDTH, actions))
        self.shares = nn.Parameter(th.tensor([0.0] + [-0.2 - np.log(actions).item() / _HASTE] * actions))

    def forward(self, inputs: th.Tensor) -> th.Tensor:
        shares = (_HASTE * self.shares).softmax(dim=0)  # of the rule, and then of each action
        return shares[0] * self.rule(inputs).softmax(dim=1) + shares[1:] + 1e-12


def covered_actions(inputs: np.ndarray, actions: np.ndarray, action_count: int) -> np.ndarray:
    """Return for each row and action whether the log tried that action in rows like it. [N, inputs], [N] -> [N, A]."""
    was_tried = np.bincount(actions, minlength=action_count) > 0
    return was_tried & (
        _chances(th.from_numpy(inputs), th.from_numpy(actions).long(), action_count) >= _RAREST / action_count
    )


@th.enable_grad()
def _chances(inputs: th.Tensor, actions: th.Tensor, action_count: int) -> np.ndarray:
    """Fit a small network to the logged choices. It leaves torch's generator as it was."""
    with th.random.fork_rng(devices=[]):
        th.default_generator.manual_seed(0)
        network = _Behaviour(inputs.shape[1], action_count)
        optimizer = th.optim.AdamW(network.parameters(), _RATE, weight_decay=0, fused=True)
        for rows in th.randint(len(actions), (_UPDATES, _BATCH)):
            optimizer.zero_grad()
            nn.functional.nll_loss(network(inputs[rows]).log(), actions[rows]).backward()
            optimizer.step()
    return network(inputs).detach().numpy()
