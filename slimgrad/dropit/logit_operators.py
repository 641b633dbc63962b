"""Torch's operators on logits that are a formula, and on their gradients.

Each returns None where it does not apply, and then gets real entries. That also leaves wrong
arguments to torch.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from slimgrad.dropit import formulas
from slimgrad.dropit.formulas import Formula, Given, Map, OneHot, Spread, taken_from, wide
from slimgrad.dropit.internals import running_node
from slimgrad.dropit.logits import MOST_DEPTH, OPERATORS, POINTWISE, Logits, is_last

aten = torch.ops.aten
_NONE, _MEAN = 0, 1  # Reductions of a loss.
_FEW = 8  # A part that is smaller by this factor is worth less than what its formula holds.


def _serves(*operators: Any) -> Callable[[Any], Any]:
    def register(function: Any) -> Any:
        OPERATORS.update(dict.fromkeys(operators, function))
        return function

    return register


def _formula(x: Any) -> Formula | None:
    return x.formula() if type(x) is Logits else None


def _derived(formula: Formula, shape: Sequence[int], origin: Any) -> Tensor:
    """A script may keep a few detached rows for long."""
    is_few = formula.rows * _FEW <= origin.cell.shape[0]
    if is_few and not origin.requires_grad and running_node() is None:
        return formula.whole().view(shape)
    return Logits.of(formula, shape)


def _is_in_order(x: Tensor, memory_format: Any = None) -> bool:
    """Say whether a copy in this format is contiguous. A script's views may rely on its layout."""
    if memory_format not in (None, torch.preserve_format):
        return memory_format is torch.contiguous_format
    steps = [step for step, n in zip(x.stride(), x.shape, strict=True) if step and n > 1]
    return steps == sorted(steps, reverse=True) or running_node() is not None


def _numbers(shape: Sequence[int], device: torch.device) -> Tensor:
    """Of the rows of a tensor of this shape."""
    return torch.arange(math.prod(shape[:-1]), device=device).view(*shape[:-1], 1)


def _operand(x: Any, shape: torch.Size) -> Any:
    """Return what stands for x in a formula of this shape, or NotImplemented."""
    if type(x) is Logits:
        return (x.shape == shape and x.formula()) or NotImplemented
    if not isinstance(x, Tensor):
        return x
    if x.layout is not torch.strided or x.dim() > len(shape) or not x.numel():
        return NotImplemented
    if not x.dim():
        return x.clone()
    if any(n not in (1, m) for n, m in zip(x.shape[::-1], shape[::-1], strict=False)):
        return NotImplemented
    x = x[tuple(slice(None if step else 1) for step in x.stride())]
    if x.shape[-1] == 1:
        return Given(x.expand(*shape[:-1], 1).reshape(-1, 1).clone())
    return Given(x.reshape(1, -1).clone()) if x.numel() == shape[-1] else NotImplemented


@_serves(POINTWISE)
def _pointwise(func: Any, *args: Any, **kwargs: Any) -> Tensor | None:
    lazy = next((x for x in args if type(x) is Logits), None)
    if (
        lazy is None
        or not _is_in_order(lazy)
        or any(isinstance(x, Tensor) for x in kwargs.values())
    ):
        return None
    returns = [str(each.type) for each in func._schema.returns]
    if torch.Tag.nondeterministic_seeded in func.tags or returns != ["Tensor"]:
        return None
    if in_place := func._schema.is_mutable:
        func = getattr(getattr(aten, func._opname.removesuffix("_")), func._overloadname, None)
        if not (func and lazy is args[0] and lazy.is_whole()) or func._schema.is_mutable:
            return None
    operands = [_operand(x, lazy.shape) for x in args]
    if any(x is NotImplemented for x in operands):
        return None
    like = next(y for x, y in zip(args, operands, strict=True) if x is lazy)
    formula = Map(partial(func, **kwargs), like, *operands)
    if not in_place:
        return _derived(formula, lazy.shape, lazy)
    if formula.dtype is not lazy.dtype or formula.depth > MOST_DEPTH:
        return None
    lazy.cell.formula = formula
    return lazy


OPERATORS[aten.masked_fill.Scalar] = partial(_pointwise, aten.masked_fill.Scalar)
OPERATORS[aten.masked_fill_.Scalar] = partial(_pointwise, aten.masked_fill_.Scalar)


@_serves(aten.clone.default)
def _clone(x: Any, memory_format: Any = None) -> Tensor | None:
    """A gradient is cloned to be reshaped, or else to be kept, and then it becomes real."""
    is_kept = running_node() is not None and x.is_contiguous()
    plain = _is_in_order(x, memory_format)
    return _derived(z, x.shape, x) if plain and not is_kept and (z := _formula(x)) else None


@_serves(aten._to_copy.default)
def _to_copy(x: Any, dtype: Any = None, device: Any = None, **more: Any) -> Tensor | None:
    plain = _is_in_order(x, more.get("memory_format"))
    stays = device in (None, x.device) and more.get("layout") in (None, torch.strided)
    if not (plain and stays and not more.get("pin_memory") and (z := _formula(x))):
        return None
    return _derived(z.cast(dtype or x.dtype), x.shape, x)


