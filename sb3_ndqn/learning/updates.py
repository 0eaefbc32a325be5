"""Updates by any Objective on any Engine."""

import warnings
from collections.abc import Callable, Iterator
from functools import partial
from itertools import repeat
from types import FunctionType, MethodType
from typing import Any, NamedTuple

import numpy as np
import torch as th
from gymnasium.spaces import flatdim
from stable_baselines3.dqn.policies import DQNPolicy
from torch import Tensor, nn

from sb3_ndqn.config.options import Config
from sb3_ndqn.devices import download
from sb3_ndqn.learning.engine import Engine, TorchEngine, uses_bf16
from sb3_ndqn.learning.metrics import Metrics
from sb3_ndqn.learning.objective import Lesson, Losses, Objective, Passes
from sb3_ndqn.learning.phases import PhaseClock
from sb3_ndqn.learning.runner import Job, Report
from sb3_ndqn.learning.targets import mean_of_learning_heads
from sb3_ndqn.networks.augment import shifts_of
from sb3_ndqn.networks.network import Draws, as_network
from sb3_ndqn.networks.q_network import depends_on_mode
from sb3_ndqn.replay.replay import Replay
from sb3_ndqn.spaces.images import channels_last
from sb3_ndqn.transition import Sample, Sequences

_ROWS_PREPARED_TOGETHER = 1024
_SMALL_OBSERVATION = 256  # numbers


class Inputs(NamedTuple):
    """A sample's observations, as an Engine takes them. For a recurrent network, `now` has those of the sequences."""

    now: Any
    after: Any
    sequences: Sequences | None = None


