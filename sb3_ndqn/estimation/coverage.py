"""How often the log's own policy took each action, in rows like each of its rows."""

import numpy as np
import torch as th
from torch import nn

_UPDATES, _BATCH, _WIDTH, _RATE = 500, 256, 64, 0.01
_HASTE = 10  # lets the share of an action that is never random fall to nothing within those updates
_LARGEST_ERROR = 0.15  # of a share of the rows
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


def covered_actions(inputs: np.ndarray, actions: np.ndarray, propensities: np.ndarray, action_count: int) -> np.ndarray:
    """Return for each row and action whether the log tried that action in rows like it, as [rows, actions]."""
    was_taken = actions[:, None] == np.arange(action_count)
    chances = _chances(th.from_numpy(inputs), th.from_numpy(actions).long(), action_count)
    is_likely = was_taken.any(axis=0) & (chances >= _RAREST / action_count)
    had_a_chance = ~(propensities >= 1)[:, None]
    return was_taken | (had_a_chance & (is_likely | possible_everywhere(was_taken, propensities)))


def possible_everywhere(was_taken: np.ndarray, propensities: np.ndarray) -> np.ndarray:
    """Tell for each action whether the propensities show that it had a chance in every row. NaNs show nothing.

    The mean of 1 / propensity where it was taken, and of 0 elsewhere, is the share of rows in which it had a chance.
    """
    weights = was_taken / propensities[:, None]
    error = weights.std(axis=0) / np.sqrt(len(weights))
    return (weights.mean(axis=0) + 2 * error >= 1) & (error < _LARGEST_ERROR)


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
