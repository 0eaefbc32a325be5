"""Finding what `-conf` names, and choosing the entry in it for an env."""

import difflib
import importlib
import re
import warnings
from collections.abc import Iterable, Mapping
from importlib.util import find_spec
from pathlib import Path

import gymnasium as gym

from sb3_ndqn.config.yaml_text import parse_yaml
from sb3_ndqn.zoo.entry import KEYS, Entry

_PACKAGE = Path(__file__).parents[1]
# A wheel has the presets inside the package. In a checkout they lie beside it.
SHIPPED = _PACKAGE / "hyperparams" if (_PACKAGE / "hyperparams").is_dir() else _PACKAGE.parent / "hyperparams"
_LIKENESS_OF_A_TYPO = 0.85


def find_config(name: str | None) -> str:
    """Return the user's own file or module of that name, or else the path of that preset."""
    preset = SHIPPED / f"{(name or 'ndqn').removesuffix('.yml')}.yml"
    return name if name and (Path(name).is_file() or not preset.is_file()) else str(preset)


def read_entry(source: str, env_id: str, is_atari: bool) -> Entry:
    """Return the entry that the Zoo would choose. An error in a Python file is passed on as it is."""
    entries = _read_entries(source)
    fallback = "atari" if is_atari else "default"
    name = env_id if env_id in entries else fallback
    if name != env_id:
        _refuse_near_miss(source, map(str, entries), env_id)
    if not isinstance(entries.get(name), Mapping):
        raise ValueError(
            f"{source} has no usable entry for {env_id}. It needs the env's id, or {fallback}, as a key with the "
            f"settings indented below it. Its keys are: {', '.join(map(str, entries)) or 'none'}."
        )
    print(f"Loading hyperparameters from: {source}\nUsing its entry {name!r}")
    return dict(entries[name])


def _read_entries(source: str) -> Mapping[str, Entry]:
    path = Path(source)
    if path.is_file() and path.suffix.lower() != ".py":
        content = path.read_bytes()
        entries = parse_yaml(content, source)
        entries = entries if isinstance(entries, dict) else {}
        for key in entries.keys() & KEYS:
            if f"{key}: &".encode() not in content:  # an anchor serves the entries
                raise ValueError(f"In {source}, {key} is outside every entry. Indent it below an env's id or default.")
        return entries
    if path.is_file():
        exec(compile(path.read_bytes(), source, "exec"), names := {})
    elif re.fullmatch(r"\w+(\.\w+)*(?<!\.yml)(?<!\.yaml)", source) and find_spec(source.partition(".")[0]):
        names = vars(importlib.import_module(source))
    else:
        presets = ", ".join(sorted(preset.stem for preset in SHIPPED.glob("*.yml")))
        raise ValueError(f"-conf {source} is no file, no module and none of the presets, which are: {presets}.")
    if not isinstance(names.get("hyperparams"), Mapping):
        raise ValueError(f"{source} defines no `hyperparams`. Make that a dict from env ids to their settings.")
    return names["hyperparams"]


def _refuse_near_miss(source: str, keys: Iterable[str], env_id: str) -> None:
    """A key that is no env's id, and is much like this one's, was meant for it."""
    forms = (env_id, env_id.rpartition("/")[2])
    short_forms = {_letters(form) for whole in forms for form in (whole, re.sub(r"-v\d+$", "", whole))}
    for key in set(keys) - {*gym.registry, "default", "atari"}:
        is_close = difflib.SequenceMatcher(None, _letters(key), _letters(env_id)).ratio() >= _LIKENESS_OF_A_TYPO
        problem = f"{source} has no entry for {env_id}, but it has one for {key!r}, which is no env's id."
        if _letters(key) in short_forms or (is_close and re.findall(r"\d+", key) == re.findall(r"\d+", env_id)):
            raise ValueError(f"{problem} Spell that key {env_id}, or add an entry of that name.")
        if is_close:  # another size or version of the env, which this program may not have registered
            warnings.warn(f"{problem} That entry is not used.", stacklevel=1)


def _letters(env_id: str) -> str:
    return re.sub(r"[\W_]", "", env_id.lower())
