"""The length of a run, its schedules, and when its updates must wait."""

import math
from collections.abc import Callable, Collection
from dataclasses import dataclass

import numpy as np
from stable_baselines3.common.type_aliases import Schedule
from stable_baselines3.common.utils import FloatSchedule, LinearSchedule

from sb3_ndqn.aliases import StateDict
from sb3_ndqn.config.options import Config
from sb3_ndqn.config.schedules import Points, value_at
from sb3_ndqn.run.progress import Progress

OF_THE_DECAY = {"exploration_fraction", "exploration_initial_eps", "exploration_final_eps"}
_LONGEST_WAIT = 0.5  # of the run


@dataclass
class Budget:
    """The steps that were asked for. A zip keeps them. A snapshot does not, as its program asks again."""

    final_step: int = 0
    horizon: int | None = None  # the run length of which `exploration_fraction` is a share
    keeps_schedules: bool = False  # whether the next run goes on along them, even if the last one was finished
    own_loop: dict[str, int] | None = None  # the total_timesteps and log_interval of `from_spaces`

    def plan(self, step: int, planned: int, total: int, is_new: bool) -> int:
        """Begin a run from `step` to `total`, after one `planned` to end there. Return where the schedules end.

        A run that was cut short stays on its schedules, however many steps are asked for now.
        """
        continues = not is_new and planned > 0 and (self.keeps_schedules or step < planned)
        self.horizon = (self.horizon or planned) if continues else total
        self.keeps_schedules = False
        self.final_step = total
        return max(planned, total) if continues else total

    def state_dict(self) -> StateDict:
        return dict(vars(self))

    def load_state_dict(self, state: StateDict) -> None:
        vars(self).update(state)


class Schedules:
    """SB3's two schedules, by the names of their attributes. Each follows its options, until the user assigns one."""

    def __init__(self, config: Config, progress: Progress) -> None:
        self.by_name: dict[str, Schedule] = {}
        self.assigned: dict[str, Schedule] = {}
        self.set_up: Callable[[object], None] | None = None  # has a model make its `lr_schedule`, as a subclass may
        self._progress = progress
        self.derive(config, {"learning_rate", *OF_THE_DECAY})

    def derive(self, config: Config, changed: Collection[str]) -> None:
        """Make anew the schedules that depend on the `changed` options."""
        derived: dict[str, Schedule] = {}
        if "learning_rate" in changed:
            rate = config.learning_rate
            step = self._progress.position
            derived["lr_schedule"] = _ByStep(rate, step) if isinstance(rate, tuple) else FloatSchedule(rate)
        if not OF_THE_DECAY.isdisjoint(changed):
            epsilons = config.exploration_initial_eps, config.exploration_final_eps
            start, end = epsilons if config.exploration["kind"] == "epsilon" else (0.0, 0.0)
            fraction = max(config.exploration_fraction, 1e-12)  # the schedule divides by it
            derived["exploration_schedule"] = LinearSchedule(start, end, fraction)
        self.by_name |= derived
        self.assigned = {name: schedule for name, schedule in self.assigned.items() if name not in derived}

    def assign(self, name: str, schedule: Schedule) -> None:
        self.by_name[name] = self.assigned[name] = schedule

    def catch_up(self) -> None:
        """Bring a learning rate that goes by steps to the present one."""
        if isinstance(rates := self.by_name["lr_schedule"], _ByStep):
            rates.step = self._progress.position


@dataclass
class _ByStep:
    """A schedule of SB3's form that goes by the step, and not by the share of the run that is left."""

    points: Points
    step: int  # and not the Progress, whose logger could not be saved with a user's schedule that wraps this one

    def __call__(self, progress_remaining: float) -> float:
        return value_at(self.points, self.step)


class Pacer:
    """Holds back the updates and the fall of ε, while there is too little to learn from."""

    def __init__(self, budget: Budget, schedules: Schedules) -> None:
        self.paused_until = 0  # the step before which no update is due
        self.rewards_seen = 0  # other than 0. The count stops once there are enough.
        self.waited = 0  # the steps by which waiting for them has lengthened the warm-up
        self._budget = budget
        self._schedules = schedules

    def restart(self) -> None:
        self.paused_until = self.waited = 0

    def pause_to_refill(self, step: int, budget: float, learning_starts: int) -> None:
        """Hold back the updates of a loaded model while its replay fills, as a few rows would ruin its weights."""
        longest = budget // 10 if 0 < budget < math.inf else learning_starts
        self.paused_until = max(self.paused_until, step + int(min(learning_starts, longest)))

    def wait_for_rewards(self, wanted: int, rewards: np.ndarray, step: int, warm_up: int) -> None:
        """Lengthen the warm-up by this step, unless enough rewards have come."""
        if self.rewards_seen < wanted:
            self.rewards_seen += int(np.count_nonzero(rewards))
            if self.rewards_seen < wanted and warm_up < step < _LONGEST_WAIT * self._budget.final_step:
                self.waited += len(rewards)
                self.paused_until = max(self.paused_until, step + 1)

    def epsilon(self, config: Config, step: int) -> float:
        if self.waited and self.paused_until == step + 1:  # it is still waiting
            return 1.0
        step -= self.waited
        if config.epsilon is not None:
            return value_at(config.epsilon, step)
        return self._schedules.by_name["exploration_schedule"](1.0 - step / (self._budget.horizon or 1))

    def exploration_progress(self, config: Config, step: int) -> float:
        """Return the share of `exploration_fraction` that is over. It grows beyond 1."""
        return (step - self.waited) / max((self._budget.horizon or 0) * config.exploration_fraction, 1)

    def state_dict(self) -> StateDict:
        return {"paused_until": self.paused_until, "rewards_seen": self.rewards_seen, "waited": self.waited}

    def load_state_dict(self, state: StateDict) -> None:
        vars(self).update(state)
