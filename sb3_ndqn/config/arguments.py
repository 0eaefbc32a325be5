"""Telling an argument that was passed from one that was left at its default."""

import inspect
from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar, cast

F = TypeVar("F", bound=Callable[..., None])


def noting_given(init: F) -> F:
    """For an `__init__`, which then finds the names of the arguments that it was given in `self._given`."""
    names = list(inspect.signature(init).parameters)[1:]

    @wraps(init)
    def noting(self: Any, *args: object, **kwargs: object) -> None:
        self._given = [*names[: len(args)], *kwargs]
        init(self, *args, **kwargs)

    return cast(F, noting)
