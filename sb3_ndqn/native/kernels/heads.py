"""The distributional heads of networks/heads.py, as a last layer that gives Q-values, [N, A] -> [A], and a loss.

Such a layer keeps each action's N probabilities or quantiles in a row of `other`. Its loss sets their gradient in
`d_other`, and returns the loss and the TD error. `points` has each observation's grid of returns, or its fractions.
"""

import numpy as np

from sb3_ndqn.native.kernels.compiling import entry_point, kernel
from sb3_ndqn.native.kernels.exponential import exp
from sb3_ndqn.native.kernels.rows import Floats, clear, dot, padded, row_sum
from sb3_ndqn.native.kernels.simd import clamp, floats, load, splat, splat_from, store, where_positive, zeros
from sb3_ndqn.native.records import LANES


@entry_point
def quantiles_forward(layer: np.record, end: int) -> None:
    q_values, pitch = floats(layer.y), padded(layer.atoms)
    for row in range(1, end):
        for action in range(layer.outputs):
            quantiles = floats(layer.other)[_at(layer, row, action) :]
            _take_outputs(layer, row, action, quantiles)
            q_values[row * padded(layer.outputs) + action] = row_sum(quantiles, pitch) / layer.atoms


@entry_point
def quantiles_backward(layer: np.record, end: int) -> None:
    for row in range(1, end):
        for action in range(layer.outputs):
            gradient = floats(layer.d_other)[_at(layer, row, action) :]
            share = np.float32(floats(layer.dy)[row * padded(layer.outputs) + action] / layer.atoms)
            for k in range(layer.atoms):
                gradient[k] += share
            _pass_back(layer, row, action, gradient)


@entry_point
def quantiles_loss(
    online: np.record,
    target: np.record,
    row: int,
    action: int,
    reward: float,
    discount: float,
    huber_delta: float,
    weight: float,
) -> tuple[float, float]:
    """Take the quantile Huber loss of every pair of a quantile and a return."""
    atoms, pitch, like = online.atoms, padded(online.atoms), zeros(LANES)
    returns, losses = floats(online.packed), floats(online.packed)[pitch:]
    _back_up(online, target, row, returns)
    for k in range(atoms):
        returns[k] = np.float32(reward) + np.float32(discount) * returns[k]
    clear(floats(online.d_other), _at(online, row, 0), online.outputs * pitch)
    at, scale = _at(online, row, action), 1 / (atoms * huber_delta)
    low, high, half = splat(-huber_delta, like), splat(huber_delta, like), splat(0.5, like)
    for start in range(0, atoms, LANES):
        quantiles = load(floats(online.other), at + start, like)
        fractions = load(floats(online.points), _points_at(online, row) + start, like)
        weight_below = splat(1, like) - fractions
        more_above = fractions - weight_below
        slopes = sums = like
        for k in range(atoms):
            gap = splat_from(returns, k, like) - quantiles
            clamped = clamp(gap, low, high)
            slope = (weight_below + where_positive(gap, more_above)) * clamped
            slopes = slopes + slope
            sums = sums + slope * (gap - half * clamped)
        store(floats(online.d_other), at + start, slopes * splat(-weight * scale, like))
        store(losses, start, sums)
    for k in range(atoms, pitch):
        losses[k] = 0
    error = floats(online.y)[row * padded(online.outputs) + action] - row_sum(returns, pitch) / atoms
    return row_sum(losses, pitch) * scale, error


@entry_point
def categorical_forward(layer: np.record, end: int) -> None:
    q_values, pitch = floats(layer.y), padded(layer.atoms)
    for row in range(1, end):
        for action in range(layer.outputs):
            chances = floats(layer.other)[_at(layer, row, action) :]
            highest = _take_outputs(layer, row, action, chances)
            for k in range(layer.atoms):
                chances[k] -= highest
            for k in range(pitch):  # in whole vectors
                chances[k] = exp(chances[k])
            for k in range(layer.atoms, pitch):
                chances[k] = 0
            share = np.float32(1) / row_sum(chances, pitch)
            for k in range(pitch):
                chances[k] *= share
            q_values[row * padded(layer.outputs) + action] = dot(chances, floats(layer.points), pitch)


