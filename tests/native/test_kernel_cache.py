"""Trouble with Numba's cache costs a compilation and no more, and without Numba's compiler torch trains."""

import errno

import numba
import pytest
from numba.core.caching import IndexDataCacheFile
from numba.core.cpu import CPUContext

from sb3_ndqn.native.kernels.compiling import entry_point
from tests.helpers import small_model


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))


def as_in_a_new_process():
    def doubled(number):
        return 2 * number

    return entry_point(doubled)


def is_cached(number):
    kernel = as_in_a_new_process()
    assert kernel(number) == 2 * number
    return bool(kernel.stats.cache_hits)


def test_a_full_disk_is_a_miss(monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(IndexDataCacheFile, "_open_for_write", refuse)
    assert [is_cached(3), is_cached(3)] == [False, False]


@pytest.mark.parametrize("pattern", ["*.nbi", "*.nbc"])
def test_an_empty_file_is_a_miss_and_is_replaced(pattern, tmp_path):
    is_cached(3)
    next(tmp_path.rglob(pattern)).write_bytes(b"")
    assert [is_cached(3), is_cached(3)] == [False, True]


def test_code_that_another_process_wrote_under_the_same_name_is_a_miss(tmp_path):
    is_cached(0.25)
    index = next(tmp_path.rglob("*.nbi"))
    for_floats = index.read_bytes()
    index.unlink()  # the other process saw no index, and so takes the first name too
    is_cached(3)
    index.write_bytes(for_floats)
    assert [is_cached(0.25), is_cached(0.25)] == [False, True]


def test_without_the_compiler_torch_trains(monkeypatch):
    monkeypatch.setattr(numba.config, "DISABLE_JIT", 1)
    assert small_model().learn(20).backend_in_use == "torch"
    with pytest.raises(ValueError, match="NUMBA_DISABLE_JIT"):
        small_model(backend="native")


def test_cached_code_loads_without_readying_the_compiler(monkeypatch):
    is_cached(3)
    monkeypatch.setattr(CPUContext, "refresh", lambda _: pytest.fail("It imports SciPy's linear algebra, and more."))
    assert is_cached(3)
