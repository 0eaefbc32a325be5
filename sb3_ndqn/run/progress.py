"""How far training has come. SB3's attributes, such as `num_timesteps`, are views of these counters."""

import pickle
import time
from collections import deque
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import cloudpickle
import numpy as np
from stable_baselines3.common.logger import Logger

from sb3_ndqn.aliases import StateDict
from sb3_ndqn.infos import digest_of, eventful, games_in
from sb3_ndqn.transition import Infos

_OF_THE_ENVS = ("steps", "episodes", "epsilon", "obs", "raw_obs", "unfinished_rollout")


@dataclass
class Call:
    """One call of `learn`, which counts in steps, or of `learn_offline`, which counts in updates."""

    is_offline: bool = False
    first: int = 0
    end: int = 0  # of its schedules
    remaining: float = 1.0  # the share of them that lies ahead
    start_time: int = 0  # in nanoseconds
    cleanup: ExitStack = field(default_factory=ExitStack)  # what must be undone at its end, even after an error
    logger: Logger = field(init=False, repr=False, compare=False)


class Progress:
    """The counters of a model, and where its envs stand."""

    def __init__(self) -> None:
        self.online = Call()
        self.call = self.online  # the one that is under way, or else the last of `learn`
        self.steps = 0  # counted over all envs
        self.vector_steps = 0  # the times that all envs have stepped together
        self.updates = 0
        self.episodes = 0
        self.epsilon = 0.0
        self.obs: Any = None  # where the envs stand, or None until they are reset
        self.raw_obs: Any = None  # the same before VecNormalize
        self.games: deque = deque()  # what Monitor said of the latest episodes
        self.successes: deque = deque()
        self.unfinished_rollout: tuple[int, int] | None = None  # its steps and episodes, after a resume
        self.logged_rows = 0
        self.has_learnt_offline = False

    @property
    def position(self) -> int:
        """The count by which callbacks, logs and schedules go: the steps, or offline the updates."""
        return self.updates if self.call.is_offline else self.steps

    @position.setter
    def position(self, steps: int) -> None:
        self.steps = steps

    def warm_up(self, learning_starts: int) -> int:
        """Return how many steps of random play come first. Logged data stands in for them."""
        return 0 if self.has_learnt_offline else max(learning_starts - self.logged_rows, 0)

    def note_remaining(self) -> None:
        self.call.remaining = 1.0 - self.steps / self.call.end

    def note_games(self, infos: Infos, dones: np.ndarray) -> None:
        """Keep the results of the games that ended in a step, for the log. SB3's own way would build every info."""
        if digest_of(infos):  # so none tells of success
            self.games.extend(games_in(infos))
            return
        for index, info in eventful(infos):
            if info.get("episode") is not None:
                self.games.append(info["episode"])
            if info.get("is_success") is not None and dones[index]:
                self.successes.append(info["is_success"])

    def state_dict(self) -> StateDict:
        return {name: getattr(self, name) for name in _OF_THE_ENVS} | {
            "vector_steps": self.vector_steps,
            "updates": self.updates,
            "games": cloudpickle.dumps((self.games, self.successes)),
            "logged_rows": self.logged_rows,
            "has_learnt_offline": self.has_learnt_offline,
            "is_offline": self.call.is_offline,
            "first": self.call.first,
            "remaining": self.call.remaining,
            "elapsed_ns": time.time_ns() - self.call.start_time,
        }

    def load_state_dict(self, state: StateDict) -> None:
        """Go back into the call that is under way. Its end stays, as a resumed program may ask for another."""
        self.vector_steps = state["vector_steps"]
        self.updates = state["updates"]
        self.logged_rows = max(self.logged_rows, state["logged_rows"])
        self.has_learnt_offline |= state["has_learnt_offline"]
        self.call.remaining = state["remaining"]
        self.call.start_time = time.time_ns() - state["elapsed_ns"]
        if not self.call.is_offline:
            vars(self).update({name: state[name] for name in _OF_THE_ENVS})
            games, successes = pickle.loads(state["games"])
            self.games = deque(games, self.games.maxlen)
            self.successes = deque(successes, self.successes.maxlen)
