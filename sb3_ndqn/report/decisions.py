"""The page of `ndqn fit`: what a model would have earned, where it departs from the log, and what it has seen."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from sb3_ndqn.estimation.estimate import LEAST_COVERAGE, Estimate, Estimator
from sb3_ndqn.logged.tables.table import Table
from sb3_ndqn.ndqn import NDQN
from sb3_ndqn.report.charts import colour
from sb3_ndqn.report.templates import filled
from sb3_ndqn.run.from_table import choosing, unseen_part

_BANDS, _CATEGORIES_SHOWN, _FEATURES_SHOWN, _CHANGES_SHOWN = 5, 8, 6, 10
_FEWEST_ROWS = 20  # in a band. Fewer would show only chance, and might show a single person.


class Band(NamedTuple):
    """The rows in which a feature has one category, or a range of values."""

    label: str
    rows: int
    logged: list[float]  # the share of each action
    chosen: list[float]
    coverage: float


def render(model: NDQN, data: Table, title: str) -> tuple[str, Estimate]:
    """Return the page for a model that was made from the table, and the estimate on it."""
    unseen = unseen_part(model.training_run, data)
    estimator = Estimator(unseen.load(), data.coding)
    episodes, names = estimator.episodes, data.action_names
    choices, hints = choosing(model, unseen, episodes.features)
    estimate = estimator.estimate(choices, hints)
    rows = pd.DataFrame({"logged": episodes.actions, "chosen": choices, "covered": estimator.are_covered(choices)})
    bands = {
        name: _bands(rows, _labels(column, data.coding.categories.get(name)), len(names))
        for name, column in zip(data.coding.columns, episodes.features.T, strict=True)
    }
    telling = sorted(bands, key=lambda name: -_influence(bands[name]))[:_FEATURES_SHOWN]
    changes = rows[rows.logged != rows.chosen].value_counts(["logged", "chosen"]) / len(rows)
    content: dict[str, Any] = {"title": title, "data": data, "estimate": estimate, "scale": _scale(estimate)}
    content |= {"names": names, "colour": colour, "overall": _band("All rows", rows, len(names))}
    content |= {"changed": changes.sum(), "changes": changes.head(_CHANGES_SHOWN).items()}
    content |= {"bands": {name: bands[name] for name in telling}, "least_coverage": LEAST_COVERAGE}
    content |= {"ranges": _ranges(data), "chosen": model.training_run.provenance_for(data).chosen or {}}
    return filled("decisions.html", **content), estimate


def _labels(column: np.ndarray, categories: list[str] | None) -> pd.Categorical:
    if categories is not None:
        return pd.Categorical.from_codes(column.astype(int), pd.Index(categories))
    edges = np.unique(np.quantile(column, np.arange(1, _BANDS) / _BANDS, method="lower"))
    values = pd.Series(column).groupby(edges.searchsorted(column)).agg(["min", "max"])
    labels = [f"{low:.4g}" if low == high else f"{low:.4g} to {high:.4g}" for low, high in values.to_numpy()]
    texts = np.array(labels)[values.index.searchsorted(edges.searchsorted(column))]
    return pd.Categorical(texts, list(dict.fromkeys(labels)))


def _bands(rows: pd.DataFrame, labels: pd.Categorical, actions: int) -> list[Band]:
    groups = [(str(label), own) for label, own in rows.groupby(labels, observed=True) if len(own) >= _FEWEST_ROWS]
    largest = {label for label, _ in sorted(groups, key=lambda group: -len(group[1]))[:_CATEGORIES_SHOWN]}
    return [_band(label, own, actions) for label, own in groups if label in largest]


def _band(label: str, rows: pd.DataFrame, actions: int) -> Band:
    logged, chosen = ((np.bincount(rows[key], minlength=actions) / len(rows)).tolist() for key in ("logged", "chosen"))
    return Band(label, len(rows), logged, chosen, rows.covered.mean())


def _influence(bands: list[Band]) -> float:
    """Measure how much the model's departure from the log varies between a feature's bands."""
    if not bands:
        return 0.0
    departures = np.array([np.subtract(band.chosen, band.logged) for band in bands])
    sizes = [band.rows for band in bands]
    return float(np.average(abs(departures - np.average(departures, 0, sizes)).sum(axis=1), weights=sizes))


def _scale(estimate: Estimate) -> dict[str, float]:
    """Place the estimate's figures and 0 on one line, in per cent of its length."""
    figures = {"zero": 0.0, "logged": estimate.logged}
    if estimate.mean is not None:
        figures |= {key: getattr(estimate, key) for key in ("low", "mean", "high")}
    lowest, highest = min(figures.values()), max(figures.values())
    return {key: 2 + 96 * (value - lowest) / (highest - lowest or 1) for key, value in figures.items()}


def _ranges(data: Table) -> dict[str, str]:
    extremes = np.concatenate([[block.features.min(axis=0), block.features.max(axis=0)] for block in data.blocks()])
    lows, highs = extremes.min(axis=0), extremes.max(axis=0)
    ranges = {name: f"{lows[place]:.6g} to {highs[place]:.6g}" for place, name in enumerate(data.coding.numbers)}
    for name, values in data.coding.categories.items():
        more = f", and {len(values) - _CATEGORIES_SHOWN} more" * (len(values) > _CATEGORIES_SHOWN)
        ranges[name] = ", ".join(values[:_CATEGORIES_SHOWN]) + more
    return ranges
