"""From what the user gave to a Log."""

import os
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, Union

from gymnasium import spaces
from numpy.lib.npyio import NpzFile

from sb3_ndqn.logged.columns import ColumnLog
from sb3_ndqn.logged.episodes import MinariLog, local_dataset
from sb3_ndqn.logged.log import REQUIRED, Log
from sb3_ndqn.logged.npz import npz_columns

if TYPE_CHECKING:
    from minari import MinariDataset

LogSource = Union["MinariDataset", str, os.PathLike, Mapping[str, Any]]


@contextmanager
def open_log(source: LogSource, action_space: spaces.Space) -> Iterator[Log]:
    with ExitStack() as files:
        if isinstance(source, NpzFile) and source.zip is not None:
            yield ColumnLog(npz_columns(source.zip, files))
        elif isinstance(source, Mapping):
            yield ColumnLog(source)
        elif isinstance(source, str | os.PathLike):
            if (path := _as_file(source)) is None:
                yield MinariLog(local_dataset(str(source)), action_space)
            else:
                yield ColumnLog(npz_columns(files.enter_context(_open_zip(path)), files))
        elif hasattr(source, "iterate_episodes"):
            yield MinariLog(source, action_space)
        else:
            raise TypeError(
                "add_data takes a Minari dataset or its id, the path of an .npz, or a dict of arrays with the keys "
                f"{', '.join(REQUIRED)}. Got {type(source).__name__}."
            )


def _as_file(source: str | os.PathLike) -> Path | None:
    """None for what may be the id of a dataset."""
    path = Path(source).expanduser()
    for each in (path, Path(f"{path}.npz")):  # `np.savez` adds the suffix
        if each.is_file():
            return each
    is_path = not isinstance(source, str) or path.is_absolute() or (path.suffix[1:].isalpha())
    if is_path:
        raise FileNotFoundError(f"There is no file {path}. Give an .npz, or a Minari dataset or its id.")
    return None


def _open_zip(path: Path) -> zipfile.ZipFile:
    try:
        return zipfile.ZipFile(path)
    except zipfile.BadZipFile as error:
        raise ValueError(
            f"{path} is not an .npz, or was cut short. Write it with `np.savez`, or load it yourself and pass a dict."
        ) from error
