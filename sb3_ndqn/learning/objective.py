"""The Objective: which passes of the networks an update needs, and the loss that it makes of them.

B is the batch, with a row for each transition and each head of an ensemble. A is the outputs, and P the branches.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch as th
from torch import Tensor

from sb3_ndqn.config.extensions import imported, is_own
from sb3_ndqn.config.options import TargetOptions
from sb3_ndqn.learning import targets
from sb3_ndqn.learning.targets import only_legal, pick
from sb3_ndqn.networks.heads import Target
from sb3_ndqn.networks.losses import TDLoss
from sb3_ndqn.networks.network import Draws
from sb3_ndqn.networks.q_network import QNetwork
from sb3_ndqn.networks.scales import RAW
from sb3_ndqn.transition import Sample

ExtraLoss = Callable[[Sample, Tensor], Tensor]


class Passes(NamedTuple):
    """Functions that return one network's outputs for the two ends of a sample's transitions."""

    now: Callable[[Draws], Tensor]  # only this one has gradients
    after: Callable[[Draws], Tensor]


class Lesson(NamedTuple):
    """All that a sample teaches that does not depend on the online weights, its random numbers included."""

    sample: Sample
    actions: Tensor  # [B, P]
    rewards: Tensor  # [B], in the units of the outputs
    discounts: Tensor  # [B], 0 after a terminal state
    weights: Tensor | None  # [B]
    next_illegal: Tensor | None  # [B, A]
    target_next: Tensor  # the target network's outputs
    target_chooser: Tensor  # those that choose the next action, unless `double`
    draws: Draws
    next_draws: Draws


class Losses(NamedTuple):
    mean: Tensor
    best_values: Tensor  # [B]
    errors: Tensor  # [B]
    priorities: Tensor  # [B]


class Objective:
    """Reads its settings from the `options`, and nowhere else. It is made anew when they change."""

    def __init__(self, options: TargetOptions, network: QNetwork) -> None:
        self.options = options
        self.head, self.heads = network.head, network.heads
        loss = imported("loss", options.loss) if is_own(options.loss) else options.loss
        self.td_loss = TDLoss(loss, options.huber_delta)
        self.extra_loss: ExtraLoss | None = imported("extra_loss", options.extra_loss)
        self._network = network
        self._branches = network.branches

    def lesson(self, sample: Sample, target: Passes, rng: np.random.Generator) -> Lesson:
        """Do the first half of an update, which needs only the target network."""
        drawn = self._network.draw(len(sample.actions), rng)
        draws, next_draws, target_draws = (each.as_tensors(sample.actions.device) for each in drawn)
        chooser = target_next = target.after(target_draws)
        if target_draws.fractions is not None and not self.options.double:  # a lucky draw must not choose and value
            chooser = target.after(Draws(target_draws.noise))
        discounts = (1 - sample.dones) * sample.discounts
        if (units := self._network.units) != RAW:
            sample = sample._replace(rewards=units.rewards(sample.rewards, discounts))
        columns = sample.actions, sample.rewards.flatten(), discounts.flatten(), sample.next_illegal
        actions, rewards, discounts, next_illegal = map(self._per_head, columns)
        if self.options.munchausen:
            bonus = partial(targets.munchausen_bonus, **self.options.munchausen)
            rewards = rewards + self._against_rivals(bonus, target.now(target_draws), sample, actions)
        weights = None if sample.weights is None else sample.weights.expand(-1, self.heads).flatten()
        columns = actions, rewards, discounts, weights
        return Lesson(sample, *columns, next_illegal, target_next, chooser, draws, next_draws)

    def losses(self, lesson: Lesson, online: Passes) -> Losses:
        """Do the second half, as far as the loss."""
        options, sample = self.options, lesson.sample
        outputs = online.now(lesson.draws)
        chooser = online.after(lesson.next_draws) if options.double else lesson.target_chooser
        taken = self._branches.mean(pick(self._branches.apart(outputs), lesson.actions.reshape(-1, 1)))
        losses, errors = self.head.loss(taken, self._target(lesson, chooser), self.td_loss)
        priorities = self.head.priorities(losses.detach(), errors.detach())
        if options.conservative:
            penalties = self._against_rivals(targets.conservative_penalty, outputs, sample, lesson.actions)
            losses = losses + options.conservative * penalties
        if options.imitation and sample.demonstrated is not None:
            penalties = self._against_rivals(targets.margin_penalty, outputs, sample, lesson.actions)
            losses = losses + options.imitation * self._per_head(sample.demonstrated) * penalties
        if self.extra_loss is not None:
            by_head = self.head.q_values(outputs).unflatten(0, (-1, self.heads)).unbind(dim=1)
            losses = losses + th.stack([self.extra_loss(sample, own) for own in by_head], dim=1).flatten()
        if lesson.weights is not None:
            losses = losses * lesson.weights
        best_values = self._branches.best_values(self.head.q_values(outputs.detach()))
        return Losses(losses.mean(), best_values, errors.detach(), priorities)

    def _target(self, lesson: Lesson, chooser: Tensor) -> Target:
        branches, rewards = self._branches, lesson.rewards
        chooser_q = branches.rivals(only_legal(self.head.q_values(chooser), lesson.next_illegal))
        following = branches.apart(self.head.for_backup(lesson.target_next))
        if self.options.munchausen:
            backup, entropy = targets.soft_backup(chooser_q, following, self.options.munchausen["tau"])
            rewards = th.addcmul(rewards, lesson.discounts, branches.mean(entropy))
        else:
            backup = targets.greedy_backup(chooser_q, following)
        return Target(rewards, lesson.discounts, branches.mean(backup), self._per_head(lesson.draws.fractions))

    def _against_rivals(
        self, measure: Callable[[Tensor, Tensor], Tensor], outputs: Tensor, sample: Sample, actions: Tensor
    ) -> Tensor:
        """Measure each choice that was made against the legal ones of its branch, and average over the branches."""
        q_values = only_legal(self.head.q_values(outputs), self._per_head(sample.illegal))
        return self._branches.mean(measure(self._branches.rivals(q_values), actions.reshape(-1, 1)))

    def _per_head(self, rows: Any) -> Any:
        return rows if rows is None or self.heads == 1 else rows.repeat_interleave(self.heads, dim=0)
