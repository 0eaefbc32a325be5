"""The Pacer part: what is due at each step, and where the schedules stand."""

import math
from typing import NamedTuple

import numpy as np
from stable_baselines3.common.type_aliases import Schedule

from sb3_ndqn.config.schedules import Points, value_at

_LONGEST_WAIT = 0.5  # of the run


class Pace(NamedTuple):
    """The model's attributes of the same names."""

    n_envs: int
    target_update_interval: int
    exploration_schedule: Schedule
    epsilon: Points | None


class Pacer:
    def __init__(self) -> None:
        self.calls = 0  # steps of the vector env
        self.paused_until = 0  # the step before which no update is due
        self.horizon: int | None = None  # the run length of which `exploration_fraction` is a share
        self.keeps_schedules = False  # whether the next run goes on along them, even if the last one was finished
        self.final_step = 0
        self.rewards_seen = 0  # other than 0. The count stops once there are enough.
        self.waited = 0  # the steps by which waiting for them has lengthened the warm-up
        self.logged_rows = 0  # which stand in for as many steps of the warm-up
        self.has_learnt_offline = False
        self.is_offline = False  # whether `learn_offline` is running, in which steps are updates
        self.unfinished_rollout: tuple[int, int] | None = None  # its steps and episodes, after a resume

    def warm_up(self, learning_starts: int) -> int:
        """Return the steps of random play that are still needed, beside logged data."""
        return 0 if self.has_learnt_offline else max(learning_starts - self.logged_rows, 0)

    def begin_rollout(self) -> tuple[int, int]:
        """Return the steps and episodes that the rollout has had already."""
        done, self.unfinished_rollout = self.unfinished_rollout, None
        return done or (0, 0)

    def plan(self, step: int, planned: int, total: int, is_new: bool) -> int:
        """Begin a run from `step` to `total`, after one `planned` to end there. Returns where the schedules end.

        A run that was cut short stays on its schedules, however many steps are asked for now.
        """
        continues = not is_new and planned > 0 and (self.keeps_schedules or step < planned)
        self.horizon = (self.horizon or planned) if continues else total
        self.keeps_schedules, self.final_step = False, total
        if is_new:
            self.paused_until = self.waited = 0
        return max(planned, total) if continues else total

    def pause_to_refill(self, step: int, budget: float, learning_starts: int) -> None:
        """Hold back the updates of a loaded model while its replay fills, as a few rows would ruin its weights."""
        longest = budget // 10 if 0 < budget < math.inf else learning_starts
        self.paused_until = max(self.paused_until, step + int(min(learning_starts, longest)))

    def tick(self, pace: Pace) -> bool:
        """Count a step of the vector env. Returns whether a target sync is due."""
        self.calls += 1
        return self.calls % max(pace.target_update_interval // pace.n_envs, 1) == 0

    def wait_for_rewards(self, wanted: int, rewards: np.ndarray, step: int, learning_starts: int) -> None:
        """Hold back the updates and the fall of epsilon, while there is nothing to learn from."""
        if self.rewards_seen < wanted:
            self.rewards_seen += int(np.count_nonzero(rewards))
            if self.rewards_seen < wanted and learning_starts < step < _LONGEST_WAIT * self.final_step:
                self.waited, self.paused_until = self.waited + len(rewards), max(self.paused_until, step + 1)

    def epsilon(self, pace: Pace, step: int) -> float:
        if self.waited and self.paused_until == step + 1:  # it is still waiting
            return 1.0
        step -= self.waited
        if pace.epsilon is not None:
            return value_at(pace.epsilon, step)
        return pace.exploration_schedule(1.0 - step / (self.horizon or 1))

    def exploration_progress(self, fraction: float, step: int) -> float:
        return (step - self.waited) / max((self.horizon or 0) * fraction, 1)

    def state_dict(self) -> dict[str, int]:
        """The plan is left out, as it is a setting: a resumed run makes it again."""
        names = "calls", "paused_until", "rewards_seen", "waited", "logged_rows", "has_learnt_offline"
        return {name: getattr(self, name) for name in names}

    def load_state_dict(self, state: dict[str, int]) -> None:
        self.calls, self.paused_until = state["calls"], state["paused_until"]
        self.rewards_seen, self.waited = state["rewards_seen"], state["waited"]
        self.logged_rows = max(self.logged_rows, state["logged_rows"])
        self.has_learnt_offline |= bool(state["has_learnt_offline"])
