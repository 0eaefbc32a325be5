"""Laying the settings of a trial, or those of `-params`, over an entry."""

from collections.abc import Mapping

from sb3_ndqn.run import auto
from sb3_ndqn.zoo.config import Entry

# The options that have settings, each with the setting that a plain value stands for. A switch has none.
_SHORT_FORMS: dict[str, str | None] = {
    **dict.fromkeys(("noisy", "prioritized", "munchausen", "augment", "recurrent")),
    **dict.fromkeys(("head", "torso", "bonus", "exploration", "sampler"), "kind"),
    "ensemble": "heads",
    "actors": "count",
}


def overlay(entry: Entry, changes: Entry) -> Entry:
    """Return the entry with these changes. An option keeps those of its settings that the change does not name."""
    merged = entry | changes
    for name in _SHORT_FORMS.keys() & entry.keys() & changes.keys():
        merged[name] = _changed_option(name, entry[name], changes[name])
    if entry.get("policy") == auto.NAME and merged["policy"] != auto.NAME:
        merged.setdefault("auto_settings", True)
    return merged


def overlay_trial(entry: Entry, drawn: Entry) -> Entry:
    """Return the entry with a trial's settings. Those `policy_kwargs` that the trial did not draw stay too."""
    merged = overlay(entry, drawn)
    own, new = entry.get("policy_kwargs"), drawn.get("policy_kwargs")
    if own and new and isinstance(own, str | dict) and isinstance(new, str | dict):
        is_text = isinstance(own, str) or isinstance(new, str)  # which the Zoo evaluates
        merged["policy_kwargs"] = f"({own}) | {new}" if is_text else own | new  # type: ignore[operator]
    return merged


def _changed_option(name: str, own: object, change: object) -> object:
    own_settings, new_settings = _as_settings(name, own), _as_settings(name, change)
    has_settings = isinstance(own, Mapping) or isinstance(change, Mapping)
    if not has_settings or own_settings is None or new_settings is None:
        return change
    own_kind = own_settings.get("kind")
    if new_settings.get("kind", own_kind) != own_kind:  # another kind has other settings
        return change
    return own_settings | new_settings


def _as_settings(name: str, value: object) -> Entry | None:
    """Return the option as a dict. It is None for a value that switches the option off, or that the checks refuse."""
    if isinstance(value, Mapping):
        return dict(value)
    if (setting := _SHORT_FORMS[name]) is None:
        return {} if value == 1 else None
    is_off = not value or (name == "ensemble" and value == 1)
    return None if is_off else {setting: value}
