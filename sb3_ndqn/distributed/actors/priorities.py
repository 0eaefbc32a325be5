"""The TD errors that can be told from the values that an actor acted on, with no further pass of the network."""

import numpy as np

from sb3_ndqn.config.options import Config
from sb3_ndqn.distributed.actors.worker import Played
from sb3_ndqn.replay.returns import RewardShaping, discounted_returns, find_windows
from sb3_ndqn.spaces.actions import Actions


def first_errors(steps: list[Played], config: Config, actions: Actions) -> np.ndarray:
    """Return the absolute n-step errors of consecutive steps, [T, envs].

    The actor has not valued what follows a time limit, or its last step. Such a step's error is NaN, and in the
    targets of those before it, its own Q-value stands in for its return.
    """
    rows = ((s.values, s.transition.actions, s.outcome.rewards, s.outcome.dones, s.transition.timeouts) for s in steps)
    by_head, indices, rewards, dones, timeouts = map(np.stack, zip(*rows, strict=True))
    q_values = by_head.mean(axis=2)
    taken = actions.values_of(q_values, indices)
    is_open = dones & timeouts
    is_open[-1] |= ~dones[-1]
    ends = dones | is_open
    gains = np.where(is_open, taken, RewardShaping(config.reward_scale, config.reward_clip)(rewards))
    following = np.where(ends, 0, np.roll(actions.best_values(q_values), -1, axis=0))
    times, envs = np.divmod(np.arange(taken.size), taken.shape[1])
    windows = find_windows(times, envs, ends, len(taken) - 1, min(config.n_steps, len(taken)))
    sums, discounts = discounted_returns(gains[windows.rows, envs[:, None]], windows.lengths, config.gamma)
    targets = sums + discounts * following[windows.last_rows, envs]
    return np.where(is_open, np.nan, np.abs(targets.reshape(taken.shape) - taken))
