"""Keeping the entries of an activation that rank highest. The cutoff is found a byte at a time."""

import torch
import triton
import triton.language as tl

from slimgrad.kernels import ranking
from slimgrad.kernels.cuda import indices, launch, levels
from slimgrad.kernels.cuda.indices import decode, encode
from slimgrad.kernels.cuda.launch import as_word, kernel
from slimgrad.kernels.cuda.levels import GOLDEN, fair_ranks, magnitude
from slimgrad.kernels.operands import IndexCode, ceil_div

_TILE = tl.constexpr(2048)
_BYTES = {torch.float32: 4, torch.half: 3, torch.bfloat16: 2}  # The rest of a rank is zero.


def thin(
    x: torch.Tensor, code: IndexCode, dtype: torch.dtype, fair: bool
) -> tuple[torch.Tensor, torch.Tensor]:
    ranking.check(x, code)
    tiles, depth = ceil_div(code.size, _TILE.value), _BYTES[x.dtype]
    histograms = x.new_zeros(depth, 256, dtype=torch.int32)
    table = levels.measure(x, code) if fair else histograms
    source = x, code.size, table, *levels.layout(x, code), int(fair), histograms, code.count
    counts = histograms.new_empty(2, tiles)
    for known in range(depth + 1):
        launch.run(_count, tiles, *source, counts, known, depth)
    words = (x.new_empty if code.bitmap else x.new_zeros)(code.words, dtype=torch.int64)
    values, ends = x.new_empty(code.count, dtype=dtype), counts.cumsum(1, dtype=torch.int32)
    out = words, values, code.low, code.low_words, int(not code.bitmap)
    launch.run(_collect, tiles, *source, ends, *out, depth)
    return words, values


def unthin(
    words: torch.Tensor, values: torch.Tensor, code: IndexCode, dtype: torch.dtype
) -> torch.Tensor:
    ranking.check_kept(words, values, code)
    words, values = words.contiguous(), values.contiguous()
    out = (values.new_empty if code.bitmap else values.new_zeros)(code.size, dtype=dtype)
    ends = indices.count_ones(words, code)
    layout = *indices.layout(code), ends, len(ends), code.size, indices.WORDS
    launch.run(_expand, ceil_div(len(ends), indices.WORDS), words, values, out, *layout)
    return out


@triton.jit
def _find_cutoff(histograms: tl.tensor, k: tl.tensor, known: tl.tensor) -> tl.tensor:
    """Return the first bytes of the k-th key, and how many of the k largest begin with them."""
    bins, prefix = tl.arange(0, 256), k * 0
    for byte in range(known):
        counts = tl.load(histograms + byte * 256 + bins)
        above = tl.sum(counts) - tl.cumsum(counts)
        chosen = tl.sum((above >= k).to(tl.int32))
        k -= tl.sum(tl.where(bins == chosen, above, 0))
        prefix = prefix * 256 + chosen
    return prefix, k


@triton.jit
def _ranked(
    x: tl.tensor,
    size: tl.tensor,
    table: tl.tensor,
    length: tl.tensor,
    each: tl.tensor,
    samples: tl.tensor,
    features: tl.tensor,
    odds: tl.tensor,
    fair: tl.tensor,
    BYTES: tl.constexpr,
) -> tl.tensor:
    """Return this tile's entries, and the leading bytes of their ranks or -1 past the end."""
    at = tl.program_id(0) * _TILE + tl.arange(0, _TILE)
    entries = tl.load(x + at, at < size, other=0)
    ranks = magnitude(entries)
    if fair:
        ranks = fair_ranks(ranks, at, table, length, each, samples, features, odds)
    return entries, tl.where(at < size, ranks >> (32 - 8 * BYTES), -1)


