"""How "auto" chooses its penalty and its returns for a table: by training a few small runs, and estimating each."""

import math
from contextlib import redirect_stdout
from io import StringIO
from typing import Any

from tqdm.auto import tqdm

from sb3_ndqn.aliases import Settings
from sb3_ndqn.estimation.estimate import FEWEST_EPISODES, MOST_ROWS, Estimate, Estimator
from sb3_ndqn.logged.tables.table import KEYS, Table
from sb3_ndqn.persistence.generators import global_generators_kept
from sb3_ndqn.run.from_table import choosing
from sb3_ndqn.run.run import Run

_SHORTEST_HORIZON, _LONGEST_HORIZON = 10, 100
_FITS = 6
_JUDGING = 1 / 3  # of the episodes that the model learns from
_MOST_UPDATES, _MOST_ROWS_LEARNT = 5000, 300_000


def settings_for(model: Any, updates: int, bar: bool) -> Settings:
    """Return what the tryouts have chosen for this model, and hold them first if they are due."""
    run: Run = model.training_run
    if run.provenance is None or not run.choices.is_auto:
        return {}
    if run.provenance.chosen is None and run.table is not None and updates:
        given = run.choices.given_in(run.config)
        run.provenance.chosen = _hold(model, run.table, given, min(updates, _MOST_UPDATES), bar)
    return run.provenance.chosen or {}


def candidates_for(table: Table) -> list[Settings]:
    """List the settings to try. The first copies the log's usual action, and the others come by how often they win."""
    length = len(table) / table.episodes
    gamma = round(1 - 1 / min(max(length, _SHORTEST_HORIZON), _LONGEST_HORIZON), 3)
    rows = [
        (10.0, 1, gamma, 0.0),
        (0.02, 3, gamma, 0.0),
        (0.07, 3, gamma, 0.0),
        (0.0, 1, 1 - 1 / _LONGEST_HORIZON, 0.0),
        (0.3, 1, gamma, 0.3),
    ]
    if length == 1:  # nothing follows a row, so only the noise of its reward matters
        rows = [(10.0, 1, 0.0, 0.0), (0.0, 1, 0.0, 10.0), (0.0, 1, 0.0, 2.0), (0.0, 1, 0.0, 0.3), (0.3, 1, 0.0, 2.0)]
    return [dict(zip(("conservative", "n_steps", "gamma", "weight_decay"), row, strict=True)) for row in rows]


def best_of(estimates: list[Estimate]) -> int:
    """Return the place of the best. A later one must lead by half its margin, and have the higher lower bound."""
    first = estimates[0]
    best, mean, low = (0, first.logged, first.logged) if first.mean is None else (0, first.mean, first.low)
    if mean < first.logged:  # the log gained by its rarer actions, so to copy its usual one is no safe choice
        low = -math.inf
    for place, each in enumerate(estimates[1:], 1):
        if each.mean is not None and (each.low + each.mean) / 2 > mean and each.low > low:  # type: ignore[operator]
            best, mean, low = place, each.mean, each.low
    return best


def _hold(model: Any, table: Table, given: Settings, updates: int, bar: bool) -> Settings:
    left_open = [{name: value for name, value in each.items() if name not in given} for each in candidates_for(table)]
    candidates = [each for place, each in enumerate(left_open) if each not in left_open[:place]]
    if "conservative" in given:  # then the first does not copy the log, and the second is the better guess
        candidates = candidates[1:] or candidates
    if len(candidates) == 1:
        return candidates[0]
    border = (1 - _JUDGING) * table.keys[-1] / KEYS
    learnt, judging = table.share(0, border).sample(_MOST_ROWS_LEARNT), table.share(border, 1).sample(MOST_ROWS)
    if judging.episodes < FEWEST_EPISODES or given.get("recurrent"):
        print(f"auto cannot compare settings on this table, so it takes {candidates[0]}")
        return candidates[0]
    estimator, estimates = Estimator(judging.load(), table.coding), []
    for candidate in tqdm(candidates, "Trying settings", disable=not bar):
        with redirect_stdout(StringIO()), global_generators_kept():
            options = given | candidate | {"seed": model.seed or 0, "device": model.device}
            pilot = type(model).from_data(learnt, held_out=0, **options)
            pilot.training_run.provenance.chosen = {}
            pilot.learn_offline(updates)
        estimates.append(estimator.estimate(*choosing(pilot, judging, estimator.episodes.features), _FITS))
    best = best_of(estimates)
    fallback = "that" if "conservative" in given else "the logged behaviour"
    why = "it can be shown to earn most" if best else f"nothing can be shown to earn more than {fallback}"
    print(f"auto tried {len(candidates)} settings and takes {candidates[best]}, as {why}.")
    return candidates[best]
