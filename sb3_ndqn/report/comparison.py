"""The part of the report that sets methods against each other."""

from collections import defaultdict
from typing import Any

import gymnasium as gym
import numpy as np

from sb3_ndqn.report.charts import Line, colour, line_chart
from sb3_ndqn.report.runs import LoggedRun
from sb3_ndqn.report.statistics import Scores, chance_of_improvement, interquartile_mean, profile
from sb3_ndqn.use.atari_scores import human_normalized


def compare(runs: list[LoggedRun], methods: list[str]) -> dict[str, Any] | None:
    """Compare the methods that have several finished seeds, on the envs where they all have them."""
    finished = [run for run in runs if run.is_finished and run.training_mean is not None]
    is_evaluated = all(run.evaluation is not None for run in finished)
    raw: dict[tuple[str, str], list[Any]] = defaultdict(list)
    for run in finished:
        raw[run.method, run.env].append(run.evaluation if is_evaluated else run.training_mean)
    seeds = {key: np.array(own) for key, own in raw.items() if len(own) > 1}
    compared = dict.fromkeys(method for method, _ in seeds)
    envs = sorted({env for _, env in seeds if all((method, env) in seeds for method in compared)})
    if not envs:
        return None

    scale, scores = _normalized(envs, {method: [seeds[method, env] for env in envs] for method in compared})
    means = {method: interquartile_mean(own) for method, own in scores.items()}
    leader, *_ = ranking = sorted(means, key=lambda method: -means[method].value)
    rows: list[dict[str, Any]] = [
        {
            "method": method,
            "colour": colour(methods.index(method)),
            "runs": sum(map(len, scores[method])),
            "mean": means[method],
            "chance": None if method == leader else chance_of_improvement(scores[leader], scores[method]),
        }
        for method in ranking
    ]
    thresholds = np.unique(np.concatenate([part for own in scores.values() for part in own]))
    thresholds = np.concatenate([[thresholds[0] - 0.02 * (np.ptp(thresholds) or 1)], thresholds])
    lines = [Line(row["colour"], thresholds, profile(scores[row["method"]], thresholds)) for row in rows]
    return {
        "rows": rows,
        "envs": envs,
        "scale": scale,
        "is_evaluated": is_evaluated,
        "is_uneven": any(len(set(map(len, own))) > 1 for own in scores.values()),
        "left_out": len(runs) - sum(row["runs"] for row in rows),
        "chart": line_chart("Performance profiles: the share of runs above a score", "score", lines, steps=True),
    }


def _normalized(envs: list[str], scores: dict[str, Scores]) -> tuple[str, dict[str, Scores]]:
    """Put each method's scores on a scale that the envs share, and name that scale."""
    if len(envs) == 1:
        return "raw", scores
    games = [gym.registry[env].kwargs.get("game") if env in gym.registry else None for env in envs]
    if all(human_normalized(game, 0) is not None for game in games):
        convert: Any = human_normalized
        return "human-normalised", {method: list(map(convert, games, own)) for method, own in scores.items()}
    pooled = [np.concatenate(parts) for parts in zip(*scores.values(), strict=True)]
    return "scaled from 0 for an env's worst run here to 1 for its best", {
        method: [(part - pool.min()) / (np.ptp(pool) or 1) for part, pool in zip(own, pooled, strict=True)]
        for method, own in scores.items()
    }
