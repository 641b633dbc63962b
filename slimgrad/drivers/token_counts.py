"""Keeping the count of tokens inside the node, for which Trainer would ask all ranks each step."""

import sys
from collections.abc import Callable
from typing import Any

import torch

from slimgrad.drivers.driver import Context
from slimgrad.patching import Undo, intercept, replaced

_COUNTING = "get_batch_samples"  # Only training calls it.


class TokenCounts:
    """The other nodes are taken to have as many. Each then has the mean loss of its own tokens."""

    def __init__(self, context: Context) -> None:
        self._context = context

    def install(self) -> Undo:
        trainer = getattr(sys.modules.get("transformers.trainer"), "Trainer", None)
        if not hasattr(trainer, _COUNTING):
            return lambda: None
        return intercept(trainer, _COUNTING, self._count)

    def _count(self, stock: Callable[..., Any], trainer: Any, /, *args: Any, **kwargs: Any) -> Any:
        if self._context.model_sizes().keys().isdisjoint(map(id, trainer.model.parameters())):
            return stock(trainer, *args, **kwargs)
        with replaced(trainer.accelerator, "gather", self._gather):
            return stock(trainer, *args, **kwargs)

    def _gather(self, own: torch.Tensor) -> torch.Tensor:
        context, counts = self._context, own.reshape(1).long()
        if inside := context.inside:
            message = counts.to(context.device).view(torch.uint8)
            counts = inside.all_gather("tokens", message, [8] * inside.size)().view(torch.int64)
        return counts.to(own.device).clamp(min=1).repeat(context.meter.size)
