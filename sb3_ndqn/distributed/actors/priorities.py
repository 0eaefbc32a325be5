"""The TD errors that an actor can tell from the values that it acted on, with no further pass of the network."""

import numpy as np

from sb3_ndqn.replay.returns import Returns, RewardShaping, discounted_returns, find_windows


def first_errors(
    returns: Returns,
    q_values: np.ndarray,
    actions: np.ndarray,
    rewards: np.ndarray,
    dones: np.ndarray,
    timeouts: np.ndarray,
) -> np.ndarray:
    """Return the absolute n-step errors of consecutive steps, [T, envs]. Their Q-values are [T, envs, A].

    The actor has not valued what follows a time limit, or its last step. Such a step's error is NaN, and in the
    targets of those before it, its own Q-value stands in for its return.
    """
    taken = np.take_along_axis(q_values, actions[..., None], axis=2)[..., 0]
    is_open = dones & timeouts
    is_open[-1] |= ~dones[-1]
    ends = dones | is_open
    gains = np.where(is_open, taken, RewardShaping(returns.reward_scale, returns.reward_clip)(rewards))
    following = np.where(ends, 0, np.roll(q_values.max(axis=2), -1, axis=0))
    rows, envs = np.divmod(np.arange(taken.size), taken.shape[1])
    windows = find_windows(rows, envs, ends, len(taken) - 1, min(returns.n_steps, len(taken)))
    sums, discounts = discounted_returns(gains[windows.rows, envs[:, None]], windows.lengths, returns.gamma)
    targets = sums + discounts * following[windows.last_rows, envs]
    return np.where(is_open, np.nan, np.abs(targets.reshape(taken.shape) - taken))
