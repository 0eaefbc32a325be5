"""The Objective part: from the networks' outputs to a loss for each row."""

from collections.abc import Callable
from typing import Literal, NamedTuple

import torch as th
from torch import Tensor

from sb3_ndqn.config.kinds import Munchausen
from sb3_ndqn.learning.targets import (
    conservative_penalty,
    greedy_backup,
    margin_penalty,
    munchausen_bonus,
    only_legal,
    pick,
    soft_backup,
)
from sb3_ndqn.networks.heads import Head, Target
from sb3_ndqn.networks.losses import TDLoss
from sb3_ndqn.networks.scales import RAW, Units
from sb3_ndqn.transition import Sample

ExtraLoss = Callable[[Sample, Tensor], Tensor]


class Lesson(NamedTuple):
    """What a sample teaches, as far as the online weights play no part. An ensemble has a row per sample and head."""

    actions: Tensor  # [B, 1]
    rewards: Tensor  # [B]
    discounts: Tensor  # [B], 0 after a terminal state
    target_next: Tensor  # the target network's outputs
    fractions: Tensor | None  # [B, N], at which IQN's online outputs are asked for
    weights: Tensor | None  # [B]
    next_illegal: Tensor | None  # [B, A]
    sample: Sample | None  # for `extra_loss`
    illegal: Tensor | None = None  # [B, A]
    demonstrated: Tensor | None = None  # [B]


class Objective(NamedTuple):
    head: Head
    heads: int = 1  # K, of an ensemble
    double: bool = True
    td_loss: TDLoss = TDLoss()
    munchausen: Munchausen | Literal[False] = False
    extra_loss: ExtraLoss | None = None
    conservative: float = 0.0
    imitation: float = 0.0
    units: Units = RAW  # of the outputs, in which all losses are

    def lesson(
        self, sample: Sample, target_next: Tensor, target_now: Tensor | None, fractions: Tensor | None
    ) -> Lesson:
        """From the target network's outputs for the next observations, and with `munchausen` for the present ones."""
        if self.units != RAW:
            sample = sample._replace(rewards=self.units.rewards(sample.rewards, (1 - sample.dones) * sample.discounts))
        actions, rewards = self._per_head(sample.actions), self._per_head(sample.rewards.flatten())
        illegal, next_illegal, demonstrated, fractions = (
            None if rows is None else self._per_head(rows)
            for rows in (sample.illegal, sample.next_illegal, sample.demonstrated, fractions)
        )
        if self.munchausen and target_now is not None:
            q_values = only_legal(self.head.q_values(target_now), illegal)
            rewards = rewards + munchausen_bonus(q_values, actions, **self.munchausen)
        discounts = self._per_head(((1 - sample.dones) * sample.discounts).flatten())
        weights = None if sample.weights is None else sample.weights.expand(-1, self.heads).flatten()
        kept = None if self.extra_loss is None else sample
        return Lesson(
            actions, rewards, discounts, target_next, fractions, weights, next_illegal, kept, illegal, demonstrated
        )

    def loss(self, lesson: Lesson, outputs: Tensor, chooser: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Each row's weighted loss, its TD error and its priority. `chooser` is the outputs that pick next actions."""
        target = self._target(lesson, only_legal(self.head.q_values(chooser), lesson.next_illegal))
        losses, errors = self.head.loss(pick(outputs, lesson.actions), target, self.td_loss)
        errors = errors.detach()
        priorities = self.head.priorities(losses.detach(), errors)
        if self.conservative:
            q_values = only_legal(self.head.q_values(outputs), lesson.illegal)
            losses = losses + self.conservative * conservative_penalty(q_values, lesson.actions)
        if self.imitation and lesson.demonstrated is not None:
            q_values = only_legal(self.head.q_values(outputs), lesson.illegal)
            losses = losses + self.imitation * lesson.demonstrated * margin_penalty(q_values, lesson.actions)
        if self.extra_loss is not None and lesson.sample is not None:
            by_head = self.head.q_values(outputs).unflatten(0, (-1, self.heads)).unbind(dim=1)
            losses = losses + th.stack([self.extra_loss(lesson.sample, own) for own in by_head], dim=1).flatten()
        return losses if lesson.weights is None else losses * lesson.weights, errors, priorities

    def per_sample(self, priorities: Tensor, weights: Tensor | None) -> Tensor:
        """The mean over an ensemble's heads. Those that skip a sample do not count, as their error stays high."""
        if self.heads == 1:
            return priorities
        learns = (th.ones_like(priorities) if weights is None else weights).view(-1, self.heads) > 0
        return (priorities.view_as(learns) * learns).sum(dim=1) / learns.sum(dim=1).clamp(min=1)

    def _target(self, lesson: Lesson, chooser_q: Tensor) -> Target:
        rewards, discounts, following = lesson.rewards, lesson.discounts, self.head.for_backup(lesson.target_next)
        if not self.munchausen:
            return Target(rewards, discounts, greedy_backup(chooser_q, following), lesson.fractions)
        backup, entropy = soft_backup(chooser_q, following, self.munchausen["tau"])
        return Target(th.addcmul(rewards, discounts, entropy), discounts, backup, lesson.fractions)

    def _per_head(self, rows: Tensor) -> Tensor:
        return rows if self.heads == 1 else rows.repeat_interleave(self.heads, dim=0)