class Updates:
    """Draws batches and makes a job of each. Drawing never touches the online weights, and a job never the replay."""

    def __init__(self, policy: DQNPolicy, config: Config, metrics: Metrics, clock: PhaseClock) -> None:
        self.torch = TorchEngine(policy)
        self._policy, self._metrics, self._clock = policy, metrics, clock
        self._bf16 = uses_bf16(config.precision, policy.device, policy.q_net)
        self._device_type = policy.device.type
        # Small batches cost mostly overhead, so a rollout's are prepared as one. Noise is drawn once per batch.
        is_small = flatdim(policy.observation_space) <= _SMALL_OBSERVATION
        self._merges = is_small and not getattr(policy.q_net, "noise_width", 0)
        self._has_graphs = config.compile and policy.device.type == "cuda" and not config.parallel
        self._losses: Callable[..., Losses] = self._eager_losses
        if config.compile:  # a function is compiled, and not the network, so that saved weights keep their names
            mode = "reduce-overhead" if self._has_graphs else None
            self._losses = th.compile(_with_own_code(self._eager_losses), mode=mode)
        self._should_compile = config.compile
        self.configure(config)

    def configure(self, config: Config) -> None:
        """Follow these settings, and the online network's present layers, from the next batch on."""
        self.objective = Objective(config, as_network(self._policy.q_net))
        self._config = config
        self._shifts = shifts_of(config.augment)
        self._depends_on_mode = depends_on_mode(self._policy.q_net)

    def jobs(self, engine: Engine, replay: Replay, count: int, size: int, rng: np.random.Generator) -> Iterator[Job]:
        """Yield the jobs of `count` updates of `size` rows each."""
        together = max(_ROWS_PREPARED_TOGETHER // size, 1) if self._merges and replay.draws_alike else 1
        for done in range(0, count, together):
            merged = min(together, count - done)
            sample = replay.draw(size * merged, planar=engine is not self.torch)
            self._clock.lap("sample")
            yield from self.jobs_for(engine, sample, merged, rng)

    def jobs_for(self, engine: Engine, sample: Sample, count: int, rng: np.random.Generator) -> list[Job]:
        """Return a job for each of `count` equal parts of the sample."""
        with th.no_grad():
            if (inputs := self._inputs(engine, sample, rng)) is None:
                return self.jobs_for(self.torch, interleaved(sample), count, rng)
            lesson = self.objective.lesson(sample, self._passes(engine, self._policy.q_net_target, inputs), rng)
        parts = zip(_split(inputs, count), _split(lesson, count), strict=True) if count > 1 else [(inputs, lesson)]
        self._clock.lap("update")
        return [partial(self._step, engine, self.objective, self._config, *part) for part in parts]

    def _step(
        self, engine: Engine, objective: Objective, config: Config, inputs: Inputs, lesson: Lesson
    ) -> Report | None:
        if self._has_graphs:
            th.compiler.cudagraph_mark_step_begin()
        losses, heads = self._losses(engine, objective, inputs, lesson), objective.heads
        engine.backward(losses.mean if heads == 1 else losses.mean * heads)  # each head gets its loss's whole gradient
        engine.step(config.max_grad_norm, config.weight_decay)
        if self._has_graphs:  # whose next run overwrites their outputs
            losses = Losses._make(map(th.clone, losses))
        self._metrics.add(losses.mean.detach(), losses.best_values, losses.errors)
        if lesson.sample.cells is None:
            return None
        return Report(lesson.sample.cells, download(mean_of_learning_heads(losses.priorities, lesson.weights, heads)))

    def _eager_losses(self, engine: Engine, objective: Objective, inputs: Inputs, lesson: Lesson) -> Losses:
        if self._should_compile and not th.compiler.is_compiling():
            warnings.warn(
                "compile=True has no effect, as torch is running the update uncompiled. It does so once it has "
                "compiled it for too many shapes or settings. Set TORCH_LOGS=recompiles to see what changes.",
                stacklevel=1,
            )
        return objective.losses(lesson, self._passes(engine, self._policy.q_net, inputs))

    def _inputs(self, engine: Engine, sample: Sample, rng: np.random.Generator) -> Inputs | None:
        if sample.sequences is not None:
            now = engine.inputs(sample.sequences.observations, self._shifts, rng)
            return None if now is None else Inputs(now, None, sample.sequences)
        if (now := engine.inputs(sample.observations, self._shifts, rng)) is None:
            return None
        after = engine.inputs(sample.next_observations, self._shifts, rng)
        return None if after is None else Inputs(now, after)

    def _passes(self, engine: Engine, network: nn.Module, inputs: Inputs) -> Passes:
        forward: Callable[..., Tensor] = partial(engine.forward, network)
        now, after = inputs.now, inputs.after
        if (sequences := inputs.sequences) is not None:  # one pass over them serves both ends of every transition
            features = self._computed(engine.remembering, network, now, sequences)
            forward = partial(engine.from_features, network)
            now, after = features.index_select(0, sequences.now), features.detach()[sequences.after]

        def choosing(draws: Draws) -> Tensor:
            """Run as in acting: without gradients or dropout, and without a trace in batch statistics."""
            switches = self._depends_on_mode and network.training
            if switches:
                network.eval()
            with th.no_grad():
                outputs = self._computed(forward, after, draws)
            if switches:
                network.train()
            return outputs

        return Passes(partial(self._computed, forward, now), choosing)

    def _computed(self, function: Callable[..., Tensor], *arguments: object) -> Tensor:
        """Call a pass in the chosen precision, and return its result in fp32."""
        if not self._bf16:
            return function(*arguments).float()
        with th.autocast(self._device_type, th.bfloat16):
            return function(*arguments).float()


def interleaved(sample: Sample) -> Sample:
    """Put the images of a sample that was drawn for the kernels into the layout that torch is fastest on."""
    obs, next_obs = (
        th.from_numpy(channels_last(each.numpy())) if isinstance(each, Tensor) and each.ndim == 4 else each
        for each in (sample.observations, sample.next_observations)
    )
    return sample._replace(observations=obs, next_observations=next_obs)


def _with_own_code(method: Any) -> Any:
    """Copy a method's code. torch compiles one code object 8 times at most, and models would use up those turns."""
    function = method.__func__
    copy = FunctionType(function.__code__.replace(), function.__globals__, closure=function.__closure__)
    return MethodType(copy, method.__self__)


def _split(rows: Any, count: int) -> Any:
    """Return `count` equal parts of a tensor, or of each tensor in nested dicts and named tuples."""
    if rows is None:
        return repeat(None, count)
    if isinstance(rows, Tensor):
        return rows.chunk(count)
    parts = zip(*(_split(field, count) for field in (rows.values() if isinstance(rows, dict) else rows)), strict=True)
    return [dict(zip(rows, part, strict=True)) if isinstance(rows, dict) else rows._make(part) for part in parts]
