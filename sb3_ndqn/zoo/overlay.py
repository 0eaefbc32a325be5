"""Laying other settings over an entry: those of `-params`, of a trial, or of "auto"."""

from collections.abc import Mapping

from stable_baselines3.common.vec_env import VecEnv

from sb3_ndqn.envs.games.self_play import self_play_envs
from sb3_ndqn.run import auto
from sb3_ndqn.zoo.entry import Entry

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
        own, new = _as_settings(name, entry[name]), _as_settings(name, changes[name])
        has_settings = isinstance(entry[name], Mapping) or isinstance(changes[name], Mapping)
        if has_settings and own is not None and new is not None and (own | new).get("kind") == own.get("kind"):
            merged[name] = own | new
    if entry.get("policy") == auto.NAME and merged["policy"] != auto.NAME:
        merged.setdefault("auto_settings", True)
    return merged


def overlay_trial(entry: Entry, drawn: Entry) -> Entry:
    """Return the entry with a trial's settings. Those `policy_kwargs` that the trial did not draw stay too."""
    merged = overlay(entry, drawn)
    if (own := entry.get("policy_kwargs")) and (new := drawn.get("policy_kwargs")):
        are_dicts = isinstance(own, dict) and isinstance(new, dict)
        merged["policy_kwargs"] = own | new if are_dicts else f"({own}) | {new}"  # text is evaluated later
    return merged


def with_auto_settings(arguments: Entry, env: VecEnv, steps: int, n_envs: int) -> Entry:
    """Complete NDQN's arguments as "auto" would. A policy that "auto" would not choose keeps its own network."""
    if arguments["policy"] in (auto.NAME, auto.policy_for(env.observation_space)):
        return arguments | {"policy": auto.NAME}
    run = auto.Outlook(steps, n_envs, is_self_play=bool(self_play_envs(env)))
    chosen = auto.for_run(env.observation_space, run, arguments)
    chosen.pop("weight_decay", None)  # the user's network may be pretrained
    print(auto.in_words(chosen))
    return chosen | arguments


def _as_settings(name: str, value: object) -> Entry | None:
    """Return the option as a dict. It is None for a value that switches the option off, or that the checks refuse."""
    if isinstance(value, Mapping):
        return dict(value)
    if (setting := _SHORT_FORMS[name]) is None:
        return {} if value == 1 else None
    is_off = not value or (name == "ensemble" and value == 1)
    return None if is_off else {setting: value}
