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
from sb3_ndqn.native.batches import draw
from sb3_ndqn.native.records import FusedBatch, FusedRule
from sb3_ndqn.networks.augment import draw_offsets
from sb3_ndqn.replay.replay import Replay
from sb3_ndqn.transition import Cells

_BYTES_DRAWN_TOGETHER = 2**21
# The Objective's options that the kernel or the replay applies. Any other must be off, and off by default.
_ALLOWED = {"double", "loss", "huber_delta", "munchausen", "conservative", "imitation"}
_ALLOWED |= {"gamma", "n_steps", "reward_scale", "reward_clip"}


def is_fusable(config: Config) -> bool:
    """Say whether the fused kernel computes the loss that the Objective would under these settings."""
    others = TargetOptions.model_fields.keys() - _ALLOWED
    are_off = all(not getattr(config, name) and getattr(config, name) == getattr(DEFAULT, name) for name in others)
    return are_off and config.loss in ("huber", "mse")


class FusedUpdates:
    """Makes jobs as `Updates` does, and hands `fallback` the batches that the kernels cannot take."""

    def __init__(self, config: Config, fallback: Updates, metrics: Metrics, clock: PhaseClock) -> None:
        self._fallback, self._metrics, self._clock = fallback, metrics, clock
        self._shift = config.augment["shift"] if config.augment else 0
        self._rule = FusedRule(
            double=config.double,
            huber_delta=0.0 if config.loss == "mse" else config.huber_delta,
            max_norm=config.max_grad_norm,
            conservative=config.conservative,
            imitation=config.imitation,
            margin=MARGIN,
            **config.munchausen or {},
        )

    def jobs(
        self, engine: native.NativeEngine, replay: Replay, count: int, size: int, rng: np.random.Generator
    ) -> Iterator[Job]:
        rows, rule = engine.online.rows, self._rule
        if (units := engine.online.value_units) is not None:
            rule = rule._replace(mean=float(units[0]), deviation=float(units[1]))
        batch_bytes = size * rows.width * (1 if rows.are_images else 4)
        together = max(_BYTES_DRAWN_TOGETHER // batch_bytes, 1) if replay.draws_alike and not self._shift else 1
        for done in range(0, count, together):
            merged = min(together, count - done)
            batch, cells, as_sample = draw(replay, size * merged, engine.online)
            if batch is not None:
                if self._shift:
                    obs, following = (rows.shifted(each, draw_offsets(size, self._shift, rng)) for each in batch[:2])
                    batch = batch._replace(obs=obs, next_obs=following)
                background = rows.background(batch.obs)
            self._clock.lap("sample")
            if batch is None:
                yield from self._fallback.jobs_for(self._fallback.torch, interleaved(as_sample()), merged, rng)
            else:
                updates = partial(engine.fused_updates, batch, rule, background, size)
                yield partial(self._step, updates, batch, merged, cells)

    def _step(self, updates: Callable[[], None], batch: FusedBatch, count: int, cells: Cells | None) -> Report | None:
        updates()
        self._metrics.add_totals(batch.totals.tolist(), count)
        return None if cells is None else Report(cells, batch.priorities)