def _along_rows(make: Callable[..., Formula], x: Any, dim: int, widen: bool) -> Tensor | None:
    if not (is_last(dim, x) and x.is_floating_point() and (z := _formula(x))):
        return None
    return _derived(make(z, wide(x.dtype) if widen else x.dtype), x.shape, x)


def _gradient_along_rows(make: Any, gradient: Any, result: Any, dim: int, dtype: Any) -> Any:
    if is_last(dim, result) and (g := _formula(gradient)) and (z := _formula(result)):
        return Logits.of(make(g, z, dtype), result.shape)
    return None


OPERATORS[aten._log_softmax.default] = partial(_along_rows, formulas.LogSoftmax)
OPERATORS[aten._softmax.default] = partial(_along_rows, formulas.softmax)
for _operator, _make in (
    (aten._log_softmax_backward_data.default, formulas.LogSoftmaxGradient),
    (aten._softmax_backward_data.default, formulas.softmax_gradient),
):
    OPERATORS[_operator] = partial(_gradient_along_rows, _make)


def _by_row(column: Tensor, x: Tensor, keepdim: bool) -> Tensor:
    return column.reshape(x.shape[:-1] + (1,) * keepdim).clone()


@_serves(aten.logsumexp.default)
def _logsumexp(x: Any, dims: Sequence[int], keepdim: bool = False) -> Tensor | None:
    if not (
        len(dims) == 1 and is_last(dims[0], x) and x.is_floating_point() and (z := _formula(x))
    ):
        return None
    return _by_row(torch.add(*z.normalizers).to(x.dtype), x, keepdim)


@_serves(aten.sum.default, aten.sum.dim_IntList)
def _sum(x: Any, dims: Any = None, keepdim: bool = False, dtype: Any = None) -> Tensor | None:
    total = _wide_sum(x, dims, keepdim, dtype)
    return None if total is None else total.to(dtype or x.dtype)


