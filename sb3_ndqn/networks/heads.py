"""What a network's outputs mean: their Q-values, and their loss against a target.

B is the batch, A the actions, and N the outputs per action. The scalar head has no N axis.
"""

import warnings
from dataclasses import dataclass
from typing import NamedTuple

import torch as th
from torch import Tensor

from sb3_ndqn.config.extensions import Kind, class_of, require_callable, settings_of
from sb3_ndqn.networks.losses import TDLoss, cross_entropy, project, quantile_loss
from sb3_ndqn.networks.operations import Operations

GRID_END = 10.0  # C51's grid runs from minus this to this, unless it is given ends


class Target(NamedTuple):
    """What a head learns toward: `rewards` plus `discounts` times the value that follows.

    For a batch of B rows, and a head with N outputs per action:

    :var rewards: The discounted sums of up to `n_steps` rewards, [B]
    :var discounts: What the value after those steps is multiplied by, [B]. It is 0 after a terminal state.
    :var backup: The target network's `Head.for_backup` for the next action, [B, N] or [B]
    :var fractions: For IQN, the quantile fractions of the outputs, [B, N]
    """

    rewards: Tensor
    discounts: Tensor
    backup: Tensor
    fractions: Tensor | None = None

    def returns(self, following: Tensor) -> Tensor:
        """The rewards plus the discounted values. [B] -> [B], and [B, N] -> [B, N]."""
        if following.ndim == 1:
            return th.addcmul(self.rewards, self.discounts, following)
        return th.addcmul(self.rewards[:, None], self.discounts[:, None], following)


class Head:
    """The scalar head, which learns each action's mean return, and the base class of all heads.

    A head has no weights: the network's last layer gives it `size` outputs for each action. A subclass sets `size`,
    and overrides `q_values` and `loss`. In the shapes below, B is the batch, A the actions and N is `size`. If `size`
    is None, there is no N axis.
    """

    size: int | None = None  # N
    outputs_are_values = True  # so that `autoscale` may scale and shift them. Each class must say so itself.

    def q_values(self, outputs: Tensor) -> Tensor:
        """The value of each action, by which the model acts. [B, N, A] -> [B, A]."""
        return outputs

    def for_backup(self, outputs: Tensor) -> Tensor:
        """The target network's outputs in a form that can be averaged over actions. -> [B, N, A] or [B, A]."""
        return outputs

    def loss(self, taken: Tensor, target: Target, td_loss: TDLoss) -> tuple[Tensor, Tensor]:
        """The losses and the TD errors, from the outputs for the actions taken. [B, N] -> [B], [B]."""
        returns = target.returns(target.backup)
        return td_loss(taken, returns), taken.detach() - returns

    def priorities(self, losses: Tensor, errors: Tensor) -> Tensor:
        """How wrong each row was, which is what prioritised replay draws by. [B], [B] -> [B]."""
        return errors.abs()

    def raised(self, outputs: Tensor, amounts: Tensor) -> Tensor:
        """Return the outputs with each Q-value raised by its amount, [B, A]. This adds an ensemble's prior."""
        return outputs + (amounts if outputs.ndim == 2 else amounts[:, None])

    def check_range(self, mean_max_q: float) -> None:
        """Warn if the outputs cannot express the returns."""

    def state_operations(self, operations: Operations, outputs: str) -> str:
        """State `q_values` to the kernels, which then also know the loss. Only heads that have kernels are asked."""
        return outputs


