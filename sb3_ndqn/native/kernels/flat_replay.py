"""Writing and reading a replay whose observations are rows of floats.

The first seven arguments are what `CompressedReplayBuffer.flat_memory` returns. Each kernel checks its own
indices and numbers, as NumPy would take longer over that than the kernel does over its work. If one returns False, the
replay is unchanged, and the general code must take over.
"""

import numpy as np

from sb3_ndqn.native.kernels.compiling import entry_point, inlined
from sb3_ndqn.native.kernels.returns import ReturnRule, n_step_return
from sb3_ndqn.native.kernels.simd import prefetch

Array = np.ndarray
_CELLS_AHEAD = 8


@entry_point
def store_step(
    actions: Array,  # [row, env, 1]
    rewards: Array,  # [row, env], like the next three
    dones: Array,
    timeouts: Array,
    ends: Array,
    obs: Array,  # [row, env, width], like the next
    next_obs: Array,
    row: int,
    before: Array,  # [env, width], like the next two
    after: Array,
    standing: Array,  # where the envs stand now, which differs from `after` for those that were reset
    taken: Array,  # [env], like the next three
    paid: Array,
    ended: Array,
    timed_out: Array,
) -> bool:
    """Write a step into `row`, if its numbers are finite, and the row has memory and another before it."""
    envs, width = obs.shape[1:]
    are_rows = before.shape == after.shape == standing.shape == (envs, width)
    are_columns = len(taken) == len(paid) == len(ended) == len(timed_out) == envs
    if not (are_rows and are_columns and 0 < row < min(len(ends), len(obs))):
        return False
    for env in range(envs):
        if not (np.isfinite(paid[env]) and _is_finite(after[env]) and _is_finite(standing[env])):
            return False
    for env in range(envs):
        actions[row, env, 0], rewards[row, env] = taken[env], paid[env]
        dones[row, env], timeouts[row, env], ends[row, env] = ended[env], timed_out[env], ended[env]
        for k in range(width):
            obs[row, env, k], next_obs[row, env, k] = before[env, k], after[env, k]
            if obs[row, env, k] != next_obs[row - 1, env, k]:  # a jump is an end, even if no one reported it
                ends[row - 1, env] = True
    return True


@entry_point
def fill_batch(
    actions: Array,
    rewards: Array,
    dones: Array,
    timeouts: Array,
    ends: Array,
    obs: Array,
    next_obs: Array,
    cells: Array,  # [B]
    rule: ReturnRule,
    action_count: int,
    mean: Array,  # [width], or empty for inputs that are not scaled
    gain: Array,
    limit: float,  # of the size of scaled inputs
    rows: Array,  # [B, width], like the next
    next_rows: Array,
    taken: Array,  # [B], like the next two
    returns: Array,
    discounts: Array,
) -> bool:
    """Fill the last five arrays with the n-step transitions that start at the cells."""
    if len(cells) != len(rows) or obs.shape[2] != rows.shape[1]:
        return False
    for cell in cells[:_CELLS_AHEAD]:
        _fetch(actions, rewards, dones, timeouts, ends, obs, next_obs, cell)
    for index, cell in enumerate(cells):
        if index + _CELLS_AHEAD < len(cells):
            _fetch(actions, rewards, dones, timeouts, ends, obs, next_obs, cells[index + _CELLS_AHEAD])
        first, env = divmod(cell, ends.shape[1])
        last, returns[index], discounts[index] = n_step_return(first, env, ends, rewards, dones, timeouts, rule)
        if max(first, last) >= len(obs):
            return False
        taken[index] = actions[first, env, 0] - rule[1]
        if not 0 <= taken[index] < action_count:
            return False
        _copy_inputs(obs[first, env], mean, gain, limit, rows[index])
        _copy_inputs(next_obs[last, env], mean, gain, limit, next_rows[index])
    return True


@inlined
def _fetch(
    actions: Array, rewards: Array, dones: Array, timeouts: Array, ends: Array, obs: Array, next_obs: Array, cell: int
) -> None:
    """Ask for a cell's numbers early. Each lies elsewhere in memory, and waiting for them in turn is most of a draw."""
    prefetch(actions, cell)
    prefetch(rewards, cell)
    prefetch(dones, cell)
    prefetch(timeouts, cell)
    prefetch(ends, cell)
    prefetch(obs, cell * obs.shape[2])
    prefetch(next_obs, cell * obs.shape[2])


@inlined
def _is_finite(numbers: Array) -> bool:
    is_finite = True
    for number in numbers:
        is_finite &= np.isfinite(number)
    return is_finite


@inlined
def _copy_inputs(numbers: Array, mean: Array, gain: Array, limit: float, row: Array) -> None:
    for k in range(len(row)):
        row[k] = min(max((numbers[k] - mean[k]) * gain[k], -limit), limit) if len(mean) else numbers[k]
