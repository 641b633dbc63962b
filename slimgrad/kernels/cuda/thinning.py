"""Keeping the entries of an activation that rank highest.

One launch finds each byte of the cutoff, and one writes what is kept. A program has a chunk. With
the last byte it notes its counts for each value of that byte, so no further pass has to count.
"""

import torch
import triton
import triton.language as tl

from slimgrad.kernels import ranking
from slimgrad.kernels.cuda import launch, levels
from slimgrad.kernels.cuda.bits import load_flags, store_flags
from slimgrad.kernels.cuda.indices import encode, load_low
from slimgrad.kernels.cuda.launch import kernel
from slimgrad.kernels.cuda.levels import GOLDEN, ends_last, fair_ranks, magnitude
from slimgrad.kernels.operands import IndexCode, ceil_div

_CHUNK, _TILE = tl.constexpr(ranking.CHUNK), tl.constexpr(1024)
_BYTES = {torch.float32: 4, torch.half: 3, torch.bfloat16: 2}  # The rest of a rank is zero.
_ENDED = tl.constexpr(4 * 256)  # After the histograms, the programs that have ended.


def thin(
    x: torch.Tensor, code: IndexCode, dtype: torch.dtype, fair: bool
) -> tuple[torch.Tensor, torch.Tensor]:
    ranking.check(x, code)
    chunks, depth, counters = ceil_div(code.size, _CHUNK.value), _BYTES[x.dtype], _ENDED.value + 4
    zeros = x.new_zeros(counters + levels.room(x) * fair, dtype=torch.int32)
    words = x.new_empty(ranking.words_of(code), dtype=torch.int64)
    table = levels.measure(x, code, zeros[counters:]) if fair else words
    source = x, code.size, table, *levels.layout(x, code), int(fair), zeros, code.count
    tallies, ends = zeros.new_empty(chunks, 256), zeros.new_empty(2, chunks)
    for known in range(depth):
        blank = words, 0 if known or code.bitmap else code.words
        launch.run(_count, chunks, *source, known, tallies, ends, *blank, depth)
    values = x.new_empty(code.count, dtype=dtype)
    launch.run(_collect, chunks, *source, ends, words, values, *_layout(code), depth)
    return words, values


def unthin(
    words: torch.Tensor, values: torch.Tensor, code: IndexCode, dtype: torch.dtype
) -> torch.Tensor:
    ranking.check_kept(words, values, code)
    out, chunks = values.new_empty(code.size, dtype=dtype), ceil_div(code.size, _CHUNK.value)
    kept = code.count, words.contiguous(), values.contiguous(), *_layout(code)
    launch.run(_expand, chunks, out, code.size, *kept)
    return out


def _layout(code: IndexCode) -> tuple[int, int, int, int]:
    return code.low, code.low_words, code.words, int(code.bitmap)


@triton.jit
def _chunk(size: tl.tensor) -> tl.tensor:
    origin = tl.program_id(0) * _CHUNK
    return origin, tl.minimum(origin + _CHUNK, size)


@triton.jit
def _find_cutoff(histograms: tl.tensor, k: tl.tensor, known: tl.tensor) -> tl.tensor:
    """Return the first bytes of the k-th rank, and how many of the k highest begin with them."""
    bins, prefix = tl.arange(0, 256), k * 0
    for byte in range(known):
        counts = tl.load(histograms + byte * 256 + bins, cache_modifier=".cg")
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
    features: tl.tensor,
    by_run: tl.tensor,
    odds: tl.tensor,
    fair: tl.tensor,
    at: tl.tensor,
    BYTES: tl.constexpr,
) -> tl.tensor:
    """Return these entries, and the leading bytes of their ranks or -1 past the end."""
    entries = tl.load(x + at, at < size, other=0)
    ranks = magnitude(entries)
    if fair:
        ranks = fair_ranks(ranks, at, at < size, table, length, each, features, by_run, odds)
    return entries, tl.where(at < size, ranks >> (32 - 8 * BYTES), -1)