@entry_point
def categorical_backward(layer: np.record, end: int) -> None:
    grid = floats(layer.points)
    for row in range(1, end):
        for action in range(layer.outputs):
            at, q_at = _at(layer, row, action), row * padded(layer.outputs) + action
            gradient, chances = floats(layer.d_other)[at:], floats(layer.other)[at:]
            q_value, d_q = floats(layer.y)[q_at], floats(layer.dy)[q_at]
            for k in range(layer.atoms if d_q else 0):
                gradient[k] += d_q * chances[k] * (grid[k] - q_value)
            _pass_back(layer, row, action, gradient)


@entry_point
def categorical_loss(
    online: np.record,
    target: np.record,
    row: int,
    action: int,
    reward: float,
    discount: float,
    huber_delta: float,
    weight: float,
) -> tuple[float, float]:
    """Take the cross-entropy against the target's distribution, moved and projected onto the grid."""
    atoms, pitch, grid = online.atoms, padded(online.atoms), floats(online.points)
    backup, wanted = floats(online.packed), floats(online.packed)[pitch:]
    _back_up(online, target, row, backup)
    _project(backup, reward, discount, grid, atoms, wanted)
    clear(floats(online.d_other), _at(online, row, 0), online.outputs * pitch)
    at, logits = _at(online, row, action), backup
    gradient, chances = floats(online.d_other)[at:], floats(online.other)[at:]
    highest, top_chance, loss = _take_outputs(online, row, action, logits), np.float32(0), 0.0
    for k in range(atoms):
        gradient[k] = weight * (chances[k] - wanted[k])
        loss += wanted[k] * (highest - logits[k])
        top_chance = max(top_chance, chances[k])
    error = floats(online.y)[row * padded(online.outputs) + action] - dot(wanted, grid, pitch)
    return loss - np.log(top_chance), float(error)


@kernel
def _project(chances: Floats, reward: float, discount: float, grid: Floats, atoms: int, projected: Floats) -> None:
    """Share the chance of each atom's return between its neighbours on the grid."""
    clear(projected, 0, padded(atoms))
    last = atoms - 1
    atoms_per_unit = last / (grid[last] - grid[0])
    for k in range(atoms):
        position = (reward + discount * grid[k] - grid[0]) * atoms_per_unit
        position = 0.0 if position < 0 else float(last) if position > last else position
        below = min(int(position), last - 1) if position > 0 else 0  # a NaN must reach the loss, where it is reported
        above_share = chances[k] * (position - below)
        projected[below] += chances[k] - above_share
        projected[below + 1] += above_share


@kernel
def _back_up(online: np.record, target: np.record, row: int, backup: Floats) -> None:
    """Average the target's distributions by the chances of the next actions, which are in `policy`."""
    clear(backup, 0, padded(online.atoms))
    for action in range(online.outputs):
        chance, own = floats(online.policy)[action], floats(target.other)[_at(target, row, action) :]
        for k in range(online.atoms if chance else 0):
            backup[k] += chance * own[k]


@kernel
def _take_outputs(layer: np.record, row: int, action: int, taken: Floats) -> np.float32:
    """Copy one action's N outputs, and return the highest."""
    outputs, highest = floats(layer.x)[row * padded(layer.inputs) + action :], np.float32(-np.inf)
    for k in range(layer.atoms):
        taken[k] = output = outputs[np.uint64(k * layer.outputs)]
        highest = output if output > highest else highest
    return highest


@kernel
def _pass_back(layer: np.record, row: int, action: int, gradient: Floats) -> None:
    d_outputs = floats(layer.dx)[row * padded(layer.inputs) + action :]
    for k in range(layer.atoms):
        d_outputs[np.uint64(k * layer.outputs)] = gradient[k]


@kernel
def _at(layer: np.record, row: int, action: int) -> int:
    return (row * layer.outputs + action) * padded(layer.atoms)


@kernel
def _points_at(layer: np.record, row: int) -> int:
    return (1 + (row - 1) // layer.repeats) * padded(layer.atoms)
