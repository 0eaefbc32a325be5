"""The arguments of NDQN: which of them were passed, and their documentation."""

import inspect
from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar, cast

from sb3_ndqn.config.options import Config

F = TypeVar("F", bound=Callable[..., None])
T = TypeVar("T", bound=type)


def noting_given(init: F) -> F:
    """Decorate an `__init__`, which then finds the names of the arguments that it got in `self.given_arguments`."""
    names = list(inspect.signature(init).parameters)[1:]

    @wraps(init)
    def noting(self: Any, *args: object, **kwargs: object) -> None:
        self.given_arguments = {*names[: len(args)], *kwargs}
        init(self, *args, **kwargs)

    return cast(F, noting)


def documenting_options(model_class: T) -> T:
    """Decorate a class, whose docstring then has the text of each option for `help` to show."""
    texts = (f":param {name}: {field.description}" for name, field in Config.model_fields.items())
    model_class.__doc__ = "\n".join([inspect.cleandoc(model_class.__doc__ or ""), *texts])
    return model_class
