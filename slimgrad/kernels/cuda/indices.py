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
    launch.run(_pack, ceil_div(code.count, _TILE), words, indices, *layout(code), _TILE)
    return words


def unpack_indices(words: torch.Tensor, code: IndexCode) -> torch.Tensor:
    complaint = f"a message does not hold {code.count} rising indices below {code.size}"
    if len(words) != code.words:
        raise MessageError(complaint)
    ends, indices = count_ones(words, code), words.new_zeros(code.count, dtype=torch.int32)
    programs = ceil_div(len(ends), WORDS)
    launch.run(_unpack, programs, words, indices, *layout(code), ends, len(ends), code.size, WORDS)
    require(
        (ends[-1] == code.count) & (indices[-1] < code.size) & (indices.diff() > 0).all(), complaint
    )
    return indices


def count_ones(words: torch.Tensor, code: IndexCode) -> torch.Tensor:
    """Return the number of indices up to the end of each high word."""
    high = words[code.low_words :]
    ones = torch.empty_like(high)
    launch.run(_count_ones, ceil_div(len(high), WORDS), high, len(high), ones, WORDS)
    return ones.cumsum(0)


def layout(code: IndexCode) -> tuple[int, int, int, int]:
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
    index, i = index.to(tl.int64), i.to(tl.int64)
    bits, word, shift = index & low_mask(low), i * low // 64, i * low % 64
    tl.atomic_or(words + word, bits << shift, used & (bits != 0), sem="relaxed")
    spilled = bits >> 1 >> (63 - shift)
    tl.atomic_or(words + word + 1, spilled, used & (spilled != 0), sem="relaxed")
    place = (index >> low) + i * step
    one = tl.full([], 1, tl.int64) << (place % 64)
    tl.atomic_or(words + low_words + place // 64, one, used, sem="relaxed")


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


@triton.jit
def decode(
    words: tl.tensor,
    count: tl.tensor,
    low: tl.tensor,
    low_words: tl.tensor,
    step: tl.tensor,
    ends: tl.tensor,
    high_words: tl.tensor,
    WORDS: tl.constexpr,
) -> tl.tensor:
    """For each of this program's high bits, return i, the i-th index, and whether it is one."""
    at = (tl.program_id(0) * WORDS + tl.arange(0, WORDS)).to(tl.int64)
    flags = as_flags(tl.load(words + low_words + at, at < high_words, other=0))
    first = tl.load(ends + at - 1, (at > 0) & (at < high_words), other=0)
    i = first[:, None] + tl.cumsum(flags, axis=1) - 1
    wanted = (flags == 1) & (i < count)
    # The high words follow the low ones, so the second of these halves is always there.
    halves = words.to(tl.pointer_type(tl.uint32)) + i * low // 32
    pair = (
        tl.load(halves, wanted, other=0).to(tl.int64)
        | tl.load(halves + 1, wanted, other=0).to(tl.int64) << 32
    )
    high = at[:, None] * 64 + tl.arange(0, 64)[None, :] - i * step
    return i, high << low | (pair >> (i * low % 32)) & low_mask(low), wanted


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
    i, index, wanted = decode(words, count, low, low_words, step, ends, high_words, WORDS)
    tl.store(indices + i, tl.minimum(index, size).to(tl.int32), wanted)
