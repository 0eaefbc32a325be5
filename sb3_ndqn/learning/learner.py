"""One Q-learning update."""

from contextlib import AbstractContextManager, nullcontext
from itertools import repeat
from typing import Any, NamedTuple

import numpy as np
import torch as th
from stable_baselines3.common.type_aliases import PyTorchObs
from stable_baselines3.common.utils import get_parameters_by_name
from stable_baselines3.dqn.policies import DQNPolicy
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten

from sb3_ndqn.common.spaces import image_keys
from sb3_ndqn.learning.allocator import keep_freed_memory
from sb3_ndqn.learning.augment import random_shifts
from sb3_ndqn.learning.metrics import Metrics
from sb3_ndqn.learning.optimizer import clipped_step, flush_vanishing_moments
from sb3_ndqn.learning.precision import Bf16Copy, uses_bf16
from sb3_ndqn.learning.targets import Target, greedy_backup, munchausen_bonus, only_legal, pick, soft_backup
from sb3_ndqn.networks.heads import Head
from sb3_ndqn.networks.q_network import NO_DRAWS, Draws, has_stock_forward

_DROPOUT = nn.modules.dropout._DropoutNd


class UpdateRule(NamedTuple):
    """The model's attributes of the same names."""

    gamma: float
    double: bool
    loss: str
    huber_delta: float
    max_grad_norm: float
    munchausen: Any
    augment: Any


class Notes(NamedTuple):
    """What the replay knows of a batch, beyond SB3's fields."""

    weights: np.ndarray | None = None  # [B, 1], or [B, K] for an ensemble of K heads
    illegal: np.ndarray | None = None  # [B, A]
    next_illegal: np.ndarray | None = None


class Batch(NamedTuple):
    """All that an update needs and that does not depend on the online weights, its random numbers included.

    With an ensemble, the fields from `actions` on have a row for each sample and head.
    """

    inputs: PyTorchObs
    next_inputs: PyTorchObs
    draws: Draws
    next_draws: Draws
    actions: Tensor  # [B, 1], counted from 0
    rewards: Tensor  # [B]
    discounts: Tensor  # [B], 0 after a terminal state
    target_next: Tensor  # the target network's outputs
    target_chooser: Tensor  # those that choose the next action, unless `double`
    weights: Tensor | None  # [B]
    next_illegal: Tensor | None  # [B, A]

    def split(self, count: int) -> list["Batch"]:
        """`count` equal batches. No tensor may be common to all samples, as noise is."""
        leaves, structure = tree_flatten(self)
        parts = [repeat(None) if leaf is None else leaf.chunk(count) for leaf in leaves]
        return [structure.unflatten(part) for part in zip(*parts, strict=False)]


