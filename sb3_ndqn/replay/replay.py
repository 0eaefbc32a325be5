"""The Replay part: what the rest of a run calls to store transitions and to draw samples."""

from typing import Any

import numpy as np
import torch as th
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.type_aliases import ReplayBufferSamples
from stable_baselines3.common.vec_env import VecNormalize
from torch import Tensor

from sb3_ndqn.config.options import Config
from sb3_ndqn.replay.buffer import CompressedReplayBuffer
from sb3_ndqn.replay.returns import RewardShaping
from sb3_ndqn.replay.samplers import Sampler
from sb3_ndqn.spaces.actions import Actions
from sb3_ndqn.transition import Cells, Sample, Transition

_ONE_IN = 4  # of every so many rows of a batch, one is a demonstration
_NO_CELL = -1


class Replay:
    """Uses any buffer, such as HER's, through SB3's interface. All state is the buffer's, so none can go stale."""

    def __init__(self, buffer: ReplayBuffer, config: Config, actions: Actions, normalizer: VecNormalize | None) -> None:
        self.buffer: Any = buffer
        self.config, self.actions, self.normalizer = config, actions, normalizer

    @property
    def has_data(self) -> bool:
        return self.buffer.size() > 0 or bool((shown := getattr(self.buffer, "demonstrations", None)) and shown.size())

    @property
    def draws_alike(self) -> bool:
        """Whether one large draw can stand for several small ones with updates between them."""
        return False

    def add(self, step: Transition) -> None:
        actions = self.actions.from_index(step.actions)
        self.buffer.add(step.obs, step.next_obs, actions, step.rewards, step.dones, list(step.infos))

    def end_episodes(self) -> None:
        """Note that the envs were reset, so that no return runs from the newest transition into the next."""

    def require_masks(self) -> None:
        """Raise unless the replay can give action masks with every sample."""
        raise ValueError(f"{type(self.buffer).__name__} cannot apply action masks. Drop replay_buffer_class.")

    def prepare(self, progress: float) -> None:
        """Get ready for a round of draws. `progress` is the share of the run that is done."""

    def draw(self, count: int, planar: bool = False) -> Sample:
        """Draw a batch. Images are [B, C, H, W], with their channels interleaved in memory unless `planar`."""
        return self._as_sample(self.buffer.sample(count, env=self.normalizer))

    def reprioritise(self, cells: Cells, errors: np.ndarray) -> None:
        """Tell the sampler of a sample's errors."""

    def _as_sample(self, fields: ReplayBufferSamples, **more: Any) -> Sample:
        dones, discounts = fields.dones, getattr(fields, "discounts", None)
        discounts = th.full_like(dones, self.config.gamma, dtype=th.float32) if discounts is None else discounts
        taken = fields.actions.long() - self.actions.first
        return Sample(fields.observations, taken, fields.next_observations, dones, fields.rewards, discounts, **more)


