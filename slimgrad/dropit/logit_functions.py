"""Torch's functions whose own operators or gradients would need all of the logits at once."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from slimgrad.dropit.formulas import OneHot
from slimgrad.dropit.internals import below_autograd, is_batched
from slimgrad.dropit.logits import FUNCTIONS, Logits, is_last


class _Gather(torch.autograd.Function):
    """Torch's own would make its gradient in full."""

    @staticmethod
    def forward(ctx: Any, logits: Logits, places: Tensor) -> Tensor:
        ctx.shape = logits.shape
        ctx.save_for_backward(places)
        return logits.gather(-1, places)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        (places,) = ctx.saved_tensors
        if torch.is_grad_enabled() or is_batched(gradient):
            return gradient.new_zeros(ctx.shape).scatter_add(-1, places, gradient), None
        formula = OneHot(places.reshape(-1, 1), gradient.reshape(-1, 1).clone(), ctx.shape[-1])
        return Logits.of(formula, ctx.shape), None


def _gather(input: Any, dim: Any = None, index: Any = None, **more: Any) -> Tensor | None:
    if more or type(input) is not Logits or not (torch.is_grad_enabled() and input.requires_grad):
        return None
    if not (is_last(dim, input) and getattr(index, "shape", None) == (*input.shape[:-1], 1)):
        return None
    return _Gather.apply(input, index)


def _take_along_dim(input: Any, indices: Any, dim: Any = None, **more: Any) -> Tensor | None:
    return _gather(input, dim, indices.where(indices >= 0, indices + input.shape[-1]), **more)


class _RowSums(torch.autograd.Function):
    """Torch's own gradient is a real tensor, which a product with weights would make in full."""

    @staticmethod
    def forward(ctx: Any, x: Logits) -> Tensor:
        ctx.shape = x.shape
        return x.sum(1)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        if torch.is_grad_enabled() or is_batched(gradient):
            return gradient[:, None].expand(ctx.shape)
        column = gradient[:, None]
        zeros = OneHot(torch.zeros_like(column).long(), torch.zeros_like(column), ctx.shape[1])
        return Logits.of(zeros, ctx.shape) + column


def _cross_entropy(input: Any, target: Any, **options: Any) -> Tensor | None:
    """Torch gives all but two arguments by name."""
    if input.dim() < 2 or target.shape != (len(input), *input.shape[2:]):
        return None
    if input.dim() > 2:  # Torch would copy the logits into an order with the classes in the middle.
        flat = input.movedim(1, -1).reshape(-1, input.shape[1]), target.reshape(-1)
        loss = functional.cross_entropy(*flat, **options)
        return loss.view(target.shape) if loss.dim() else loss
    weight, share, reduction = options["weight"], options["label_smoothing"], options["reduction"]
    is_legacy = (options["size_average"], options["reduce"]) != (None, None)
    if weight is None or not 0 < share <= 1 or is_legacy:
        return None
    options["label_smoothing"] = 0.0
    loss = functional.cross_entropy(input, target, **options)
    counted = target != options["ignore_index"]
    evenly = -_RowSums.apply(input.log_softmax(1, dtype=loss.dtype) * weight).where(counted, 0)
    if reduction != "none":
        evenly = evenly.sum()
    if reduction == "mean":
        evenly = evenly / (weight[target * counted] * counted).sum()
    return (1 - share) * loss + share / len(weight) * evenly


def _data(logits: Logits) -> Tensor:
    """Another tensor may be given it as its own, which torch does with no operator."""
    with below_autograd():
        return logits.entries().data


FUNCTIONS[torch.gather] = FUNCTIONS[Tensor.gather] = _gather
FUNCTIONS[torch.take_along_dim] = FUNCTIONS[Tensor.take_along_dim] = _take_along_dim
FUNCTIONS[functional.cross_entropy] = _cross_entropy
FUNCTIONS[Tensor.data.__get__] = _data  # type: ignore[attr-defined]