class CategoricalHead(Head):
    """Logits of returns on a grid: "A Distributional Perspective on Reinforcement Learning" (2017).

    If neither end is given, the network moves the units of the outputs so that the grid holds the returns.
    """

    def __init__(self, atoms: int, v_min: float | None = None, v_max: float | None = None) -> None:
        self.size = self.atoms = atoms
        self.follows_values = v_min is None and v_max is None
        self.v_min = -GRID_END if v_min is None else v_min
        self.v_max = GRID_END if v_max is None else v_max

    def q_values(self, outputs: Tensor) -> Tensor:
        return (outputs.softmax(dim=1) * self._support(outputs)[:, None]).sum(dim=1)

    def for_backup(self, outputs: Tensor) -> Tensor:
        return outputs.softmax(dim=1)

    def loss(self, taken: Tensor, target: Target, td_loss: TDLoss) -> tuple[Tensor, Tensor]:
        support = self._support(taken)
        wanted = project(target.returns(support[None]), target.backup, self.v_min, self.v_max)
        return cross_entropy(taken, wanted), (taken.detach().softmax(dim=1) - wanted) @ support

    def priorities(self, losses: Tensor, errors: Tensor) -> Tensor:
        return losses

    def raised(self, outputs: Tensor, amounts: Tensor) -> Tensor:
        """Tilt the logits toward the top of the grid, since the grid itself cannot move."""
        return outputs + amounts[:, None] * th.linspace(-1, 1, self.atoms, device=outputs.device)[:, None]

    def check_range(self, mean_max_q: float) -> None:
        if self.follows_values:
            return
        margin = 0.05 * (self.v_max - self.v_min)
        # No return lies beyond an end that is 0, if the rewards all have one sign.
        for name, end in (("v_min", self.v_min), ("v_max", self.v_max)):
            if end != 0 and abs(mean_max_q - end) < margin:
                warnings.warn(
                    f"The Q-values have reached the {name} of head, {end:g}, and C51 cannot learn returns beyond it. "
                    "Widen the range, or leave out v_min and v_max, so that it follows the values.",
                    stacklevel=1,
                )

    def state_operations(self, operations: Operations, outputs: str) -> str:
        return operations.add("categorical", outputs, layer=self._support(th.empty(0)).numpy())

    def _support(self, like: Tensor) -> Tensor:
        return th.linspace(self.v_min, self.v_max, self.atoms, device=like.device)


@dataclass
class QuantileHead(Head):
    """Evenly spaced quantiles: "Distributional Reinforcement Learning with Quantile Regression" (2018)."""

    quantiles: int
    outputs_are_values = True

    def __post_init__(self) -> None:
        self.size = self.quantiles

    def q_values(self, outputs: Tensor) -> Tensor:
        return outputs.mean(dim=1)

    def loss(self, taken: Tensor, target: Target, td_loss: TDLoss) -> tuple[Tensor, Tensor]:
        returns = target.returns(target.backup)
        fractions = midpoints(self.quantiles, taken.device) if target.fractions is None else target.fractions
        errors = taken.detach().mean(dim=1) - returns.mean(dim=1)
        return quantile_loss(taken, returns, fractions, td_loss), errors

    def priorities(self, losses: Tensor, errors: Tensor) -> Tensor:
        return losses

    def state_operations(self, operations: Operations, outputs: str) -> str:
        return operations.add("quantiles", outputs, layer=self.size)


@dataclass
class ImplicitQuantileHead(QuantileHead):
    """Quantiles at fractions that the network is given: "Implicit Quantile Networks" (2018)."""

    acting_quantiles: int
    cosines: int
    outputs_are_values = True

    def __post_init__(self) -> None:
        self.size = None  # the N axis comes from the fractions, and not from the last layer


HEADS: dict[str, type[Head]] = {"scalar": Head, "c51": CategoricalHead, "qr": QuantileHead, "iqn": ImplicitQuantileHead}


def make_head(option: Kind) -> Head:
    head_class, settings = class_of("head", option, Head, HEADS), settings_of(option)
    require_callable("head", head_class, "Head(**settings)", **settings)
    head = head_class(**settings)
    if head.size is not None and not (isinstance(head.size, int) and head.size > 0):
        raise ValueError(f"The size of head must be the number of outputs per action, or None. Got {head.size!r}.")
    return head


def midpoints(count: int, device: th.device) -> Tensor:
    """Return the middles of `count` equal parts of [0, 1], as [1, count]."""
    return (th.arange(count, device=device)[None] + 0.5) / count
