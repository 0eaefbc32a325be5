"""The range of C51's grid, when the user has given none: it grows to hold the returns."""

from typing import Any

import numpy as np
import torch as th
from torch import Tensor

from sb3_ndqn.networks.heads import GRID_END
from sb3_ndqn.networks.scales import RAW, Units, ValueScale

_TAIL = 0.005  # the share of the returns that may lie beyond each end
_ROOM = 0.25  # added beyond the returns, as a share of their range, so that the grid seldom moves
_NEW_ATOM_LOGIT = -5.0  # against that of the old end


class ValueRange(ValueScale):
    """The units of a C51 head. Its grid is fixed in these units, so changing them moves the grid."""

    @property
    def ends(self) -> tuple[float, float]:
        """The lowest and highest return on the grid, in the env's units."""
        return self.units.values(-GRID_END), self.units.values(GRID_END)

    def begin(self, rewards: np.ndarray) -> None:
        """Take the first range from rewards alone, as the outputs mean nothing yet."""
        if rewards.any():
            self._count(rewards)
            self._cover(2 * rewards.min(initial=0), 2 * rewards.max(initial=0))

    def widen(self, rewards: np.ndarray, discounts: np.ndarray, chances: np.ndarray) -> None:
        """Make room for a sample's targets, given the chance of each atom in the next state. [B], [B], [B, N]."""
        self._count(rewards)
        v_min, v_max = self.ends
        returns = rewards[:, None] + discounts[:, None] * np.linspace(v_min, v_max, chances.shape[1])
        means = (returns * chances).sum(axis=1)  # a rare large reward shows here, though it is within the tail
        order = returns.ravel().argsort()
        below = chances.ravel()[order].cumsum() / len(rewards)
        tails = returns.ravel()[order[below.searchsorted([_TAIL, 1 - _TAIL])]]
        low, high = min(tails[0], means.min(), v_min), max(tails[1], means.max(), v_max)
        rounding, room = 1e-4 * (high - low), _ROOM * (high - low)
        is_too_low, is_too_high = low < v_min - rounding, high > v_max + rounding
        if is_too_low or is_too_high:
            self._cover(low - room if is_too_low else v_min, high + room if is_too_high else v_max)

    def _cover(self, low: float, high: float) -> None:
        self.moments.copy_(th.tensor([(low + high) / 2, (high - low) / (2 * GRID_END)]))

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        """Accept weights that were trained on the fixed default grid. The range then grows from there."""
        if prefix + "moments" not in state_dict:
            fixed = {"moments": th.tensor(RAW), "reward_moments": th.zeros(2), "batches_seen": th.tensor(1)}
            state_dict |= {prefix + name: tensor for name, tensor in fixed.items()}
        super()._load_from_state_dict(state_dict, prefix, *rest)


def regrid(layers: list[Any], heads: int, atoms: int, old: Units, new: Units) -> None:
    """Change the last layers so that they give about the same distributions on the grid of the new units."""
    returns = new.values(np.linspace(-GRID_END, GRID_END, atoms))
    places = ((returns - old.mean) / old.deviation + GRID_END) * (atoms - 1) / (2 * GRID_END)
    within = places.clip(0, atoms - 1)
    blend = (1 - abs(within[:, None] - np.arange(atoms))).clip(min=0)  # of the two old atoms around each new one
    for layer in layers:
        for parameter in layer.parameters():
            by_atom: Tensor = parameter.view(heads, atoms, -1)
            by_atom.copy_(parameter.new_tensor(blend) @ by_atom)
    beyond = abs(places - within).clip(max=1)[:, None]
    layers[0].bias.view(heads, atoms, -1).add_(layers[0].bias.new_tensor(_NEW_ATOM_LOGIT * beyond))