class Learner:
    def __init__(self, policy: DQNPolicy, precision: str, compiled: bool, threaded: bool) -> None:
        keep_freed_memory()
        self._policy = policy
        self._device = policy.device
        self._first_action = int(policy.q_net.action_space.start)
        self._image_keys = image_keys(policy.observation_space)
        self._bf16 = uses_bf16(precision, self._device, policy.q_net)
        self.running_stats = [get_parameters_by_name(net, ["running_"]) for net in (policy.q_net, policy.q_net_target)]
        self._mode_matters = bool(self.running_stats[0]) or any(isinstance(m, _DROPOUT) for m in policy.q_net.modules())
        # On a GPU the casts are cheap, and checking the copy would wait for the device.
        self._bf16_target = Bf16Copy(policy.q_net_target) if self._bf16 and self._device.type == "cpu" else None
        self.metrics = Metrics()
        # A user's network with its own `forward` is trained through that, as a scalar head that shares no work.
        self._network: Any = policy.q_net if has_stock_forward(policy.q_net) else None
        self.head: Head = getattr(self._network, "head", Head())
        self._heads: int = getattr(self._network, "heads", 1)
        # A function is compiled, and not the network, so that saved weights keep their names.
        mode = "reduce-overhead" if self._device.type == "cuda" and not threaded else None  # CUDA graphs
        self._loss = th.compile(self._eager_loss, mode=mode) if compiled else self._eager_loss
        self._outputs_are_reused = compiled and mode is not None

    @th.no_grad()
    def prepare(self, samples: Any, notes: Notes, rule: UpdateRule, rng: np.random.Generator) -> Batch:
        inputs, next_inputs = (
            self._inputs(obs, rule, rng) for obs in (samples.observations, samples.next_observations)
        )
        draws, next_draws, target_draws = (self._draw(len(samples.actions), rng) for _ in range(3))
        actions = self._per_head(samples.actions.long() - self._first_action)
        rewards = self._per_head(samples.rewards.flatten())
        target = self._policy.q_net_target if self._bf16_target is None else self._bf16_target.current()
        with self._autocast():
            target_next = self._outputs(target, next_inputs, target_draws)
            target_chooser = target_next
            if target_draws.fractions is not None and not rule.double:  # a lucky draw must not both choose and value
                target_chooser = self._outputs(target, next_inputs, Draws(target_draws.noise))
            target_now = self._outputs(target, inputs, target_draws) if rule.munchausen else None
        weights, illegal, next_illegal = (None if n is None else th.from_numpy(n).to(self._device) for n in notes)
        illegal, next_illegal = (None if mask is None else self._per_head(mask) for mask in (illegal, next_illegal))
        if target_now is not None:
            rewards = rewards + munchausen_bonus(
                only_legal(self.head.q_values(target_now), illegal), actions, **rule.munchausen
            )
        discounts = getattr(samples, "discounts", None)
        discounts = self._per_head(((1 - samples.dones) * (rule.gamma if discounts is None else discounts)).flatten())
        weights = None if weights is None else weights.expand(-1, self._heads).flatten()
        targets = rewards, discounts, target_next, target_chooser
        return Batch(inputs, next_inputs, draws, next_draws, actions, *targets, weights, next_illegal)

    def update(self, batch: Batch, rule: UpdateRule) -> tuple[Tensor, Tensor]:
        """Take one gradient step. Returns each sample's loss and TD error."""
        optimizer = self._policy.optimizer
        optimizer.zero_grad()
        if self._outputs_are_reused:
            th.compiler.cudagraph_mark_step_begin()
        loss, *rest = self._loss(batch, rule)
        (loss if self._heads == 1 else loss * self._heads).backward()  # each head gets its own loss's whole gradient
        clipped_step(optimizer, rule.max_grad_norm)
        flush_vanishing_moments(optimizer)
        statistics = (loss.detach(), *rest)
        loss, q_values, losses, errors = map(th.clone, statistics) if self._outputs_are_reused else statistics
        self.metrics.add(loss, q_values, errors)
        return losses, errors

    def priorities(self, batch: Batch, losses: Tensor, errors: Tensor) -> np.ndarray:
        priorities = self.head.priorities(losses, errors)
        if self._heads > 1 and batch.weights is not None:  # a head's error stays high where it does not learn
            learns = batch.weights.view(-1, self._heads) > 0
            priorities = (priorities.view_as(learns) * learns).sum(dim=1) / learns.sum(dim=1).clamp(min=1)
        return priorities.numpy(force=True)

    def sync_target(self, tau: float) -> None:
        online, target = self._policy.q_net, self._policy.q_net_target
        with th.no_grad():
            if tau == 1.0:
                th._foreach_copy_(list(target.parameters()), list(online.parameters()))
            else:
                th._foreach_lerp_(list(target.parameters()), list(online.parameters()), tau)
            for online_stat, target_stat in zip(*self.running_stats, strict=True):
                target_stat.copy_(online_stat)

    def _eager_loss(self, batch: Batch, rule: UpdateRule) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The loss, and for the log and the priorities the Q-values [B, A], losses [B] and TD errors [B]."""
        with self._autocast():  # one context, so that both online passes share their bf16 weights
            outputs = self._outputs(self._policy.q_net, batch.inputs, batch.draws)
            chooser = self._online_next(batch) if rule.double else batch.target_chooser
        target = self._target(batch, only_legal(self.head.q_values(chooser), batch.next_illegal), rule)
        taken = pick(outputs, batch.actions)
        fractions = None if batch.draws.fractions is None else self._per_head(batch.draws.fractions)
        losses, errors = self.head.loss(taken, target, fractions, rule.loss, rule.huber_delta)
        loss = (losses if batch.weights is None else losses * batch.weights).mean()
        return loss, self.head.q_values(outputs.detach()), losses.detach(), errors

    def _target(self, batch: Batch, chooser_q: Tensor, rule: UpdateRule) -> Target:
        target_next = self.head.for_backup(batch.target_next)
        if not rule.munchausen:
            return Target(batch.rewards, batch.discounts, greedy_backup(chooser_q, target_next))
        backup, entropy = soft_backup(chooser_q, target_next, rule.munchausen["tau"])
        return Target(th.addcmul(batch.rewards, batch.discounts, entropy), batch.discounts, backup)

    @th.no_grad()
    def _online_next(self, batch: Batch) -> Tensor:
        """Choosing the next action is acting: no dropout, and no trace in the batch statistics."""
        q_net = self._policy.q_net
        if not self._mode_matters:
            return self._outputs(q_net, batch.next_inputs, batch.next_draws)
        outputs = self._outputs(q_net.eval(), batch.next_inputs, batch.next_draws)
        q_net.train()
        return outputs

    def _inputs(self, obs: PyTorchObs, rule: UpdateRule, rng: np.random.Generator) -> PyTorchObs:
        inputs = obs if self._network is None else self._network.inputs(obs)
        # Shifts come after centring, which must see the background where it is.
        return random_shifts(inputs, self._image_keys, rule.augment["shift"], rng) if rule.augment else inputs

    def _per_head(self, rows: Tensor) -> Tensor:
        return rows if self._heads == 1 else rows.repeat_interleave(self._heads, dim=0)

    def _draw(self, rows: int, rng: np.random.Generator) -> Draws:
        return NO_DRAWS if self._network is None else self._network.draw(rows, rng)

    def _outputs(self, network: Any, inputs: PyTorchObs, draws: Draws) -> Tensor:
        return (network(inputs) if self._network is None else network.outputs(inputs, draws)).float()

    def _autocast(self) -> AbstractContextManager[Any]:
        return th.autocast(self._device.type, th.bfloat16) if self._bf16 else nullcontext()
