"""Charts as SVG images. They hold no text of the user's, which stays in the page where it is escaped."""

import base64
import io
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from matplotlib import colormaps, rc_context
from matplotlib.colors import to_hex
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

_POINTS = 250
_SMOOTHING = 25  # a line's running mean covers a 25th of its run, up to 100 games


class Chart(NamedTuple):
    title: str
    source: str  # a data URL


class Line(NamedTuple):
    colour: str
    x: Any
    y: Any


def colour(index: int) -> str:
    return to_hex(colormaps["tab10"](index) if index < 10 else colormaps["tab20b"]((index - 10) * 7 % 20))


def smoothed(own_colour: str, table: pd.DataFrame, x: str, y: str) -> Line:
    table = table[[x, y]].replace([np.inf, -np.inf], np.nan).dropna()
    means = table[y].rolling(min(max(len(table) // _SMOOTHING, 1), 100), min_periods=1).mean()
    kept = np.unique(np.linspace(0, len(table) - 1, min(len(table), _POINTS)).astype(int))
    return Line(own_colour, table[x].to_numpy()[kept], means.to_numpy()[kept])


def line_chart(title: str, x_label: str, lines: Iterable[Line], log: bool = False, steps: bool = False) -> Chart | None:
    lines = [line for line in lines if len(line.x)]
    if not lines:
        return None
    figure = Figure(figsize=(5.2, 3.1), layout="constrained")
    axes = figure.add_subplot()
    for line in lines:
        style: Any = {"marker": "o" if len(line.x) == 1 else "", "drawstyle": "steps-post" if steps else "default"}
        axes.plot(line.x, line.y, color=line.colour, linewidth=1.3, alpha=0.85, **style)
    axes.set(xlabel=x_label, yscale="log" if log and all((line.y > 0).all() for line in lines) else "linear")
    if x_label == "steps":
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)
    svg = io.BytesIO()
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "ndqn"}):
        figure.savefig(svg, format="svg", metadata={"Date": None, "Creator": None})
    return Chart(title, f"data:image/svg+xml;base64,{base64.b64encode(svg.getvalue()).decode()}")
