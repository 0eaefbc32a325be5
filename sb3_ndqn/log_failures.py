"""A log that cannot be written must not end a run."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def only_warning(log: object) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        warnings.warn(f"{log} could not be written ({error.strerror or error}). Training goes on.", stacklevel=1)


def forgive(writer: object, log: object, *methods: str) -> None:
    """Make these methods of another library's writer warn where they would raise."""
    for name in methods:
        if hasattr(writer, name):
            setattr(writer, name, only_warning(log)(getattr(writer, name)))
