"""Reading what `-conf` names, and choosing the entry in it for an env."""

import difflib
import importlib
import re
import warnings
from collections.abc import Collection, Mapping
from pathlib import Path

import gymnasium as gym

from sb3_ndqn.config.yaml_text import parse_yaml
from sb3_ndqn.zoo.config import KEYS, SHIPPED, Entry

_LIKENESS_OF_A_TYPO = 0.85


def read_entry(source: str, env_id: str, is_atari: bool) -> tuple[str, Entry]:
    """The entry that the Zoo would choose, and its name. An error in a Python file is passed on as it is."""
    entries = _read_entries(source)
    fallback = "atari" if is_atari else "default"
    name = env_id if env_id in entries else fallback
    if name != env_id:
        _refuse_near_miss(source, [str(key) for key in entries], env_id)
    if not isinstance(entry := entries.get(name), Mapping):
        raise ValueError(
            f"{source} has no usable entry for {env_id}. It needs the env's id, or {fallback}, as a key with the "
            f"settings indented below it. Its keys are: {', '.join(map(str, entries)) or 'none'}."
        )
    return name, dict(entry)


def _read_entries(source: str) -> Mapping[str, object]:
    path = Path(source)
    content = b""
    if path.suffix.lower() == ".py":
        names: dict[str, object] = {}
        exec(compile(path.read_bytes(), source, "exec"), names)
        entries = _hyperparams_in(names, source)
    elif path.suffix.lower() in (".yml", ".yaml") or path.is_file():
        content = path.read_bytes()
        entries = parse_yaml(content, source)
    else:
        entries = _hyperparams_in(_module_names(source), source)
    if not isinstance(entries, Mapping):
        return {}
    for key in entries:
        if key in KEYS and f"{key}: &".encode() not in content:  # an anchor serves the entries
            raise ValueError(
                f"In {source}, {key} is outside every entry, where it has no effect. Indent it below an env's id, "
                "or below default."
            )
    return entries


def _hyperparams_in(names: Mapping[str, object], source: str) -> object:
    if "hyperparams" not in names:
        raise ValueError(f"{source} defines no `hyperparams`. Make that a dict from env ids to their settings.")
    return names["hyperparams"]


def _module_names(name: str) -> Mapping[str, object]:
    if re.fullmatch(r"\w[\w.-]*", name):
        try:
            return vars(importlib.import_module(name))
        except ModuleNotFoundError as error:
            if not f"{name}.".startswith(f"{error.name}."):  # the module is there, and what it imports is not
                raise
    shipped = ", ".join(sorted(path.stem for path in SHIPPED.glob("*.yml")))
    raise ValueError(f"-conf {name} is no file, no module and none of the shipped files, which are: {shipped}.")


def _refuse_near_miss(source: str, keys: Collection[str], env_id: str) -> None:
    """A key that is no env's id, and is much like this one's, was meant for it."""
    name = env_id.rpartition("/")[2]
    shortened = {_plain(form) for whole in (env_id, name) for form in (whole, re.sub(r"-v\d+$", "", whole))}
    for key in keys:
        if key in gym.registry or key in ("default", "atari"):
            continue
        is_close = difflib.SequenceMatcher(None, _plain(key), _plain(env_id)).ratio() >= _LIKENESS_OF_A_TYPO
        problem = f"{source} has no entry for {env_id}, but it has one for {key!r}, which is no env's id."
        if _plain(key) in shortened or (is_close and re.findall(r"\d+", key) == re.findall(r"\d+", env_id)):
            raise ValueError(f"{problem} Spell that key {env_id}, or add an entry of that name.")
        if is_close:  # another size or version of the env, which this program may not have registered
            warnings.warn(f"{problem} That entry is not used.", stacklevel=1)


def _plain(env_id: str) -> str:
    return re.sub(r"[\W_]", "", env_id.lower())
