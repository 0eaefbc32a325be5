"""The Replay part, over each kind of buffer that a model may have."""

from operator import itemgetter
from typing import NamedTuple, NoReturn, Protocol

import numpy as np
import torch as th
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.type_aliases import ReplayBufferSamples
from stable_baselines3.common.vec_env import VecNormalize

from sb3_ndqn.devices import upload
from sb3_ndqn.overrides import is_stock
from sb3_ndqn.replay.buffer import MASK_NOTES, STOCK_ADD, CompressedReplayBuffer, mask_notes
from sb3_ndqn.replay.demonstrations import NO_CELL, demonstrated_rows, mixed
from sb3_ndqn.replay.rewards import RewardShaping
from sb3_ndqn.replay.rows import Rows, as_transition, map_rows
from sb3_ndqn.replay.samplers import Sampler
from sb3_ndqn.spaces.actions import Actions
from sb3_ndqn.spaces.observations import Observation
from sb3_ndqn.transition import Cells, Sample, Transition

_STOCK_METHODS = {name: getattr(CompressedReplayBuffer, name) for name in ("sample", "gather", "choose")}
_STOCK_SAMPLE = {"sample": CompressedReplayBuffer.sample}


class Returns(NamedTuple):
    """How stored rewards become a sample's: the model's attributes of the same names."""

    n_steps: int
    gamma: float
    reward_scale: float
    reward_clip: float | None


class Replay(Protocol):
    """All its state is in `buffer`, which is what SB3 and users know as `model.replay_buffer`."""

    @property
    def buffer(self) -> ReplayBuffer: ...

    @property
    def draws_alike(self) -> bool:
        """Whether one large draw can stand for several small ones with updates between them."""

    def add(self, transition: Transition) -> None: ...

    def end_episodes(self) -> None:
        """Note that the envs were reset, so that no return runs from the newest transition into the next."""

    def keep_masks(self) -> None:
        """Be ready for transitions with action masks, or raise."""

    def follow(self, returns: Returns, progress: float) -> None:
        """Take the present settings, for the draws that follow."""

    def draw(self, count: int, planar: bool = False) -> Sample:
        """Images are [B, C, H, W]. In memory their channels are interleaved for torch, unless `planar` is wanted."""

    def reprioritise(self, cells: Cells, errors: np.ndarray) -> None:
        """Tell the sampler of a sample's errors."""


def as_replay(buffer: ReplayBuffer, actions: Actions, normalizer: VecNormalize | None) -> Replay:
    if not isinstance(buffer, CompressedReplayBuffer):
        return ForeignReplay(buffer, actions, normalizer)
    own = (OwnReplay if is_stock(buffer, _STOCK_METHODS) else ResampledReplay)(buffer, actions, normalizer)
    if buffer.demonstrations is None or not buffer.demonstrations.size():
        return own
    return DemonstratedReplay(own, OwnReplay(buffer.demonstrations, actions, normalizer))


