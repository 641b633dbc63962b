"""The two passes of a softmax over a slice of its columns."""

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from slimgrad.kernels.cuda import launch
from slimgrad.kernels.cuda.launch import kernel
from slimgrad.kernels.operands import ceil_div
from slimgrad.kernels.reference_softmax import ByRow, check

_RUN = tl.constexpr(1024)  # Columns that a program has at a time.
_LARGEST = tl.constexpr(float(np.finfo(np.float32).max))


def normalizers(x: Tensor) -> tuple[Tensor, Tensor]:
    found = x.new_empty(2, len(x), 1, dtype=torch.float32)
    launch.run(_normalizers, len(x), x.contiguous(), *x.shape, found)
    return found[0], found[1]


def exponentials(x: Tensor, start: int, by_row: ByRow, dtype: torch.dtype) -> Tensor:
    check(x := x.contiguous(), by_row)
    out, programs = torch.empty_like(x, dtype=dtype), len(x) * ceil_div(x.shape[1], _RUN.value)
    launch.run(_exponentials, programs, x, x.shape[1], start, *by_row, out)
    return out


@triton.jit
def _read(row: tl.tensor, column: tl.tensor, columns: tl.tensor) -> tl.tensor:
    return tl.load(row + column, column < columns, other=-float("inf")).to(tl.float32)


@kernel
def _normalizers(x: tl.tensor, rows: tl.int64, columns: int, found: tl.tensor) -> None:
    """One program has a row. It is in the cache when it is read again."""
    row, run = tl.program_id(0).to(tl.int64), tl.arange(0, _RUN)
    highest, total = tl.full([_RUN], -_LARGEST, tl.float32), tl.zeros([_RUN], tl.float32)
    for start in range(0, columns, _RUN):
        entries = _read(x + row * columns, start + run, columns)
        highest = tl.where(entries > highest, entries, highest)
    top = tl.minimum(tl.max(highest), _LARGEST)
    for start in range(0, columns, _RUN):
        total += tl.exp(_read(x + row * columns, start + run, columns) - top)
    tl.store(found + row, top)
    tl.store(found + rows + row, tl.sum(total))


@kernel
def _exponentials(
    x: tl.tensor,
    columns: int,
    start: tl.int64,
    tops: tl.tensor,
    factors: tl.tensor,
    places: tl.tensor,
    values: tl.tensor,
    out: tl.tensor,
) -> None:
    runs = tl.cdiv(columns, _RUN)
    row = (tl.program_id(0) // runs).to(tl.int64)
    column = tl.program_id(0) % runs * _RUN + tl.arange(0, _RUN)
    y = tl.exp(_read(x + row * columns, column, columns) - tl.load(tops + row))
    y *= tl.load(factors + row)
    y += tl.where(start + column == tl.load(places + row), tl.load(values + row), 0.0)
    tl.store(out + row * columns + column, y, column < columns)
