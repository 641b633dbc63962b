"""The kernels run whatever has become of numba's cache."""

import errno
import os
import runpy

import numba
import pytest
from numba.core.caching import IndexDataCacheFile

from slimgrad.kernels.cpu import compiling

SOURCE = """
from slimgrad.kernels.cpu.compiling import kernel

@kernel
def shift(x):
    return x + {}
"""


@pytest.fixture
def start(tmp_path, monkeypatch):
    """Give the kernel as a new process would have it. A new `by` is an edit of its source."""
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path / "cache"))

    def run(by=1):
        (path := tmp_path / "shifting.py").write_text(SOURCE.format(by))
        os.utime(path, (by, by))
        return runpy.run_path(str(path), run_name=__name__)["shift"]

    return run


def full(*_):
    raise OSError(errno.ENOSPC, "No space left on device")


@pytest.mark.parametrize("write", ["_save_index", "_save_data"])
def test_a_full_disk_costs_one_warning(start, write, monkeypatch, caplog):
    monkeypatch.setattr(IndexDataCacheFile, write, full)
    shift = start()
    assert (shift(1), shift(0.5)) == (2, 1.5)
    (message,) = caplog.messages
    assert "No space left on device" in message
    assert "NUMBA_CACHE_DIR" in message


@pytest.mark.parametrize(("local_rank", "lines"), [("0", 1), ("1", 0)])
def test_each_host_announces_that_it_compiles(start, local_rank, lines, monkeypatch, caplog):
    monkeypatch.setenv("LOCAL_RANK", local_rank)
    caplog.set_level("INFO", "slimgrad")
    for _ in range(2):  # The second process finds the cache.
        compiling._announce.cache_clear()
        assert start()(1) == 2
    assert caplog.text.count("compiling the CPU kernels") == lines


def test_a_disk_that_fills_up_does_not_bring_back_an_earlier_kernel(start, monkeypatch):
    assert start(by=1)(1) == 2
    monkeypatch.setattr(IndexDataCacheFile, "_save_data", full)
    assert [start(by=2)(1), start(by=2)(1)] == [3, 3]


@pytest.mark.parametrize("pattern", ["*.nbi", "*.nbc"])
def test_a_file_that_is_cut_short_is_replaced(start, pattern, tmp_path):
    assert start()(1) == 2
    (path,) = tmp_path.rglob(pattern)
    path.write_bytes(path.read_bytes()[:40])
    assert start()(1) == 2
    shift = start()
    assert shift(1) == 2
    assert sum(shift.stats.cache_hits.values()) == 1