@_serves(aten.mean.default, aten.mean.dim)
def _mean(x: Any, dims: Any = None, keepdim: bool = False, dtype: Any = None) -> Tensor | None:
    total = _wide_sum(x, dims, keepdim, dtype)
    return None if total is None else (total / (x.numel() // total.numel())).to(dtype or x.dtype)


def _wide_sum(x: Any, dims: Any, keepdim: bool, dtype: Any) -> Tensor | None:
    fits = x.is_floating_point() and dtype in (None, x.dtype, wide(x.dtype))
    if not (fits and (z := _formula(x))):
        return None
    if not dims or any(is_last(dim, x) for dim in dims):
        return z.row_sums().view(*x.shape[:-1], 1).sum(dims or None, keepdim)
    if sorted(dims) == [*range(x.dim() - 1)]:
        sums: Tensor = z.products(None, None, x.dtype, sums=True)[2]
        return sums.view([1] * (len(dims) * keepdim) + [-1])
    return None


@_serves(aten.max.dim)
def _max(x: Any, dim: Any = None, keepdim: bool = False) -> tuple[Tensor, ...] | None:
    if not (is_last(dim, x) and (z := _formula(x))):
        return None
    return tuple(_by_row(column, x, keepdim) for column in z.row_maxima())


@_serves(aten.argmax.default)
def _argmax(x: Any, dim: Any = None, keepdim: bool = False) -> Tensor | None:
    return found[1] if x.is_floating_point() and (found := _max(x, dim, keepdim)) else None


def _picked(z: Formula | None, places: Any) -> Tensor | None:
    """Return one entry of each row. On a GPU, a place that is out of range stops the kernel."""
    if not (z and z.picks and type(places) is Tensor and places.dtype is torch.int64):
        return None
    if places.is_cpu and not 0 <= places.min() <= places.max() < z.columns:
        return None
    return z.compute(places.reshape(-1, 1), {})


@_serves(aten.gather.default)
def _gather(x: Any, dim: int, places: Tensor, sparse_grad: bool = False) -> Tensor | None:
    if not (is_last(dim, x) and places.shape == (*x.shape[:-1], 1)):
        return None
    return None if (found := _picked(_formula(x), places)) is None else _by_row(found, x, True)


def _shares(x: Any, target: Any, weight: Any, ignored: int) -> tuple[Tensor, Tensor] | None:
    """Return each row's class, and its weight in the loss."""
    if x.dim() != 2 or target.shape != x.shape[:1] or target.dtype is not torch.int64:
        return None
    if weight is not None and (weight.shape != x.shape[1:] or weight.dtype is not x.dtype):
        return None
    counted = target != ignored
    target, shares = target.where(counted, 0), counted.to(wide(x.dtype))
    return target, shares if weight is None else shares * weight[target.clamp(0, len(weight) - 1)]


@_serves(aten.nll_loss_forward.default)
def _nll_loss(x: Any, target: Any, weight: Any, reduction: int, ignored: int) -> Any:
    found = _shares(x, target, weight, ignored)
    if not found or (picked := _picked(_formula(x), found[0])) is None:
        return None
    losses, total = (-picked[:, 0] * found[1]).where(target != ignored, 0), found[1].sum()
    if reduction != _NONE:
        losses = losses.sum() / total if reduction == _MEAN else losses.sum()
    return losses.to(x.dtype), total.to(x.dtype)


@_serves(aten.nll_loss_backward.default)
def _nll_loss_gradient(
    gradient: Any, x: Any, target: Any, weight: Any, reduction: int, ignored: int, total: Tensor
) -> Tensor | None:
    if not (_formula(x) and (found := _shares(x, target, weight, ignored))):
        return None
    values = -(gradient / total if reduction == _MEAN else gradient) * found[1]
    values = values.where(target != ignored, 0).to(x.dtype)
    return Logits.of(OneHot(found[0][:, None], values[:, None], x.shape[1]), x.shape)


def _indexed(shape: Sequence[int], indices: Sequence[Any], device: torch.device) -> Tensor | None:
    """Return the numbers of the rows that these indices pick, if they pick whole rows."""
    masks = torch.bool, torch.uint8
    if sum(x.dim() if x is not None and x.dtype in masks else 1 for x in indices) >= len(shape):
        return None
    numbers: Tensor = aten.index.Tensor(_numbers(shape, device), indices)
    return numbers if numbers.numel() else None


@_serves(aten.index.Tensor)
def _index(x: Any, indices: Sequence[Any]) -> Tensor | None:
    if not (z := _formula(x)) or (numbers := _indexed(x.shape, indices, x.device)) is None:
        return None
    return _derived(taken_from(z, numbers.reshape(-1), {}), (*numbers.shape[:-1], z.columns), x)


def _spread(shape: Sequence[int], parts: Sequence[Any], cut: Callable[[Tensor], Any]) -> Any:
    """Return zeros, with `parts` where `cut` finds them in a tensor of this shape."""
    found: list[Any] = [*map(_formula, parts)]
    if not all(z and z.dtype is found[0].dtype and z.columns == shape[-1] for z in found):
        return None
    places = [rows.reshape(-1) for rows in cut(_numbers(shape, found[0].device))]
    if [*map(len, places)] != [z.rows for z in found]:
        return None
    formula = Spread(math.prod(shape[:-1]), found[0], [*zip(places, found, strict=True)])
    return Logits.of(formula, shape)


@_serves(aten.slice_backward.default)
def _unslice(gradient: Any, shape: Sequence[int], dim: int, *limits: int) -> Tensor | None:
    if dim % len(shape) == len(shape) - 1:
        is_all = [*gradient.shape] == shape
        return Logits.of(z, shape) if is_all and (z := _formula(gradient)) else None
    return _spread(shape, [gradient], lambda rows: [aten.slice.Tensor(rows, dim, *limits)])


@_serves(aten.select_backward.default)
def _unselect(gradient: Any, shape: Sequence[int], dim: int, index: int) -> Tensor | None:
    if dim % len(shape) == len(shape) - 1:
        return None
    return _spread(shape, [gradient], lambda rows: [rows.select(dim, index)])


@_serves(aten.stack.default)
def _stack(parts: Sequence[Any], dim: int = 0) -> Tensor | None:
    shape = [*parts[0].shape]
    if running_node() is None or not 0 <= dim < len(shape):
        return None
    shape.insert(dim, len(parts))
    return _spread(shape, parts, lambda rows: rows.unbind(dim))


@_serves(aten.cat.default)
def _cat(parts: Sequence[Any], dim: int = 0) -> Tensor | None:
    shape = [*parts[0].shape]
    if running_node() is None or not 0 <= dim < len(shape) - 1:
        return None
    shape[dim] = sum(sizes := [x.shape[dim] for x in parts])
    return _spread(shape, parts, lambda rows: rows.split(sizes, dim))


@_serves(aten.new_zeros.default)
def _zeros(x: Any, shape: Sequence[int], dtype: Any = None, **_: Any) -> Tensor | None:
    """The gradient of indexing starts from these."""
    z, is_like = _formula(x), len(shape) > 1 and dtype in (None, x.dtype)
    if running_node() is None or not (z and is_like and shape[-1] == z.columns):
        return None
    return Logits.of(Spread(math.prod(shape[:-1]), z, []), shape)


@_serves(aten.index_put.default)
def _unindex(zeros: Any, indices: Any, gradient: Any, accumulate: bool = False) -> Tensor | None:
    if not (accumulate and isinstance(z := _formula(zeros), Spread) and not z.parts):
        return None
    if (numbers := _indexed(zeros.shape, indices, zeros.device)) is None:
        return None
    return _spread(zeros.shape, [gradient], lambda _: [numbers])


@_serves(aten.mm.default)
def _mm(x: Any, other: Any) -> Tensor | None:
    """For a head whose backward pass is another library's."""
    if type(x) is not Logits or type(other) is Logits or x.dtype is not other.dtype:
        return None
    if x.shape[1] == len(other) and (z := x.formula()):
        return z.products(other, None, x.dtype)[0]
    if x.shape[1] == len(other) and (z := _formula(x.t())):
        return z.products(None, other, x.dtype)[1]
    return None
