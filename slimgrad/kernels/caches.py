"""Caches whose results hold a device's memory, and so must be known in one place."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any, TypeVar, cast

F = TypeVar("F", bound=Callable[..., Any])

_caches: list[Any] = []


def on_device(most: int | None) -> Callable[[F], F]:
    """It takes the place of `lru_cache`."""

    def decorate(function: F) -> F:
        _caches.append(cached := lru_cache(most)(function))
        return cast(F, cached)

    return decorate


def clear() -> None:
    for cached in _caches:
        cached.cache_clear()
