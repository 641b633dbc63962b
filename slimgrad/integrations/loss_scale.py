"""Following torch.amp.GradScaler, which a script tells neither the optimizer nor the engine about.

So while there is a hook, the methods in `_SEAM` are intercepted, on that class and its subclasses.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch.amp import GradScaler

from slimgrad.optimizer.ensemble import Optimizers, inside, listed_in
from slimgrad.patching import Undo, intercept, together

_SEAM = {"__init__": "_on_new", "scale": "_on_scale", "unscale_": "_on_read", "step": "_on_read"}


class LossScale:
    """The factor that some optimizers' gradients carry.

    Args:
        settle: finishes the reduction. It is called before a scaler reads the gradients.
    """

    def __init__(self, optimizers: Optimizers, settle: Callable[[], None] = lambda: None) -> None:
        self._optimizers, self._settle = optimizers, settle
        self._seen: list[GradScaler | None] = []
        self._latest: GradScaler | None = None
        self._running: GradScaler | None = None  # That of the backward pass under way.
        self._undos: dict[type, Undo] = {}
        self._follow_classes()

    def see_gradient(self) -> None:
        """Call it during backward."""
        self._seen = [self._running]

    @property
    def value(self) -> float:
        scaler = self._seen[0] if self._seen else self._latest
        return 1.0 if scaler is None else scaler.get_scale()

    def remove(self) -> None:
        while self._undos:
            self._undos.popitem()[1]()

    def _follow_classes(self) -> None:
        for kind in set(_classes(GradScaler)) - self._undos.keys():
            names = _SEAM.keys() & vars(kind)
            self._undos[kind] = together(intercept(kind, n, getattr(self, _SEAM[n])) for n in names)

    def _on_new(self, stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> None:
        self._follow_classes()  # Its own may have been defined since.
        stock(*args, **kwargs)

    def _on_read(self, stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        optimizer = args[1] if len(args) > 1 else kwargs.get("optimizer")
        if {optimizer, *inside(optimizer), *listed_in(optimizer)} & set(self._optimizers.members):
            self._settle()
        return stock(*args, **kwargs)

    def _on_scale(
        self, stock: Callable[..., Any], scaler: Any, /, *args: Any, **kwargs: Any
    ) -> Any:
        self._latest, scaled = scaler, stock(scaler, *args, **kwargs)
        for loss in scaled if isinstance(scaled, list | tuple) else [scaled]:
            if scaler.is_enabled() and getattr(loss, "requires_grad", False):
                loss.register_hook(partial(self._begin_backward, scaler))
        return scaled

    def _begin_backward(self, scaler: GradScaler, _: object) -> None:
        self._running = scaler
        # Put off twice, since DDP may hand over its buckets in a callback of its own.
        later = torch.autograd.Variable._execution_engine.queue_callback
        later(lambda: later(lambda: setattr(self, "_running", None)))


def _classes(root: type) -> Iterator[type]:
    yield root
    for subclasses in map(_classes, root.__subclasses__()):
        yield from subclasses
