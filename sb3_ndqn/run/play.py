"""Playing a source's envs step by step, for a Run or for a worker on Ray."""

from typing import NamedTuple

import numpy as np

from sb3_ndqn.acting.player import Exploring, Player
from sb3_ndqn.envs.source import Outcome, Source, Turn
from sb3_ndqn.run.progress import Progress
from sb3_ndqn.spaces.actions import Actions
from sb3_ndqn.spaces.observations import Observation
from sb3_ndqn.transition import Transition


class Choice(NamedTuple):
    """An action for each env, under SB3's names."""

    actions: np.ndarray  # as the env takes them
    buffer_actions: np.ndarray  # as flat actions


class Play:
    """Chooses the actions where the envs stand, and turns their outcome into a transition."""

    def __init__(self, source: Source, player: Player, actions: Actions, progress: Progress) -> None:
        self.source = source
        self._player = player
        self._actions = actions
        self._progress = progress

    def act(self, exploring: Exploring) -> Choice:
        obs = self._progress.obs
        flat = self._player.act(obs, self._stored_obs(), self.source.masks(obs), exploring)
        return Choice(self._actions.decode(flat), flat)

    def adopt(self, turn: Turn) -> Choice:
        """Adopt a step that a Ray worker has already played: its observation and its action."""
        self._progress.obs = turn.obs
        self._progress.raw_obs = turn.stored_obs
        self._player.last_values = turn.values
        flat = self._actions.from_index(turn.actions)
        return Choice(self._actions.decode(flat), flat)

    def observe(self, buffer_actions: np.ndarray, outcome: Outcome) -> Transition:
        """Move on to where the actions led, and return the transition."""
        progress = self._progress
        taken = self._actions.to_index(buffer_actions.reshape(-1, *self._actions.index_shape))
        transition, progress.raw_obs = self.source.collect(self._stored_obs(), taken, outcome, progress.steps)
        progress.obs = outcome.obs
        return self._player.observe(transition)

    def _stored_obs(self) -> Observation:
        return self._progress.raw_obs if self.source.stores_raw else self._progress.obs