@kernel
def _count(
    x: tl.tensor,
    size: tl.int32,
    table: tl.tensor,
    length: tl.int32,
    each: tl.int32,
    samples: tl.int32,
    features: tl.int32,
    odds: tl.int32,
    fair: tl.int32,
    histograms: tl.tensor,
    k: tl.int32,
    counts: tl.tensor,
    known: tl.int32,
    BYTES: tl.constexpr,
) -> None:
    """Count the values of the next byte or, once all are known, each tile's hits and ties."""
    _, ranks = _ranked(x, size, table, length, each, samples, features, odds, fair, BYTES)
    prefix, _k = _find_cutoff(histograms, k, known)
    if known < BYTES:
        leading = ranks >> (8 * (BYTES - 1 - known))
        found = tl.histogram(leading & 255, 256, mask=leading >> 8 == prefix)
        tl.atomic_add(histograms + known * 256 + tl.arange(0, 256), found, found > 0, sem="relaxed")
    else:
        at = counts + tl.program_id(0)
        tl.store(at, tl.sum((ranks > prefix).to(tl.int32)))
        tl.store(at + tl.num_programs(0), tl.sum((ranks == prefix).to(tl.int32)))


@triton.jit
def _spread(turn: tl.tensor, wanted: tl.tensor, ties: tl.tensor) -> tl.tensor:
    shuffle = tl.where(turn < ties & -64, (turn >> 6) * GOLDEN >> 26 & 63, 0)
    return (turn ^ shuffle).to(tl.int64) * wanted % ties < wanted


@kernel
def _collect(
    x: tl.tensor,
    size: tl.int32,
    table: tl.tensor,
    length: tl.int32,
    each: tl.int32,
    samples: tl.int32,
    features: tl.int32,
    odds: tl.int32,
    fair: tl.int32,
    histograms: tl.tensor,
    k: tl.int32,
    ends: tl.tensor,
    words: tl.tensor,
    values: tl.tensor,
    low: tl.int32,
    low_words: tl.int32,
    step: tl.int32,
    BYTES: tl.constexpr,
) -> None:
    entries, ranks = _ranked(x, size, table, length, each, samples, features, odds, fair, BYTES)
    cutoff, wanted = _find_cutoff(histograms, k, BYTES)
    tile, tiles, tied = tl.program_id(0), tl.num_programs(0), ranks == cutoff
    earlier = tl.load(ends + tiles + tile - 1, tile > 0, other=0)
    turn = earlier + tl.cumsum(tied.to(tl.int32)) - 1
    taken, before = turn < wanted, tl.minimum(earlier, wanted)
    if (fair > 0) & (cutoff > 0):
        ties, whole = tl.load(ends + 2 * tiles - 1), earlier & -64
        taken, rest = _spread(turn, wanted, ties), whole + tl.arange(0, 64)
        before = (((whole.to(tl.int64) - 1) * wanted + ties) // ties).to(tl.int32)
        before += tl.sum((_spread(rest, wanted, ties) & (rest < earlier)).to(tl.int32))
    keep = (ranks > cutoff) | (tied & taken)
    slot = tl.load(ends + tile - 1, tile > 0, other=0) + before + tl.cumsum(keep.to(tl.int32)) - 1
    keep &= slot < k
    tl.store(values + slot, entries.to(tl.float32), keep)
    if step:
        encode(words, tile * _TILE + tl.arange(0, _TILE), slot, keep, low, low_words, step)
    else:
        word = tile * (_TILE // 64) + tl.arange(0, _TILE // 64)
        tl.store(words + word, as_word(tl.reshape(keep, [_TILE // 64, 64])), word * 64 < size)


@kernel
def _expand(
    words: tl.tensor,
    values: tl.tensor,
    out: tl.tensor,
    count: tl.int32,
    low: tl.int32,
    low_words: tl.int32,
    step: tl.int32,
    ends: tl.tensor,
    high_words: tl.int32,
    size: tl.int32,
    WORDS: tl.constexpr,
) -> None:
    """A bitmap's places are all written, so it needs no zeros beforehand."""
    i, index, wanted = decode(words, count, low, low_words, step, ends, high_words, WORDS)
    found = tl.load(values + i, wanted, other=0).to(tl.float32)
    tl.store(out + index, found, index < tl.where(wanted, size, size * (1 - step)))
