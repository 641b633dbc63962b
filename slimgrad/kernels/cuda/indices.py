"""Packing rising indices as Elias-Fano or as a bitmap."""

import torch
import triton
import triton.language as tl

from slimgrad.errors import MessageError, require
from slimgrad.kernels.cuda import launch
from slimgrad.kernels.cuda.launch import as_flags, kernel
from slimgrad.kernels.operands import IndexCode, ceil_div

_TILE, _WORDS = 512, 16


def pack_indices(indices: torch.Tensor, code: IndexCode) -> torch.Tensor:
    words = indices.new_zeros(code.words, dtype=torch.int64)
    launch.run(_pack, ceil_div(code.count, _TILE), words, indices, *_layout(code), _TILE)
    return words


def unpack_indices(words: torch.Tensor, code: IndexCode) -> torch.Tensor:
    complaint = f"a message does not hold {code.count} rising indices below {code.size}"
    if len(words) != code.words:
        raise MessageError(complaint)
    high = words[code.low_words :]
    ones, programs = torch.empty_like(high), ceil_div(len(high), _WORDS)
    launch.run(_count_ones, programs, high, len(high), ones, _WORDS)
    ends, indices = ones.cumsum(0), words.new_zeros(code.count, dtype=torch.int32)
    launch.run(
        _unpack, programs, words, indices, *_layout(code), ends, len(high), code.size, _WORDS
    )
    require(
        (ends[-1] == code.count) & (indices[-1] < code.size) & (indices.diff() > 0).all(), complaint
    )
    return indices


def _layout(code: IndexCode) -> tuple[int, int, int, int]:
    return code.count, code.low, code.low_words, int(not code.bitmap)


@triton.jit
def low_mask(low: tl.tensor) -> tl.tensor:
    return (tl.full([], 1, tl.int64) << low.to(tl.int64)) - 1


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
    i = (tl.program_id(0) * TILE + tl.arange(0, TILE)).to(tl.int64)
    index = tl.load(indices + i, i < count, other=0).to(tl.int64)
    bits, word, shift = index & low_mask(low), i * low // 64, i * low % 64
    tl.atomic_or(words + word, bits << shift, bits != 0, sem="relaxed")
    spilled = bits >> 1 >> (63 - shift)
    tl.atomic_or(words + word + 1, spilled, spilled != 0, sem="relaxed")
    place = (index >> low) + i * step
    one = tl.full([TILE], 1, tl.int64) << (place % 64)
    tl.atomic_or(words + low_words + place // 64, one, i < count, sem="relaxed")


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
    # The high words follow the low ones, so the second of these halves is always there.
    halves = words.to(tl.pointer_type(tl.uint32)) + i * low // 32
    pair = tl.load(halves, wanted).to(tl.int64) | tl.load(halves + 1, wanted).to(tl.int64) << 32
    high = at[:, None] * 64 + tl.arange(0, 64)[None, :] - i * step
    index = high << low | (pair >> (i * low % 32)) & low_mask(low)
    tl.store(indices + i, tl.minimum(index, size).to(tl.int32), wanted)
