"""Names that stand in for others: a user's overrides, and our own changes to another library."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager


@contextmanager
def replaced(owner: object, name: str, value: object) -> Iterator[None]:
    """Raises if `owner` has no such attribute, as a change that misses its mark must not pass."""
    own = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, own)


def is_stock(owner: object, methods: Mapping[str, object]) -> bool:
    """Whether the methods of these names are still those functions, on the class and on the object."""
    for name, function in methods.items():  # noqa: SIM110 (a generator would double the time)
        if getattr(getattr(owner, name), "__func__", None) is not function:
            return False
    return True