class OwnReplay(Replay):
    """Uses our own buffer, which also keeps masks, notes, priorities and demonstrations."""

    buffer: CompressedReplayBuffer

    def __init__(self, buffer: ReplayBuffer, config: Config, actions: Actions, normalizer: VecNormalize | None) -> None:
        super().__init__(buffer, config, actions, normalizer)
        self._returns = config.n_steps, config.gamma, RewardShaping(config.reward_scale, config.reward_clip)
        self.buffer.set_returns(*self._returns)

    @property
    def draws_alike(self) -> bool:
        return type(self.buffer.sampler) is Sampler and not self.buffer.overrides("sample")

    @property
    def is_plain(self) -> bool:
        """Whether a sample needs no more than the stored steps and the sampler's weights."""
        buffer = self.buffer
        return not (self.normalizer or buffer.notes or buffer.demonstrations or buffer.is_resampled)

    def add(self, step: Transition) -> None:
        buffer, written = self.buffer, self.buffer.written
        if not buffer.overrides("add"):
            buffer.store(step)
        else:
            super().add(step)
            if buffer.written == written:  # the user's `add` has left this step out, so the newest row is another's
                return
            buffer.annotate(step)
        if step.errors is not None:
            newest = buffer.newest_row * buffer.n_envs + np.arange(buffer.n_envs)
            OwnReplay.reprioritise(self, Cells(newest, buffer.written), step.errors)

    def add_many(self, steps: Transition) -> None:
        """Store consecutive steps of every env. A user's override of `add` gets them one by one."""
        while len(steps.dones):
            rows = 1 if self.buffer.overrides("add") else self.buffer.buffer_size - self.buffer.pos
            self.add(steps.take(slice(rows * self.buffer.n_envs)))
            steps = steps.take(slice(rows * self.buffer.n_envs, None))

    def end_episodes(self) -> None:
        self.buffer.end_episodes()

    def require_masks(self) -> None:
        self.buffer.require_masks()

    def prepare(self, progress: float) -> None:
        self.buffer.set_returns(*self._returns)  # another model may share the buffer
        if self.buffer.masks.apply:
            self.buffer.require_masks()
        self.buffer.sampler.anneal(progress)

    def draw(self, count: int, planar: bool = False) -> Sample:
        """Demonstrations fill a share of each batch, or all of it while there is nothing else."""
        buffer, shown = self.buffer, self.buffer.demonstrations
        if shown is None or not shown.size() or (buffer.size() and count < _ONE_IN):
            return self._draw_own(count, planar)
        # They are spread evenly, so that each part of a large draw has its share.
        is_shown = np.arange(count) % _ONE_IN == _ONE_IN - 1 if buffer.size() else np.ones(count, bool)
        cells = buffer.rng.integers(shown.size(), size=is_shown.sum())
        sample = self.sample_at(cells, planar, shown)._replace(demonstrated=buffer.to_device(is_shown))
        return sample if is_shown.all() else _mixed(self._draw_own(count - len(cells), planar), sample, is_shown)

    def sample_at(self, cells: np.ndarray, planar: bool = False, part: CompressedReplayBuffer | None = None) -> Sample:
        """Return the sample of these cells of the buffer, or of its `part` that holds the demonstrations."""
        buffer = part or self.buffer
        return self._with_notes(buffer.gather(*np.divmod(cells, buffer.n_envs), self.normalizer, planar), cells, buffer)

    def place_of(self, cells: np.ndarray) -> Cells | None:
        """Return None if the sampler has no use for the cells' errors."""
        return None if type(self.buffer.sampler) is Sampler else Cells(cells, self.buffer.written)

    def reprioritise(self, cells: Cells, errors: np.ndarray) -> None:
        buffer, indices = self.buffer, cells.indices
        capacity = buffer.buffer_size * buffer.n_envs
        is_overwritten = (indices - cells.written) % capacity < buffer.written - cells.written
        counts = (indices != _NO_CELL) & ~is_overwritten & np.isfinite(errors)  # divergence is reported with the loss
        buffer.sampler.reprioritise(indices[counts], errors[counts])

    def _draw_own(self, count: int, planar: bool) -> Sample:
        buffer = self.buffer
        if not buffer.is_resampled:
            return self.sample_at(buffer.choose(count), planar)
        # Under a user's override, the weights and masks are those of the cells that it gathered.
        gathered = buffer.gathered = list[np.ndarray]()
        try:
            fields = buffer.sample(count, env=self.normalizer)
        finally:
            buffer.gathered = None
        for cells in [*reversed(gathered), np.concatenate(gathered)] if gathered else ():
            if len(cells) == len(fields.actions):
                return self._with_notes(fields, cells, buffer)
        if gathered and (type(buffer.sampler) is not Sampler or buffer.notes.keys() & {"illegal", "left_out"}):
            raise ValueError(
                f"Your sample gathered {sum(map(len, gathered))} transitions and returned {len(fields.actions)}, so "
                "masks and priorities cannot be matched to them. Choose transitions in a sampler instead."
            )
        return self._as_sample(fields)

    def _with_notes(self, fields: ReplayBufferSamples, cells: np.ndarray, buffer: CompressedReplayBuffer) -> Sample:
        notes, table, (rows, envs) = dict[str, Any](), buffer.table, np.divmod(cells, buffer.n_envs)
        if (weights := buffer.sampler.weights(cells)) is not None:
            notes["weights"] = np.asarray(weights, np.float32)[:, None]
        if "left_out" in buffer.notes:
            notes["weights"] = ~table.at("left_out", rows, envs) * notes.get("weights", np.float32(1))
        if "illegal" in buffer.notes:
            for name, its_rows in {"illegal": rows, "next_illegal": buffer.windows(rows, envs).last_rows}.items():
                notes[name] = np.unpackbits(table.at(name, its_rows, envs), 1, self.actions.count).view(bool)
        place = self.place_of(cells) if buffer is self.buffer else None
        return self._as_sample(fields, cells=place, **buffer.to_device(notes))


def _mixed(own: Sample, shown: Any, is_shown: np.ndarray) -> Sample:
    """Return a sample with the rows of `shown` where the flags are set, and those of `own` between them."""
    if own.weights is not None:
        shown = shown._replace(weights=own.weights.new_ones(len(shown.actions), own.weights.shape[1]))
    if own.cells is not None:
        shown = shown._replace(cells=Cells(np.full(len(is_shown), _NO_CELL), own.cells.written))
        shown.cells.indices[~is_shown] = own.cells.indices
    names = Sample._fields[: Sample._fields.index("cells")]
    merged = {name: _merged(getattr(own, name), getattr(shown, name), shown.demonstrated) for name in names}
    return shown._replace(**merged)


def _merged(own: Any, shown: Any, flags: Tensor) -> Any:
    """Merge one field of two samples. Where only one has masks, the other's actions are all legal."""
    if isinstance(own, dict):
        return {key: _merged(own[key], shown[key], flags) for key in own}
    if (like := shown if own is None else own) is None:
        return None
    rows = like.new_zeros(len(flags), *like.shape[1:])
    rows[~flags] = 0 if own is None else own
    rows[flags] = 0 if shown is None else shown
    return rows
