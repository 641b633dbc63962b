"""Packing rising indices as Elias-Fano or as a bitmap."""

import torch
import triton
import triton.language as tl

from slimgrad.errors import MessageError, require
from slimgrad.kernels.cuda import launch
from slimgrad.kernels.cuda.launch import as_flags, kernel
from slimgrad.kernels.operands import IndexCode, ceil_div

_TILE, WORDS = 512, 16


def pack_indices(indices: torch.Tensor, code: IndexCode) -> torch.Tensor:
    words = indices.new_zeros(code.words, dtype=torch.int64)
    launch.run(_pack, ceil_div(code.count, _TILE), words, indices, *_layout(code), _TILE)
    return words


def unpack_indices(words: torch.Tensor, code: IndexCode) -> torch.Tensor:
    complaint = f"a message does not hold {code.count} rising indices below {code.size}"
    if len(words) != code.words:
        raise MessageError(complaint)
    ends, indices = _ends(words, code), words.new_zeros(code.count, dtype=torch.int32)
    programs = ceil_div(len(ends), WORDS)
    launch.run(_unpack, programs, words, indices, *_layout(code), ends, len(ends), code.size, WORDS)
    require(
        (ends[-1] == code.count) & (indices[-1] < code.size) & (indices.diff() > 0).all(), complaint
    )
    return indices


def _ends(words: torch.Tensor, code: IndexCode) -> torch.Tensor:
    """Return the number of indices up to the end of each high word."""
    high = words[code.low_words :]
    ones = torch.empty_like(high)
    launch.run(_count_ones, ceil_div(len(high), WORDS), high, len(high), ones, WORDS)
    return ones.cumsum(0)


def _layout(code: IndexCode) -> tuple[int, int, int, int]:
    return code.count, code.low, code.low_words, int(not code.bitmap)


@triton.jit
def low_mask(low: tl.tensor) -> tl.tensor:
    return (tl.full([], 1, tl.int64) << low.to(tl.int64)) - 1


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


@kernel
def _count_ones(words: tl.tensor, count: tl.int32, ones: tl.tensor, WORDS: tl.constexpr) -> None:
    at = tl.program_id(0) * WORDS + tl.arange(0, WORDS)
    flags = as_flags(tl.load(words + at, at < count, other=0))
    tl.store(ones + at, tl.sum(flags, axis=1).to(tl.int64), at < count)


@kernel
def _unpack(
    words: tl.tensor,
    indices: tl.tensor,
    count: tl.int32,
    low: tl.int32,
    low_words: tl.int32,
    step: tl.int32,
    ends: tl.tensor,
    high_words: tl.int32,
    size: tl.int32,
    WORDS: tl.constexpr,
) -> None:
    at = (tl.program_id(0) * WORDS + tl.arange(0, WORDS)).to(tl.int64)
    flags = as_flags(tl.load(words + low_words + at, at < high_words, other=0))
    first = tl.load(ends + at - 1, (at > 0) & (at < high_words), other=0)
    i = first[:, None] + tl.cumsum(flags, axis=1) - 1
    wanted = (flags == 1) & (i < count)
    high = at[:, None] * 64 + tl.arange(0, 64)[None, :] - i * step
    index = high << low | load_low(words, i, wanted, low)
    tl.store(indices + i, tl.minimum(index, size).to(tl.int32), wanted)
