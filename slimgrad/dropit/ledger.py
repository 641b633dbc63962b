"""What a forward pass has stored so far, so that calls which share a tensor share one copy."""

import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from slimgrad.dropit import forms
from slimgrad.dropit.forms import Order
from slimgrad.dropit.stored import Stored


class Estimate(NamedTuple):
    """A tensor's entries, to the precision of `bits`."""

    form: Stored
    bits: int
    passes: int = 1  # That it takes to get them back.
    origins: frozenset[object] = frozenset()  # The quantized tensors that they come from.


class _Entry(NamedTuple):
    kind: object
    version: int
    place: tuple[Any, ...]  # The type, offset, shape and strides.
    order: Order | None  # If it has no gaps.
    value: Any


class Ledger:
    def __init__(self) -> None:
        self._entries: weakref.WeakKeyDictionary[Any, list[_Entry]] = weakref.WeakKeyDictionary()

    def copy(self, x: torch.Tensor, form: Callable[..., Stored], *settings: object) -> Stored:
        """Return ``form(x, *settings)``."""
        for entry in self._current(x, (form, settings)):
            if found := _view(entry, entry.value, x, whole=True):
                return found
        self._add(x, (form, settings), made := form(x.detach(), *settings))
        return made

    def estimate(self, x: torch.Tensor, bits: int) -> Estimate | None:
        """Return a way to get x from what is stored already, if there is one as precise."""
        for entry in self._current(x, Estimate):
            if entry.value.bits >= bits and (found := _view(entry, entry.value.form, x)):
                return (
                    entry.value if found is entry.value.form else entry.value._replace(form=found)
                )
        return None

    def quantized(self, x: torch.Tensor, bits: int, **layout: Any) -> Stored | None:
        if known := self.estimate(x, bits):
            return known.form
        if form := forms.quantized(x.detach(), bits, **layout):
            self.note(x, Estimate(form, bits, origins=frozenset([form.recipe])))
        return form

    def note(self, x: torch.Tensor, estimate: Estimate) -> None:
        self._add(x, Estimate, estimate)

    def forget(self, x: torch.Tensor) -> None:
        self._entries.pop(x.untyped_storage(), None)

    def _current(self, x: torch.Tensor, kind: object) -> list[_Entry]:
        if not (entries := self._entries.get(x.untyped_storage())):
            return []
        version = _version(x)
        return [entry for entry in entries if entry.kind == kind and entry.version == version]

    def _add(self, x: torch.Tensor, kind: object, value: object) -> None:
        order, version = Order(x), _version(x)
        dense = order.apply(x).is_contiguous()
        entries = self._entries.get(storage := x.untyped_storage(), ())
        entry = _Entry(kind, version, _place(x), order if dense else None, value)
        self._entries[storage] = [*(each for each in entries if each.version == version), entry]


def _version(x: torch.Tensor) -> int:
    return 0 if x.is_inference() else x._version


def _place(x: torch.Tensor) -> tuple[Any, ...]:
    return x.dtype, x.storage_offset(), x.shape, x.stride()


def _view(entry: _Entry, form: Stored, x: torch.Tensor, whole: bool = False) -> Stored | None:
    """Find x in an entry of the same storage. It may be a part of it, unless `whole`."""
    dtype, offset, shape, strides = place = _place(x)
    if place == entry.place:
        return form
    if dtype is not entry.place[0] or entry.order is None:
        return None
    start, size = offset - entry.place[1], entry.place[2].numel()
    last = start + sum((count - 1) * step for count, step in zip(shape, strides, strict=True))
    if start < 0 or last >= size or x.numel() * (1 if whole else 4) < size:
        return None
    return viewed(form, entry.order, x, start)


def viewed(form: Stored, order: Order, x: torch.Tensor, start: int = 0) -> Stored:
    """Return x, which lies from `start` on in the memory of a tensor that is stored in `form`."""
    shape, strides = x.shape, x.stride()
    return form.then(lambda y: order.apply(y).contiguous().as_strided(shape, strides, start))
