"""The live table of jobs."""

import os
import sys
from collections import Counter
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from statistics import fmean

from sb3_ndqn.distributed.jobs.jobs import Job
from sb3_ndqn.distributed.jobs.runner import Status

_ORDER = ("running", "failed", "waiting", "stopped", "done")
_LIVE_ROWS = 20
_TAIL_BYTES = 512


def showing(statuses: dict[Job, Status], root: Path) -> AbstractContextManager[object]:
    from rich.live import Live  # which comes with the ray extra
    from rich.table import Table
    from rich.text import Text

    def draw() -> Table:
        rows = sorted(statuses.copy().items(), key=lambda row: _ORDER.index(row[1].state))
        counts = ", ".join(f"{n} {state}" for state, n in Counter(status.state for _, status in rows).items())
        table = Table("Run", "State", "Minutes", "Score", "Note", box=None, caption=counts)
        for job, status in rows[:_LIVE_ROWS]:
            name = job.folder.relative_to(root).as_posix()
            table.add_row(*map(Text, (name, status.state, *_minutes_and_score(job), status.note)))
        return table

    return Live(get_renderable=draw, refresh_per_second=0.5, auto_refresh=sys.stdout.isatty())


def _minutes_and_score(job: Job) -> tuple[str, str]:
    """Until a job has its result, its score is the mean of its first env's last games."""
    if (result := job.result()) is not None:
        return f"{result['seconds'] / 60:.1f}", f"{result['mean']:.1f}"
    with suppress(OSError, ValueError, IndexError), (job.folder / "0.monitor.csv").open("rb") as file:
        file.seek(max(file.seek(0, os.SEEK_END) - _TAIL_BYTES, 0))
        games = [line.split(b",") for line in file.read().split(b"\n")[2:-1]]
        return f"{float(games[-1][2]) / 60:.1f}", f"{fmean(float(game[0]) for game in games):.1f}"
    return "", ""
