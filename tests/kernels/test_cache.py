"""The kernels run whatever has become of numba's cache."""

import errno
import os
import runpy

import numba
import pytest
from numba.core.caching import IndexDataCacheFile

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
