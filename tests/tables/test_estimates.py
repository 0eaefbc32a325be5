import numpy as np
import pandas as pd
import pytest

from sb3_ndqn import read_table
from sb3_ndqn.estimation import fitted_q
from sb3_ndqn.estimation.coverage import possible_everywhere
from sb3_ndqn.estimation.estimate import Estimate, Estimator, doubly_robust_terms, logged_return
from sb3_ndqn.logged.tables.table import Episodes
from sb3_ndqn.run.tryouts import best_of


@pytest.fixture(autouse=True)
def short_fits(monkeypatch):
    monkeypatch.setattr(fitted_q, "_UPDATES", 450)


def savings(chance, episodes=400):
    """Three steps. Each pays the level, which starts at 0. Action 1 costs 0.5 and raises the level by 1."""
    rng = np.random.default_rng(0)
    actions = (rng.random((episodes, 3)) < chance).astype(int)
    actions[0, 0] = 1
    levels = actions.cumsum(axis=1) - actions
    columns = {"level": levels, "action": actions, "reward": levels - actions / 2 + rng.normal(0, 0.3, levels.shape)}
    columns |= dict(zip(("id", "step"), np.indices(levels.shape), strict=True))
    frame = pd.DataFrame({name: column.ravel() for name, column in columns.items()})
    table = read_table(frame, ["level", "step"], "action", "reward", "id", "step")
    return Estimator(table.load(), table.coding)


def always(estimator, action):
    rows = len(estimator.episodes.actions)
    return estimator.estimate(np.full(rows, action), np.zeros((rows, 1)))


@pytest.mark.parametrize(("action", "truth"), [(1, 0 + 1 + 2 - 1.5), (0, 0)])
def test_the_estimate_of_another_policy_than_the_logs(action, truth):
    estimate = always(savings(0.5), action)
    assert estimate.low < truth < estimate.high
    assert estimate.high - estimate.low < 0.7
    assert (estimate.logged, estimate.coverage, estimate.episodes) == (pytest.approx(0.75, abs=0.15), 1, 400)


@pytest.mark.parametrize(
    ("log", "action", "reason"), [((0,), 1, "never tried"), ((0.5,), -1, "never tried"), ((0.5, 29), 1, "30 episodes")]
)
def test_it_declines_where_the_log_cannot_tell(log, action, reason):
    estimate = always(savings(*log), action)
    assert estimate[:3] == (None, None, None)
    assert reason in str(estimate)


def episodes_of(lengths, are_cut=None, rewards=None, actions=None, propensities=None):
    return Episodes(
        None, np.zeros(sum(lengths)) if actions is None else actions, rewards, propensities, np.array(lengths), are_cut
    )


def test_the_logged_return_lets_cut_episodes_go_on_as_the_others_did():
    """One of the three ends after the first step, whose mean is 2. The only second step pays 9."""
    rewards = np.array([1.0, 2, 3, 9])
    assert logged_return(episodes_of([1, 1, 2], np.array([False, True, False]), rewards)) == 2 + 2 / 3 * 9
    assert logged_return(episodes_of([1, 1, 2], np.zeros(3, bool), rewards)) == 15 / 3


def test_the_correction_weighs_errors_by_propensity_until_few_episodes_follow_the_policy():
    actions = np.column_stack([np.arange(80) < 60, np.arange(80) < 20]).ravel().astype(int)
    propensities = np.where(np.arange(80) < 20, 0.25, 0.5).repeat(2)
    episodes = episodes_of([2] * 80, actions=actions, propensities=propensities)
    terms = doubly_robust_terms(episodes, np.ones(160, int), errors=np.tile([3.0, 100], 80))
    assert terms.tolist() == [3 * 4 / 2] * 20 + [3 * 2 / 2] * 40 + [0] * 20  # the weights' mean is 2
    unknown = episodes._replace(propensities=np.full(160, np.nan))
    assert not doubly_robust_terms(unknown, np.ones(160, int), np.ones(160)).any()


@pytest.mark.parametrize(
    ("figures", "expected"),
    [
        ([(10, 1), (14, 10), None], 0),
        ([(10, 1), (14, 4), (15, 4)], 1),
        ([(10, 1), (14, 4), (17, 4)], 2),
        ([(13, 1), (20, 12)], 0),
        ([(10, 1), (20, 12)], 1),
        ([None, (11, 1)], 0),
        ([None, (14, 1)], 1),
    ],
)
def test_a_candidate_must_lead_clearly(figures, expected):
    """Each has a mean and a margin. The log earned 12."""
    bounds = [(each[0], each[0] - each[1], each[0] + each[1]) if each else (None,) * 3 for each in figures]
    assert best_of([Estimate(*each, 12, 1, 100) for each in bounds]) == expected


def test_a_payoff_in_the_last_row_counts_though_no_feature_shows_the_step():
    rng, (ids, steps) = np.random.default_rng(0), np.indices((200, 4)).reshape(2, -1)
    columns = {"id": ids, "step": steps, "noise": rng.random(800), "action": rng.integers(2, size=800)}
    table = read_table(
        pd.DataFrame(columns | {"reward": 10 * (steps == 3)}), ["noise"], "action", "reward", "id", "step"
    )
    assert always(Estimator(table.load(), table.coding), 1).mean == pytest.approx(10, abs=0.5)


def test_propensities_show_which_actions_always_had_a_chance():
    """Each row tosses a coin: between 0 and 1 in the first half, and between 0 and 2 in the second."""
    was_taken = np.array([0, 1] * 100 + [0, 2] * 100)[:, None] == np.arange(3)
    assert possible_everywhere(was_taken, np.full(400, 0.5)).tolist() == [True, False, False]
    assert not possible_everywhere(was_taken, np.full(400, np.nan)).any()
