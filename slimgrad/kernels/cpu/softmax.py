"""The two passes of a softmax over a slice of its columns."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from slimgrad.kernels.cpu import narrow, simd
from slimgrad.kernels.cpu.codegen import (
    FLOATS,
    INTS,
    LANES,
    Builder,
    Lanes,
    Value,
    call,
    operation,
    pick,
)
from slimgrad.kernels.cpu.compiling import inline, kernel
from slimgrad.kernels.cpu.launch import share
from slimgrad.kernels.cpu.narrow import KINDS
from slimgrad.kernels.cpu.packing import Matrix, address_of
from slimgrad.kernels.reference_softmax import ByRow, check

_LARGEST = np.finfo(np.float32).max
_SERIES = [math.log(2) ** n / math.factorial(n) for n in range(8)]  # Of 2**x, to fp32's precision.
_WHOLE = 1.5 * 2**23 + 127  # Adding this rounds to a whole number, and gives it an exponent's bias.


def normalizers(x: Tensor) -> tuple[Tensor, Tensor]:
    x = x.contiguous()
    tops, sums = x.new_empty(2, len(x), 1, dtype=torch.float32)
    share(_normalizers, len(x), x.numel(), _matrix(x), tops.data_ptr(), sums.data_ptr())
    return tops, sums


def exponentials(x: Tensor, start: int, by_row: ByRow, dtype: torch.dtype) -> Tensor:
    check(x := x.contiguous(), by_row)
    out = torch.empty_like(x, dtype=dtype)
    addresses = tuple(map(Tensor.data_ptr, by_row))
    share(_exponentials, len(x), x.numel(), _matrix(x), _matrix(out), start, addresses)
    return out


def _matrix(x: Tensor) -> Matrix:
    rows, columns = x.shape
    return x.data_ptr(), KINDS[x.dtype], rows, columns, columns


@operation(Lanes, Lanes)
def _exp(builder: Builder, lanes: Value) -> Value:
    """What is below the normal numbers becomes zero, and NaN stays."""
    power = builder.fmul(lanes, FLOATS(1 / math.log(2)))
    power = pick(builder, "<", FLOATS(128.0), pick(builder, ">", FLOATS(-127.0), power))
    biased = builder.fadd(power, FLOATS(_WHOLE))
    rest, result = builder.fsub(power, builder.fsub(biased, FLOATS(_WHOLE))), FLOATS(_SERIES[-1])
    for term in reversed(_SERIES[:-1]):
        result = call(builder, "llvm.fmuladd.v64f32", FLOATS, result, rest, FLOATS(term))
    scale = builder.shl(builder.bitcast(biased, INTS), INTS(23))
    return builder.fmul(result, builder.bitcast(scale, FLOATS))


@operation(Lanes, Lanes, Lanes)
def _higher(builder: Builder, lanes: Value, tops: Value) -> Value:
    return pick(builder, ">", lanes, tops)


@inline
def _read(x: Matrix, row: int, column: int) -> Any:
    """Lanes past the row's end are -inf."""
    count = x[3] - column
    lanes = narrow.load(address_of(x, row, column), count, x[1])
    if count < LANES:
        lanes = simd.add(lanes, simd.masked(~np.uint64(0) << np.uint64(count), -np.float32(np.inf)))
    return lanes


@kernel
def _normalizers(first: int, last: int, x: Matrix, tops: int, sums: int) -> None:
    for row in range(first, last):
        highest, total = simd.splat(-_LARGEST), simd.splat(np.float32(0))
        for column in range(0, x[3], LANES):
            highest = _higher(_read(x, row, column), highest)
        top = min(simd.most(highest), _LARGEST)
        for column in range(0, x[3], LANES):
            total = simd.add(total, _exp(narrow.difference(_read(x, row, column), simd.splat(top))))
        simd.floats(tops)[row], simd.floats(sums)[row] = top, simd.total(total)


@kernel
def _exponentials(first: int, last: int, x: Matrix, out: Matrix, start: int, by_row: Any) -> None:
    tops, factors, places, values = by_row
    for row in range(first, last):
        top, place = simd.splat(simd.floats(tops)[row]), simd.int64s(places)[row] - start
        for column in range(0, x[3], LANES):
            lanes = _exp(narrow.difference(_read(x, row, column), top))
            lanes = simd.times(lanes, simd.floats(factors)[row])
            if column <= place < column + LANES:
                lane = np.uint64(1) << np.uint64(place - column)
                lanes = simd.add(lanes, simd.masked(lane, simd.floats(values)[row]))
            narrow.store(address_of(out, row, column), lanes, x[3] - column, out[1])
