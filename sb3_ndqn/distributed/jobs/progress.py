"""The live table of jobs."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from rich.console import Console
from rich.live import Live
from rich.table import Table
from rich.text import Text

from sb3_ndqn.distributed.jobs.jobs import Job
from sb3_ndqn.distributed.jobs.runner import Status
from sb3_ndqn.report.runs import recent_games

_ORDER = ("running", "failed", "waiting", "stopped", "done")
_LIVE_ROWS = 20


@contextmanager
def showing(statuses: dict[Job, Status], root: Path) -> Iterator[None]:
    console = Console()
    with Live(
        get_renderable=lambda: _table(statuses, root),
        console=console,
        refresh_per_second=0.5,
        auto_refresh=console.is_terminal,
    ):
        yield


def _table(statuses: dict[Job, Status], root: Path) -> Table:
    rows = sorted(statuses.copy().items(), key=lambda row: _ORDER.index(row[1].state))
    counts = Counter(status.state for _, status in rows)
    table = Table(
        "Run",
        "State",
        "Minutes",
        "Score",
        "Note",
        box=None,
        caption=", ".join(f"{n} {state}" for state, n in counts.items()),
    )
    for job, status in rows[:_LIVE_ROWS]:
        seconds, score = (
            recent_games(job.folder) if (result := job.result()) is None else (result["seconds"], result["mean"])
        )
        figures = ("", "") if score is None else (f"{seconds / 60:.1f}", f"{score:.1f}")
        table.add_row(*map(Text, (job.folder.relative_to(root).as_posix(), status.state, *figures, status.note)))
    return table
