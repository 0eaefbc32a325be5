"""Reading a file of `torch.save` that holds more than tensors, without running its pickle."""

import zipfile
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch as th

from sb3_ndqn.encoding.pickles import read_large_pickle
from sb3_ndqn.encoding.references import MovedUnpickler, unpickle


def read_torch_file(path: str | Path, trust: bool) -> Any:
    """Read the file onto the CPU. Unless it is trusted, whatever needs code comes as a `Reference`."""
    if trust:
        reader = SimpleNamespace(__name__="pickle", Unpickler=MovedUnpickler, load=unpickle)
        return th.load(path, "cpu", reader, weights_only=False)
    with zipfile.ZipFile(path) as archive:
        folder = archive.namelist()[0].partition("/")[0]
        if f"{folder}/data.pkl" not in archive.namelist():
            raise ValueError(f"{path} is no file of torch's. If it is a whole model, open it with NDQN.load.")
        with archive.open(f"{folder}/data.pkl") as file:
            return read_large_pickle(file, lambda key: archive.read(f"{folder}/data/{key}"))
