"""Keeping `GatheredParameters(modifier_rank=...)` one job's: it would reach only one node."""

import functools
import hashlib
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from deepspeed.runtime.zero.partition_parameters import GatheredParameters

from ds_plugins.gathering import gather
from slimgrad.patching import intercept, replace, replaced, together


class Edits:
    """It acts for as long as it is held."""

    def __init__(self, engine: Any, inside: Any, between: Any) -> None:
        self._inside, self._between, self.active = inside, between, True
        stock = engine._zero3_consolidated_16bit_state_dict

        @functools.wraps(stock)
        def consolidate(*args: Any, **kwargs: Any) -> Any:
            with replaced(self, "active", False):  # It names a rank, but only reads.
                return stock(*args, **kwargs)

        self.remove = together(
            [
                intercept(GatheredParameters, "__init__", self._on_made),
                intercept(GatheredParameters, "__exit__", self._on_exit),
                replace(engine, "_zero3_consolidated_16bit_state_dict", consolidate),
            ]
        )
        self._own = set(engine.module.parameters())

    def _on_made(
        self,
        stock: Callable[..., None],
        context: Any,
        params: Any,
        modifier_rank: int | None = None,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        if modifier_rank is not None and self.active and params is not None:
            params = [params] if torch.is_tensor(params) else list(params)
            if not self._own.isdisjoint(params):
                context.slimgrad_editor = self, modifier_rank
                modifier_rank %= self._inside.size()
        stock(context, params, modifier_rank, *args, **kwargs)

    def _on_exit(self, stock: Callable[..., None], context: Any, *failure: Any) -> None:
        owner, editor = getattr(context, "slimgrad_editor", (None, 0))
        if (
            owner is self
            and context.enabled
            and editor % self._inside.size() == self._inside.rank()
        ):
            source = dist.get_global_rank(self._between, editor // self._inside.size())
            # Scripts name a rank also where they only read, as to save an adapter.
            told = gather([_digest(p) for p in context.params], self._between)
            for p, *digests in zip(context.params, *told, strict=True):
                if len(set(digests)) > 1:
                    dist.broadcast(p.data, source, self._between)
        stock(context, *failure)


def _digest(p: torch.Tensor) -> bytes:
    return hashlib.sha256(p.data.reshape(-1).view(torch.uint8).cpu().numpy().data).digest()
