"""What a forward pass has stored so far, and which saved tensors wait to learn their use.

Cheap calls between two layers form a chain. What they save stays exact until a layer takes the
chain's result. Then the chain's sources are rounded, and all its saved tensors are rebuilt from
those. So the gradient is the exact one of a point close by, and terms that cancel still do. What
no layer takes, such as a loss, stays exact.
"""

import itertools
import math
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from slimgrad.dropit import ancestry, forms
from slimgrad.dropit.internals import Hooks
from slimgrad.dropit.replay import Recorder, Replay
from slimgrad.dropit.saving import Slot
from slimgrad.dropit.stored import Stored, stored

_MOST_WAITING = 8  # Calls. Offloading gets a tensor only once it has stopped waiting.
# Kinds of values, which views and casts inherit.
PROBABILITIES, NORMED = "attention's probabilities", "a norm's result"

_numbers = itertools.count()  # Of sources.

Rounding = Callable[[torch.Tensor], Stored | None]


class Value:
    """A tensor of the pass. It has a `form`, a way to `make` one, or a way to `round` itself."""

    form: Stored | None = None
    bits = 0  # The precision of the form.
    make: Callable[..., torch.Tensor]  # From the operands, and then the copies.
    copies: Sequence[torch.Tensor] = ()
    round: Rounding | None = None
    is_steep = False  # Its slope changes too fast for its sources' precision.
    kind: object = None  # For the rules to know it by.

    def __init__(self, operands: Sequence["Value"] = ()) -> None:
        self.operands = operands
        self.passes = 1  # That it takes to get it back.
        self.origins: frozenset[int] = (
            operands[0].origins if operands else frozenset([next(_numbers)])
        )
        for operand in operands:
            self.passes += operand.passes
            if operand.is_steep:
                self.is_steep = True
            if operand.origins is not self.origins:
                self.origins |= operand.origins

    @classmethod
    def of(cls, form: Stored, bits: int) -> "Value":
        value = cls()
        value.form, value.bits = form, bits
        return value

    @classmethod
    def source(cls, rounding: Rounding, bits: int, kind: object = None) -> "Value":
        value = cls()
        value.round, value.bits, value.kind = rounding, bits, kind
        return value

    def inherit(self, parent: "Value") -> None:
        self.kind = parent.kind if parent.kind in (PROBABILITIES, NORMED) else None

    def get(self, held: dict["Value", torch.Tensor]) -> Stored | None:
        """Return the form. A source gets one only if a slot has `held` its tensor."""
        if self.form is None:
            if self.operands:
                sources: list[Any] = [operand.get(held) for operand in self.operands]
                if None not in sources:
                    self.form = self._joined(sources)
                    self.bits = min([operand.bits for operand in self.operands])
            elif self.round and self in held:
                self.form = self.round(held[self])
        return self.form

    def _joined(self, sources: list[Stored]) -> Stored:
        return stored(self.make, *self.copies, sources=sources)


class _View(Value):
    def _joined(self, sources: list[Stored]) -> Stored:
        return sources[0].then(self.make)


Use = tuple[Slot, Value]  # A slot, and what it holds.


Place = tuple[Any, ...]  # The type, offset, shape and strides.
_Entry = tuple[object, int, Place, Value]  # The first two are a key and the version.


