"""Scaling any number of tensors in one launch. torch's takes one for every 21M entries."""

import torch
import triton
import triton.language as tl

from slimgrad.kernels.cuda import launch, segments, tagged
from slimgrad.kernels.cuda.halves import narrowed, widened
from slimgrad.kernels.cuda.launch import kernel
from slimgrad.kernels.cuda.segments import OUT, locate
from slimgrad.kernels.operands import Vector, check_factor

_TILE = tl.constexpr(4096)


def scale(out: Vector, factor: torch.Tensor, divide: bool) -> None:
    check_factor(factor, out)
    table, halt = segments.by_part(out, _TILE.value), launch.halt(out.device)
    launch.run(_scale, table.programs, *table.search, factor, halt, divide, warps=8)


@triton.jit
def _scaled(x: tl.tensor, by: tl.tensor, DIVIDE: tl.constexpr) -> tl.tensor:
    return tl.div_rn(x, by) if DIVIDE else x * by


@kernel
def _scale(
    table: tl.tensor,
    rows: tl.int32,
    depth: tl.int32,
    factor: tl.tensor,
    halt: tl.tensor,
    DIVIDE: tl.constexpr,
) -> None:
    by = tl.load(factor)
    if (tl.load(halt) != 0) | (by == 1.0):
        return
    row, skipped, length = locate(table, rows, depth, tl.program_id(0), _TILE)
    address, at = tagged.advanced(tl.load(row + OUT), skipped), tl.arange(0, _TILE)
    # Whole and aligned tiles are read 128 bits at once.
    if (length == _TILE) & (address % 16 == 0):
        floats = tl.multiple_of(address.to(tl.pointer_type(tl.float32)), 16) + at
        tl.store(floats, _scaled(tl.load(floats), by, DIVIDE))
    elif (length == _TILE) & (address % 16 == 1):
        halves = tl.multiple_of((address - 1).to(tl.pointer_type(tl.int16)), 16) + at
        tl.store(halves, narrowed(_scaled(widened(tl.load(halves), True), by, DIVIDE), True))
    else:
        x = tagged.load(address, at, at < length)
        tagged.store(address, at, _scaled(x, by, DIVIDE), at < length)
