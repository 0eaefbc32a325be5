"""A user's own classes and functions, given as themselves or by import path."""

import inspect
import pkgutil
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from sb3_ndqn.aliases import Settings

T = TypeVar("T")
Kind = Settings  # "kind", which is a name, a class or an import path, and that kind's settings


def is_own(kind: object) -> bool:
    """Whether it is something of the user's, and not the name of something of ours."""
    return callable(kind) or (isinstance(kind, str) and ("." in kind or ":" in kind))


def is_own_option(option: object) -> bool:
    """The same for an option in any of its forms."""
    return is_own(option.get("kind") if isinstance(option, Mapping) else option)


def imported(name: str, target: object) -> Any:
    """What an import path names, for the option `name`. Anything else is returned as it is."""
    if not isinstance(target, str):
        return target
    try:
        return pkgutil.resolve_name(target)
    except (ImportError, AttributeError, ValueError) as error:
        raise ValueError(
            f"{name} names {target!r}, which cannot be imported: {error}. Write it as module.Name, with the module "
            "installed or in the current folder."
        ) from error


def settings_of(option: Mapping[str, object]) -> Kind:
    return {key: value for key, value in option.items() if key != "kind"}


def class_of(name: str, option: Kind, base: type[T], built_in: Mapping[str, type[T]]) -> type[T]:
    """The class of an option's kind, which must be a subclass of `base`."""
    if not is_own(kind := option["kind"]):
        return built_in[kind]
    found = imported(name, kind)
    if not (isinstance(found, type) and issubclass(found, base)):
        names = f", or one of {', '.join(map(repr, built_in))}" if built_in else ""
        raise ValueError(f"{name} must be a subclass of {base.__name__}{names}. Got {found!r}.")
    return found


def require_callable(name: str, function: Callable[..., object], form: str, *args: object, **kwargs: object) -> None:
    """Refuse a function or class that could not be called with these arguments. `form` shows the call."""
    if not callable(function):
        raise ValueError(f"{name} must be a function {form}, or its import path. Got {function!r}.")
    try:
        signature = inspect.signature(function)
    except ValueError:  # compiled functions do not show theirs
        return
    try:
        signature.bind(*args, **kwargs)
    except TypeError as error:
        raise ValueError(f"{name} is called as {form}, which {path_of(function)} does not take: {error}.") from None


def path_of(target: object) -> str:
    """One spelling for a class and for the import paths of it."""
    if isinstance(target, str):
        target = imported("An option", target)
    named = target if hasattr(target, "__qualname__") else type(target)
    return f"{named.__module__}.{named.__qualname__}"  # type: ignore[attr-defined]
