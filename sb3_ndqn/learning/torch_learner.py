"""Updates computed by torch: the reference, which takes every option and device."""

import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from itertools import repeat
from types import FunctionType, MethodType
from typing import Any, NamedTuple

import numpy as np
import torch as th
from gymnasium.spaces import flatdim
from stable_baselines3.common.type_aliases import PyTorchObs
from stable_baselines3.common.utils import get_parameters_by_name
from stable_baselines3.dqn.policies import DQNPolicy
from torch import Tensor, nn

from sb3_ndqn.aliases import StateDict
from sb3_ndqn.devices import download
from sb3_ndqn.learning.acting_network import ActingNetwork
from sb3_ndqn.learning.allocator import keep_freed_memory
from sb3_ndqn.learning.augment import random_shifts
from sb3_ndqn.learning.learner import Report, Update, UpdateRule
from sb3_ndqn.learning.metrics import Metrics
from sb3_ndqn.learning.objective import Lesson
from sb3_ndqn.learning.optimizer import clipped_step, flush_vanishing_moments
from sb3_ndqn.learning.phases import PhaseClock
from sb3_ndqn.learning.precision import Bf16Copy, uses_bf16
from sb3_ndqn.networks import torch_private
from sb3_ndqn.networks.network import Draws, as_network
from sb3_ndqn.networks.watch import LayerWatch
from sb3_ndqn.replay.replay import Replay
from sb3_ndqn.spaces.observations import Observation, image_keys
from sb3_ndqn.transition import Cells, Sample, Sequences

_ROWS_PREPARED_TOGETHER = 1024
_SMALL_OBSERVATION = 256  # numbers


class TorchSettings(NamedTuple):
    precision: str
    compile: bool
    parallel: bool
    downscale: int
    reason: str  # for not using the compiled kernels


class Batch(NamedTuple):
    """All that an update needs and that does not depend on the online weights, its random numbers included."""

    inputs: PyTorchObs
    next_inputs: PyTorchObs
    draws: Draws
    next_draws: Draws
    target_chooser: Tensor  # the outputs that choose the next action, unless `double`
    lesson: Lesson
    sequences: Sequences | None = None


