"""The one way to score a model: raw scores of whole games, with the best action but for a chance of epsilon."""

import math
import statistics
import zlib
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.vec_env import VecEnv

from sb3_ndqn.acting.epsilon import epsilon_greedy
from sb3_ndqn.acting.predictor import State
from sb3_ndqn.aliases import Settings
from sb3_ndqn.envs.adapters.playing import abandon_games
from sb3_ndqn.envs.vec_envs import has_monitor
from sb3_ndqn.ndqn import NDQN
from sb3_ndqn.overrides import replaced
from sb3_ndqn.spaces.masks import METHOD
from sb3_ndqn.spaces.observations import Observation, by_key

ATARI_EPSILON = 0.001  # with none, a greedy agent can wait for ever
MAX_FRAMES = 108_000  # half an hour of Atari
Act = Callable[[Any, np.ndarray], np.ndarray]  # from observations, and which of them start an episode


class Game(NamedTuple):
    score: float
    frames: int
    is_cut: bool  # by a time limit or the frame cap
    is_success: bool | None = None  # if the env says so
    checksum: int = 0  # of all its observations, if asked for


class GreedyPolicy:
    """Takes the model's best legal action, or a random one with chance `epsilon`: by default 0, but 0.001 in Atari."""

    def __init__(self, model: NDQN, epsilon: float | None, seed: int | list[int] | None) -> None:
        self.epsilon = ATARI_EPSILON * model.training_run.record.is_atari if epsilon is None else epsilon
        self._model = model
        self._rng = np.random.default_rng(seed)
        self.state: State = None  # what the model returned with its last actions

    def act(
        self, obs: Observation, starts: np.ndarray | None = None, action_masks: ArrayLike | None = None
    ) -> np.ndarray:
        """Choose actions for a batch of observations. `starts` says which of them begin an episode."""
        model = self._model
        given: Settings = {} if action_masks is None else {METHOD: action_masks}  # an override may not take it
        best, self.state = model.predict(obs, state=self.state, episode_start=starts, deterministic=True, **given)
        if self.epsilon == 0:
            return best
        run, actions = model.training_run, model.training_run.actions
        masks = run.masks.to_obey(run.record.as_the_model_takes(obs), action_masks, len(best))
        flat, _ = epsilon_greedy(lambda: actions.encode(best), self.epsilon, len(best), actions, self._rng, masks)
        return actions.decode(flat)


def acting_for(model: BaseAlgorithm, epsilon: float, seed: int | list[int]) -> Act:
    """Return how any algorithm's model plays at `epsilon`. Above 0, one that has no epsilon samples from its policy."""
    if isinstance(model, NDQN):
        return GreedyPolicy(model, epsilon, seed).act
    state: State = None

    def act(obs: Observation, starts: np.ndarray) -> np.ndarray:
        nonlocal state
        with replaced(model, "exploration_rate", epsilon) if hasattr(model, "exploration_rate") else nullcontext():
            actions, state = model.predict(obs, state, starts, deterministic=epsilon == 0)
        return actions

    return act


def play_games(
    env: VecEnv,
    act: Act,
    episodes: float = math.inf,
    frames: float = math.inf,
    frames_per_step: int = 1,
    with_checksums: bool = False,
    give_up_at: float = math.inf,
) -> Iterator[Game]:
    """Start games until there are `episodes`, or the finished ones have used `frames`. Each is played to its end.

    Whether a game counts is settled before it starts, so short games are not favoured. A Monitor knows the raw score
    and the whole game. Without one, a game is an episode as the wrappers show it. All play ends early
    once the negative rewards within one game add up to `give_up_at`.
    """
    is_monitored = has_monitor(env)
    counts = np.arange(env.num_envs) < episodes  # whether each env's present game does
    started = int(counts.sum())
    used = 0
    checksums = [0] * env.num_envs
    scores, steps, penalties = np.zeros((3, env.num_envs))
    dones = np.ones(env.num_envs, bool)
    abandon_games(env)
    obs: Any = env.reset()
    while counts.any():
        for part in by_key(obs).values() if with_checksums else ():
            checksums = [zlib.crc32(row.tobytes(), so_far) for row, so_far in zip(part, checksums, strict=True)]
        scores[dones] = steps[dones] = 0
        obs, rewards, dones, infos = env.step(act(obs, dones))
        dones = np.asarray(dones, bool)
        scores += rewards
        steps += 1
        penalties -= np.minimum(rewards, 0) * counts
        if penalties.max() >= give_up_at:
            return
        for index in np.flatnonzero(dones & counts):
            info = infos[index]
            if (game := info.get("episode") if is_monitored else {"r": scores[index], "l": steps[index]}) is not None:
                length = int(game["l"]) * frames_per_step
                used += length
                is_cut = bool(info.get("TimeLimit.truncated"))
                yield Game(float(game["r"]), length, is_cut, info.get("is_success"), checksums[index])
                checksums[index] = penalties[index] = 0
                counts[index] = started < episodes and used < frames
                started += int(counts[index])


def count_distinct(games: list[Game]) -> int:
    """Count the games, which need their checksums, that differ in what the model saw or scored."""
    return len({(game.checksum, game.score) for game in games})


def interval(scores: list[float]) -> list[float] | None:
    """Return the 95% Student interval of the mean score, or None for a single game."""
    from scipy.special import stdtrit  # SciPy is slow to import

    if len(scores) < 2:
        return None
    margin = float(stdtrit(len(scores) - 1, 0.975)) * statistics.stdev(scores) / math.sqrt(len(scores))
    return [statistics.fmean(scores) - margin, statistics.fmean(scores) + margin]
