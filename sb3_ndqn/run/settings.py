"""What a snapshot keeps of a model's settings. A resume takes them from the program, and never from the snapshot.

There are two exceptions. What a callback changed during the run is state, and comes back unless the program has
changed it too. And an edit that the restored state would undo is refused.
"""

from collections.abc import Mapping
from enum import Enum
from typing import Any

import cloudpickle

from sb3_ndqn.aliases import Settings, StateDict
from sb3_ndqn.config.extensions import is_own_option
from sb3_ndqn.config.options import FIXED_OPTIONS, OPTIONS, checked, shape_of
from sb3_ndqn.encoding.references import unpickle
from sb3_ndqn.run.attributes import copy_of_settings, kept_by_buffer, set_by_user

_LOGGED_ROWS = "the number of rows from add_data"
_OF_THE_POLICY = ("optimizer_class", "optimizer_kwargs", "activation_fn", "normalize_images")


class RunSettings:
    """Tells a callback's changes from the program's edits. Make it before any callback has changed a setting."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self._fixed = _fixed_by_state(model)
        self._at_start = self._options()
        self._schedules_at_start = dict(self._model.training_run.schedules.assigned)

    def state_dict(self) -> StateDict:
        chosen = self._model.training_run.choices.chosen  # which a resume chooses again
        options = {name: now for name, now in self._options().items() if name not in chosen}
        changed = {name: now for name, now in options.items() if not _is_same(now, self._at_start[name])}
        began_with = {name: _described(self._at_start[name]) for name in changed}
        schedules = self._model.training_run.schedules.assigned.items()
        changed |= {
            name: schedule for name, schedule in schedules if schedule is not self._schedules_at_start.get(name)
        }
        return {"began_with": began_with | self._fixed, "changed": cloudpickle.dumps(changed)}

    def require_no_undone_edit(self, state: StateDict, name: object) -> None:
        for key in sorted(self._fixed.keys() & state["began_with"].keys()):
            then, now = state["began_with"][key], self._fixed[key]
            if then != now and (key, now) != (_LOGGED_ROWS, 0):  # the snapshot holds them, so they need not be added
                raise ValueError(
                    f"{name} is of a run in which {key} was {then!r}, and it is now {now!r}. A resume cannot change "
                    "that. Put it back, or choose another snapshot folder to start a new run."
                )

    def load_state_dict(self, state: StateDict) -> None:
        """Repeat the changes of callbacks. The rest must be restored by now, as "auto" may have chosen again."""
        began_with, self._at_start = state["began_with"], self._options()
        self._fixed |= {key: began_with[key] for key in began_with.keys() & {_LOGGED_ROWS}}
        known = began_with.keys() & self._at_start.keys()
        edited = {name for name in known if began_with[name] != _described(self._at_start[name])}
        changed = unpickle(state["changed"])
        repeated = {name: value for name, value in checked(changed).items() if name not in edited}
        set_by_user(self._model, self._model.training_run.config.with_checked(repeated), repeated)
        for name in changed.keys() - OPTIONS.keys():
            setattr(self._model, name, changed[name])

    def _options(self) -> Settings:
        names = (name for name in OPTIONS if name != "actors")  # a resume may have others
        return {name: copy_of_settings(getattr(self._model, name)) for name in names}


def _fixed_by_state(model: Any) -> Settings:
    """Describe the settings whose effect lies in the weights, the optimiser, the replay or the generators."""
    fixed: Settings = {name: shape_of(name, getattr(model, name)) for name in FIXED_OPTIONS}
    for name, option in fixed.items():
        if is_own_option(option):  # the user's class may have moved, and the weights must still fit it
            fixed[name] = option | {"kind": "a class of yours"}
    fixed |= {name: getattr(model, name) for name in ("seed", "buffer_size", "replay_buffer_class")}
    if held := kept_by_buffer(model.replay_buffer):
        fixed |= {name: getattr(model, name) for name in (*held, "replay_buffer_kwargs")}
    fixed |= {name: model.policy_kwargs.get(name) for name in _OF_THE_POLICY}
    fixed["the use of average_weights"] = bool(model.average_weights)
    fixed[_LOGGED_ROWS] = model.training_run.progress.logged_rows
    return {name: _described(value) for name, value in fixed.items()}


def _is_same(now: object, before: object) -> bool:
    return now is before or (not callable(now) and _described(now) == _described(before))


def _described(value: Any) -> object:
    """Turn a setting into plain data that is equal in every process. Code is known by its name."""
    if isinstance(value, Mapping):
        return {str(key): _described(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_described(item) for item in value]
    if isinstance(value, Enum):
        return value.value
    if hasattr(value, "tolist"):
        return value.tolist()
    if value is None or isinstance(value, int | float | str):
        return value
    return getattr(value, "__name__", type(value).__name__)
