"""Queueing work before the host knows whether it is wanted."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch

_flag: ContextVar[torch.Tensor | None] = ContextVar("flag", default=None)


@contextmanager
def unless(flag: torch.Tensor | None) -> Iterator[None]:
    """If this int32 is not zero, kernels write to no Vector. Their messages mean nothing."""
    token = _flag.set(flag)
    try:
        yield
    finally:
        _flag.reset(token)


def flag() -> torch.Tensor | None:
    return _flag.get()


def is_halted() -> bool:
    """For work that cannot look at the flag by itself. It waits for the device."""
    return (halt := _flag.get()) is not None and bool(halt)
