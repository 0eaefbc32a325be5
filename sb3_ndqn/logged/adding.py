"""Putting a log into the replay: all of it, or nothing."""

import warnings
from collections.abc import Iterator
from copy import copy

import numpy as np
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.vec_env import VecNormalize

from sb3_ndqn.acting.guides import Bootstrap, Guide
from sb3_ndqn.logged.formats import LogSource, open_log
from sb3_ndqn.logged.log import Log
from sb3_ndqn.logged.normalizing import Normalizing
from sb3_ndqn.logged.rows import RowReader
from sb3_ndqn.logged.strips import side_by_side
from sb3_ndqn.replay.buffer import CompressedReplayBuffer
from sb3_ndqn.replay.replay import OwnReplay
from sb3_ndqn.replay.rows import Rows, as_transition, map_rows
from sb3_ndqn.spaces.actions import Actions
from sb3_ndqn.spaces.layout import Layout
from sb3_ndqn.spaces.masks import Masks
from sb3_ndqn.spaces.observations import from_keys


class LogAdder:
    def __init__(
        self,
        buffer: ReplayBuffer | None,
        actions: Actions,
        masks: Masks,
        guides: list[Guide],
        normalizer: VecNormalize | None,
        layout: Layout | None,
    ) -> None:
        if not isinstance(buffer, CompressedReplayBuffer):
            raise ValueError(
                f"add_data cannot tell {type(buffer).__name__} where a log's episodes break off. Drop "
                "replay_buffer_class, or fill model.replay_buffer yourself with its `add`."
            )
        self._buffer, self._actions, self._masks, self._guides = buffer, actions, masks, guides
        self._reader = RowReader(buffer.observation_space, actions, masks, layout)
        self._normalizing = None if normalizer is None else Normalizing(normalizer, buffer.observation_space)

    def add(self, source: LogSource, demonstrations: bool) -> int:
        """Reads the log twice, to check it and to store it. Returns the number of its transitions."""
        with open_log(source, self._actions.space) as log:
            if len(log) == 0:
                raise ValueError("The log has no rows.")
            if not demonstrations:
                self._require_room(len(log))
            has_masks = {rows.masks is not None for rows in self._reader.read(log)} == {True}
            self._check_masks(log, has_masks)
            if has_masks and not self._masks.apply:
                self._masks.expect("info")  # the env's are in its infos, which only a reset would show
            if demonstrations:
                self._store(log, self._buffer.for_demonstrations(), has_masks, bootstrap=None)
            else:
                self._warn_of_overwriting(len(log))
                # A bonus is for what the agent itself finds new, so the other guides do not see the log.
                bootstrap = next((copy(guide) for guide in self._guides if isinstance(guide, Bootstrap)), None)
                self._store(log, self._buffer, has_masks, bootstrap)
            return len(log)

    def _check_masks(self, log: Log, has_masks: bool) -> None:
        if has_masks:
            self._buffer.require_masks()
        elif log.unread_masks is not None:
            raise ValueError(
                f"The log has action masks in {log.unread_masks}, and they would be passed over. Give add_data a dict "
                "or an .npz with the keys action_masks, from before each step, and next_action_masks, from after it."
            )
        elif self._masks.apply and not self._buffer.assume_legal:
            raise ValueError(
                "The model uses action masks and the log has none, so it would learn from illegal actions. Add "
                "action_masks and next_action_masks to the log: all true, if every action was legal."
            )

    def _require_room(self, rows: int) -> None:
        n_envs = self._buffer.n_envs
        if rows > (capacity := self._buffer.buffer_size * n_envs):
            raise ValueError(
                f"The log has {rows:,} rows and the replay holds {capacity:,}, so from row {capacity} on it would "
                f"overwrite itself. Build the model with buffer_size={rows + -rows % n_envs:_} or more."
            )

    def _warn_of_overwriting(self, rows: int) -> None:
        buffer = self._buffer
        if (lost := rows - (buffer.buffer_size - buffer.size()) * buffer.n_envs) > 0:
            warnings.warn(
                f"The log overwrites the replay's oldest {lost:,} transitions. To keep them, raise buffer_size.",
                stacklevel=4,
            )

    def _store(self, log: Log, buffer: CompressedReplayBuffer, has_masks: bool, bootstrap: Bootstrap | None) -> None:
        replay = OwnReplay(buffer, self._actions, None)
        if has_masks:
            replay.keep_masks()
        replay.end_episodes()
        try:
            for block in side_by_side(self._read(log), buffer.n_envs, self._reader.piece_rows):
                replay.add_rows(block, None if bootstrap is None else _left_out(block, bootstrap, buffer.rng))
                if buffer.n_envs > 1:
                    replay.end_episodes()
        finally:
            replay.end_episodes()

    def _read(self, log: Log) -> Iterator[Rows]:
        for rows in self._reader.read(log):
            if self._normalizing is not None:
                self._normalizing.update(rows)
            if self._masks.in_info and rows.masks is not None:
                self._masks.remember(from_keys(rows.obs), rows.masks)
            yield rows


def _left_out(block: Rows, bootstrap: Bootstrap, rng: np.random.Generator) -> np.ndarray | None:
    """Which heads of an ensemble skip each transition, as [step, env, head]. None if all heads learn from all."""
    cells = map_rows(lambda array: array.reshape(-1, *array.shape[2:]), block)
    bootstrap.restart(cells.size, rng)
    left_out = bootstrap.observe(as_transition(cells), rng).left_out
    return None if left_out is None else left_out.reshape(*block.dones.shape, -1)
