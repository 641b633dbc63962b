"""The most bytes that the tensors of a step hold at once, found without holding them."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from slimgrad.dropit.internals import TRACED, running_node, untraced
from slimgrad.dropit.operators import REAL

_LARGE = 1 << 20  # Bytes. Smaller saved tensors are really kept.


class _Charge:
    """Bytes that count for as long as anything holds this."""

    def __init__(self, meter: "Meter", size: int) -> None:
        self._meter, self._size = meter, size
        meter.held += size
        meter.peak = max(meter.peak, meter.held)

    def __del__(self) -> None:
        self._meter.held -= self._size


class Meter(TorchDispatchMode):
    """Charges for each storage that an operator returns, but not for an operator's own buffers."""

    def __init__(self) -> None:
        super().__init__()
        self.held = self.peak = 0
        self._charges: weakref.WeakKeyDictionary[Any, _Charge | None] = weakref.WeakKeyDictionary()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(kind not in (*REAL, *TRACED) for kind in types):
            return NotImplemented  # The subclass goes first, and its own operators come here.
        result = func(*args, **(kwargs or {}))
        given = [x.untyped_storage() for x in tree_leaves(args) if _has_memory(x)]
        for storage in (x.untyped_storage() for x in tree_leaves(result) if _has_memory(x)):
            if storage not in self._charges and not any(storage is each for each in given):
                shares = _accumulates(func, args)
                charge = self._charges.get(given[0]) if shares else _Charge(self, storage.nbytes())
                self._charges[storage] = charge
        return result

    def hollow(self) -> torch.autograd.graph.saved_tensors_hooks:
        """Let saved tensors go, but go on charging for them. The backward pass gets zeros."""
        return torch.autograd.graph.saved_tensors_hooks(self._pack, lambda unpack: unpack())

    def _pack(self, x: torch.Tensor) -> Callable[[], torch.Tensor]:
        charge = self._charges.get(x.untyped_storage()) if _has_memory(x) else None
        if charge is None or not x.is_floating_point() or x.nbytes < _LARGE:
            kept = x.detach()
            return lambda: kept
        layout, kind = (x.shape, x.stride()), {"dtype": x.dtype, "device": x.device}

        def unpack() -> torch.Tensor:
            with untraced():
                zeros = torch.empty_strided(*layout, **kind)  # type: ignore[arg-type]
                zeros.untyped_storage().fill_(0)  # type: ignore[attr-defined]
            self._charges[zeros.untyped_storage()] = charge
            return zeros

        return unpack


def _accumulates(func: Any, args: Any) -> bool:
    """Autograd sums a tensor's gradients in place, except under a mode such as the meter."""
    if func is not torch.ops.aten.add.Tensor or torch.is_grad_enabled():
        return False
    alike = all(_has_memory(x) and x.shape == args[0].shape for x in args)
    return alike and args[0]._base is None and running_node() is not None


def _has_memory(x: object) -> bool:
    return type(x) in REAL and x.layout is torch.strided and not x.is_meta  # type: ignore[attr-defined]
