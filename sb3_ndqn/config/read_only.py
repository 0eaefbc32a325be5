"""Options with settings, as a model shows them. An edit in place would pass by the checks and the Run, so it raises."""

from collections.abc import Callable
from typing import Any, NoReturn

from sb3_ndqn.aliases import Settings


def _refuse(*_: object, **__: object) -> NoReturn:
    raise TypeError(
        "The settings of a model's option cannot be edited in place. Assign the option instead, as in "
        'model.munchausen |= {"tau": 0.1}.'
    )


class _Dict(dict):
    __setitem__ = __delitem__ = clear = pop = popitem = setdefault = update = _refuse

    def __ior__(self, other: Any) -> dict:  # type: ignore[misc, override]
        return self | other

    def __reduce__(self) -> tuple[type, tuple[dict]]:
        return _Dict, (dict(self),)


class _List(list):
    __setitem__ = __delitem__ = __iadd__ = __imul__ = _refuse
    append = clear = extend = insert = pop = remove = reverse = sort = _refuse

    def __reduce__(self) -> tuple[type, tuple[list]]:
        return _List, (list(self),)


def read_only(options: Settings) -> Settings:
    """Return the options with copies that refuse edits. SB3's own `..._kwargs` stay the user's dicts."""
    groups = {name: value for name, value in options.items() if type(value) is dict and not name.endswith("_kwargs")}
    return options | _rebuilt(groups, _Dict, _List)


def plain(value: Any) -> Any:
    """Return an option, or any other value, with no read-only part."""
    if type(value) is dict and any(type(item) in (_Dict, _List) for item in value.values()):  # as `|` makes it
        value = _Dict(value)
    return _rebuilt(value, dict, list) if type(value) in (_Dict, _List) else value


def _rebuilt(value: Any, as_dict: Callable[..., dict], as_list: Callable[..., list]) -> Any:
    if type(value) in (dict, _Dict):
        return as_dict({key: _rebuilt(item, as_dict, as_list) for key, item in value.items()})
    if type(value) in (list, _List):
        return as_list(_rebuilt(item, as_dict, as_list) for item in value)
    return value
