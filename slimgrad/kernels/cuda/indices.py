"""Packing rising indices as Elias-Fano or as a bitmap."""

import torch
import triton
import triton.language as tl

from slimgrad.kernels.cuda import launch
from slimgrad.kernels.cuda.launch import kernel
from slimgrad.kernels.operands import IndexCode, ceil_div

_TILE = 512


def pack_indices(indices: torch.Tensor, code: IndexCode) -> torch.Tensor:
    words = indices.new_zeros(code.words, dtype=torch.int64)
    layout = code.count, code.low, code.low_words, int(not code.bitmap)
    launch.run(_pack, ceil_div(code.count, _TILE), words, indices, *layout, _TILE)
    return words


@triton.jit
def encode(
    words: tl.tensor,
    index: tl.tensor,
    i: tl.tensor,
    used: tl.tensor,
    low: tl.tensor,
    low_words: tl.tensor,
    step: tl.tensor,
) -> None:
    """Set the bits of the i-th indices, in words that began as zeros."""
    halves = words.to(tl.pointer_type(tl.int32))
    bits, half, shift = index & (1 << low) - 1, i * low >> 5, i * low & 31
    tl.atomic_or(halves + half, bits << shift, used & (bits != 0), sem="relaxed")
    spilled = bits >> 1 >> (31 - shift)
    tl.atomic_or(halves + half + 1, spilled, used & (spilled != 0), sem="relaxed")
    place = (index >> low) + i * step
    tl.atomic_or(halves + 2 * low_words + (place >> 5), 1 << (place & 31), used, sem="relaxed")


@triton.jit
def load_low(words: tl.tensor, i: tl.tensor, used: tl.tensor, low: tl.tensor) -> tl.tensor:
    """Return the low bits of the i-th indices."""
    halves, shift = words.to(tl.pointer_type(tl.uint32)) + (i * low >> 5), i * low & 31
    first = tl.load(halves, used, other=0).to(tl.int64)
    second = tl.load(halves + 1, used & (shift + low > 32), other=0).to(tl.int64)
    return ((first | second << 32) >> shift).to(tl.int32) & (1 << low) - 1


@kernel
def _pack(
    words: tl.tensor,
    indices: tl.tensor,
    count: tl.int32,
    low: tl.int32,
    low_words: tl.int32,
    step: tl.int32,
    TILE: tl.constexpr,
) -> None:
    i = tl.program_id(0) * TILE + tl.arange(0, TILE)
    index = tl.load(indices + i, i < count, other=0)
    encode(words, index, i, i < count, low, low_words, step)
