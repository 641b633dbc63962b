"""Compiling kernels on first use, and keeping them on disk."""

import functools
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import numba
from filelock import FileLock
from numba.extending import register_jitable

_PATIENCE = 120  # Seconds.

inline: Any = numba.njit(forceinline=True)
anywhere: Any = register_jitable  # Plain Python, which kernels can call too.
# For what only kernels call, and Python must not. Without that entry it compiles sooner.
inner: Any = numba.njit(error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True)


def kernel(function: Callable[..., Any]) -> Any:
    """The code runs without the GIL. It is cached beside the source, or in the user's folder."""
    options = {"nogil": True, "error_model": "numpy"}
    try:
        compiled = numba.njit(cache=True, **options)(function)
    except RuntimeError:  # No folder can be written to.
        return numba.njit(**options)(function)
    stock = compiled.compile

    def compile_in_turn(signature: Any) -> Any:
        # numba's index of a cache is not safe against two writers. This way one rank compiles,
        # and the others load its work.
        with ExitStack() as stack:
            with suppress(OSError, NotImplementedError):  # A timeout, or no locks on this disk.
                stack.enter_context(_lock(compiled.stats.cache_path))
            return stock(signature)

    compiled.compile = compile_in_turn
    return compiled


@functools.cache
def _lock(folder: str) -> FileLock:
    return FileLock(Path(folder, "slimgrad.lock"), _PATIENCE)
