"""What a network's outputs mean: their Q-values, and their loss against a target.

Outputs are [B, N, A], for N atoms or quantiles, and [B, A] for the scalar head.
"""

import warnings
from dataclasses import dataclass
from typing import Any

import torch as th
from torch import Tensor

from sb3_ndqn.learning.targets import Target, project
from sb3_ndqn.networks.losses import cross_entropy, quantile_loss, td_loss


@dataclass(frozen=True)
class Head:
    """The scalar head, which learns each action's mean return."""

    @property
    def size(self) -> int | None:
        """N, if the output layer gives it."""
        return None

    def q_values(self, outputs: Tensor) -> Tensor:
        return outputs

    def raised(self, outputs: Tensor, amounts: Tensor) -> Tensor:
        """Outputs whose Q-values are higher where the amounts, [B, A], are."""
        return outputs + amounts

    def for_backup(self, outputs: Tensor) -> Tensor:
        """The outputs in the form that can be averaged over actions."""
        return outputs

    def loss(
        self, taken: Tensor, target: Target, fractions: Any, kind: str, huber_delta: float
    ) -> tuple[Tensor, Tensor]:
        """The losses and the TD errors of the actions taken. [B, N] -> [B], [B]."""
        returns = th.addcmul(target.rewards, target.discounts, target.backup)
        return td_loss(taken, returns, kind, huber_delta), taken.detach() - returns

    def priorities(self, losses: Tensor, errors: Tensor) -> Tensor:
        return errors.abs()

    def check_range(self, mean_max_q: float) -> None:
        """Warn if the outputs cannot express the returns."""


@dataclass(frozen=True)
class CategoricalHead(Head):
    """Logits of returns on a fixed grid: "A Distributional Perspective on Reinforcement Learning" (2017)."""

    atoms: int
    v_min: float
    v_max: float

    @property
    def size(self) -> int:
        return self.atoms

    def q_values(self, outputs: Tensor) -> Tensor:
        return (outputs.softmax(dim=1) * self._support(outputs)[:, None]).sum(dim=1)

    def raised(self, outputs: Tensor, amounts: Tensor) -> Tensor:
        """The grid cannot move, so the logits are tilted toward its top."""
        return outputs + amounts[:, None] * th.linspace(-1, 1, self.atoms, device=outputs.device)[:, None]

    def for_backup(self, outputs: Tensor) -> Tensor:
        return outputs.softmax(dim=1)

    def loss(
        self, taken: Tensor, target: Target, fractions: Any, kind: str, huber_delta: float
    ) -> tuple[Tensor, Tensor]:
        support = self._support(taken)
        wanted = project(_returns(target, support), target.backup, self.v_min, self.v_max)
        return cross_entropy(taken, wanted), (taken.detach().softmax(dim=1) - wanted) @ support

    def priorities(self, losses: Tensor, errors: Tensor) -> Tensor:
        return losses

    def check_range(self, mean_max_q: float) -> None:
        margin = 0.05 * (self.v_max - self.v_min)
        # No return lies beyond an end that is 0, if the rewards all have one sign.
        for name, end in (("v_min", self.v_min), ("v_max", self.v_max)):
            if end != 0 and abs(mean_max_q - end) < margin:
                warnings.warn(
                    f"The Q-values have reached the {name} of head, {end:g}, and C51 cannot learn returns beyond it. "
                    "Widen the range, as in head={'kind': 'c51', 'v_min': -100, 'v_max': 100}.",
                    stacklevel=1,
                )

    def _support(self, like: Tensor) -> Tensor:
        return th.linspace(self.v_min, self.v_max, self.atoms, device=like.device)


@dataclass(frozen=True)
class QuantileHead(Head):
    """Evenly spaced quantiles: "Distributional Reinforcement Learning with Quantile Regression" (2018)."""

    quantiles: int

    @property
    def size(self) -> int | None:
        return self.quantiles

    def q_values(self, outputs: Tensor) -> Tensor:
        return outputs.mean(dim=1)

    def raised(self, outputs: Tensor, amounts: Tensor) -> Tensor:
        return outputs + amounts[:, None]

    def loss(
        self, taken: Tensor, target: Target, fractions: Any, kind: str, huber_delta: float
    ) -> tuple[Tensor, Tensor]:
        returns = _returns(target, target.backup)
        fractions = midpoints(self.quantiles, taken.device) if fractions is None else fractions
        errors = taken.detach().mean(dim=1) - returns.mean(dim=1)
        return quantile_loss(taken, returns, fractions, huber_delta), errors

    def priorities(self, losses: Tensor, errors: Tensor) -> Tensor:
        return losses


@dataclass(frozen=True)
class ImplicitQuantileHead(QuantileHead):
    """Quantiles at fractions that the network is given: "Implicit Quantile Networks" (2018)."""

    acting_quantiles: int
    cosines: int

    @property
    def size(self) -> None:
        return None


HEADS = {"scalar": Head, "c51": CategoricalHead, "qr": QuantileHead, "iqn": ImplicitQuantileHead}


def make_head(kind: str = "scalar", **settings: Any) -> Head:
    return HEADS[kind](**settings)


def midpoints(count: int, device: th.device) -> Tensor:
    """The middles of `count` equal parts of [0, 1], as [1, count]."""
    return (th.arange(count, device=device)[None] + 0.5) / count


def _returns(target: Target, next_returns: Tensor) -> Tensor:
    return th.addcmul(target.rewards[:, None], target.discounts[:, None], next_returns)
