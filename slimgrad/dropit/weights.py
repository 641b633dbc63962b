"""Telling weights, and what is computed from them alone, from activations."""

import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch

from slimgrad.dropit.saving import TRACED

_derived: "weakref.WeakSet[Any]" = weakref.WeakSet()  # Storages.
_FIRST_ONLY = {"to", "type_as", "expand_as", "view_as", "reshape_as"}
_TENSORS = {torch.Tensor, *TRACED}


def has_storage(x: object) -> bool:
    return type(x) in _TENSORS and x.layout is torch.strided  # type: ignore[attr-defined]


def is_weight(x: torch.Tensor) -> bool:
    if isinstance(x if x._base is None else x._base, torch.nn.Parameter):
        return True
    return has_storage(x) and x.untyped_storage() in _derived


def note_weight(x: Any) -> None:
    if has_storage(x):
        _derived.add(x.untyped_storage())


def follow_weights(
    name: str, given: tuple[Any, ...], result: Any, buffers: Callable[[], Iterable[Any]]
) -> None:
    """Note a result such as ``1 + weight`` or ``weight.half()``, which is no activation."""
    result = given[0] if name == "__setitem__" else result
    if name == "__get__" or not has_storage(result):
        return
    weights = False
    for item in given[:1] if name in _FIRST_ONLY else given:
        for x in item if isinstance(item, list | tuple) else [item]:
            if isinstance(x, torch.Tensor) and x.dim():
                if not (is_weight(x) or any(x is buffer for buffer in buffers())):
                    if any(result is each for each in given):
                        _derived.discard(result.untyped_storage())
                    return
                weights = True
    if weights and not (name.startswith("new") or name.endswith("_like")):
        note_weight(result)