class OwnReplay:
    def __init__(self, buffer: CompressedReplayBuffer, actions: Actions, normalizer: VecNormalize | None) -> None:
        self.buffer = buffer
        self._actions, self._normalizer = actions, normalizer

    @property
    def draws_alike(self) -> bool:
        return type(self.buffer.sampler) is Sampler

    @property
    def is_plain(self) -> bool:
        """Whether a sample needs no more than the stored steps and the sampler's weights."""
        return self._normalizer is None and not self.buffer.has_notes

    @property
    def first_action(self) -> int:
        return self._actions.first

    def add(self, transition: Transition) -> None:
        buffer = self.buffer
        obs, taken, rewards, next_obs, dones, infos = transition[:6]
        add = buffer.add_unchecked if is_stock(buffer, STOCK_ADD) else buffer.add
        written = buffer.written
        add(obs, next_obs, self._actions.from_index(taken), rewards, dones, infos)
        if buffer.written == written:  # a user's `add` has left this step out, so the newest row is another's
            return
        if transition.bonuses is not None:
            buffer.annotate(bonuses=transition.bonuses)
        if transition.left_out is not None:
            buffer.annotate(left_out=transition.left_out)
        if transition.states is not None:
            buffer.annotate(states=transition.states)
        if transition.masks is not None and transition.next_masks is not None:
            buffer.annotate_masks(transition.masks, transition.next_masks, dones, transition.timeouts)
        if transition.errors is not None:
            newest = (buffer.pos - 1) % buffer.buffer_size * buffer.n_envs + np.arange(buffer.n_envs)
            self.reprioritise(Cells(newest, buffer.written), transition.errors)

    def add_rows(self, rows: Rows, left_out: np.ndarray | None) -> None:
        """Store many steps of every env, given as [step, env, ...]. A user's override of `add` gets each of them."""
        buffer = self.buffer
        if not is_stock(buffer, STOCK_ADD):
            for step in range(rows.size):
                transition = as_transition(map_rows(itemgetter(step), rows))
                self.add(transition._replace(left_out=None if left_out is None else left_out[step]))
            return
        room = buffer.buffer_size - buffer.pos
        for steps in [slice(None)] if rows.size <= room else [slice(room), slice(room, None)]:
            notes = {} if left_out is None else {"left_out": left_out[steps]}
            buffer.add_rows(map_rows(itemgetter(steps), rows), **notes)

    def end_episodes(self) -> None:
        self.buffer.end_episodes()

    def keep_masks(self) -> None:
        self.buffer.keep_notes(mask_notes(self._actions))
        self.buffer.require_masks()

    def follow(self, returns: Returns, progress: float) -> None:
        if self.buffer.masks.apply:
            self.buffer.require_masks()
        self.buffer.n_steps, self.buffer.gamma = returns.n_steps, returns.gamma
        self.buffer.shaping = RewardShaping(returns.reward_scale, returns.reward_clip)
        self.buffer.sampler.anneal(progress)

    def draw(self, count: int, planar: bool = False) -> Sample:
        return self.sample_at(self.buffer.choose(count), planar)

    def sample_at(self, cells: np.ndarray, planar: bool = False) -> Sample:
        buffer = self.buffer
        arrays = buffer.gather_arrays(*np.divmod(cells, buffer.n_envs), self._normalizer, planar)
        return self._sample(buffer.as_tensors(arrays), cells)

    def observations_at(self, rows: np.ndarray, envs: np.ndarray) -> tuple[Observation, Observation]:
        """Those before and after single steps."""
        return self.buffer.normalized(self.buffer.read(rows, rows, envs, planar=False), self._normalizer)

    def place_of(self, cells: np.ndarray) -> Cells | None:
        """None if the sampler has no use for their errors."""
        return None if type(self.buffer.sampler) is Sampler else Cells(cells, self.buffer.written)

    def reprioritise(self, cells: Cells, errors: np.ndarray) -> None:
        buffer = self.buffer
        # Cells overwritten since the draw hold other transitions. A diverged loss is reported where the loss is read.
        capacity = buffer.buffer_size * buffer.n_envs
        counts = ((cells.indices - cells.written) % capacity >= buffer.written - cells.written) & np.isfinite(errors)
        buffer.sampler.reprioritise(cells.indices[counts], errors[counts])

    def _sample(self, fields: ReplayBufferSamples, cells: np.ndarray) -> Sample:
        buffer, count = self.buffer, self._actions.count
        weights, notes = buffer.sampler.weights(cells), buffer.notes(cells)
        weights = None if weights is None else np.asarray(weights, np.float32)[:, None]
        if "left_out" in notes:
            weights = ~notes["left_out"] * (np.float32(1) if weights is None else weights)
        masks = (np.unpackbits(notes[name], 1, count).view(bool) if name in notes else None for name in MASK_NOTES)
        weighted, illegal, next_illegal = (
            None if each is None else upload(each, buffer.device) for each in (weights, *masks)
        )
        sample = _as_sample(fields, self._actions, buffer.gamma)
        return sample._replace(weights=weighted, illegal=illegal, next_illegal=next_illegal, cells=self.place_of(cells))


