"""The fused step: a short cut for the commonest models, in which one kernel takes whole updates, loss included."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from sb3_ndqn.config.options import DEFAULT, Config, TargetOptions
from sb3_ndqn.learning.metrics import Metrics
from sb3_ndqn.learning.phases import PhaseClock
from sb3_ndqn.learning.runner import Job, Report
from sb3_ndqn.learning.targets import MARGIN
from sb3_ndqn.learning.updates import Updates, interleaved
from sb3_ndqn.native import engine as native
from sb3_ndqn.native.batches import FlatBatches, draw, draw_sequences
from sb3_ndqn.native.inputs import NO_BACKGROUND
from sb3_ndqn.native.records import FusedBatch, FusedRule
from sb3_ndqn.networks.augment import shifts_of
from sb3_ndqn.replay.replay import Replay
from sb3_ndqn.replay.sequences import SequenceReplay
from sb3_ndqn.transition import Cells

_BYTES_DRAWN_TOGETHER = 2**21
# The Objective's options that the kernel or the replay applies. Any other must be off, and off by default.
_ALLOWED = {"double", "loss", "huber_delta", "munchausen", "conservative", "imitation"}
_ALLOWED |= {"gamma", "n_steps", "reward_scale", "reward_clip"}


def is_fusable(config: Config, has_branches: bool = False) -> bool:
    """Say whether the fused kernel computes the loss that the Objective would under these settings."""
    if has_branches and (config.head["kind"] != "scalar" or config.munchausen or config.conservative):
        return False
    others = TargetOptions.model_fields.keys() - _ALLOWED
    are_off = all(not getattr(config, name) and getattr(config, name) == getattr(DEFAULT, name) for name in others)
    needs_third_pass = config.head["kind"] == "iqn" and not config.double
    return are_off and config.loss in ("huber", "mse") and not needs_third_pass


class FusedUpdates:
    """Makes jobs as `Updates` does, and hands `fallback` the batches that the kernels cannot take."""

    def __init__(self, config: Config, fallback: Updates, metrics: Metrics, clock: PhaseClock) -> None:
        self._fallback, self._metrics, self._clock = fallback, metrics, clock
        self._shifts = shifts_of(config.augment)
        self._flat = None if config.parallel else FlatBatches()  # `parallel` draws several batches ahead
        self._rule = FusedRule(
            double=config.double,
            huber_delta=0.0 if config.loss == "mse" else config.huber_delta,
            max_norm=config.max_grad_norm,
            weight_decay=config.weight_decay,
            conservative=config.conservative,
            imitation=config.imitation,
            margin=MARGIN,
            **config.munchausen or {},
        )

    def take_at_once(
        self, engine: native.NativeEngine, replay: Replay, count: int, size: int, rng: np.random.Generator
    ) -> int:
        """Draw and take updates without making jobs of them, while the replay is flat. Return how many are left."""
        if self._flat is None:
            return count
        online, rule = engine.online, self._rule_for(engine)
        most = self._most_together(engine, replay, size) if count > 1 else 1
        while count:
            merged = min(most, count)
            if (drawn := self._flat.draw(replay, size * merged, online)) is None:
                break
            batch, cells = drawn
            self._clock.lap("sample")
            draws = online.network.draw(size, rng) if online.takes_draws else ()
            engine.fused_updates(batch, rule, NO_BACKGROUND, size, draws)
            self._metrics.add_totals(batch.totals.tolist(), merged)
            if cells is not None:
                replay.reprioritise(cells, batch.priorities)
            self._clock.lap("update")
            count -= merged
        return count

    def jobs(
        self, engine: native.NativeEngine, replay: Replay, count: int, size: int, rng: np.random.Generator
    ) -> Iterator[Job]:
        rows, rule = engine.online.rows, self._rule_for(engine)
        if isinstance(replay, SequenceReplay):
            for _ in range(count):
                yield from self._recurrent_jobs(engine, replay, size, rule, rng)
            return
        together = self._most_together(engine, replay, size)
        for done in range(0, count, together):
            merged = min(together, count - done)
            batch, cells, as_sample = draw(replay, size * merged, engine.online)
            if batch is not None:
                if self._shifts:
                    obs, following = (rows.shifted(each, self._shifts.offsets(size, rng)) for each in batch[:2])
                    batch = batch._replace(obs=obs, next_obs=following)
                background = rows.background(batch.obs)
            self._clock.lap("sample")
            if batch is None:
                yield from self._fallback.jobs_for(self._fallback.torch, interleaved(as_sample()), merged, rng)
            else:
                draws = engine.online.network.draw(size, rng) if engine.online.takes_draws else ()
                updates = partial(engine.fused_updates, batch, rule, background, size, draws)
                yield partial(self._step, updates, batch, merged, cells)

    def _recurrent_jobs(
        self, engine: native.NativeEngine, replay: SequenceReplay, size: int, rule: FusedRule, rng: np.random.Generator
    ) -> list[Job]:
        (batch, cells, as_sample), sequences = draw_sequences(replay, size, engine.online)
        self._clock.lap("sample")
        if batch is None or (inputs := engine.inputs(sequences.observations, self._shifts, rng)) is None:
            return self._fallback.jobs_for(self._fallback.torch, as_sample(), 1, rng)
        draws = engine.online.network.draw(len(batch.actions), rng) if engine.online.takes_draws else ()
        update = partial(engine.recurrent_update, batch, rule, inputs.numpy(), sequences, draws)
        return [partial(self._step, update, batch, 1, cells)]

    def _most_together(self, engine: native.NativeEngine, replay: Replay, size: int) -> int:
        """Return how many updates may be drawn as one batch."""
        if not replay.draws_alike or self._shifts or engine.online.takes_draws:
            return 1
        rows = engine.online.rows
        return max(_BYTES_DRAWN_TOGETHER // (size * rows.width * (1 if rows.are_bytes else 4)), 1)

    def _rule_for(self, engine: native.NativeEngine) -> FusedRule:
        """Return the rule with the network's present units. It stays one object while they stay, as calls are bound."""
        units = [0.0, 1.0] if engine.online.value_units is None else engine.online.value_units.tolist()
        if units != [self._rule.mean, self._rule.deviation]:
            self._rule = self._rule._replace(mean=units[0], deviation=units[1])
        return self._rule

    def _step(self, updates: Callable[[], None], batch: FusedBatch, count: int, cells: Cells | None) -> Report | None:
        updates()
        self._metrics.add_totals(batch.totals.tolist(), count)
        return None if cells is None else Report(cells, batch.priorities)
