"""Opening whatever the user gave as a log."""

import os
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any, Union
from zipfile import ZipFile, is_zipfile

from gymnasium import spaces
from numpy.lib.npyio import NpzFile

from sb3_ndqn.logged.columns import Piece, as_piece
from sb3_ndqn.logged.minari_log import MinariLog, local_dataset
from sb3_ndqn.logged.npz import npz_columns
from sb3_ndqn.logged.tables.table import Table, TableLog

if TYPE_CHECKING:
    from minari import MinariDataset

LogSource = Union["MinariDataset", Table, TableLog, str, os.PathLike, Mapping[str, Any]]


def open_log(source: Any, action_space: spaces.Space, files: ExitStack) -> Iterable[Piece]:
    """Return the log's pieces, which can be read again and again until `files` is closed."""
    if isinstance(source, TableLog):
        return source
    if isinstance(source, str | os.PathLike):
        path = Path(source).expanduser()
        for file in filter(Path.is_file, (path, Path(f"{path}.npz"))):  # `np.savez` adds the suffix
            if not is_zipfile(file):
                raise ValueError(f"{file} is not an .npz, or was cut short. Use `np.savez`, or read_table for a CSV.")
            return [as_piece(npz_columns(files.enter_context(ZipFile(file)), files))]
        if not isinstance(source, str) or path.is_absolute() or path.suffix[1:].isalpha():
            raise FileNotFoundError(f"There is no file {path}. Give an .npz, or a Minari dataset or its id.")
        source = local_dataset(source)
    if isinstance(source, NpzFile) and source.zip is not None:
        source = npz_columns(source.zip, files)
    if isinstance(source, Mapping):
        return [as_piece(source)]
    if hasattr(source, "iterate_episodes"):
        return MinariLog(source, action_space)
    raise TypeError(f"add_data takes a dict, an .npz's path, or a Minari dataset or id. Got {type(source).__name__}.")