class ResampledReplay(OwnReplay):
    """For a user's override of `sample` or `gather`. Weights and masks are those of the cells that it gathered."""

    @property
    def draws_alike(self) -> bool:
        return super().draws_alike and is_stock(self.buffer, _STOCK_SAMPLE)

    def draw(self, count: int, planar: bool = False) -> Sample:
        with self.buffer.tracing() as gathered:
            fields = self.buffer.sample(count, env=self._normalizer)
        for cells in [*reversed(gathered), np.concatenate(gathered)] if gathered else ():
            if len(cells) == len(fields.actions):
                return self._sample(fields, cells)
        if gathered and (type(self.buffer.sampler) is not Sampler or self.buffer.notes(gathered[0])):
            raise ValueError(
                f"Your sample gathered {sum(map(len, gathered))} transitions and returned {len(fields.actions)}, so "
                "masks and priorities cannot be matched to them. Choose transitions in a sampler instead."
            )
        return _as_sample(fields, self._actions, self.buffer.gamma)


class DemonstratedReplay:
    """Fills a share of each batch from the demonstrations, or all of it while there is nothing else."""

    def __init__(self, own: OwnReplay, shown: OwnReplay) -> None:
        self.buffer, self.draws_alike = own.buffer, own.draws_alike
        self.add, self.end_episodes, self.keep_masks = own.add, own.end_episodes, own.keep_masks
        self._own, self._shown = own, shown

    def follow(self, returns: Returns, progress: float) -> None:
        self._own.follow(returns, progress)
        self._shown.follow(returns, progress)

    def draw(self, count: int, planar: bool = False) -> Sample:
        is_shown = demonstrated_rows(count) if self.buffer.size() else np.ones(count, bool)
        if not (wanted := int(is_shown.sum())):
            return self._own.draw(count, planar)
        shown = self._shown.sample_at(self.buffer.rng.integers(self._shown.buffer.size(), size=wanted), planar)
        if wanted == count:
            return shown._replace(demonstrated=upload(is_shown, self.buffer.device))
        return mixed(self._own.draw(count - wanted, planar), shown, is_shown)

    def reprioritise(self, cells: Cells, errors: np.ndarray) -> None:
        is_own = cells.indices != NO_CELL
        self._own.reprioritise(cells._replace(indices=cells.indices[is_own]), errors[is_own])


class ForeignReplay:
    """For a `replay_buffer_class` that is not ours, such as HER's. It keeps SB3's fields and no more."""

    draws_alike = False

    def __init__(self, buffer: ReplayBuffer, actions: Actions, normalizer: VecNormalize | None) -> None:
        self.buffer = buffer
        self._actions, self._normalizer = actions, normalizer
        self._gamma = 1.0

    def add(self, transition: Transition) -> None:
        obs, taken, rewards, next_obs, dones, infos = transition[:6]
        self.buffer.add(obs, next_obs, self._actions.from_index(taken), rewards, dones, infos)  # type: ignore[arg-type]

    def end_episodes(self) -> None:
        pass

    def keep_masks(self) -> None:
        refuse_foreign(type(self.buffer), "action masks")

    def follow(self, returns: Returns, progress: float) -> None:
        self._gamma = returns.gamma

    def draw(self, count: int, planar: bool = False) -> Sample:
        return _as_sample(self.buffer.sample(count, env=self._normalizer), self._actions, self._gamma)

    def reprioritise(self, cells: Cells, errors: np.ndarray) -> None:
        pass


def refuse_foreign(buffer_class: type, what: str) -> NoReturn:
    raise ValueError(f"{buffer_class.__name__} cannot apply {what}. Drop replay_buffer_class, or train without them.")


def _as_sample(fields: ReplayBufferSamples, actions: Actions, gamma: float) -> Sample:
    discounts = getattr(fields, "discounts", None)
    discounts = th.full_like(fields.dones, gamma, dtype=th.float32) if discounts is None else discounts
    taken = fields.actions.long() - actions.first
    return Sample(fields.observations, taken, fields.next_observations, fields.dones, fields.rewards, discounts)
