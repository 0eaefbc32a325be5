"""Reading run folders, which may be half written. Nothing in them is unpickled or evaluated."""

import json
import os
import re
import zipfile
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from sb3_ndqn.report.tables import read_table

MAX_RUNS = 2000
LAST_GAMES = 100
_MONITORS = "*monitor.csv"
_CURVES = ("loss", "mean_max_q")
_DETAILS = re.compile("|".join([*_CURVES, "action_.+", ".+_seconds"]))
# A spreadsheet splits Monitor's line of JSON into cells and doubles its quotes, after which it is no JSON.
_START, _ENV_ID = re.compile(r't_start"*: *(\d+(?:\.\d+)?)'), re.compile(r'env_id"*: *"+((?:[^"\\]|\\u\w{4})+)"')
_TAIL_BYTES = 512
_TENSORBOARD_DELAY = 120  # the most seconds from building the envs to opening the log


@dataclass
class Run:
    name: str
    env: str
    method: str  # what its seeds share
    is_finished: bool  # unless its folder shows otherwise
    games: pd.DataFrame  # step, minutes and score
    details: pd.DataFrame  # step, and such of EpisodeLog's columns as the run has
    evaluation: float | None  # the mean of its last
    notes: list[str]  # on what could not be read from its files

    @property
    def training_mean(self) -> float | None:
        """Of the last games: a tenth of them, up to 100."""
        count = min(max(len(self.games) // 10, 1), LAST_GAMES)
        return float(self.games["score"].tail(count).mean()) if len(self.games) else None


def find_runs(roots: Iterable[Path]) -> dict[Path, str]:
    """Each folder with Monitor files, and a name that tells it from the others."""
    folders: dict[Path, None] = {}
    for root in roots:
        found = {path.parent.resolve() for path in root.rglob(_MONITORS)}
        if not found:
            raise FileNotFoundError(f"{root} holds no run: there is no monitor.csv in or below it.")
        folders |= dict.fromkeys(sorted(found, key=lambda path: re.sub(r"\d+", lambda n: n[0].zfill(12), str(path))))
    if len(folders) > MAX_RUNS:
        raise ValueError(f"A report holds up to {MAX_RUNS:,} runs, and these are {len(folders):,}. Name fewer folders.")
    common = os.path.commonpath([folder.parent for folder in folders])
    return {folder: folder.relative_to(common).as_posix() for folder in folders}


def read_run(folder: Path, name: str) -> Run:
    monitors = [read_table(path, ["r", "l", "t"]) for path in sorted(folder.glob(_MONITORS))]
    starts = [float(given[1]) if (given := _START.search(monitor.preamble)) else None for monitor in monitors]
    started = min((start for start in starts if start is not None), default=0.0)
    settings = next(folder.glob("*/config.yml"), None)
    ids = [json.loads(f'"{given}"') for monitor in monitors for given in _ENV_ID.findall(monitor.preamble)]
    env = next((given for given in ids if given != "None"), None)
    env = env or (settings.parent.name if settings else "Unknown env")
    method = Path(name).parent.as_posix() if "/" in name else folder.parent.name
    is_finished = settings is None or settings.parent.with_name(f"{settings.parent.name}.zip").exists()
    if (folder / "snapshots").is_dir():
        is_finished = (folder / "snapshots" / "finished").exists()

    table = pd.concat(
        monitor.numbers.assign(time=monitor.numbers["t"] + (started if start is None else start))
        for monitor, start in zip(monitors, starts, strict=True)
    ).sort_values("time", kind="stable")
    frames_per_step = _frame_skip(settings.read_text(errors="replace")) if settings else 1
    steps, minutes = table["l"].cumsum() / frames_per_step, (table["time"] - started) / 60
    table = pd.DataFrame({"step": steps, "minutes": minutes, "score": table["r"]}).reset_index(drop=True)
    details, notes = _read_episode_log(folder / "episodes.csv")
    details = _read_tensorboard(folder, started) if details is None else details
    notes += [note for monitor in monitors for note in monitor.notes]
    return Run(name, env, method, is_finished, table, details, _read_evaluation(folder), notes)


def recent_games(folder: Path) -> tuple[float, float | None]:
    """How many seconds a live run has trained, and the mean of its first env's last games."""
    with suppress(OSError, ValueError), (folder / "0.monitor.csv").open("rb") as file:
        file.seek(max(file.seek(0, os.SEEK_END) - _TAIL_BYTES, 0))
        rows = [line.split(b",") for line in file.read().split(b"\n")[2:-1]]
        if rows:
            return float(rows[-1][2]), float(np.mean([float(row[0]) for row in rows]))
    return 0.0, None


def _frame_skip(settings: str) -> int:
    """Under AtariWrapper, Monitor counts frames."""
    given = re.search(r"frame_skip: (\d+)", settings)
    return max(int(given[1]), 1) if given else 4 if "AtariWrapper" in settings else 1


def _read_episode_log(path: Path) -> tuple[pd.DataFrame | None, list[str]]:
    """The scores do not depend on it, so what is wrong with it is only noted."""
    if not path.is_file():
        return None, []
    try:
        _, table, notes = read_table(path, ["step"], _DETAILS.fullmatch)
    except ValueError as error:
        return None, [str(error)]
    if table.empty:
        return None, notes
    notes += [f"{path} has no column {name}, so that curve is left out." for name in _CURVES if name not in table]
    return table.sort_values("step", kind="stable", ignore_index=True), notes


def _read_tensorboard(folder: Path, started: float) -> pd.DataFrame:
    events = [*folder.rglob("events.out.tfevents.*")] or _tensorboard_files(folder, started)
    if not events:
        return pd.DataFrame({"step": []})
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    curves = EventAccumulator(str(events[0].parent)).Reload()
    tags = {"train/loss": "loss", "train/mean_max_q": "mean_max_q"}
    columns = {
        column: {event.step: event.value for event in curves.Scalars(tag)}
        for tag, column in tags.items()
        if tag in curves.Tags()["scalars"]
    }
    return pd.DataFrame(columns).sort_index().rename_axis("step").reset_index()


def _tensorboard_files(folder: Path, started: float) -> list[Path]:
    """The Zoo keeps these apart from the run, whose own is the one that began just after it. If two did, neither."""
    arguments = next(folder.glob("*/args.yml"), None)
    given = arguments and re.search(r"- tensorboard_log\n +- ([^'\n].*)", arguments.read_text(errors="replace"))
    if not arguments or not given:
        return []
    files = Path(given[1], arguments.parent.name).glob(f"{folder.parent.name.upper()}_*/events.out.tfevents.*")
    close = [file for file in files if -1 <= int(file.name.split(".")[3]) - started <= _TENSORBOARD_DELAY]
    return close if len(close) == 1 else []


def _read_evaluation(folder: Path) -> float | None:
    with suppress(OSError, ValueError, KeyError):
        return float(json.loads((folder / "result.json").read_text())["mean"])
    evaluations = read_evaluations(folder)
    return evaluations[max(evaluations)] if evaluations else None


def read_evaluations(folder: Path) -> dict[int, float]:
    """The mean score by step. SB3 writes the file in place, so a live run's may be unreadable for a moment."""
    with (
        suppress(OSError, ValueError, EOFError, KeyError, zipfile.BadZipFile),
        np.load(folder / "evaluations.npz") as file,
    ):
        return dict(zip(file["timesteps"].tolist(), file["results"].mean(axis=1).tolist(), strict=True))
    return {}
