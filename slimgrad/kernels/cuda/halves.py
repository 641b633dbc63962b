"""Moving 16-bit weights around the optimizer's step, with nothing lost to their rounding.

While they are displaced, a residual's entry has the weight's old bits in its low half, and what
rounding has lost, in bf16, in its high half.
"""

from collections.abc import Sequence

import numpy as np
import torch
import triton
import triton.language as tl

from slimgrad.kernels.cuda import launch, segments
from slimgrad.kernels.cuda.launch import kernel
from slimgrad.kernels.cuda.segments import OUT, TERMS, floats, is_wide, locate, weight_in, within
from slimgrad.kernels.operands import NAN_BITS, Vector, Weight, check_halves

_DISPLACE, _TAKE_BACK, _ROUND = map(tl.constexpr, range(3))
_TILE, _NAN = tl.constexpr(2048), tl.constexpr(NAN_BITS >> 16)


def displace(weights: Sequence[torch.Tensor], residual: Vector, factor: np.ndarray) -> None:
    _run(_DISPLACE.value, weights, residual, factor, residual)


def take_back(weights: Sequence[torch.Tensor], residual: Vector, factor: np.ndarray) -> None:
    _run(_TAKE_BACK.value, weights, residual, factor, residual)


def round_into(weights: Sequence[torch.Tensor], residual: Vector, exact: Vector) -> None:
    _run(_ROUND.value, weights, residual, 1.0, exact)


def _run(
    move: int, weights: Sequence[torch.Tensor], residual: Vector, factor: Weight, exact: Vector
) -> None:
    check_halves(weights, residual, exact)
    # A table steps by 4 bytes an entry, so it gets twice the weights' addresses.
    doubled = tuple(2 * part.data_ptr() for part in weights)
    table = segments.describe(residual, [(doubled, factor), (exact.addresses, 1.0)], _TILE.value)
    halt, is_bf16 = launch.halt(residual.device), weights[0].dtype is torch.bfloat16
    launch.run(_move, table.programs, *table.search, halt, move, is_bf16, warps=8)


@triton.jit
def narrowed(x: tl.tensor, BF16: tl.constexpr) -> tl.tensor:
    """Return the bits of the nearest 16-bit number."""
    if BF16:
        bits = x.to(tl.int32, bitcast=True)
        near = tl.where(x == x, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16, _NAN).to(tl.int16)
    else:
        near = x.to(tl.float16).to(tl.int16, bitcast=True)
    return near


@triton.jit
def widened(bits: tl.tensor, BF16: tl.constexpr) -> tl.tensor:
    if BF16:
        x = (bits.to(tl.int32) << 16).to(tl.float32, bitcast=True)
    else:
        x = bits.to(tl.float16, bitcast=True).to(tl.float32)
    return x


@kernel
def _move(
    table: tl.tensor,
    rows: tl.int32,
    depth: tl.int32,
    halt: tl.tensor,
    MOVE: tl.constexpr,
    BF16: tl.constexpr,
) -> None:
    if tl.load(halt) != 0:
        return
    row, skipped, length = locate(table, rows, depth, tl.program_id(0), _TILE)
    if is_wide(row, length):
        _move_tile(row, skipped, length, MOVE, BF16, True)
    else:
        _move_tile(row, skipped, length, MOVE, BF16, False)


@triton.jit
def _move_tile(
    row: tl.tensor,
    skipped: tl.tensor,
    length: tl.tensor,
    MOVE: tl.constexpr,
    BF16: tl.constexpr,
    WIDE: tl.constexpr,
) -> None:
    at = tl.arange(0, _TILE)
    inside, factor = within(at, length, WIDE), weight_in(row + TERMS + 1)
    start = ((tl.load(row + TERMS) >> 1) + 2 * skipped).to(tl.pointer_type(tl.int16))
    weights = (tl.multiple_of(start, 8) if WIDE else start) + at
    residual = floats(row + OUT, skipped, WIDE) + at
    held = tl.load(residual, inside, other=0.0)
    if MOVE == _DISPLACE:
        old = tl.load(weights, inside, other=0)
        exact = held * -factor + widened(old, BF16)
        new = narrowed(exact, BF16)
        lost = narrowed(exact - widened(new, BF16), True)
        held = (lost.to(tl.int32) << 16 | old.to(tl.int32) & 0xFFFF).to(tl.float32, bitcast=True)
    elif MOVE == _TAKE_BACK:
        both = held.to(tl.int32, bitcast=True)
        new = both.to(tl.int16)
        moved = widened(new, BF16) - widened(tl.load(weights, inside, other=0), BF16)
        held = (moved - widened((both >> 16).to(tl.int16), True)) * factor
        tl.debug_barrier()  # What is stored does not depend on the weights that are still read.
    else:
        exact = tl.load(floats(row + TERMS + 2, skipped, WIDE) + at, inside, other=0.0)
        new = narrowed(exact, BF16)
        held -= exact - widened(new, BF16)
    tl.store(weights, new, inside)
    tl.store(residual, held, inside)
