"""Catching the tensors that autograd saves, and giving them back."""

import threading
from collections.abc import Callable
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from slimgrad.dropit.internals import Hooks, only_inlined, pop_hooks, push_hooks, suspend_hooks
from slimgrad.dropit.stored import Recipe, Stored


class Slot:
    """One saved tensor. A rule may give it a `form`; otherwise it is kept as it is."""

    form: Stored | None = None
    borrowed: torch.Tensor | None = None  # In the form, but the script's to change.
    replay: Any = None  # Has the exact tensor, if a backward pass needs that.
    number = 0  # By which the replay knows this slot.
    _recipe: Recipe | None = None
    _unpack: Callable[[Any], torch.Tensor] | None = None

    def __init__(self, tensor: torch.Tensor) -> None:
        """Autograd calls this, inside a `Saving`."""
        self.tensor: Any = tensor
        self._version = tensor._version
        _catching.slots.append(self)

    def aliases(self, other: torch.Tensor) -> bool:
        return self.tensor is other or self.tensor.untyped_storage() is other.untyped_storage()

    def is_intact(self) -> bool:
        return bool(self.tensor._version == self._version)

    def seal(self, outer: Hooks | None) -> None:
        """Let go of the tensor, and hand what is kept to the hooks that ours have covered."""
        tensor, form = self.tensor, self.form
        if form is None:
            # An output would hold its own graph. A parameter stays itself, for ZeRO to refill.
            self.tensor = tensor if tensor.is_leaf else tensor.detach()
            if outer and self.is_intact():
                self._packed, self._unpack, self.tensor = outer[0](self.tensor), outer[1], None
            return
        self.tensor = self.form = None
        self._recipe, self._shared, self._packed = form.recipe, form.shared, form.payload
        self._shape, self._dtype = tensor.shape, tensor.dtype
        form.shared.waiting += 1
        if outer:
            pack, self._unpack = outer
            self._packed = {key: [*map(pack, parts)] for key, parts in form.payload.items()}
            self.borrowed = None
        elif self.borrowed is not None:
            self._version = self.borrowed._version

    def restore(self) -> torch.Tensor:
        assert self._recipe
        self._shared.waiting -= 1
        payload = self._packed
        if self._unpack:
            payload = {key: [*map(self._unpack, parts)] for key, parts in payload.items()}
        x = self._recipe.run(payload)
        x = x if x.dtype is self._dtype else x.to(dtype=self._dtype)
        return x if x.shape == self._shape else x.reshape(*self._shape)

    def hold(self, tensor: torch.Tensor) -> torch.Tensor:
        """Give this back from now on."""
        self.tensor, self._version = tensor, tensor._version
        return tensor

    @only_inlined
    def open(self) -> torch.Tensor:
        if is_dynamo_compiling():  # Compiled autograd traces the hooks.
            return _open_uncompiled(self)
        if self.tensor is not None:
            return self._unchanged(self.tensor)
        if self.replay and (tensor := self.replay.exact(self)) is not None:
            return self.hold(tensor)
        if self.borrowed is not None:
            self._unchanged(self.borrowed)
        if self._unpack and self._recipe is None:
            return self._unpack(self._packed)
        return self.restore()

    def _unchanged(self, tensor: torch.Tensor) -> torch.Tensor:
        # Autograd leaves this check to whoever sets hooks.
        if tensor._version != self._version:
            raise RuntimeError(
                "one of the variables needed for gradient computation has been modified by an "
                f"inplace operation: a tensor of shape {list(tensor.shape)}. "
                "Change it after backward()."
            )
        return tensor


_open_uncompiled = torch.compiler.disable(lambda slot: slot.open())


class _Catching(threading.local):
    slots: Any = None


_catching = _Catching()


class Saving:
    """Lists the tensors that are saved inside, even while a compiler traces. Seal them after."""

    __slots__ = "_before", "_suspended"

    def __enter__(self) -> list[Slot]:
        slots: list[Slot] = []
        self._before, _catching.slots = _catching.slots, slots
        push_hooks(Slot, Slot.open)
        self._suspended = suspend_hooks(False)
        return slots

    def __exit__(self, kind: object, error: object, trace: object) -> None:
        if self._suspended:
            suspend_hooks(True)
        pop_hooks()
        slots, _catching.slots = _catching.slots, self._before
        if kind:
            for slot in slots:
                slot.seal(None)
