"""The gradient of a cross-entropy's logits, which need never exist as a whole.

It passes through the graph as any gradient does. The head's matrix products compute it slice by
slice, and anything else that looks at it, such as a hook or a second loss, gets it in full.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partialmethod
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import return_and_correct_aliasing
from torch.utils._pytree import tree_map_only

from slimgrad.dropit.operators import operator
from slimgrad.dropit.saving import is_batched
from slimgrad.kernels.operands import ceil_div

_SLICES = 16
_LEAST = 1 << 15  # Entries in a slice.

aten = torch.ops.aten
_VIEWS = aten.view.default, aten._unsafe_view.default, aten.alias.default
# Nodes that use a gradient only through torch's operators, ZeRO's among them.
_PASSES = ("View", "UnsafeView", "ToCopy", "Alias", "Permute", "Transpose", "PreBackwardFunction")
_PRODUCTS = ("Mm", "Addmm", "LinearFunctionForZeroStage3")


def slices(length: int, across: int) -> Iterator[slice]:
    step = max(ceil_div(length, _SLICES), ceil_div(_LEAST, across))
    step = step if step < 64 else ceil_div(step, 64) * 64
    return (slice(start, min(start + step, length)) for start in range(0, length, step))


def exp_(x: Tensor) -> Tensor:
    """On a CPU, torch's exp2 is up to three times as fast as its exp."""
    return x.mul_(1 / math.log(2)).exp2_() if x.is_cpu else x.exp_()


def product_behind(logits: Tensor) -> Any:
    """Return the node of the matrix product that their gradient flows into, or None."""
    node: Any = logits.grad_fn
    while node and node.name().startswith(_PASSES) and len(node.next_functions) == 1:
        node = node.next_functions[0][0]
    return node if node and node.name().startswith(_PRODUCTS) else None


def will_run(product: Any) -> bool:
    """If it will not, torch.autograd.grad hands the logits' gradient to the script."""
    nodes = (node for node, _ in product.next_functions if node)
    try:
        return any(map(torch._C._will_engine_execute_node, nodes))
    except RuntimeError:  # Torch refuses to say it of a leaf whose gradient is asked for.
        return True


def sum_in_place(product: Any) -> None:
    """Let autograd add a tied embedding's gradient into the head's, as it will not into a view."""
    for node, _ in product.next_functions:
        if node and node.name().startswith("TBackward"):
            node.register_hook(_no_views)


def _no_views(gradients: tuple[Tensor | None, ...], _: object) -> tuple[Tensor | None, ...]:
    return tuple(
        x if x is None or x.requires_grad or is_batched(x) else x.detach() for x in gradients
    )


def _blank(logits: Tensor, *given: Any) -> Tensor:
    other, transposed = given[-2:]
    if other is None:
        return logits.new_empty(logits.shape)
    return other.new_empty(logits.shape[int(transposed)], other.shape[1])


@operator(_blank)
def head_gradient(
    logits: Tensor,
    tops: Tensor,
    factors: Tensor,
    target: Tensor,
    hit: Tensor,
    even: Tensor | None,
    weight: Tensor,
    other: Tensor | None,
    transposed: bool,
) -> Tensor:
    """Return G, G @ other or G.T @ other, where

    G[i, c] = factors[i] * exp(logits[i, c] - tops[i])
              - hit[i] * (c == target[i]) - even[i] * weight[c]
    """
    out = _blank(logits, other, transposed)
    sums = other is not None and not transposed
    total = torch.zeros_like(out, dtype=tops.dtype) if sums else out
    with torch.autocast(logits.device.type, enabled=False):
        for part in slices(*logits.shape[::-1]):
            piece = logits[:, part].to(tops.dtype, copy=True)
            exp_(piece.sub_(tops[:, None])).mul_(factors[:, None])
            place = (target - part.start).clamp_(0, piece.shape[1] - 1)
            piece.scatter_add_(
                1, place[:, None], -hit.where(place + part.start == target, 0)[:, None]
            )
            if even is not None:
                piece.addr_(even, weight[part], alpha=-1)
            if other is None:
                out[:, part] = piece
            elif transposed:
                torch.mm(piece.to(other.dtype).T, other, out=out[part])
            else:
                total += piece.to(other.dtype) @ other[part]
    return total.to(out.dtype)


@dataclass
class Terms:
    logits: Tensor
    tops: Tensor
    factors: Tensor
    target: Tensor
    hit: Tensor
    even: Tensor | None
    weight: Tensor
    dtype: torch.dtype
    made: Tensor | None = None  # Once it exists, a hook may have changed it.

    def times(self, other: Tensor | None, transposed: bool) -> Tensor:
        terms = self.tops, self.factors, self.target, self.hit, self.even, self.weight
        return head_gradient(self.logits, *terms, other, transposed)

    def whole(self) -> Tensor:
        if self.made is None:
            self.made = self.times(None, False).to(self.dtype)
        return self.made


class Gradient(Tensor):
    """A view of G."""

    _terms: Terms
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def of(cls, terms: Terms) -> "Gradient":
        return cls._viewing(terms, terms.logits)

    @classmethod
    def _viewing(cls, terms: Terms, like: Tensor) -> "Gradient":
        made: Any = Tensor._make_wrapper_subclass(
            cls, like.shape, like.stride(), dtype=terms.dtype, device=like.device
        )
        made._terms = terms
        return made

    def _like(self) -> Tensor:
        return self._terms.logits.as_strided(self.shape, self.stride())

    def _real(self) -> Tensor:
        return self._terms.whole().as_strided(self.shape, self.stride())

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        self, kwargs = args[0], kwargs or {}
        lazy = isinstance(self, cls) and self._terms.made is None
        if lazy and (result := self._lazily(func, args[1:], kwargs)) is not None:
            return result
        real, keywords = tree_map_only(cls, cls._real, (args, kwargs))
        result = func(*real, **keywords)
        if torch.Tag.inplace_view in func.tags:
            return return_and_correct_aliasing(func, args, kwargs, result)
        return result

    def _lazily(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Tensor | None:
        terms, (rows, classes) = self._terms, self._terms.logits.shape
        if func in (*_VIEWS, aten.t.default, aten.transpose.int, aten.permute.default):
            return self._viewing(terms, func(self._like(), *args))
        if func is aten._to_copy.default and kwargs.get("device", self.device) == self.device:
            dtype = kwargs.get("dtype", self.dtype)
            narrows = dtype.is_floating_point and dtype.itemsize < self.dtype.itemsize
            return self._viewing(replace(terms, dtype=dtype), self) if narrows else None
        plain = self.shape == (rows, classes) and self.stride() == (classes, 1)
        transposed = self.shape == (classes, rows) and self.stride() == (1, classes)
        if func is aten.mm.default and (plain or transposed) and not isinstance(args[0], Gradient):
            return terms.times(args[0], not plain)
        if func is aten.sum.dim_IntList and plain and args[0] == [0] and not kwargs:
            ones = terms.logits.new_ones(rows, 1, dtype=self.dtype)
            return terms.times(ones, True).view([1, classes] if any(args[1:]) else [classes])
        return None

    def _on_real(self, name: str, *args: Any, **kwargs: Any) -> Any:
        return getattr(self._real(), name)(*args, **kwargs)


# These read a tensor's memory with no operator.
_READERS = "numpy", "tolist", "data_ptr", "__array__", "__dlpack__"
for _name in (*_READERS, "__repr__", "__reduce_ex__", "__deepcopy__"):
    setattr(Gradient, _name, partialmethod(Gradient._on_real, _name))
