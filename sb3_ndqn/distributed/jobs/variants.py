"""The settings that a sweep compares, each under the name of its folder."""

import re
from itertools import product
from math import prod
from pathlib import Path
from typing import NamedTuple

from sb3_ndqn.aliases import Settings
from sb3_ndqn.config.yaml_text import parse_yaml

_MAX_NAME = 120


class Variants(NamedTuple):
    """Each named set of settings, in every combination with the varied values."""

    named: dict[str, Settings]
    varied: dict[str, list[object]]

    @property
    def size(self) -> int:
        return max(len(self.named), 1) * prod(map(len, self.varied.values()))

    def by_folder(self) -> dict[str, Settings]:
        """Return the settings for each folder. If there is nothing to compare, the one folder's name is empty."""
        for name, settings in self.named.items():
            for key in settings.keys() & self.varied.keys():
                raise ValueError(f"The variant {name} sets {key}, and so does --vary. Leave it out of one.")
        found = {}
        combinations = [dict(zip(self.varied, values, strict=True)) for values in product(*self.varied.values())]
        for (name, settings), combination in product((self.named or {"": {}}).items(), combinations):
            folder = _folder_name([name, *(f"{key}={value}" for key, value in combination.items())])
            if folder in found:
                raise ValueError(f"Two variants are the same, or would get one folder's name, {folder}. Drop one.")
            found[folder] = settings | combination
        return found


def read_named(path: Path) -> dict[str, Settings]:
    """Read a YAML file that has a name for each variant, with its settings below that."""
    given = parse_yaml(path.read_bytes(), path)
    form = "Write a name for each variant, with its settings indented below it."
    if not isinstance(given, dict) or not given:
        raise ValueError(f"{path} has no variants. {form}")
    for name, settings in given.items():
        if not isinstance(settings, dict | None):
            raise ValueError(f"In {path}, {name} is {settings!r}, which is no mapping of settings. {form}")
        for key in (key for key in settings or () if ":" in str(key)):
            raise ValueError(f"In {path}, {name} has the key {key!r}. Put a space after its colon.")
        if not _folder_name([str(name)]):
            raise ValueError(f"In {path}, the name {name!r} cannot name a folder. Give it a letter or a digit.")
    return {str(name): settings or {} for name, settings in given.items()}


def _folder_name(parts: list[str]) -> str:
    name = ",".join(re.sub(r"[^\w.=+-]+", "_", part).strip("_") for part in parts if part)
    return name.lstrip("._")[:_MAX_NAME]  # or it could be hidden, or be the folder above
