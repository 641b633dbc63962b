"""Noticing that a script saves a checkpoint: it reads a model's state, and then writes a file."""

import importlib
import importlib.util
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, Protocol

import torch

from slimgrad.optimizer.ensemble import held_by
from slimgrad.patching import Around, Undo, intercept, together

_WRITERS = {
    "torch": ["save"],
    "torch.distributed.checkpoint": ["save", "async_save"],
    "torch.distributed.checkpoint.state_dict_saver": ["save", "async_save"],
    "safetensors.torch": ["save_file"],
}

_thread = threading.local()


class SaveObserver(Protocol):
    def see_read(self, tensors: Iterable[torch.Tensor]) -> None: ...
    def see_write(self) -> None: ...


def watch(observers: Callable[[], Iterable[SaveObserver]]) -> Undo:
    """Call it before the script imports any of these names."""

    def on_read(stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        owner = args[0]
        for observer in () if _is_unnoticed() else observers():
            is_model = isinstance(owner, torch.nn.Module)
            observer.see_read(owner.parameters() if is_model else held_by(owner))
        with unnoticed():  # Its parts need no look of their own.
            return stock(*args, **kwargs)

    def on_write(stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        def tell() -> None:
            for observer in () if _is_unnoticed() else observers():
                observer.see_write()

        try:
            tell()  # First, so that no checkpoint is ever without its state.
        finally:  # The script's own file matters more.
            result = stock(*args, **kwargs)
        tell()  # A pickled model is read only now.
        return result

    undos = []
    for kind in torch.nn.Module, torch.optim.Optimizer:
        for name in "state_dict", "__getstate__":
            undos.append(intercept(kind, name, on_read))
    return together([*undos, intercept_writers(on_write)])


def intercept_writers(around: Around) -> Undo:
    return together(
        intercept(importlib.import_module(module), name, around)
        for module, names in _WRITERS.items()
        if importlib.util.find_spec(module.split(".")[0])
        for name in names
    )


@contextmanager
def unnoticed() -> Iterator[None]:
    before, _thread.unnoticed = _is_unnoticed(), True
    try:
        yield
    finally:
        _thread.unnoticed = before


def _is_unnoticed() -> bool:
    return getattr(_thread, "unnoticed", False)
