"""The sliced cross-entropy, for a script that computes the loss from what the model returned.

No mode is in force there, and the logits must stay a plain tensor. So the operator behind
F.cross_entropy is intercepted, for as long as their memory lives.
"""

import weakref
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from slimgrad.dropit import head
from slimgrad.dropit.operators import REAL
from slimgrad.dropit.saving import is_transformed
from slimgrad.dropit.weights import has_storage
from slimgrad.patching import intercept

_REDUCTIONS = "none", "mean", "sum"
# By storage. They all share one, and the patch ends with it.
_interceptors: "weakref.WeakKeyDictionary[Any, _Interceptor]" = weakref.WeakKeyDictionary()


class _Interceptor:
    def __init__(self) -> None:
        intercept(torch._C._nn, "cross_entropy_loss", self._around)

    def _around(self, stock: Any, *args: Any, **kwargs: Any) -> Any:
        x: Any = args[0] if len(args) == 6 else None
        if type(x) in REAL and has_storage(x) and x.untyped_storage() in _interceptors:
            _, target, weight, reduction, ignored, smoothing = args
            loss = head.Loss(x, target, weight, _REDUCTIONS[reduction], ignored, smoothing)
            if torch.is_grad_enabled() and not is_transformed() and loss.is_sliceable():
                return loss.sliced()
        return stock(*args, **kwargs)


def follow(output: object) -> None:
    for x in tree_leaves(output):
        if type(x) in REAL and has_storage(x) and x.requires_grad and x.numel() >= head.LEAST:
            shared = next(iter(_interceptors.values()), None)
            _interceptors[x.untyped_storage()] = shared or _Interceptor()
