"""The dueling layer, and the loss of the fused step. Each loss mirrors a function of learning/targets.py."""

import numpy as np

from sb3_ndqn.native.kernels.compiling import kernel
from sb3_ndqn.native.kernels.rows import clear, padded
from sb3_ndqn.native.kernels.simd import floats
from sb3_ndqn.native.records import FusedBatch, FusedRule


@kernel
def dueling_forward(layer: np.record, end: int) -> None:
    """Add the value to each advantage's lead over their mean. [rows, atoms, A], [rows, atoms] -> [rows, atoms, A]."""
    advantages, values, q_values = floats(layer.x), floats(layer.other), floats(layer.y)
    actions = layer.outputs // layer.atoms
    for row in range(1, end):
        for atom in range(layer.atoms):
            at, mean = row * padded(layer.outputs) + atom * actions, np.float32(0)
            for k in range(at, at + actions):
                mean += advantages[k]
            shift = values[row * padded(layer.atoms) + atom] - mean / np.float32(actions)
            for k in range(at, at + actions):
                q_values[k] = advantages[k] + shift


@kernel
def dueling_backward(layer: np.record, end: int) -> None:
    d_advantages, d_values, d_q = floats(layer.dx), floats(layer.d_other), floats(layer.dy)
    actions = layer.outputs // layer.atoms
    for row in range(1, end):
        for atom in range(layer.atoms):
            at, summed = row * padded(layer.outputs) + atom * actions, np.float32(0)
            for k in range(at, at + actions):
                summed += d_q[k]
            d_values[row * padded(layer.atoms) + atom] = summed
            for k in range(at, at + actions):
                d_advantages[k] = d_q[k] - summed / np.float32(actions)


@kernel
def is_legal(illegal: np.ndarray, row: int, action: int) -> bool:
    """`illegal` is [rows, actions], or empty if there are no masks."""
    return not (len(illegal) and illegal[row, action])


@kernel
def best_action(q_values: np.ndarray, at: int, actions: int, illegal: np.ndarray, row: int) -> int:
    """Return the first of the best legal actions."""
    best = -1
    for action in range(actions):
        if is_legal(illegal, row, action) and (best < 0 or q_values[at + action] > q_values[at + best]):
            best = action
    return max(best, 0)


@kernel
def td_loss(error: float, huber_delta: float) -> tuple[float, float]:
    """Return the loss and its slope. A `huber_delta` of 0 stands for the squared error."""
    if huber_delta == 0:
        return error * error, 2 * error
    if abs(error) > huber_delta:
        return huber_delta * (abs(error) - huber_delta / 2), huber_delta * np.sign(error)
    return error * error / 2, error


@kernel
def soft_maximum(q_values: np.ndarray, at: int, actions: int, illegal: np.ndarray, row: int, tau: float) -> float:
    """Return `tau` times the log of the sum of exp(Q / tau), over the legal actions."""
    highest, summed = float(q_values[at + best_action(q_values, at, actions, illegal, row)]), 0.0
    for action in range(actions):
        if is_legal(illegal, row, action):
            summed += np.exp((q_values[at + action] - highest) / tau)
    return highest + tau * np.log(summed)


@kernel
def soft_backup(
    chooser: np.ndarray, chooser_at: int, target: np.record, at: int, illegal: np.ndarray, row: int, tau: float
) -> float:
    """Return the target's mean under the chooser's softmax policy, plus `tau` times that policy's entropy."""
    top, backup = soft_maximum(chooser, chooser_at, target.outputs, illegal, row, tau), 0.0
    for action in range(target.outputs):
        if is_legal(illegal, row, action):
            gap = chooser[chooser_at + action] - top
            backup += np.exp(gap / tau) * (floats(target.y)[at + action] - gap)
    return backup


@kernel
def munchausen_bonus(target: np.record, at: int, batch: FusedBatch, row: int, rule: FusedRule) -> float:
    """Return `alpha` times the scaled log-policy of the action taken, which stops at `clip`."""
    q_values, action = floats(target.y), batch.actions[row]
    if not is_legal(batch.illegal, row, action):
        return rule.alpha * rule.clip
    top = soft_maximum(q_values, at, target.outputs, batch.illegal, row, rule.tau)
    return rule.alpha * max(q_values[at + action] - top, rule.clip)


@kernel
def conservative_penalty(layer: np.record, at: int, batch: FusedBatch, row: int, weight: float) -> float:
    """Return CQL's penalty for one row, and add `weight` times its gradient to the layer's."""
    q_values, d_q, illegal = floats(layer.y), floats(layer.dy), batch.illegal
    top = soft_maximum(q_values, at, layer.outputs, illegal, row, 1.0)
    for action in range(layer.outputs):
        if is_legal(illegal, row, action):
            d_q[at + action] += weight * np.exp(q_values[at + action] - top)
    d_q[at + batch.actions[row]] -= weight
    return top - q_values[at + batch.actions[row]]


@kernel
def margin_penalty(layer: np.record, at: int, batch: FusedBatch, row: int, margin: float, weight: float) -> float:
    """Return the margin loss of one demonstrated row, and add `weight` times its gradient to the layer's."""
    q_values, d_q, shown = floats(layer.y), floats(layer.dy), batch.actions[row]
    rival, penalty = shown, 0.0
    for action in range(layer.outputs):
        lead = q_values[at + action] + margin - q_values[at + shown]
        if action != shown and lead > penalty and is_legal(batch.illegal, row, action):
            rival, penalty = action, lead
    if rival != shown:
        d_q[at + rival] += weight
        d_q[at + shown] -= weight
    return penalty


@kernel
def loss_gradient(
    online: np.record, target: np.record, batch: FusedBatch, rule: FusedRule, start: int, size: int
) -> None:
    """Set the gradient of the mean loss of `size` rows of the batch, from the Q-values in the two last layers."""
    q_values, d_q, target_q = floats(online.y), floats(online.dy), floats(target.y)
    actions, pitch = online.outputs, padded(online.outputs)
    clear(d_q, 0, (1 + size) * pitch)
    for row in range(start, start + size):
        at = (1 + row - start) * pitch
        chooser, chooser_at = (q_values, at + size * pitch) if rule.double else (target_q, at)
        backup = target_q[at + best_action(chooser, chooser_at, actions, batch.next_illegal, row)]
        reward = np.float32((batch.rewards[row] - (1 - batch.discounts[row]) * rule.mean) / rule.deviation)
        if rule.tau:
            backup = np.float32(soft_backup(chooser, chooser_at, target, at, batch.next_illegal, row, rule.tau))
            reward += np.float32(munchausen_bonus(target, at + size * pitch, batch, row, rule))
        error = q_values[at + batch.actions[row]] - (reward + batch.discounts[row] * backup)
        loss, slope = td_loss(float(error), rule.huber_delta)
        weight = (batch.weights[row] if len(batch.weights) else 1) / size
        d_q[at + batch.actions[row]], batch.priorities[row] = slope * weight, abs(error)
        if rule.conservative:
            loss += rule.conservative * conservative_penalty(online, at, batch, row, rule.conservative * weight)
        if len(batch.demonstrated) and batch.demonstrated[row]:
            loss += rule.imitation * margin_penalty(online, at, batch, row, rule.margin, rule.imitation * weight)
        batch.totals[0] += loss * weight
        batch.totals[1] += q_values[at + best_action(q_values, at, actions, batch.next_illegal[:0], row)] / size
        batch.totals[2] += abs(error) / size
