"""A language model's last layer, whose logits are made on demand from its input and its weight."""

import weakref
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_pre_hook

from slimgrad.dropit import logit_functions, logit_operators  # noqa: F401  # They fill tables.
from slimgrad.dropit.ancestry import is_weight
from slimgrad.dropit.formulas import Columns, Formula, Known, wide
from slimgrad.dropit.internals import after_backward, below_autograd
from slimgrad.dropit.logits import Logits
from slimgrad.dropit.operators import REAL

_LEAST = 1 << 16  # Entries. With fewer, slices would save nothing.
_FEW_WORDS = 2048
_MLP = 4  # A layer that widens by no more than this is taken for a hidden one.
_INTEGERS = {2: torch.int16, 4: torch.int32, 8: torch.int64}
_CHANGED = (
    "the head's weight has changed since these logits were due, and DropIT had not made them yet. "
    'Run that forward pass under torch.no_grad(), or use the logits first, or use head="keep".'
)

_borrowing: "weakref.WeakSet[_Operands]" = weakref.WeakSet()


def is_wide(rows: Any, words: Any, width: Any) -> bool:
    return bool(words >= _FEW_WORDS and words > _MLP * width and rows * words >= _LEAST)


def serves(x: Any, weight: Any, bias: Any = None) -> bool:
    """Anything else, wrong arguments too, is left to torch."""
    given = (x, weight) if bias is None else (x, weight, bias)
    if not all(type(y) in REAL and y.layout is torch.strided and not y.is_nested for y in given):
        return False
    if x.dim() < 2 or weight.dim() != 2 or x.shape[-1] != weight.shape[1] or not x.numel():
        return False
    if not is_wide(x.numel() // x.shape[-1], *weight.shape) or not is_weight(weight):
        return False
    if not (x.is_cpu or x.is_cuda):
        return False
    casts = torch.is_autocast_enabled(x.device.type)
    return (
        any(y.requires_grad for y in given)
        and (bias is None or bias.shape == weight.shape[:1])
        and all(y.is_floating_point() and y.itemsize > 1 and y.device == x.device for y in given)
        and all(
            y.dtype is x.dtype or (casts and torch.double not in (x.dtype, y.dtype)) for y in given
        )
    )


class _Operands:
    """What the logits are made from. The weight is borrowed, until it is about to change."""

    logits: Tensor | None = None  # In place of the weight, if they are smaller.

    def __init__(self, x: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> None:
        self.x = x.detach().reshape(-1, x.shape[-1]).to(dtype, copy=True)
        self._bias = None if bias is None else bias.detach().to(dtype, copy=True)
        self._weight, self.words = weight.detach(), len(weight)
        self._version: int | None = weight._version  # While it is borrowed.
        self._checksums = self._sums()

    def _sums(self) -> Tensor:
        """A write through ``.data`` leaves the version as it is."""
        kind = _INTEGERS[self._weight.itemsize]
        return self._weight.view(kind).sum(1, dtype=kind)

    def _compare(self) -> None:
        if self._version is not None:
            self._is_intact = (self._sums() == self._checksums).all()

    def check(self) -> None:
        if self._version is not None and self._weight._version != self._version:
            raise RuntimeError(_CHANGED)
        self._compare()
        torch._assert_async(self._is_intact, _CHANGED)  # The host does not wait for a GPU.

    def own(self) -> None:
        """Take a copy of the weight, or make the logits if they are smaller."""
        _borrowing.discard(self)
        if self._version != self._weight._version:  # It is owned already, or it is too late.
            return
        with below_autograd(), torch.inference_mode(False):
            self._compare()
            if len(self.x) < self.x.shape[1]:
                self.logits = self.product(self.x, slice(None))
                self._weight = self._weight.new_empty(0)
            else:
                self._weight = self._weight.to(self.x.dtype, copy=True)
        self._version = None

    def product(self, x: Tensor, columns: Columns) -> Tensor:
        if isinstance(columns, slice):
            bias = None if self._bias is None else self._bias[columns]
            return torch._C._nn.linear(x, self._weight[columns].to(x.dtype), bias)
        rows = self._weight.index_select(0, columns[:, 0]).to(x.dtype).to(wide(x.dtype))
        picked = rows.mul_(x).sum(1, keepdim=True)
        return (picked if self._bias is None else picked + self._bias[columns]).to(x.dtype)


class _Product(Formula):
    def __init__(self, operands: _Operands, rows: Tensor | None = None) -> None:
        self._operands, self._rows = operands, rows
        self._x = operands.x if rows is None else operands.x[rows]
        super().__init__(len(self._x), operands.words, self._x.dtype, self._x.device)

    def compute(self, columns: Columns, known: Known) -> Tensor:
        if not (isinstance(columns, slice) and columns.start):  # Once for all slices.
            self._operands.check()
        if (logits := self._operands.logits) is None:
            return self._operands.product(self._x, columns)
        rows = torch.arange(self.rows, device=self.device) if self._rows is None else self._rows
        return logits[rows if isinstance(columns, slice) else rows[:, None], columns]

    def take(self, rows: Tensor, taken: dict[Formula, Formula]) -> Formula:
        return _Product(self._operands, rows if self._rows is None else self._rows[rows])


@cache
def _watch_optimizers() -> None:
    register_optimizer_step_pre_hook(_own_all)


@torch.compiler.disable
def _own_all(*_: object) -> None:
    for operands in list(_borrowing):
        operands.own()


@torch.compiler.disable
def _own_if_alive(reference: "weakref.ref[_Operands]") -> None:
    if operands := reference():
        operands.own()


def logits(
    x: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype, is_transient: bool
) -> Tensor:
    """Return them with no graph. A transient weight's memory may be freed under its holders."""
    operands = _Operands(x, weight, bias, dtype)
    if is_transient:
        operands.own()
    elif weight.requires_grad:
        _watch_optimizers()
        _borrowing.add(operands)
    return Logits.of(_Product(operands), (*x.shape[:-1], len(weight)))


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Any, *settings: Any) -> Tensor:
        ctx.save_for_backward(x, weight)
        result: Any = logits(x, weight, bias, *settings)
        ctx.operands = weakref.ref(result.cell.formula._operands)
        return result

    @staticmethod
    @torch.compiler.disable
    def backward(ctx: Any, gradient: Any) -> Any:
        (x, weight), needs = ctx.saved_tensors, ctx.needs_input_grad
        if needs[1]:  # By then the activations are gone, and the script is yet to take its step.
            after_backward(partial(_own_if_alive, ctx.operands))
        rows = x.reshape(-1, x.shape[-1]).to(gradient.dtype)
        if type(gradient) is Logits and not torch.is_grad_enabled() and (g := gradient.formula()):
            with below_autograd():
                factors = weight if needs[0] else None, rows if needs[1] else None
                of_x, of_weight, of_bias = g.products(*factors, weight.dtype, sums=needs[2])
        else:
            gradient = gradient.reshape(-1, len(weight))
            of_x = gradient @ weight.to(gradient.dtype) if needs[0] else None
            of_weight = gradient.t() @ rows if needs[1] else None
            of_bias = gradient.sum(0) if needs[2] else None
        of_x = of_x.view(x.shape) if needs[0] else None
        return of_x, of_weight, of_bias, None, None


linear = _Linear.apply