class TorchLearner:
    def __init__(self, policy: DQNPolicy, settings: TorchSettings, metrics: Metrics, clock: PhaseClock) -> None:
        keep_freed_memory()
        self._reason = settings.reason
        self._policy, self._metrics, self._clock = policy, metrics, clock
        self.acting = ActingNetwork(policy, settings.downscale)
        self._device, online = policy.device, policy.q_net
        self._image_keys = image_keys(policy.observation_space)
        self._bf16 = uses_bf16(settings.precision, self._device, online)
        self._read_layers()
        # Small batches cost mostly overhead, so a rollout's are prepared as one. Noise is drawn once per batch.
        self._merges = flatdim(policy.observation_space) <= _SMALL_OBSERVATION and not getattr(online, "noise_width", 0)
        # A function is compiled, and not the network, so that saved weights keep their names.
        mode = "reduce-overhead" if self._device.type == "cuda" and not settings.parallel else None  # CUDA graphs
        self._loss = th.compile(_with_own_code(self._eager_loss), mode=mode) if settings.compile else self._eager_loss
        self._should_compile = settings.compile
        self._outputs_are_reused = settings.compile and mode is not None

    def _read_layers(self) -> None:
        policy = self._policy
        self._layers = LayerWatch(policy)
        # On a GPU the casts are cheap, and checking the copy would wait for the device.
        self._bf16_target = Bf16Copy(policy.q_net_target) if self._bf16 and self._device.type == "cpu" else None
        online, target = policy.q_net.state_dict(), policy.q_net_target.state_dict()
        names = [name for name in online if "running_" in name]
        self._running_stats = [(online[name], target[name]) for name in names if name in target]
        has_dropout = any(isinstance(module, torch_private.DROPOUT) for module in policy.q_net.modules())
        self._mode_matters = bool(names) or has_dropout

    def _follow_layers(self) -> None:
        """Users swap layers in, such as a pretrained encoder, after the model is built."""
        if self._layers.sees_change():
            was_training = self._policy.training
            self._policy.q_net_target.eval()
            self._policy.set_training_mode(False)
            self._policy.set_training_mode(was_training)
            self._read_layers()

    def why_torch(self, rule: UpdateRule) -> str:
        return self._reason

    def updates(
        self, replay: Replay, count: int, batch_size: int, rule: UpdateRule, rng: np.random.Generator
    ) -> Iterator[Update]:
        together = max(_ROWS_PREPARED_TOGETHER // batch_size, 1) if self._merges and replay.draws_alike else 1
        for done in range(0, count, together):
            merged = min(together, count - done)
            sample = replay.draw(batch_size * merged)
            self._clock.lap("sample")
            yield from self.updates_for(sample, merged, rule, rng)

    def updates_for(self, sample: Sample, count: int, rule: UpdateRule, rng: np.random.Generator) -> list[Update]:
        """One for each of `count` equal parts of the sample."""
        batch = self.prepare(sample, rule, rng)
        batches = _split(batch, count) if count > 1 else [batch]
        self._clock.lap("update")
        return [partial(self._step, part, rule, sample.cells) for part in batches]

    @th.no_grad()
    def prepare(self, sample: Sample, rule: UpdateRule, rng: np.random.Generator) -> Batch:
        """The first half of an update: the inputs, the random numbers and the target network's passes."""
        self._follow_layers()
        online, objective = as_network(self._policy.q_net), rule.objective
        target = self._policy.q_net_target if self._bf16_target is None else self._bf16_target.current()
        inputs, next_inputs = (self._inputs(obs, rule, rng) for obs in (sample.observations, sample.next_observations))
        draws, next_draws, target_draws = (online.draw(len(sample.actions), rng) for _ in range(3))
        with self._autocast():
            chooser = target_next = _outputs(target, next_inputs, target_draws)
            if target_draws.fractions is not None and not objective.double:  # a lucky draw must not choose and value
                chooser = _outputs(target, next_inputs, Draws(target_draws.noise))
            target_now = _outputs(target, inputs, target_draws) if objective.munchausen else None
        lesson = objective.lesson(sample, target_next, target_now, draws.fractions)
        return Batch(inputs, next_inputs, draws, next_draws, chooser, lesson)

    def update(self, batch: Batch, rule: UpdateRule) -> Tensor:
        """The second half: one gradient step. Returns each row's priority."""
        optimizer, heads = self._policy.optimizer, rule.objective.heads
        optimizer.zero_grad()
        if self._outputs_are_reused:
            th.compiler.cudagraph_mark_step_begin()
        loss, *rest = self._loss(batch, rule)
        (loss if heads == 1 else loss * heads).backward()  # each head gets its own loss's whole gradient
        clipped_step(optimizer, rule.max_grad_norm)
        flush_vanishing_moments(optimizer)
        results = (loss.detach(), *rest)
        loss, q_values, errors, priorities = map(th.clone, results) if self._outputs_are_reused else results
        self._metrics.add(loss, q_values, errors)
        return priorities

    def _eager_loss(self, batch: Batch, rule: UpdateRule) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The loss, and each row's Q-values, TD error and priority."""
        objective = rule.objective
        if self._should_compile and not th.compiler.is_compiling():
            warnings.warn(
                "compile=True has no effect, as torch is running the update uncompiled. It does so once it has "
                "compiled it for too many shapes or settings. Set TORCH_LOGS=recompiles to see what changes.",
                stacklevel=1,
            )
        with self._autocast():  # one context, so that both online passes share their bf16 weights
            outputs, chooser = self._online_passes(batch, objective.double)
        losses, errors, priorities = objective.loss(batch.lesson, outputs, chooser)
        return losses.mean(), objective.head.q_values(outputs.detach()), errors, priorities

    def _online_passes(self, batch: Batch, double: bool) -> tuple[Tensor, Tensor]:
        """The outputs that learn, and those that choose the next actions."""
        outputs = _outputs(self._policy.q_net, batch.inputs, batch.draws)
        return outputs, self._online_next(batch) if double else batch.target_chooser

    @th.no_grad()
    def sync_target(self, tau: float) -> None:
        self._follow_layers()
        online, target = (tuple(network.parameters()) for network in (self._policy.q_net, self._policy.q_net_target))
        if tau == 1.0:
            torch_private.copy_each(target, online)
        else:
            torch_private.lerp_each(target, online, tau)
        for online_stat, target_stat in self._running_stats:
            target_stat.copy_(online_stat)

    def publish(self) -> None:
        self.acting.freeze()

    def unpublish(self) -> None:
        self.acting.follow()

    def acting_values(self, obs: Observation, rng: np.random.Generator) -> np.ndarray:
        return self.acting.values(obs, rng)

    def quick_values(self, network: nn.Module, obs: Observation) -> None:
        return None

    def state_dict(self) -> StateDict:
        return self.acting.state_dict()

    def load_state_dict(self, state: StateDict) -> None:
        self.acting.load_state_dict(state)

    def _step(self, batch: Batch, rule: UpdateRule, cells: Cells | None) -> Report | None:
        priorities = self.update(batch, rule)
        if cells is None:
            return None
        return Report(cells, download(rule.objective.per_sample(priorities, batch.lesson.weights)))

    @th.no_grad()
    def _online_next(self, batch: Batch) -> Tensor:
        """Choosing the next action is acting: no dropout, and no trace in the batch statistics."""
        q_net = self._policy.q_net
        if not self._mode_matters:
            return _outputs(q_net, batch.next_inputs, batch.next_draws)
        outputs = _outputs(q_net.eval(), batch.next_inputs, batch.next_draws)
        q_net.train()
        return outputs

    def _inputs(self, obs: PyTorchObs, rule: UpdateRule, rng: np.random.Generator) -> PyTorchObs:
        inputs = as_network(self._policy.q_net).inputs(obs)
        # Shifts come after centring, which must see the background where it is.
        return random_shifts(inputs, self._image_keys, rule.augment["shift"], rng) if rule.augment else inputs

    def _autocast(self) -> AbstractContextManager[object]:
        return th.autocast(self._device.type, th.bfloat16) if self._bf16 else nullcontext()


def running_stats(policy: DQNPolicy) -> list[list[Tensor]]:
    """The batch statistics of the online network, and those of the target."""
    return [get_parameters_by_name(network, ["running_"]) for network in (policy.q_net, policy.q_net_target)]


def _with_own_code(method: Any) -> Any:
    """torch compiles one code object 8 times at most, so models that shared it would use up each other's turns."""
    function = method.__func__
    copy = FunctionType(function.__code__.replace(), function.__globals__, closure=function.__closure__)
    return MethodType(copy, method.__self__)


def _outputs(network: nn.Module, inputs: PyTorchObs, draws: Draws) -> Tensor:
    return as_network(network).outputs(inputs, draws).float()


def _split(rows: Any, count: int) -> Any:
    """`count` equal parts of a tensor, or of each tensor in nested dicts and named tuples."""
    if rows is None:
        return repeat(None, count)
    if isinstance(rows, Tensor):
        return rows.chunk(count)
    parts = zip(*(_split(field, count) for field in (rows.values() if isinstance(rows, dict) else rows)), strict=True)
    return [dict(zip(rows, part, strict=True)) if isinstance(rows, dict) else rows._make(part) for part in parts]
