"""Putting runs on a page."""

import pandas as pd

from sb3_ndqn.learning.phases import PHASES
from sb3_ndqn.report.charts import colour, line_chart, smoothed
from sb3_ndqn.report.comparison import compare
from sb3_ndqn.report.runs import LoggedRun
from sb3_ndqn.report.templates import filled

_MAX_ACTIONS_SHOWN = 18


def render(runs: list[LoggedRun]) -> str:
    methods = list(dict.fromkeys(run.method for run in runs))
    envs = dict.fromkeys(run.env for run in runs)
    sections = [_section(env, [run for run in runs if run.env == env], methods) for env in envs]
    return filled("page.html", sections=sections, comparison=compare(runs, methods), colour=colour)


def _section(env: str, runs: list[LoggedRun], methods: list[str]) -> dict[str, object]:
    colours = [colour(methods.index(run.method) if len(methods) > 1 else index) for index, run in enumerate(runs)]
    pairs = list(zip(colours, runs, strict=True))
    charts = [
        line_chart(f"Score against {label}", label, (smoothed(own, run.games, x, "score") for own, run in pairs))
        for x, label in (("step", "steps"), ("minutes", "minutes"))
    ]
    for column, title in (("loss", "Loss"), ("mean_max_q", "Mean max Q")):
        lines = (smoothed(own, run.details, "step", column) for own, run in pairs if column in run.details)
        charts.append(line_chart(title, "steps", lines, log=column == "loss"))
    shares = {
        "Action shares, in the last tenth of the games": {run.name: _actions(run.details) for run in runs},
        "Time per phase": {run.name: _phases(run.details) for run in runs},
    }
    return {
        "env": env,
        "runs": pairs,
        "charts": [chart for chart in charts if chart is not None],
        "shares": {title: table for title, totals in shares.items() if (table := _shares(totals)) is not None},
    }


def _actions(details: pd.DataFrame) -> pd.Series:
    counts = details.filter(regex="^action_").tail(max(len(details) // 10, 1)).sum()
    return counts.rename(lambda name: name.removeprefix("action_"))


def _phases(details: pd.DataFrame) -> pd.Series:
    """Add up the seconds of each phase, whose clocks start again at each resume."""
    clocks = details.filter([f"{phase}_seconds" for phase in PHASES])
    restarts = (clocks.sum(axis=1).diff() < 0).cumsum()
    return clocks.groupby(restarts).last().sum().rename(lambda name: name.removesuffix("_seconds"))


def _shares(totals: dict[str, pd.Series]) -> pd.DataFrame | None:
    """Turn totals into shares, with a row for each run that has any. Only the largest columns are kept."""
    rows = {name: own / own.sum() for name, own in totals.items() if own.sum() > 0}
    table = pd.DataFrame.from_dict(rows, orient="index").fillna(0)
    return table.drop(columns=table.sum().sort_values().index[:-_MAX_ACTIONS_SHOWN]) if rows else None
