"""Fitted Q evaluation: regressing each row's value on its reward plus the policy's value in the next row.

Each round looks one step further ahead, so there are as many as the longest episode has steps. There are two kinds of
fit, which err in different ways. One knows the step that a row is at, and learns the mean reward of the steps left.
The other does not, so that every row teaches every step. K is the fits, and N the rows.
"""

from typing import NamedTuple

import numpy as np

from sb3_ndqn.estimation.inputs import standardised
from sb3_ndqn.estimation.regressors import Regressors
from sb3_ndqn.logged.tables.table import Episodes

_UPDATES, _FEWEST_UPDATES_PER_ROUND, _BATCH = 1600, 8, 128
_ENOUGH_LAST_ROWS = 30
_FIRST_RATE, _LAST_RATE = 0.005, 0.002


class Fits(NamedTuple):
    """Each fit learns from a resample of the episodes, so that the fits differ as those on other logs would."""

    counts: np.ndarray  # [K, episodes], how often each episode is in each resample
    starts: np.ndarray  # [K, episodes], the policy's value in each first row
    errors: np.ndarray  # [K, N], by which a row's reward and next value exceed the value of its action


def fit(episodes: Episodes, inputs: np.ndarray, choices: np.ndarray, action_count: int, count: int) -> Fits:
    """Make `count` fits for the policy that takes the `choices`."""
    rng, steps, horizon = np.random.default_rng(0), episodes.steps, int(episodes.lengths.max())
    knows_step = np.arange(count)[:, None] % 2 == 0
    are_shown = np.column_stack([np.ones((count, inputs.shape[1]), bool), knows_step])
    networks = Regressors(np.column_stack([inputs, standardised(steps[:, None])]), are_shown, action_count, rng)
    counts = rng.multinomial(len(episodes.lengths), np.full(len(episodes.lengths), 1 / len(episodes.lengths)), count)
    # The longest episodes may have met a time limit, which only a fit that knows the step can take for an end.
    has_known_sequel = np.where(steps == horizon - 1, knows_step, ~episodes.have_no_sequel)
    # The first round learns only rewards. Without the step, it stands for the last one, which may hold a payoff.
    are_few_last = np.count_nonzero(steps == horizon - 1) < _ENOUGH_LAST_ROWS
    teach_first = knows_step | (steps == horizon - 1) | are_few_last
    repeats = counts.repeat(episodes.lengths, axis=1)
    units = np.where(knows_step, horizon - steps, 1)
    lowest, highest = min(episodes.rewards.min(), 0), max(episodes.rewards.max(), 0)
    goes_on, both = ~episodes.are_last, np.column_stack([episodes.actions, choices])
    values = np.zeros(repeats.shape)
    for done, rate in enumerate(np.linspace(_LAST_RATE, _FIRST_RATE, horizon)[::-1]):
        is_known = has_known_sequel if done else teach_first
        weights = repeats * is_known
        targets = (episodes.rewards + goes_on * np.roll(values, -1, axis=1)) / units
        mean = _mean(targets, weights)
        deviation = np.sqrt(_mean((targets - mean) ** 2, weights)) + 1e-30
        updates = max(_UPDATES // horizon, _FEWEST_UPDATES_PER_ROUND)
        rows = np.stack([rng.choice(np.arange(len(own)).repeat(own), (updates, _BATCH)) for own in weights], axis=1)
        networks.learn(rows, episodes.actions, (targets - mean) / deviation, rate)
        of_actions, of_choices = networks.predict(both).transpose(2, 0, 1) * deviation
        offset = _mean(targets - of_actions, weights)  # or the noise of the last updates would add up over the rounds
        errors = (targets - of_actions - offset) * units * is_known
        reach = np.minimum(done + 1, np.where(knows_step, units, horizon))
        values = ((of_choices + offset) * units).clip(lowest * reach, highest * reach)
    return Fits(counts, values[:, episodes.first_rows], errors)


def _mean(rows: np.ndarray, weights: np.ndarray) -> np.ndarray:
    return np.average(rows, axis=1, weights=weights, keepdims=True)
