"""How kernels are compiled and cached."""

import sys
import zlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TypeVar, cast

import numba
from numba.core import event

from sb3_ndqn.native import records
from sb3_ndqn.native.kernel_cache import KernelCache

F = TypeVar("F", bound=Callable[..., object])
# Numba notices a change only in the file of the cached function itself, and not one of bounds checking.
_SOURCES = b"".join(map(Path.read_bytes, [*sorted(Path(__file__).parent.glob("*.py")), Path(records.__file__)]))
_EDITION = f"{zlib.crc32(_SOURCES):08x}{'c' * bool(numba.config.BOUNDSCHECK)}"
# Kernels allocate nothing, so they need no reference counts. LLVM may not reorder their arithmetic: it would do so
# differently in freshly compiled and in cached code, and a seed would not repeat.
_OPTIONS = {"nogil": True, "error_model": "numpy", "_nrt": False}


def kernel(function: F) -> F:
    """Compile a function that only other kernels call."""
    compiled = numba.njit(no_cpython_wrapper=True, no_cfunc_wrapper=True, **_OPTIONS)(function)
    typed = compiled.get_call_template
    # Numba would compile it again for each constant that it is called with.
    compiled.get_call_template = lambda kinds, named: typed(tuple(map(numba.types.unliteral, kinds)), named)
    return cast(F, compiled)


def inlined(function: F) -> F:
    """Inline a kernel that is too small to be worth a call, or that returns a view, which a call could not."""
    return cast(F, numba.njit(inline="always", **_OPTIONS)(function))


def entry_point(function: F) -> F:
    """Compile a function that Python calls. Its machine code is kept on disk, if there is a place for it."""
    function.__qualname__ += f"_{_EDITION}"
    compiled = numba.njit(**_OPTIONS)(function)
    with suppress(RuntimeError):  # no folder can be written
        compiled._cache = KernelCache(function)
    return cast(F, compiled)


class _Announcer(event.Listener):
    has_spoken = False

    def on_start(self, compiling: event.Event) -> None:
        if not self.has_spoken and compiling.data["dispatcher"].py_func.__module__.startswith(__package__):
            self.has_spoken = True
            print("sb3-ndqn is compiling its kernels for this CPU. That takes up to a minute, once.", file=sys.stderr)

    def on_end(self, compiling: event.Event) -> None:
        pass


event.register("numba:compile", _Announcer())
