"""Count sketches. A program has the counters in its registers, so no sum is atomic."""

import torch
import triton
import triton.language as tl

from slimgrad.kernels import sketches
from slimgrad.kernels.cuda import launch, segments, tagged
from slimgrad.kernels.cuda.launch import kernel
from slimgrad.kernels.cuda.segments import OFFSET, OUT, locate
from slimgrad.kernels.operands import Vector, check_vector

_WIDTH, _SPAN = tl.constexpr(sketches.WIDTH), tl.constexpr(sketches.SPAN)
_FIRST, _SECOND = tl.constexpr(sketches.FIRST), tl.constexpr(sketches.SECOND)


def sketch(vector: Vector, seed: int) -> torch.Tensor:
    check_vector(vector)
    table = segments.by_part(vector, sketches.SPAN)
    out = torch.empty(table.programs, 2, sketches.WIDTH, dtype=torch.float32, device=vector.device)
    launch.run(_sketch, table.programs, *table.search, out, seed, warps=8)
    return out


@kernel
def _sketch(
    table: tl.tensor, rows: tl.int32, depth: tl.int32, out: tl.tensor, seed: tl.int32
) -> None:
    program = tl.program_id(0)
    row, skipped, length = locate(table, rows, depth, program, _SPAN)
    start, lane = tagged.advanced(tl.load(row + OUT), skipped), tl.arange(0, _WIDTH)
    origin = (seed.to(tl.int64) << 32) + tl.load(row + OFFSET) + skipped
    counters, squares = tl.zeros([_WIDTH], tl.float32), tl.zeros([_WIDTH], tl.float32)
    for first in range(0, length, _WIDTH):
        x = tagged.load(start, first + lane, first + lane < length)
        squares += x * x
        at = first + ((lane - _hash(~(origin + first)).to(tl.int32)) & (_WIDTH - 1))
        x = tagged.load(start, at, at < length)
        signs = (_hash(origin + at // 64 * 64) >> (at % 64).to(tl.int64)) & 1
        counters += tl.where(signs == 0, x, -x)
    own = out + program.to(tl.int64) * 2 * _WIDTH + lane
    tl.store(own, counters)
    tl.store(own + _WIDTH, squares)


@triton.jit
def _hash(x: tl.tensor) -> tl.tensor:
    return _folded(_folded(_folded(x * _FIRST) * _SECOND) * _FIRST)


@triton.jit
def _folded(x: tl.tensor) -> tl.tensor:
    return x ^ ((x >> 32) & 0xFFFFFFFF)
