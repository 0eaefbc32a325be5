"""Next-state backups and penalties on Q-values, as pure functions of tensors.

B is the batch, A the actions, and N the atoms or quantiles. A scalar head has no N axis.
"""

import torch as th
from torch import Tensor

from sb3_ndqn.networks.branches import NEVER

MARGIN = 0.8


def pick(outputs: Tensor, actions: Tensor) -> Tensor:
    """Take each row's outputs for its action. [B, N, A], [B, 1] -> [B, N]."""
    index = actions if outputs.ndim == 2 else actions[:, None].expand(-1, outputs.shape[1], 1)
    return outputs.gather(-1, index).squeeze(-1)


def only_legal(q_values: Tensor, illegal: Tensor | None) -> Tensor:
    """Give each illegal action a value that is never chosen."""
    return q_values if illegal is None else q_values.masked_fill(illegal, NEVER)


def greedy_backup(chooser_q: Tensor, target_next: Tensor) -> Tensor:
    """Take the target's outputs for the action that `chooser_q` prefers. [B, A], [B, N, A] -> [B, N]."""
    return pick(target_next, chooser_q.argmax(dim=1, keepdim=True))


def soft_backup(chooser_q: Tensor, target_next: Tensor, tau: float) -> tuple[Tensor, Tensor]:
    """Return the target's mean under the softmax policy, [B, N], and `tau` times that policy's entropy, [B]."""
    log_policy = _log_policy(chooser_q, tau)
    policy = log_policy.exp()
    return th.einsum("b...a,ba->b...", target_next, policy), -tau * (policy * log_policy).sum(dim=1)


def munchausen_bonus(q_values: Tensor, actions: Tensor, tau: float, alpha: float, clip: float) -> Tensor:
    """Return `alpha` times the scaled log-policy of the action taken, which stops at `clip`. [B, A], [B, 1] -> [B]."""
    return alpha * (tau * pick(_log_policy(q_values, tau), actions)).clamp(min=clip)


def conservative_penalty(q_values: Tensor, actions: Tensor) -> Tensor:
    """Return how far the soft maximum lies above the action taken, as in "Conservative Q-Learning" (2020)."""
    return q_values.logsumexp(dim=1) - pick(q_values, actions)


def margin_penalty(q_values: Tensor, actions: Tensor) -> Tensor:
    """Return what the action taken lacks to lead by MARGIN, as in "Deep Q-learning from Demonstrations" (2018)."""
    margins = th.full_like(q_values, MARGIN).scatter(1, actions, 0.0)
    return (q_values + margins).max(dim=1).values - pick(q_values, actions)


def _log_policy(q_values: Tensor, tau: float) -> Tensor:
    # With the maximum taken off first, a small tau does not swamp the differences.
    return ((q_values - q_values.amax(dim=1, keepdim=True)) / tau).log_softmax(dim=1)


def mean_of_learning_heads(priorities: Tensor, weights: Tensor | None, heads: int) -> Tensor:
    """Average over an ensemble's heads, but for those that skip a row, whose error stays high. [B * K] -> [B]."""
    if heads == 1:
        return priorities
    learns = (th.ones_like(priorities) if weights is None else weights).view(-1, heads) > 0
    return (priorities.view_as(learns) * learns).sum(dim=1) / learns.sum(dim=1).clamp(min=1)
