"""Putting a log into the replay: all of it, or nothing."""

import warnings
from collections.abc import Iterable, Iterator
from contextlib import ExitStack

import numpy as np
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.vec_env import VecNormalize

from sb3_ndqn.acting.guides import Bootstrap, Guide
from sb3_ndqn.logged.formats import LogSource, open_log
from sb3_ndqn.logged.reader import LogReader
from sb3_ndqn.replay.replay import OwnReplay, Replay
from sb3_ndqn.spaces.layout import Layout
from sb3_ndqn.spaces.masks import Masks
from sb3_ndqn.spaces.observations import by_key
from sb3_ndqn.transition import Transition, joined

_SHORTEST_STRIP = 32  # a return stops at a strip's end, and a frame stack is stored whole at its start


def add_log(source: LogSource, replay: Replay, guides: list[Guide], layout: Layout | None, demonstrations: bool) -> int:
    """Read the log twice, to check it and to store it. Return the number of its transitions."""
    if not isinstance(replay, OwnReplay):
        raise ValueError(
            f"add_data cannot tell {type(replay.buffer).__name__} where a log's episodes break off. Drop "
            "replay_buffer_class, or fill model.replay_buffer yourself with its `add`."
        )
    buffer, masks, normalizer = replay.buffer, replay.buffer.masks, replay.normalizer
    if normalizer is not None and normalizer.norm_obs and normalizer.observation_space != buffer.observation_space:
        raise ValueError(
            "add_data cannot normalise a log's observations, as a wrapper outside VecNormalize reshapes them. "
            "Make VecNormalize the outermost wrapper, or drop it and set autoscale=True."
        )
    reader = LogReader(buffer.observation_space, replay.actions, masks, layout)
    with ExitStack() as files:
        log, rows, has_masks = open_log(source, replay.actions.space, files), 0, False
        for steps in reader.read(log):
            rows, has_masks = rows + len(steps.dones), steps.masks is not None
        if has_masks:
            buffer.require_masks()
        elif masks.apply and not buffer.assume_legal:
            raise ValueError(
                "The model uses action masks and the log has none, so it would learn from illegal actions. Add "
                "action_masks and next_action_masks to the log: all true, if every action was legal."
            )
        if not demonstrations:
            _check_room(buffer, rows)
        if has_masks and not masks.apply:
            masks.expect("info")  # the env's are in its infos, which only a reset would show
        if demonstrations:
            replay, guides = OwnReplay(buffer.for_demonstrations(), replay.config, replay.actions, None), []
        _store(_taught(reader.read(log), masks, normalizer), replay, guides, reader.piece_rows)
    return rows


def _store(pieces: Iterable[Transition], replay: OwnReplay, guides: list[Guide], piece_rows: int) -> None:
    buffer = replay.buffer
    # A bonus is for what the agent itself finds new, so the other guides do not see the log.
    bootstrap = next((guide for guide in guides if isinstance(guide, Bootstrap)), None)
    buffer.end_episodes()
    try:
        for block in pieces if buffer.n_envs == 1 else _in_strips(pieces, buffer.n_envs, piece_rows):
            if bootstrap is not None:
                block = block._replace(left_out=bootstrap.left_out(len(block.dones), buffer.rng))
            replay.add_many(block)
            if buffer.n_envs > 1:
                buffer.end_episodes()
    finally:
        buffer.end_episodes()


def _taught(pieces: Iterable[Transition], masks: Masks, normalizer: VecNormalize | None) -> Iterator[Transition]:
    """Pass the pieces on, and let the masks and the normaliser learn from them as from an env's steps."""
    running = 0.0
    for steps in pieces:
        if masks.source == "info" and steps.masks is not None:
            masks.remember(steps.obs, steps.masks)
        if normalizer is not None and normalizer.training:
            for key, statistics in by_key(normalizer.obs_rms).items() if normalizer.norm_obs else ():
                statistics.update(by_key(steps.obs)[key].astype(np.float64))
            returns = []
            for reward, done in zip(steps.rewards.tolist(), steps.dones.tolist(), strict=True):
                returns.append(running * normalizer.gamma + reward)
                running = 0.0 if done else returns[-1]
            normalizer.ret_rms.update(np.array(returns))
        yield steps


def _check_room(buffer: ReplayBuffer, rows: int) -> None:
    if rows > (capacity := buffer.buffer_size * buffer.n_envs):
        raise ValueError(
            f"The log has {rows:,} rows and the replay holds {capacity:,}, so from row {capacity} on it would "
            f"overwrite itself. Build the model with buffer_size={rows + -rows % buffer.n_envs:_} or more."
        )
    if (lost := rows + buffer.size() * buffer.n_envs - capacity) > 0:
        warnings.warn(f"The log overwrites the replay's oldest {lost:,} transitions. Raise buffer_size.", stacklevel=5)


def _in_strips(pieces: Iterable[Transition], n_envs: int, rows: int) -> Iterator[Transition]:
    """Regroup one stream into blocks of about `rows`, in which each env has a strip of consecutive transitions.

    What does not fill a last step is topped up with the transitions before it, which are thus stored twice.
    """
    waiting, count = list[Transition](), 0
    for piece in pieces:
        if count >= max(rows, _SHORTEST_STRIP * n_envs) + n_envs:  # a step is held back, for the topping up
            block, whole = joined(waiting), (count // n_envs - 1) * n_envs
            yield block.take(np.arange(whole).reshape(n_envs, -1).T.ravel())
            waiting, count = [block.take(slice(whole, None))], count - whole
        waiting.append(piece)
        count += len(piece.dones)
    block = joined(waiting)
    yield block.take(np.arange(count - count % n_envs).reshape(n_envs, -1).T.ravel())
    if count % n_envs:
        yield block.take(np.arange(-n_envs, 0) % count)
