"""The loss of the fused step, from the Q-values in the last layers. Its parts mirror those of learning/targets.py."""

import numpy as np

from sb3_ndqn.native.kernels.calls import call_loss
from sb3_ndqn.native.kernels.compiling import inlined, kernel
from sb3_ndqn.native.kernels.rows import clear, padded
from sb3_ndqn.native.kernels.simd import floats
from sb3_ndqn.native.records import FusedBatch, FusedRule


@kernel
def is_legal(illegal: np.ndarray, row: int, action: int) -> bool:
    """`illegal` is [rows, actions], or empty if there are no masks."""
    return not (len(illegal) and illegal[row, action])


@kernel
def best_action(q_values: np.ndarray, at: int, actions: int, illegal: np.ndarray, row: int) -> int:
    """Return the first of the best legal actions."""
    return best_choice(q_values, at, 0, actions, illegal, row)


@kernel
def best_choice(q_values: np.ndarray, at: int, start: int, stop: int, illegal: np.ndarray, row: int) -> int:
    """Return the first of the best legal outputs from `start` up to `stop`."""
    best = -1
    for output in range(start, stop):
        if is_legal(illegal, row, output) and (best < 0 or q_values[at + output] > q_values[at + best]):
            best = output
    return max(best, start)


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
def choose_next(online: np.record, chooser: np.ndarray, at: int, illegal: np.ndarray, row: int, tau: float) -> float:
    """Set the chance of each next action in `policy`, and return `tau` times their entropy. A `tau` of 0 is greedy."""
    policy, actions, entropy = floats(online.policy), online.outputs, 0.0
    clear(policy, 0, padded(actions))
    if tau == 0:
        policy[best_action(chooser, at, actions, illegal, row)] = 1
        return entropy
    top = soft_maximum(chooser, at, actions, illegal, row, tau)
    for action in range(actions):
        if is_legal(illegal, row, action):
            policy[action] = np.exp((chooser[at + action] - top) / tau)
            entropy += policy[action] * (top - chooser[at + action])
    return entropy


@kernel
def scalar_loss(
    online: np.record,
    target: np.record,
    row: int,
    action: int,
    reward: float,
    discount: float,
    huber_delta: float,
    weight: float,
) -> tuple[float, float]:
    """Return the loss and the TD error, and set `weight` times the loss's gradient. Other heads' are in heads.py."""
    at, policy, backup = row * padded(online.outputs), floats(online.policy), 0.0
    for following in range(online.outputs):
        backup += policy[following] * floats(target.y)[at + following]
    error = floats(online.y)[at + action] - (reward + discount * backup)
    loss, slope = td_loss(error, huber_delta)
    floats(online.dy)[at + action] = slope * weight
    return loss, error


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
    """Set the gradient of the mean loss of `size` rows of the batch. Each head of an ensemble gets all of its own."""
    heads, weights_per_row = online.repeats, len(batch.weights) // len(batch.actions)
    clear(floats(online.dy), 0, (1 + size * heads) * padded(online.outputs))
    for row in range(start, start + size):
        priorities, learners = 0.0, 0
        for head in range(heads):
            weight = batch.weights[row * weights_per_row + min(head, weights_per_row - 1)] if weights_per_row else 1.0
            own = 1 + (row - start) * heads + head
            if len(batch.bounds):
                priority = _learn_branches(online, target, batch, rule, row, own, size * heads, weight / size)
            else:
                priority = _learn(online, target, batch, rule, row, own, size * heads, weight / size)
            if weight > 0 or heads == 1:  # the error of a head that skips the row stays high
                priorities, learners = priorities + priority, learners + 1
        batch.priorities[row] = priorities / max(learners, 1)


@inlined  # a call would copy the batch's 80 words for each row
def _learn(
    online: np.record,
    target: np.record,
    batch: FusedBatch,
    rule: FusedRule,
    row: int,
    own: int,
    rows: int,
    weight: float,
) -> float:
    """Set one head's gradient for a row of the batch, and return its priority.

    In the layers, that is the row `own`. The pass for `double` or `munchausen` follows `rows` later.
    """
    q_values, actions, discount = floats(online.y), online.outputs, batch.discounts[row]
    at, later_at = own * padded(actions), (own + rows) * padded(actions)
    chooser, chooser_at = (q_values, later_at) if rule.double else (floats(target.y), at)
    reward = (batch.rewards[row] - (1 - discount) * rule.mean) / rule.deviation
    reward += discount * choose_next(online, chooser, chooser_at, batch.next_illegal, row, rule.tau)
    if rule.tau:
        reward += munchausen_bonus(target, later_at, batch, row, rule)
    arguments = online, target, own, batch.actions[row], reward, discount, rule.huber_delta, weight
    loss, error = call_loss(online.loss, arguments) if online.loss else scalar_loss(*arguments)
    priority = loss if online.loss else abs(error)
    if rule.conservative:
        loss += rule.conservative * conservative_penalty(online, at, batch, row, rule.conservative * weight)
    if len(batch.demonstrated) and batch.demonstrated[row]:
        loss += rule.imitation * margin_penalty(online, at, batch, row, rule.margin, rule.imitation * weight)
    batch.totals[0] += loss * weight / online.repeats
    batch.totals[1] += q_values[at + best_action(q_values, at, actions, batch.next_illegal[:0], row)] / rows
    batch.totals[2] += abs(error) / rows
    return priority


@inlined
def _learn_branches(
    online: np.record,
    target: np.record,
    batch: FusedBatch,
    rule: FusedRule,
    row: int,
    own: int,
    rows: int,
    weight: float,
) -> float:
    """Do what `_learn` does, for scalar outputs in branches, and with no penalty or bonus."""
    q_values, bounds, discount = floats(online.y), batch.bounds, batch.discounts[row]
    at, later_at, branches = own * padded(online.outputs), (own + rows) * padded(online.outputs), len(bounds) - 1
    chooser, chooser_at = (q_values, later_at) if rule.double else (floats(target.y), at)
    taken, backup, highest = 0.0, 0.0, 0.0
    for branch in range(branches):
        start, stop = bounds[branch], bounds[branch + 1]
        taken += q_values[at + start + batch.choices[row, branch]]
        backup += floats(target.y)[at + best_choice(chooser, chooser_at, start, stop, batch.next_illegal, row)]
        highest += q_values[at + best_choice(q_values, at, start, stop, batch.next_illegal[:0], row)]
    reward = (batch.rewards[row] - (1 - discount) * rule.mean) / rule.deviation
    error = (taken - discount * backup) / branches - reward
    loss, slope = td_loss(error, rule.huber_delta)
    for branch in range(branches):
        floats(online.dy)[at + bounds[branch] + batch.choices[row, branch]] = slope * weight / branches
    batch.totals[0] += loss * weight / online.repeats
    batch.totals[1] += highest / branches / rows
    batch.totals[2] += abs(error) / rows
    return abs(error)
