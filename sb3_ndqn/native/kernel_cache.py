"""Numba's cache of machine code, changed so that any trouble with its files costs only a compilation."""

from collections.abc import Callable
from contextlib import suppress

from numba.core.caching import FunctionCache, IndexDataCacheFile
from numba.core.runtime import rtsys


class KernelCache(FunctionCache):
    def __init__(self, function: Callable[..., object]) -> None:
        super().__init__(function)
        self._cache_file = _LabelledFiles(
            self.cache_path, self._impl.filename_base, self._impl.locator.get_source_stamp()
        )

    def load_overload(self, signature: object, context: object) -> object:
        """Load code without readying Numba's compiler, as its imports would double the time of a start."""
        rtsys.initialize(context)
        with suppress(OSError):
            return self._load_overload(signature, context)
        return None

    def save_overload(self, signature: object, code: object) -> None:
        with suppress(OSError):  # such as a full disk
            super().save_overload(signature, code)


class _LabelledFiles(IndexDataCacheFile):
    """Each data file says what it was compiled for.

    The index cannot be trusted for that: two processes that write at once may give one file name to different code.
    """

    def save(self, key: object, code: object) -> None:
        super().save(key, ((self._version, key), code))

    def load(self, key: object) -> object:
        with suppress(Exception):  # a damaged pickle can raise anything
            label, code = super().load(key) or (None, None)
            if label == (self._version, key):
                return code
        return None

    def _load_index(self) -> dict[object, str]:
        with suppress(Exception):
            return super()._load_index()
        return {}
