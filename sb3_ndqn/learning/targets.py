"""Next-state backups and penalties on Q-values, as pure functions of tensors.

B is the batch, A the actions, and N the atoms or quantiles. A scalar head has no N axis.
"""

import torch as th
from torch import Tensor

MARGIN = 0.8


def pick(outputs: Tensor, actions: Tensor) -> Tensor:
    """Each row's outputs for its action. [B, N, A], [B, 1] -> [B, N]."""
    index = actions if outputs.ndim == 2 else actions[:, None].expand(-1, outputs.shape[1], 1)
    return outputs.gather(-1, index).squeeze(-1)


def only_legal(q_values: Tensor, illegal: Tensor | None) -> Tensor:
    """Q-values that no choice or softmax gives to an illegal action. Finite, as 0 times infinity would be NaN."""
    return q_values if illegal is None else q_values.masked_fill(illegal, -1e30)


def greedy_backup(chooser_q: Tensor, target_next: Tensor) -> Tensor:
    """The target network's outputs for the action that `chooser_q` prefers. [B, A], [B, N, A] -> [B, N]."""
    return pick(target_next, chooser_q.argmax(dim=1, keepdim=True))


def soft_backup(chooser_q: Tensor, target_next: Tensor, tau: float) -> tuple[Tensor, Tensor]:
    """Their mean under the softmax policy, and `tau` times its entropy. [B, A], [B, N, A] -> [B, N], [B]."""
    log_policy = _log_policy(chooser_q, tau)
    policy = log_policy.exp()
    return th.einsum("b...a,ba->b...", target_next, policy), -tau * (policy * log_policy).sum(dim=1)


def munchausen_bonus(q_values: Tensor, actions: Tensor, tau: float, alpha: float, clip: float) -> Tensor:
    """`alpha` times the scaled log-policy of the action taken, which stops at `clip`. [B, A], [B, 1] -> [B]."""
    return alpha * (tau * pick(_log_policy(q_values, tau), actions)).clamp(min=clip)


def conservative_penalty(q_values: Tensor, actions: Tensor) -> Tensor:
    """How far the soft maximum lies above the action taken: "Conservative Q-Learning" (2020). [B, A], [B, 1] -> [B]."""
    return q_values.logsumexp(dim=1) - pick(q_values, actions)


def margin_penalty(q_values: Tensor, actions: Tensor) -> Tensor:
    """What the action taken lacks to lead all others by MARGIN: "Deep Q-learning from Demonstrations" (2018)."""
    margins = th.full_like(q_values, MARGIN).scatter(1, actions, 0.0)
    return (q_values + margins).max(dim=1).values - pick(q_values, actions)


def _log_policy(q_values: Tensor, tau: float) -> Tensor:
    # With the maximum taken off first, a small tau does not swamp the differences.
    return ((q_values - q_values.amax(dim=1, keepdim=True)) / tau).log_softmax(dim=1)
