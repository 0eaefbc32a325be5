"""The games that one process plays in turn."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from sb3_ndqn.aliases import Info, StateDict
from sb3_ndqn.envs.atari.game import AtariGame
from sb3_ndqn.envs.atari.rules import GameRules

AFTER_STEP, AT_START = 0, 1  # each env's two frames: the one that its step led to, and the first of its new episode
Finished = list[tuple[int, Info]]  # for each game that has ended, its env and its Monitor row
Reply = tuple[list[Any], Finished]  # with an answer for each env


def frames_in(memory: Any, size: int) -> np.ndarray:
    """View a buffer as the frames of all envs, [envs, 2, size, size]."""
    return np.frombuffer(memory, np.uint8).reshape(-1, 2, size, size)


class GameGroup:
    """Plays some of the `envs`, and writes their `frames`. A request names a method, and has an argument for each."""

    def __init__(self, rules: GameRules, envs: range, frames: np.ndarray) -> None:
        self.envs = envs
        self.games = [AtariGame(rules, partial(self._note_end, env)) for env in envs]
        self._frames = frames[envs.start : envs.stop]
        self._finished: Finished = []

    def ask(self, method: str, arguments: Sequence[Any]) -> None:
        self._request = partial(getattr(self, method), arguments)

    def reply(self) -> Reply:
        answers = self._request() or []
        finished, self._finished = self._finished, []
        return answers, finished

    def prepare(self, _: object) -> None:
        for game in self.games:
            game.prepare()

    def new_games(self, seeds: Sequence[int | None]) -> None:
        for game, frames, seed in zip(self.games, self._frames, seeds, strict=True):
            frames[AT_START] = game.new_game(seed)

    def step(self, actions: Sequence[int]) -> list[tuple[float, bool, bool, Info]]:
        outcomes = []
        for game, frames, action in zip(self.games, self._frames, actions, strict=True):
            frames[AFTER_STEP], reward, terminated, truncated, info = game.step(action)
            if terminated or truncated:
                frames[AT_START] = game.next_episode()
            outcomes.append((reward, terminated, truncated, info))
        return outcomes

    def states(self, _: object) -> list[StateDict]:
        return [game.state_dict() for game in self.games]

    def load_states(self, states: Sequence[StateDict]) -> None:
        for game, state in zip(self.games, states, strict=True):
            game.load_state_dict(state)

    def _note_end(self, env: int, score: float, frames: int) -> Info:
        row = {"r": score, "l": frames}
        self._finished.append((env, row))
        return row
