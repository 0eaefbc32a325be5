"""n-step returns, as replay/returns.py builds them."""

import numpy as np

from sb3_ndqn.native.kernels.compiling import entry_point, inlined

# The newest row, the first action, `n_steps`, `gamma`, and the scale and clip of rewards.
ReturnRule = tuple[int, int, int, float, float, float]


@entry_point
def build_returns(
    cells: np.ndarray,
    ends: np.ndarray,
    rewards: np.ndarray,
    dones: np.ndarray,
    timeouts: np.ndarray,
    actions: np.ndarray,
    rule: ReturnRule,
    whole: np.ndarray,
    reals: np.ndarray,
) -> None:
    """Build the returns of the cells from the replay's columns, which are [row, env].

    Fills `whole` with each cell's row, last row, env and action, and `reals` with its return and the discount of what
    follows, which is 0 after a terminal state.
    """
    for index, cell in enumerate(cells):
        first, env = divmod(cell, ends.shape[1])
        last, reals[0, index], reals[1, index] = n_step_return(first, env, ends, rewards, dones, timeouts, rule)
        whole[0, index], whole[1, index], whole[2, index] = first, last, env
        whole[3, index] = actions[first, env, 0] - rule[1]


@inlined
def n_step_return(
    first: int,
    env: int,
    ends: np.ndarray,
    rewards: np.ndarray,
    dones: np.ndarray,
    timeouts: np.ndarray,
    rule: ReturnRule,
) -> tuple[int, float, float]:
    """Return the last row of the transition that starts at the row `first`, its return, and the discount after it."""
    newest, _, n_steps, gamma, scale, clip = rule
    row, summed, discount = first, 0.0, 1.0
    for step in range(n_steps):
        row = (first + step) % len(ends)
        summed += discount * min(max(rewards[row, env] * scale, -clip), clip)
        discount *= gamma
        if ends[row, env] or row == newest:
            break
    return row, summed, discount * (1 - dones[row, env] * (1 - timeouts[row, env]))
