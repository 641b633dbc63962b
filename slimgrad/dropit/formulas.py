"""Matrices like the logits, as formulas that give any few of their columns.

A row is a token and a column a word. What sums over the words goes slice by slice, as in Wijmans et
al., "Cut Your Losses in Large-Vocabulary Language Models", so the whole matrix never exists.
"""

import copy
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from slimgrad import kernels
from slimgrad.kernels.operands import ceil_div
from slimgrad.kernels.reference_softmax import ByRow

_SLICES = 16  # At least.
# Entries in a slice. A CPU's should stay in its cache, and a GPU's outlast their launches.
_ON_A_CPU, _ELSEWHERE = 1 << 19, 1 << 25
_NARROWEST = 128  # Columns. Fewer would slow the matrix products.

Columns = slice | Tensor  # The same for all rows, or one index for each row.
Known = dict["Formula", Tensor]  # The pieces made so far for these columns.


def wide(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


class Formula:
    depth = 1
    picks = True  # It can give one column for each row.

    def __init__(self, rows: int, columns: int, dtype: torch.dtype, device: torch.device) -> None:
        self.rows, self.columns, self.dtype, self.device = rows, columns, dtype, device

    def compute(self, columns: Columns, known: Known) -> Tensor:
        raise NotImplementedError

    def take(self, rows: Tensor, taken: dict["Formula", "Formula"]) -> "Formula":
        """Return the formula of these rows. `taken` has those made so far."""
        return _Taken(self, rows)

    def piece(self, columns: Columns, known: Known) -> Tensor:
        """Others may use the result too, so it must not be changed."""
        if self not in known:
            known[self] = self.compute(columns, known)
        return known[self]

    def cast(self, dtype: torch.dtype) -> "Formula":
        return _Cast(self, dtype)

    def narrowest(self) -> "Formula":
        """Return the formula of which this one only widens the entries."""
        return self

    def whole(self) -> Tensor:
        return self.compute(slice(0, self.columns), {}).contiguous()

    def pieces(self) -> Iterator[tuple[slice, Tensor]]:
        entries = _ON_A_CPU if self.device.type == "cpu" else _ELSEWHERE
        step = min(entries // max(self.rows, 1), ceil_div(self.columns, _SLICES))
        step = max(step // 64 * 64, _NARROWEST)
        for start in range(0, self.columns, step):
            part = slice(start, min(start + step, self.columns))
            yield part, self.compute(part, {})

    def row_sums(self) -> Tensor:
        total = torch.zeros(self.rows, 1, dtype=wide(self.dtype), device=self.device)
        for _, piece in self.pieces():
            total += piece.sum(1, keepdim=True, dtype=total.dtype)
        return total

    def row_maxima(self) -> tuple[Tensor, Tensor]:
        """Return them and their first places."""
        found = [(piece.max(1), part.start) for part, piece in self.pieces()]
        tops, best = torch.stack([top for (top, _), _ in found], 1).max(1, keepdim=True)
        return tops, torch.stack([at + start for (_, at), start in found], 1).gather(1, best)

    @cached_property
    def normalizers(self) -> tuple[Tensor, Tensor]:
        """Each row's largest entry, and the log of the sum of the exponentials relative to it."""
        if (narrow := self.narrowest()) is not self:  # A loss and a z-loss each widen the logits.
            return narrow.normalizers
        tops, sums = zip(*(kernels.normalizers(piece) for _, piece in self.pieces()), strict=True)
        top = (each := torch.cat(tops, 1)).amax(1, keepdim=True)
        return top, (each - top).exp_().mul_(torch.cat(sums, 1)).sum(1, keepdim=True).log_()

    def products(
        self, right: Tensor | None, left: Tensor | None, dtype: torch.dtype, sums: bool = False
    ) -> Any:
        """Return ``self @ right``, ``self.T @ left`` in `dtype`, and the columns' `sums`."""
        kind = {"dtype": wide(self.dtype), "device": self.device}
        first = None if right is None else torch.zeros(self.rows, right.shape[1], **kind)  # type: ignore[call-overload]
        second = None if left is None else left.new_empty(self.columns, left.shape[1], dtype=dtype)
        third = torch.empty(self.columns, **kind) if sums else None  # type: ignore[call-overload]
        for part, piece in self.pieces():
            if third is not None:
                third[part] = piece.sum(0, dtype=third.dtype)
            if first is not None and right is not None:
                if piece.dtype is first.dtype:
                    first.addmm_(piece, right[part].to(piece.dtype))
                else:
                    first += piece @ right[part].to(piece.dtype)
            if second is not None and left is not None:
                if piece.dtype is dtype:
                    torch.mm(piece.T, left, out=second[part])
                else:
                    second[part] = piece.T @ left
        return None if first is None else first.to(self.dtype), second, third


def taken_from(formula: Formula, rows: Tensor, taken: dict[Formula, Formula]) -> Formula:
    if formula not in taken:
        taken[formula] = formula.take(rows, taken)
    return taken[formula]


class Given(Formula):
    """A matrix of one row or one column, which stands for any number of them."""

    def __init__(self, matrix: Tensor) -> None:
        super().__init__(len(matrix), matrix.shape[1], matrix.dtype, matrix.device)
        self._matrix = matrix

    def compute(self, columns: Columns, known: Known) -> Tensor:
        if self.columns == 1:
            return self._matrix
        return self._matrix[:, columns] if isinstance(columns, slice) else self._matrix[0][columns]

    def take(self, rows: Tensor, taken: dict[Formula, Formula]) -> Formula:
        return self if self.rows == 1 else Given(self._matrix[rows])


class Map(Formula):
    """A function of each entry. It has the size of `like`, and its arguments may be narrower."""

    def __init__(self, function: Callable[..., Tensor], like: Formula, *arguments: Any) -> None:
        self._function, self._like, self._arguments = function, like, arguments
        formulas = [x for x in arguments if isinstance(x, Formula)]
        blanks = {x: torch.empty(0, 0, dtype=x.dtype, device=x.device) for x in formulas}
        super().__init__(like.rows, like.columns, self.compute(slice(0), blanks).dtype, like.device)
        self.depth, self.picks = 1 + max(x.depth for x in formulas), all(x.picks for x in formulas)

    def compute(self, columns: Columns, known: Known) -> Tensor:
        pieces = (x.piece(columns, known) if isinstance(x, Formula) else x for x in self._arguments)
        return self._function(*pieces)

    def take(self, rows: Tensor, taken: dict[Formula, Formula]) -> Formula:
        given = self._like, *self._arguments
        found = (taken_from(x, rows, taken) if isinstance(x, Formula) else x for x in given)
        return Map(self._function, *found)


class _Cast(Map):
    def __init__(self, formula: Formula, dtype: torch.dtype) -> None:
        super().__init__(lambda x: x.to(dtype), formula, formula)

    def narrowest(self) -> Formula:
        widens = self.dtype is torch.float32 and self._like.dtype in kernels.FLOATS
        return self._like.narrowest() if widens else self

    def take(self, rows: Tensor, taken: dict[Formula, Formula]) -> Formula:
        return taken_from(self._like, rows, taken).cast(self.dtype)


class OneHot(Formula):
    """Zero, but for one entry in each row."""

    picks = False

    def __init__(self, places: Tensor, values: Tensor, columns: int) -> None:
        super().__init__(len(values), columns, values.dtype, values.device)
        self.places, self.values = places, values

    def compute(self, columns: Any, known: Known) -> Tensor:
        piece = self.values.new_zeros(self.rows, columns.stop - columns.start)
        inside = (places := self.places - columns.start).clamp(0, piece.shape[1] - 1)
        return piece.scatter_(1, inside, self.values.where(inside == places, 0))

    def row_sums(self) -> Tensor:
        return self.values.to(wide(self.dtype))


class Spread(Formula):
    """Zero, but for the rows to which other formulas are added."""

    picks = False

    def __init__(self, rows: int, like: Formula, parts: Sequence[tuple[Tensor, Formula]]) -> None:
        super().__init__(rows, like.columns, like.dtype, like.device)
        self.parts, self.depth = parts, 1 + max((part.depth for _, part in parts), default=0)

    def compute(self, columns: Any, known: Known) -> Tensor:
        shape = self.rows, columns.stop - columns.start
        total = torch.zeros(shape, dtype=self.dtype, device=self.device)
        for rows, part in self.parts:
            total.index_add_(0, rows, part.compute(columns, {}))
        return total


class _Taken(Formula):
    picks = False

    def __init__(self, whole: Formula, rows: Tensor) -> None:
        super().__init__(len(rows), whole.columns, whole.dtype, whole.device)
        self._whole, self._rows, self.depth = whole, rows, whole.depth + 1

    def compute(self, columns: Columns, known: Known) -> Tensor:
        return self._whole.piece(columns, known)[self._rows]


class LogSoftmax(Map):
    def __init__(self, logits: Formula, dtype: torch.dtype) -> None:
        def subtract(x: Tensor, top: Tensor, log_sum: Tensor) -> Tensor:
            return (x - top).sub_(log_sum).to(dtype)

        self.logits, (self.tops, self.log_sums) = logits, logits.normalizers
        super().__init__(subtract, logits, logits, Given(self.tops), Given(self.log_sums))


def softmax(logits: Formula, dtype: torch.dtype) -> Formula:
    return Map(lambda x: x.exp().to(dtype), logits, LogSoftmax(logits, wide(dtype)))


def softmax_gradient(gradient: Formula, result: Formula, dtype: torch.dtype) -> Formula:
    means = Given(Map(torch.mul, result, gradient, result).row_sums())
    return Map(lambda g, p, mean: (g - mean).mul_(p).to(dtype), result, gradient, result, means)


class LogSoftmaxGradient(Formula):
    picks = False

    def __init__(self, gradient: Formula, result: Formula, dtype: torch.dtype) -> None:
        super().__init__(result.rows, result.columns, dtype, result.device)
        factors = -gradient.row_sums().contiguous()
        exponents, tops = result, torch.zeros_like(factors)
        if isinstance(result, LogSoftmax):  # This saves two passes over each slice.
            exponents, tops = result.logits, result.tops.to(factors.dtype)
            factors = factors / result.log_sums.exp().to(factors.dtype)
        self._rest: Formula | None = None
        if isinstance(gradient, OneHot):
            places, values = gradient.places.long().contiguous(), gradient.row_sums().contiguous()
        else:
            places, values = torch.zeros_like(tops, dtype=torch.int64), torch.zeros_like(tops)
            self._rest = gradient
        self._exponents, self._by_row = exponents.narrowest(), ByRow(tops, factors, places, values)
        self.depth = 1 + max(gradient.depth, result.depth)

    def compute(self, columns: Any, known: Known) -> Tensor:
        given = self._exponents.piece(columns, known), columns.start, self._by_row
        if self._rest is None:
            return kernels.exponentials(*given, self.dtype)
        piece = kernels.exponentials(*given, self._by_row.tops.dtype)
        return piece.add_(self._rest.piece(columns, known)).to(self.dtype)

    def cast(self, dtype: torch.dtype) -> Formula:
        if self.dtype is not torch.float32 or dtype not in kernels.FLOATS:
            return super().cast(dtype)
        narrowed = copy.copy(self)  # The kernel rounds as it writes.
        vars(narrowed).pop("normalizers", None)
        narrowed.dtype = dtype
        return narrowed
