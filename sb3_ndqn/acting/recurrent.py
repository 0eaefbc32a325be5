"""A recurrent network's state, between the form that `predict` shares with RecurrentPPO and our own."""

import numpy as np

from sb3_ndqn.spaces.observations import all_finite


def joined(state: tuple[np.ndarray, ...] | None, starts: np.ndarray | None, rows: int, width: int) -> np.ndarray:
    """Join two arrays of [1, rows, size] into one of [rows, width]. An episode starts from zeros."""
    if starts is not None and np.size(starts) not in (1, rows):
        raise ValueError(f"episode_start needs a flag for each of {rows} observations. Got {np.size(starts)}.")
    if state is None:
        if starts is not None and not np.all(starts):
            raise ValueError(
                "This recurrent model got state=None in mid-episode, so it would play without its memory. Pass the "
                "state that the last call of predict returned. sb3-contrib's masked evaluate_policy drops it: use "
                "stable_baselines3.common.evaluation.evaluate_policy, on sb3_ndqn.envs.pass_masks(env) for masks."
            )
        return np.zeros((rows, width), np.float32)
    if len(state) != 2 or any(np.shape(part) != (1, rows, width // 2) for part in state):
        raise ValueError(
            f"For {rows} observations, state must be two arrays of shape {(1, rows, width // 2)}. Pass what the last "
            "call of predict returned for the same envs, or None."
        )
    states = np.concatenate([part[0] for part in state], axis=1, dtype=np.float32)
    if starts is not None:
        states = np.where(np.reshape(starts, (-1, 1)), np.float32(0), states)
    if not all_finite(states):
        raise ValueError("state holds NaN or infinity. Pass what the last call of predict returned, or None.")
    return states


def parted(states: np.ndarray) -> tuple[np.ndarray, ...]:
    return tuple(np.split(states[None], 2, axis=2))
