"""Feeding a Learner from the replay, on the runner's thread."""

from collections.abc import Callable
from functools import partial
from itertools import islice

import numpy as np

from sb3_ndqn.aliases import StateDict
from sb3_ndqn.learning.averaging import Averager, share_of_round
from sb3_ndqn.learning.learner import Learner, UpdateRule
from sb3_ndqn.learning.phases import PhaseClock
from sb3_ndqn.learning.runners import InlineRunner
from sb3_ndqn.replay.replay import Replay


class Trainer:
    def __init__(self, learner: Learner, runner: InlineRunner, averager: Averager | None, clock: PhaseClock) -> None:
        self.learner, self.runner, self._averager = learner, runner, averager
        self.rng = np.random.default_rng(0)  # for the noise, fractions and shifts of updates
        self._clock = clock

    def train(self, replay: Replay, count: int, batch_size: int, rule: UpdateRule, begin: Callable[[], None]) -> None:
        """Start `count` updates. `begin` runs just before, once all earlier ones have ended."""
        updates = self.learner.updates(replay, count, batch_size, rule, self.rng)
        has_begun = False
        while ready := list(islice(updates, self.runner.updates_ahead)):
            if not has_begun:
                self.runner.wait()
                begin()
                if self._averager is not None:
                    self._averager.follow_layers()
                has_begun = True
            self.runner.start(ready, replay)
            self._clock.lap("update")

    def average(self, done: int, count: int, horizon: int) -> None:
        """Once the `count` updates that were started after `done` others have ended, move the policy's average."""
        if self._averager is not None:
            self.runner.then(partial(self._averager.move, share_of_round(done, count, horizon)))
            self._clock.lap("update")

    def sync_target(self, tau: float) -> None:
        self.runner.wait()
        self.learner.sync_target(tau)
        self._clock.lap("update")

    def state_dict(self) -> StateDict:
        return {"rng": self.rng.bit_generator.state, "runner": self.runner.state_dict()}

    def load_state_dict(self, state: StateDict) -> None:
        self.rng.bit_generator.state = state["rng"]
        self.runner.load_state_dict(state["runner"])
