"""Compiling kernels on first use, and keeping them on disk."""

import functools
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import numba
from filelock import FileLock
from numba.core.caching import FunctionCache
from numba.extending import register_jitable

from slimgrad.logs import log, on_each_host

_PATIENCE = 120  # Seconds.

inline: Any = numba.njit(forceinline=True)
anywhere: Any = register_jitable  # Plain Python, which kernels can call too.
# For what only kernels call, and Python must not. Without that entry it compiles sooner.
inner: Any = numba.njit(error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True)


class _OptionalCache(FunctionCache):
    """A full disk or a damaged file costs a compilation, and never the run."""

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        try:
            return super().load_overload(sig, target_context)
        except Exception:  # A damaged pickle fails in many ways.
            self._forget()
            return None

    def save_overload(self, sig: Any, data: Any) -> None:
        try:
            super().save_overload(sig, data)
        except Exception as error:
            # The index is written first, and may now name the code of an earlier source.
            self._forget()
            _warn(self.cache_path, getattr(error, "strerror", None) or type(error).__name__)

    def is_empty(self) -> bool:
        with suppress(Exception):
            return not self._cache_file._load_index()
        return True

    def _forget(self) -> None:
        with suppress(OSError):
            Path(self._cache_file._index_path).unlink()


def kernel(function: Callable[..., Any]) -> Any:
    """The code runs without the GIL. It is cached beside the source, or in the user's folder."""
    compiled: Any = numba.njit(nogil=True, error_model="numpy")(function)
    stock, cache = compiled.compile, None
    with suppress(RuntimeError):  # No folder can be written to.
        compiled._cache = cache = _OptionalCache(function)  # As cache=True sets numba's own.

    def compile_in_turn(signature: Any) -> Any:
        if cache is None or cache.is_empty():
            _announce()
        if cache is None:
            return stock(signature)
        # numba's index of a cache is not safe against two writers. This way one rank compiles,
        # and the others load its work.
        with ExitStack() as stack:
            with suppress(OSError, NotImplementedError):  # A timeout, or no locks on this disk.
                stack.enter_context(_lock(compiled.stats.cache_path))
            return stock(signature)

    compiled.compile = compile_in_turn
    return compiled


@functools.cache
def _announce() -> None:
    on_each_host().info("compiling the CPU kernels. The first steps take about 20 s longer, once")


@functools.cache
def _warn(folder: str, cause: str) -> None:
    log.warning(
        f"cannot cache the kernels in {folder} ({cause}), so each start compiles them. "
        "Free some space, or set NUMBA_CACHE_DIR."
    )


@functools.cache
def _lock(folder: str) -> FileLock:
    return FileLock(Path(folder, "slimgrad.lock"), _PATIENCE)
