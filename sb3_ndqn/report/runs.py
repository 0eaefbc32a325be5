"""Reading run folders, which may be half written. Nothing in them is unpickled or evaluated."""

import json
import os
import re
import zipfile
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from sb3_ndqn.report.tables import read_numbers

_MAX_RUNS = 2000
_MONITORS = "*monitor.csv"
_CURVES = ("loss", "mean_max_q")
_TENSORBOARD_DELAY = 120  # the most seconds from building the envs to opening the log
# A spreadsheet splits Monitor's line of JSON into cells and doubles its quotes, after which it is no JSON.
_START = re.compile(r't_start"*: *(\d+(?:\.\d+)?)')
_ENV_ID = re.compile(r'env_id"*: *"+(?!None")((?:[^"\\]|\\u\w{4})+)"')


class LoggedRun(NamedTuple):
    name: str
    env: str
    method: str  # what the seeds of one setting share
    is_finished: bool  # unless its folder shows otherwise
    games: pd.DataFrame  # step, minutes and score
    details: pd.DataFrame  # step, and such of EpisodeLog's columns as the run has
    evaluation: float | None  # the mean score of the last one
    notes: list[str]  # on what could not be read from the run's files

    @property
    def training_mean(self) -> float | None:
        """The mean score of the last tenth of the games, or of the last 100 if those are fewer."""
        count = min(max(len(self.games) // 10, 1), 100)
        return float(self.games["score"].tail(count).mean()) if len(self.games) else None


def find_runs(roots: Iterable[Path]) -> dict[Path, str]:
    """Return each folder with Monitor files, and a name that tells it from the others."""
    folders: dict[Path, None] = {}
    for root in roots:
        found = {path.parent.resolve() for path in root.rglob(_MONITORS)}
        if not found:
            raise FileNotFoundError(f"{root} holds no run: there is no monitor.csv in or below it.")
        folders |= dict.fromkeys(sorted(found, key=lambda path: re.sub(r"\d+", lambda n: n[0].zfill(12), str(path))))
    if len(folders) > _MAX_RUNS:
        raise ValueError(f"A report holds up to {_MAX_RUNS:,} runs, not {len(folders):,}. Name fewer folders.")
    common = os.path.commonpath([folder.parent for folder in folders])
    return {folder: folder.relative_to(common).as_posix() for folder in folders}


def read_run(folder: Path, name: str) -> LoggedRun:
    monitors = [read_numbers(path, ["r", "l", "t"]) for path in sorted(folder.glob(_MONITORS))]
    starts = [given and float(given[1]) for given in (_START.search(each.preamble) for each in monitors)]
    started = min(filter(None, starts), default=0.0)
    clocked = [rows.assign(t=rows.t + (start or started)) for (_, rows, _), start in zip(monitors, starts, strict=True)]
    table = pd.concat(clocked).sort_values("t", kind="stable", ignore_index=True)
    config = next(folder.glob("*/config.yml"), None)
    steps = table["l"].cumsum() / (_frame_skip(config.read_text("utf-8")) if config else 1)
    games = pd.DataFrame({"step": steps, "minutes": (table["t"] - started) / 60, "score": table["r"]})

    env_id = _ENV_ID.search("".join(each.preamble for each in monitors))
    env = json.loads(f'"{env_id[1]}"') if env_id else config.parent.name if config else "Unknown env"
    method = Path(name).parent.as_posix() if "/" in name else folder.parent.name
    is_finished = config is None or Path(f"{config.parent}.zip").exists()
    if (folder / "snapshots").is_dir():
        is_finished = (folder / "snapshots" / "finished").exists()
    notes = [note for monitor in monitors for note in monitor.notes]
    details = _read_episode_log(folder / "episodes.csv", notes)
    details = _read_tensorboard(folder, started) if details.empty else details
    return LoggedRun(name, env, method, is_finished, games, details, _read_evaluation(folder), notes)


def read_evaluations(folder: Path) -> dict[int, float]:
    """Return the mean score by step. SB3 writes the file in place, so a live run's may be unreadable for a moment."""
    errors = (OSError, ValueError, EOFError, KeyError, zipfile.BadZipFile)
    with suppress(*errors), np.load(folder / "evaluations.npz") as file:
        return dict(zip(file["timesteps"].tolist(), file["results"].mean(axis=1).tolist(), strict=True))
    return {}


def _read_evaluation(folder: Path) -> float | None:
    with suppress(OSError, ValueError, KeyError):
        return float(json.loads((folder / "result.json").read_bytes())["mean"])
    evaluations = read_evaluations(folder)
    return evaluations[max(evaluations)] if evaluations else None


def _frame_skip(config: str) -> int:
    """Return the frames per step. Under AtariWrapper, a Monitor counts frames."""
    given = re.search(r"frame_skip: (\d+)", config)
    return max(int(given[1]), 1) if given else 4 if "AtariWrapper" in config else 1


def _read_episode_log(path: Path, notes: list[str]) -> pd.DataFrame:
    """Read episodes.csv. The scores do not depend on it, so what is wrong with it is only added to `notes`."""
    try:
        _, table, own_notes = read_numbers(path, ["step"], "|".join([*_CURVES, "action_.+", ".+_seconds"]))
    except (FileNotFoundError, ValueError) as error:
        notes += [str(error)] if path.exists() else []
        return pd.DataFrame()
    missing = [name for name in _CURVES if name not in table and not table.empty]
    notes += [*own_notes, *(f"{path} has no column {name}, so that curve is left out." for name in missing)]
    return table.sort_values("step", kind="stable", ignore_index=True)


def _read_tensorboard(folder: Path, started: float) -> pd.DataFrame:
    events = [*folder.rglob("events.out.tfevents.*")] or _tensorboard_files(folder, started)
    if not events:
        return pd.DataFrame({"step": []})
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    curves = EventAccumulator(str(events[0].parent)).Reload()
    names = [name for name in _CURVES if f"train/{name}" in curves.Tags()["scalars"]]
    columns = {name: {event.step: event.value for event in curves.Scalars(f"train/{name}")} for name in names}
    return pd.DataFrame(columns).sort_index().rename_axis("step").reset_index()


def _tensorboard_files(folder: Path, started: float) -> list[Path]:
    """Find a run's event file, which the Zoo keeps elsewhere: the only one that began just after the run."""
    arguments = next(folder.glob("*/args.yml"), None)
    given = arguments and re.search(r"- tensorboard_log\n +- ([^'\n].*)", arguments.read_text("utf-8"))
    if not arguments or not given:
        return []
    files = Path(given[1], arguments.parent.name).glob(f"{folder.parent.name.upper()}_*/events.out.tfevents.*")
    close = [file for file in files if -1 <= int(file.name.split(".")[3]) - started <= _TENSORBOARD_DELAY]
    return close if len(close) == 1 else []
