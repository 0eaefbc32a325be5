"""The one way to score a model: raw scores of whole games, with the best action but for a chance of epsilon."""

import math
import statistics
import zlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.vec_env import VecEnv

from sb3_ndqn.acting.epsilon import epsilon_greedy
from sb3_ndqn.acting.predictor import State
from sb3_ndqn.aliases import Settings
from sb3_ndqn.envs.atari.whole_games import abandon_games
from sb3_ndqn.envs.steps import has_monitor
from sb3_ndqn.ndqn import NDQN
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


class Player:
    """The model's best legal action, or with chance `epsilon` a random one. None means 0.001 for Atari, and else 0."""

    def __init__(self, model: NDQN, epsilon: float | None, seed: int | list[int] | None) -> None:
        self.epsilon = ATARI_EPSILON * model.parts.record.is_atari if epsilon is None else epsilon
        self._model, self._rng = model, np.random.default_rng(seed)
        self.state: State = None  # what the model returned with its last actions

    def act(
        self, obs: Observation, starts: np.ndarray | None = None, action_masks: ArrayLike | None = None
    ) -> np.ndarray:
        """For a batch of observations. `starts` says which of them begin an episode."""
        model, actions = self._model, self._model.parts.actions
        given: Settings = {} if action_masks is None else {METHOD: action_masks}  # an override may not take it
        best, self.state = model.predict(obs, state=self.state, episode_start=starts, deterministic=True, **given)
        if self.epsilon == 0:
            return best
        masks = model.parts.masks.to_obey(model.parts.record.as_the_model_takes(obs), action_masks, len(best))
        flat, _ = epsilon_greedy(lambda: actions.encode(best), self.epsilon, len(best), actions.flat, self._rng, masks)
        return actions.decode(flat)


class _PeerPlayer:
    """Another algorithm's model. Given an epsilon, one that has none samples from its policy."""

    def __init__(self, model: BaseAlgorithm, epsilon: float) -> None:
        self._model, self._epsilon = model, epsilon
        self._state: State = None

    def act(self, obs: Observation, starts: np.ndarray) -> np.ndarray:
        attributes = vars(self._model)
        own = {key: attributes[key] for key in attributes.keys() & {"exploration_rate"}}
        attributes.update(dict.fromkeys(own, self._epsilon))
        try:
            actions, self._state = self._model.predict(obs, self._state, starts, deterministic=self._epsilon == 0)
        finally:
            attributes.update(own)
        return actions


def acting_for(model: BaseAlgorithm, epsilon: float, seed: int | list[int]) -> Act:
    return Player(model, epsilon, seed).act if isinstance(model, NDQN) else _PeerPlayer(model, epsilon).act


def play_games(
    env: VecEnv,
    act: Act,
    episodes: float = math.inf,
    frames: float = math.inf,
    frames_per_step: int = 1,
    with_checksums: bool = False,
) -> Iterator[Game]:
    """Start games until there are `episodes`, or the finished ones have used `frames`. Each is played to its end.

    Whether a game counts is settled before it starts, so short games are not favoured. A Monitor knows the raw score
    and the whole game. Without one, a game is an episode as the wrappers show it.
    """
    counts, is_monitored = np.arange(env.num_envs) < episodes, has_monitor(env)
    abandon_games(env)
    obs: Any = env.reset()
    started, used, checksums = int(counts.sum()), 0, [0] * env.num_envs
    dones, scores, steps = np.ones(env.num_envs, bool), np.zeros(env.num_envs), np.zeros(env.num_envs, int)
    while counts.any():
        scores[dones] = steps[dones] = 0
        for part in by_key(obs).values() if with_checksums else ():
            checksums = [zlib.crc32(row.tobytes(), so_far) for row, so_far in zip(part, checksums, strict=True)]
        obs, rewards, dones, infos = env.step(act(obs, dones))
        dones = np.asarray(dones, bool)
        scores, steps = scores + rewards, steps + 1
        for index in np.flatnonzero(dones & counts):
            info = infos[index]
            if (game := info.get("episode") if is_monitored else {"r": scores[index], "l": steps[index]}) is not None:
                length = int(game["l"]) * frames_per_step
                used += length
                is_cut = bool(info.get("TimeLimit.truncated"))
                yield Game(float(game["r"]), length, is_cut, info.get("is_success"), checksums[index])
                checksums[index] = 0
                counts[index] = started < episodes and used < frames
                started += int(counts[index])


def count_distinct(games: list[Game]) -> int:
    """Games are the same if the model saw the same and scored the same. They need their checksums."""
    return len({(game.checksum, game.score) for game in games})


def interval(scores: list[float]) -> list[float] | None:
    """The 95% Student interval of their mean."""
    from scipy.special import stdtrit  # SciPy is slow to import

    if len(scores) < 2:
        return None
    margin = float(stdtrit(len(scores) - 1, 0.975)) * statistics.stdev(scores) / math.sqrt(len(scores))
    return [statistics.fmean(scores) - margin, statistics.fmean(scores) + margin]
