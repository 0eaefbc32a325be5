"""Small logs for the tests of `add_data` and `learn_offline`."""

import numpy as np


def counting_log(rows=12, first=0):
    """Row i leads from the observation i to i + 1, with the reward i. No episode ends."""
    numbers = np.arange(first, first + rows)
    obs = np.repeat(numbers[:, None], 3, axis=1).astype(np.float32)
    return {
        "observations": obs,
        "actions": numbers % 3,
        "rewards": numbers.astype(np.float32),
        "next_observations": obs + 1,
        "terminations": np.zeros(rows, bool),
        "truncations": np.zeros(rows, bool),
    }


def everything_in(buffer):
    """The sample that has each stored transition once, env by env."""
    envs, rows = np.divmod(np.arange(buffer.size() * buffer.n_envs), buffer.size())
    return buffer.gather(rows, envs)