# Triton is left to note whether `size` and `length` are multiples of 16, for wide loads.
@kernel
def _count(
    x: tl.tensor,
    size: int,
    table: tl.tensor,
    length: int,
    each: tl.int32,
    features: tl.int32,
    by_run: tl.int32,
    odds: tl.int32,
    fair: tl.int32,
    histograms: tl.tensor,
    k: tl.int32,
    known: tl.int32,
    tallies: tl.tensor,
    ends: tl.tensor,
    words: tl.tensor,
    blank: tl.int32,
    BYTES: tl.constexpr,
) -> None:
    """Count the values of the next byte. On the way, clear `blank` words for `_collect`."""
    word = tl.program_id(0) * (_CHUNK // 64) + tl.arange(0, _CHUNK // 64)
    tl.store(words + word, 0, word < blank)
    prefix, _k = _find_cutoff(histograms, k, known)
    bins, found, above = tl.arange(0, 256), tl.zeros([256], tl.int32), tl.zeros([_TILE], tl.int32)
    origin, stop = _chunk(size)
    for start in range(origin, stop, _TILE):
        at = start + tl.arange(0, _TILE)
        _, ranks = _ranked(x, size, table, length, each, features, by_run, odds, fair, at, BYTES)
        leading = ranks >> (8 * (BYTES - 1 - known))
        found += tl.histogram(leading & 255, 256, mask=leading >> 8 == prefix)
        above += (leading >> 8 > prefix).to(tl.int32)
    tl.atomic_add(histograms + known * 256 + bins, found, found > 0, sem="relaxed")
    if known == BYTES - 1:
        hits = tl.sum(above) + tl.sum(found) - tl.cumsum(found)
        tl.store(tallies + tl.program_id(0) * 256 + bins, hits << 16 | found)
        if ends_last(histograms + _ENDED):
            cutoff, _wanted = _find_cutoff(histograms, k, BYTES)
            _add_up(tallies + (cutoff & 255), ends)


@triton.jit
def _add_up(tallies: tl.tensor, ends: tl.tensor) -> None:
    """Store the ranks above the cutoff, and then those that equal it, up to each chunk's end."""
    chunks, hits, ties = tl.num_programs(0), 0, 0
    for first in range(0, chunks, _TILE):
        chunk = first + tl.arange(0, _TILE)
        both = tl.load(tallies + chunk * 256, chunk < chunks, other=0, cache_modifier=".cg")
        tl.store(ends + chunk, hits + tl.cumsum(both >> 16), chunk < chunks)
        tl.store(ends + chunks + chunk, ties + tl.cumsum(both & 0xFFFF), chunk < chunks)
        hits += tl.sum(both >> 16)
        ties += tl.sum(both & 0xFFFF)


@triton.jit
def _spread(turn: tl.tensor, earlier: tl.tensor, wanted: tl.tensor, ties: tl.tensor) -> tl.tensor:
    """`ranking.spread`, for turns within a tile of `earlier`.

    A GPU cannot divide whole numbers. From there on the quotient is small, so fp32 gives it to
    within 1, and the remainder fits 32 bits.
    """
    whole = earlier & -64
    steps = (turn ^ tl.where(turn < ties & -64, (turn >> 6) * GOLDEN >> 26 & 63, 0)) - whole
    first, share = (whole.to(tl.int64) * wanted % ties).to(tl.int32), 1.0 / ties.to(tl.float32)
    quotient = steps.to(tl.float32) * (wanted * share) + first * share
    rest = first + steps * wanted - quotient.to(tl.int32) * ties
    return tl.where(rest < 0, rest + ties, tl.where(rest < ties, rest, rest - ties)) < wanted


@kernel
def _collect(
    x: tl.tensor,
    size: int,
    table: tl.tensor,
    length: int,
    each: tl.int32,
    features: tl.int32,
    by_run: tl.int32,
    odds: tl.int32,
    fair: tl.int32,
    histograms: tl.tensor,
    k: tl.int32,
    ends: tl.tensor,
    words: tl.tensor,
    values: tl.tensor,
    low: tl.int32,
    low_words: tl.int32,
    code_words: tl.int32,
    bitmap: tl.int32,
    BYTES: tl.constexpr,
) -> None:
    cutoff, wanted = _find_cutoff(histograms, k, BYTES)
    chunk, chunks, spreads = tl.program_id(0), tl.num_programs(0), (fair > 0) & (cutoff > 0)
    earlier = tl.load(ends + chunks + chunk - 1, chunk > 0, other=0)
    ties, written = tl.load(ends + 2 * chunks - 1), tl.minimum(earlier, wanted)
    if spreads:
        whole = earlier & -64
        rest = whole + tl.arange(0, 64)
        written = (((whole.to(tl.int64) - 1) * wanted + ties) // ties).to(tl.int32)
        written += tl.sum((_spread(rest, earlier, wanted, ties) & (rest < earlier)).to(tl.int32))
    written += tl.load(ends + chunk - 1, chunk > 0, other=0)
    tl.store(words + code_words + chunk - 1, written.to(tl.int64), chunk > 0)
    origin, stop = _chunk(size)
    for start in range(origin, stop, _TILE):
        at = start + tl.arange(0, _TILE)
        kept, ranks = _ranked(x, size, table, length, each, features, by_run, odds, fair, at, BYTES)
        tied = (ranks == cutoff).to(tl.int32)
        turn = earlier + tl.cumsum(tied) - tied
        taken = turn < wanted
        if spreads:
            taken = _spread(turn, earlier, wanted, ties)
        keep = (ranks > cutoff) | ((ranks == cutoff) & taken)
        slot = written + tl.cumsum(keep.to(tl.int32)) - 1
        keep &= slot < k
        tl.store(values + slot, kept.to(tl.float32), keep)
        if bitmap:
            store_flags(words, start, code_words * 64, keep)
        else:
            encode(words, at, slot, keep, low, low_words, 1)
        earlier += tl.sum(tied)
        written += tl.sum(keep.to(tl.int32))


@kernel
def _expand(
    out: tl.tensor,
    size: int,
    count: tl.int32,
    words: tl.tensor,
    values: tl.tensor,
    low: tl.int32,
    low_words: tl.int32,
    code_words: tl.int32,
    bitmap: tl.int32,
) -> None:
    chunk, lanes = tl.program_id(0), tl.arange(0, _TILE)
    read = tl.load(words + code_words + chunk - 1, chunk > 0, other=0).to(tl.int32)
    last = tl.load(words + code_words + chunk, chunk + 1 < tl.num_programs(0), other=count)
    read, last = tl.minimum(tl.maximum(read, 0), count), tl.minimum(last.to(tl.int32), count)
    origin, stop = _chunk(size)
    if bitmap:
        for start in range(origin, stop, _TILE):
            flags = load_flags(words, start, size, _TILE)
            slot = read + tl.cumsum(flags) - 1
            found = tl.load(values + slot, (flags > 0) & (slot < last), other=0)
            tl.store(out + start + lanes, found.to(tl.float32), start + lanes < size)
            read += tl.sum(flags)
    else:
        for start in range(origin, stop, _TILE):
            tl.store(out + start + lanes, tl.zeros([_TILE], tl.float32), start + lanes < size)
        tl.debug_barrier()  # Other threads write over these zeros, while they are in the cache.
        begin, end = (origin >> low) + read, ((stop - 1) >> low) + last
        for start in range(begin & -8, end, _TILE):
            place = start + lanes
            flags = load_flags(words + low_words, start, end, _TILE) & (place >= begin)
            slot = read + tl.cumsum(flags) - 1
            used = (flags > 0) & (slot < last)
            index = (place - slot) << low | load_low(words, slot, used, low)
            found = tl.load(values + slot, used, other=0)
            tl.store(out + index, found.to(tl.float32), used & (index >= origin) & (index < stop))
            read += tl.sum(flags)
