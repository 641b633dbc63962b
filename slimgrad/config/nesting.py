"""Refusing nested values that would take far more memory or time to copy than they take to hold."""

from collections.abc import Mapping
from typing import NamedTuple

import torch

from slimgrad.errors import ConfigError

DEEPEST = 50
# Honest values share parts too, such as the betas of an optimizer's groups.
_GROWTH, _SPARE_ITEMS, _SPARE_BYTES = 8, 100_000, 1 << 24


def check_nesting(value: object, subject: str, advice: str) -> None:
    """Raise if it is too deep, or repeats its parts too often. A shared part is visited once."""
    seen: dict[int, _Part] = {}
    whole = _unfold(value, DEEPEST, seen)
    if whole is None:
        raise ConfigError(f"{subject} is nested more than {DEEPEST} levels deep.{advice}")
    if whole.items > _GROWTH * sum(part.own_items for part in seen.values()) + _SPARE_ITEMS:
        raise ConfigError(f"{subject} repeats its own parts, {whole.items:,} items in all.{advice}")
    if whole.nbytes > _GROWTH * sum(part.own_bytes for part in seen.values()) + _SPARE_BYTES:
        raise ConfigError(f"{subject} repeats its own data, {whole.nbytes:,} bytes in all.{advice}")


class _Part(NamedTuple):
    """What a copy that shares nothing would take, and what the object itself holds."""

    kept: object = None  # So that its id stays taken.
    levels: int = 0
    items: int = 0
    nbytes: int = 0
    own_items: int = 0
    own_bytes: int = 0


def _unfold(value: object, room: int, seen: dict[int, _Part]) -> _Part | None:
    """Return None if it has more than `room` levels."""
    if known := seen.get(id(value)):
        return known if known.levels <= room else None
    if isinstance(value, torch.Tensor) and value.layout is torch.strided:
        storage = value.untyped_storage()
        seen[id(storage)] = _Part(storage, own_bytes=storage.nbytes())
        return _Part(nbytes=value.nbytes)
    if isinstance(value, str | bytes):
        return seen.setdefault(id(value), _Part(value, nbytes=len(value), own_bytes=len(value)))
    if not isinstance(value, Mapping | list | tuple | set | frozenset):
        return _Part()
    if not room:
        return None
    inner = [*value, *value.values()] if isinstance(value, Mapping) else value
    levels, items, nbytes = 0, len(inner), 0
    for each in inner:
        if (part := _unfold(each, room - 1, seen)) is None:
            return None
        levels, items, nbytes = max(levels, part.levels), items + part.items, nbytes + part.nbytes
    return seen.setdefault(id(value), _Part(value, levels + 1, items, nbytes, len(inner)))
