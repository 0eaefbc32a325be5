"""Reading a network's outputs branch by branch. B is the batch, A the outputs, P the branches and N the atoms."""

import torch as th
from gymnasium import spaces
from torch import Tensor

from sb3_ndqn.spaces.actions import branch_columns, choice_counts

NEVER = -1e30  # the value of what must not be chosen. It is finite, as 0 times infinity would be NaN.


class Whole:
    """The outputs of a network without branches, which all compete with each other."""

    sizes: list[int] | None = None

    def apart(self, outputs: Tensor) -> Tensor:
        """Give each branch a row of its own. [B, ..., A] -> [B * P, ..., choices]."""
        return outputs

    def rivals(self, q_values: Tensor) -> Tensor:
        """Do what `apart` does, for a use in which each choice must count once. [B, A] -> [B * P, choices]."""
        return q_values

    def mean(self, rows: Tensor) -> Tensor:
        """Average over the branches. [B * P, ...] -> [B, ...]."""
        return rows

    def together(self, choices: Tensor) -> Tensor:
        """Gather each branch's choice into an action's index. [B * P] -> [B, P], or [B] without branches."""
        return choices

    def best_values(self, q_values: Tensor) -> Tensor:
        """Return the value of each row's best action. [B, A] -> [B]."""
        return self.mean(self.apart(q_values).amax(dim=1))


class Branches(Whole):
    """The outputs of a network that has a branch for each part of the action, as in `BranchedActions`."""

    sizes: list[int]

    def __init__(self, sizes: list[int]) -> None:
        self.sizes = sizes
        self._columns, self._is_padding = map(th.from_numpy, branch_columns(sizes))
        self._are_even = len(set(sizes)) == 1

    def apart(self, outputs: Tensor) -> Tensor:
        table = outputs.unflatten(-1, (len(self.sizes), -1)) if self._are_even else outputs[..., self._columns]
        return table.movedim(-2, 1).flatten(0, 1)

    def rivals(self, q_values: Tensor) -> Tensor:
        if self._are_even:
            return self.apart(q_values)
        return q_values[:, self._columns].masked_fill(self._is_padding.to(q_values.device), NEVER).flatten(0, 1)

    def mean(self, rows: Tensor) -> Tensor:
        return self.together(rows).mean(dim=1)

    def together(self, choices: Tensor) -> Tensor:
        return choices.unflatten(0, (-1, len(self.sizes)))


def branches_of(flat: spaces.Space) -> Whole:
    """Return how to read the outputs of a network with this space of flat actions."""
    return Branches(choice_counts(flat)) if isinstance(flat, spaces.MultiDiscrete) else Whole()
