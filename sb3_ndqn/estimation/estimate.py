"""From several fits to one estimate with an interval, or to the reason why there is none."""

from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy.special import stdtrit

from sb3_ndqn.estimation.coverage import covered_actions
from sb3_ndqn.estimation.fitted_q import fit
from sb3_ndqn.estimation.inputs import inputs_of, standardised
from sb3_ndqn.logged.tables.coding import Coding
from sb3_ndqn.logged.tables.table import Episodes

MOST_ROWS = 50_000  # of a table, on which an estimate rests
FEWEST_EPISODES = 30
LONGEST_EPISODE = 1000
LEAST_COVERAGE = 0.9
_FITS = 8
_CONFIDENCE = 0.9
_WIDEST = 3  # standard deviations of the logged returns, to either side of an estimate


class Estimate(NamedTuple):
    """What a policy would have earned in an episode, without a discount.

    `mean` lies between `low` and `high`, which are a 90% interval. All three are None if the log cannot tell, and
    `reason` then says why. `logged` is what the log's own episodes earned. `coverage` is the share of its rows in which
    the policy takes an action that the log also tried in such rows. `episodes` is the number that all this rests on.
    """

    mean: float | None
    low: float | None
    high: float | None
    logged: float
    coverage: float
    episodes: int
    reason: str | None = None

    def __str__(self) -> str:
        basis = f"The log earned {self.logged:.4g} per episode, over {self.episodes:,} episodes."
        if self.mean is None:
            return f"No estimate: {self.reason} {basis}"
        interval = f"90% interval: {self.low:.4g} to {self.high:.4g}"
        figure = f"The model would have earned {self.mean:.4g} per episode ({interval})."
        return f"{figure} {basis} It covers {self.coverage:.0%} of the model's choices."


class Estimator:
    """Values any number of policies on the same episodes, of which none may have taken part in making them."""

    def __init__(self, episodes: Episodes, coding: Coding) -> None:
        self.episodes = episodes
        self.logged = logged_return(episodes)
        self._action_count = len(coding.action_names)
        self._inputs = inputs_of(episodes.features, coding)

    @cached_property
    def covered(self) -> np.ndarray:
        """Whether the log tried each action in rows like each of its rows."""
        return covered_actions(self._inputs, self.episodes.actions, self.episodes.propensities, self._action_count)

    def are_covered(self, choices: np.ndarray) -> np.ndarray:
        return (choices >= 0) & self.covered[np.arange(len(choices)), choices]

    def estimate(self, choices: np.ndarray, hints: np.ndarray, fits: int = _FITS) -> Estimate:
        """Value the policy that makes these choices in the episodes' rows.

        :param choices: The index of an action of the log, or -1 for one that it lacks
        :param hints: [rows, any], further numbers that may tell a row's value, such as the policy's own Q-values
        """
        count, coverage = len(self.episodes.lengths), float(self.are_covered(choices).mean())
        declined = Estimate(None, None, None, self.logged, coverage, count)
        if reason := self._why_not(coverage):
            return declined._replace(reason=reason)
        figures, corrections = self._fitted(np.where(choices >= 0, choices, self.episodes.actions), hints, fits)
        mean = float(figures.mean() + corrections.mean())
        # The fits share their data, so their mean is hardly surer than one of them.
        margin = float(
            stdtrit(fits - 1, (1 + _CONFIDENCE) / 2) * np.sqrt(figures.var(ddof=1) + corrections.var() / count)
        )
        spread = self.episodes.returns.std()
        if not margin <= max(_WIDEST * spread, abs(mean - self.logged), abs(self.logged) / 10):
            return declined._replace(reason="the fits disagree, as the model leads where the log has seldom been.")
        return declined._replace(mean=mean, low=mean - margin, high=mean + margin)

    def _why_not(self, coverage: float) -> str | None:
        if len(self.episodes.lengths) < FEWEST_EPISODES:
            return (
                f"it takes {FEWEST_EPISODES} episodes that the model has not learnt from. Raise held_out, or add data."
            )
        if self.episodes.lengths.max() > LONGEST_EPISODE:
            return f"an episode has over {LONGEST_EPISODE:,} rows. Split long ones, as by month, with ended=False."
        if coverage < LEAST_COVERAGE:
            return (
                f"in {1 - coverage:.0%} of the rows, the model takes an action that the log never tried in such rows."
            )
        return None

    def _fitted(self, choices: np.ndarray, hints: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
        """Return each fit's figure, and each episode's correction by the errors of the fits that left it out."""
        inputs = np.column_stack([self._inputs, standardised(hints)])
        fits = fit(self.episodes, inputs, choices, self._action_count, count)
        figures = np.average(fits.starts, axis=1, weights=fits.counts)
        were_left_out = (fits.counts == 0).repeat(self.episodes.lengths, axis=1)
        errors = (fits.errors * were_left_out).sum(axis=0) / np.maximum(were_left_out.sum(axis=0), 1)
        return figures, doubly_robust_terms(self.episodes, choices, errors)


def logged_return(episodes: Episodes) -> float:
    """Return the mean return. Episodes that were cut off are taken to go on as the others did, up to the longest."""
    steps = episodes.steps
    rows = np.bincount(steps)
    ending = np.bincount(steps, episodes.are_last & ~episodes.have_no_sequel) / rows
    still_running = np.cumprod([1, *(1 - ending[:-1])])
    return float(still_running @ (np.bincount(steps, episodes.rewards) / rows))


def doubly_robust_terms(episodes: Episodes, choices: np.ndarray, errors: np.ndarray) -> np.ndarray:
    """Return each episode's sum of the fits' errors, weighted by how much likelier the policy makes its path.

    The sum stops at the step that too few episodes reach along the policy's path. It is 0 without propensities.
    """
    terms, weights = np.zeros(len(episodes.lengths)), np.ones(len(episodes.lengths))
    ratios, first_rows = np.nan_to_num((choices == episodes.actions) / episodes.propensities), episodes.first_rows
    for step in range(episodes.lengths.max()):
        is_running = episodes.lengths > step
        rows = first_rows[is_running] + step
        weights[is_running] *= ratios[rows]
        own = weights[is_running]
        if not own.any() or own.sum() ** 2 < FEWEST_EPISODES * (own**2).sum():
            break
        weights /= weights.mean()
        terms[is_running] += weights[is_running] * errors[rows]
    return terms