class Ledger:
    """It serves the calls under one set of outer `hooks`, such as those of a checkpoint."""

    def __init__(self, hooks: Hooks | None, replay: Replay | Recorder | None = None) -> None:
        self.hooks, self.replay, self.exact = hooks, replay, False
        self._entries: dict[weakref.ref[Any], list[_Entry]] = {}  # By storage.
        self._waiting: dict[Value, tuple[Any, list[Use]]] = {}

    def may_round(self, operands: Iterable[object]) -> bool:
        self.exact = self.exact or ancestry.shows_gradient(*operands)
        return not self.exact

    def seal(self, slots: Iterable[Slot]) -> None:
        for slot in slots:
            if slot.form and slot.form.rounded and self.replay:
                self.replay.note(slot)
            slot.seal(self.hooks)

    def defer(self, value: Value, node: Any, uses: list[Use]) -> None:
        """Let the slots of the call that made `value` and `node` wait."""
        self._waiting[value] = node, uses
        if len(self._waiting) > _MOST_WAITING:
            self.seal(slot for slot, _ in self._waiting.pop(next(iter(self._waiting)))[1])

    def adopt(self, nodes: Iterable[Any], kind: object = None) -> list[Use]:
        """Take the waiting slots of the first of these nodes that made a value of this kind."""
        known = {node: value for value, (node, _) in self._waiting.items() if value.kind == kind}
        found = next((known[node] for node in nodes if node in known), None) if known else None
        return self._waiting.pop(found)[1] if found else []

    def settle(self, value: Value) -> Stored | None:
        """A layer takes this value: round the chain that leads to it, and return its form."""
        if value.form or value.is_steep:
            return value.form
        uses: list[Use] = []
        chain = [value]
        for link in chain:
            if link in self._waiting:
                uses += self._waiting.pop(link)[1]
            if link.form is None:
                chain += link.operands
        held = {saved: slot.tensor for slot, saved in uses if slot.is_intact()}
        for slot, saved in uses:
            slot.form = saved.get(held) if slot.is_intact() else None
        self.seal([slot for slot, _ in uses])
        return value.get(held)

    def close(self) -> None:
        waiting, self._waiting = self._waiting, {}
        self._entries.clear()  # Its keys hold it, through their callbacks.
        self.seal([slot for _, uses in waiting.values() for slot, _ in uses])

    def take(self, x: torch.Tensor) -> Value | None:
        """A layer takes x. Return its value, if that has a form."""
        value = self.find(x)
        return value if value and self.settle(value) else None

    def rounded(self, x: torch.Tensor, bits: int, **layout: Any) -> Stored | None:
        """A layer takes x, and needs it to `bits`."""
        if (value := self.take(x)) and value.bits >= bits:
            return value.form
        if form := forms.quantized(x, bits, **layout):
            self.note(x, Value.of(form, bits))
        return form

    def copy(self, x: torch.Tensor, form: Callable[..., Stored], *settings: object) -> Stored:
        """Return ``form(x, *settings)``, which calls that share x share."""
        if (value := self.find(x, key := (form, settings))) and value.form:
            return value.form
        self.note(x, Value.of(made := form(x.detach(), *settings), 0), key)
        return made

    def find(self, x: torch.Tensor, key: object = None) -> Value | None:
        if entries := self._entries.get(weakref.ref(x.untyped_storage())):
            version, place = _version(x), _place(x)
            for known, noted_at, found, value in entries:
                if known == key and noted_at == version:
                    if found == place:
                        return value
                    if view := _view(found, value, x, whole=key is not None):
                        return view
        return None

    def note(self, x: torch.Tensor, value: Value, key: object = None) -> None:
        storage = weakref.ref(x.untyped_storage(), self._entries.pop)
        entries = self._entries.setdefault(storage, [])
        version = _version(x)
        if entries and entries[0][1] != version:
            entries.clear()
        entries.insert(0, (key, version, _place(x), value))

    def forget(self, x: torch.Tensor) -> None:
        self._entries.pop(weakref.ref(x.untyped_storage()), None)


def _version(x: torch.Tensor) -> int:
    return 0 if x.is_inference() else x._version


def _place(x: torch.Tensor) -> Place:
    return x.dtype, x.storage_offset(), x.shape, x.stride()


def _view(place: Place, parent: Value, x: torch.Tensor, whole: bool) -> Value | None:
    """Find x in a tensor of the same storage. It may be a part of it, unless `whole`."""
    dtype, offset, shape, strides = place
    order, size = forms.order_of(shape, strides), math.prod(shape)
    start = x.storage_offset() - offset
    last = start + sum([(n - 1) * step for n, step in zip(x.shape, x.stride(), strict=True)])
    if x.dtype is not dtype or not order.dense:
        return None
    if start < 0 or last >= size or x.numel() * (1 if whole else 4) < size:
        return None
    view = _View()
    # It has an origin of its own, since its entries are others than its parent's at each place.
    view.make, view.operands = forms.viewing(order, x.shape, x.stride(), start), (parent,)
    view.passes, view.is_steep = parent.passes, parent.is_steep
    view.inherit(parent)
    if parent.form:
        view.get({})
    return view
