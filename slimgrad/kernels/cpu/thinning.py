"""Keeping the entries of an activation that rank highest.

A sample gives two ranks that very likely enclose the cutoff. One pass counts what lies above them
and collects the few ranks between them, which gives the cutoff. Another writes what is kept.
"""

import math
from typing import Any

import numpy as np
import torch
from numpy import int64, uint64

from slimgrad.kernels import ranking
from slimgrad.kernels.cpu import integers, levels, narrow, simd
from slimgrad.kernels.cpu.compiling import anywhere, inline, kernel
from slimgrad.kernels.cpu.indices import pack_indices, unpack_indices
from slimgrad.kernels.cpu.integers import splat
from slimgrad.kernels.cpu.launch import share
from slimgrad.kernels.cpu.levels import AHEAD, Runs, Table
from slimgrad.kernels.cpu.narrow import FP32, KINDS
from slimgrad.kernels.cpu.sifting import first_lanes, hashed_below, kth_key
from slimgrad.kernels.operands import IndexCode, ceil_div
from slimgrad.kernels.ranking import GOLDEN

LANES = simd.LANES
_BLOCK = 2048  # Values are converted in blocks that stay in the cache.
_LARGEST = 0x7FFFFFFF
_PAPER = 0, 0


def thin(
    x: torch.Tensor, code: IndexCode, dtype: torch.dtype, fair: bool
) -> tuple[torch.Tensor, torch.Tensor]:
    ranking.check(x, code)
    runs = levels.runs_of(x, code, fair)
    # A thread takes runs by 64, so that no two share a word of the bitmap.
    groups = ceil_div(code.size, runs[3] * LANES)
    table, limit = _PAPER, _LARGEST + 1
    if fair:
        limit = levels.like_the_paper_below(lines := levels.measure(x, code, runs))
    # The paper's ranks take less time to compute.
    cutoff, shares = _find_cutoff(runs, table, groups, code.count) if limit else (0, {})
    if cutoff >= limit:
        table = lines.ctypes.data, lines.shape[1]
        cutoff, shares = _find_cutoff(runs, table, groups, code.count)
    wanted = code.count - sum(above for above, _ in shares.values())
    rule = cutoff, wanted, sum(tied for _, tied in shares.values()) if fair and cutoff else 0
    starts, above_so_far, turn = {}, 0, 0
    for first, (above, tied) in shares.items():
        starts[first] = above_so_far + _taken_before(turn, rule), turn
        above_so_far, turn = above_so_far + above, turn + tied
    values = x.new_empty(code.count, dtype=dtype)
    if code.bitmap:
        places = x.new_zeros(ranking.words_of(code), dtype=torch.int64)
    else:
        places = x.new_empty(code.count, dtype=torch.int32)
    out = values.data_ptr(), KINDS[dtype], places.data_ptr(), int(code.bitmap)
    firsts = [*starts, groups]

    def emit(start: int, stop: int) -> None:
        for first, last in zip(firsts[start:stop], firsts[start + 1 :], strict=False):
            _emit(first, last, runs, table, rule, starts[first], out)

    share(emit, len(starts), code.size)
    if not code.bitmap:
        return ranking.with_starts(pack_indices(places, code), places, code), values
    ones = _count_ones(places.data_ptr(), code.words, ceil_div(code.size, _BLOCK))
    places.numpy()[code.words :] = ones[: -1 : ranking.CHUNK // _BLOCK][1:]
    return places, values


def unthin(
    words: torch.Tensor, values: torch.Tensor, code: IndexCode, dtype: torch.dtype
) -> torch.Tensor:
    ranking.check_kept(words, values, code)
    words, values = words[: code.words].contiguous(), values.contiguous()
    out, blocks = values.new_empty(code.size, dtype=dtype), ceil_div(code.size, _BLOCK)
    if code.bitmap:
        places, starts = words, _count_ones(words.data_ptr(), code.words, blocks)
        if starts[-1] != code.count or int(words[-1]) % 2**64 >> (code.size - 1) % LANES + 1:
            unpack_indices(words, code)  # This raises.
    else:
        places = unpack_indices(words, code)
        starts = places.numpy().searchsorted(np.arange(blocks + 1, dtype=np.int32) * _BLOCK)
    kept = values.data_ptr(), KINDS[values.dtype], places.data_ptr(), int(code.bitmap)
    target = out.data_ptr(), KINDS[dtype], code.size
    share(_expand, blocks, code.size, kept, starts, target)
    return out


def _find_cutoff(
    runs: Runs, table: Table, groups: int, k: int
) -> tuple[int, dict[int, tuple[int, int]]]:
    """Return the k-th rank, and by each thread's first group how many are above it and equal it."""
    size = runs[2]
    sample = _sample(runs, table, int(0.06 * size ** (2 / 3)) + 8)
    # Neighbours are alike in real activations, so the margin is wider than independence asks.
    middle, margin = len(sample) * k / size, 3 * math.sqrt(len(sample) * k / size) + 2

    def sift(first: int, last: int) -> tuple[int, tuple[int, ...], np.ndarray]:
        room = int((last - first) / groups * size * min(4 * margin / len(sample), 1))
        while True:
            between = np.empty(room + LANES, np.int32)
            found, *counts = _sift(first, last, runs, table, (low, high), between)
            if found <= room:
                return first, tuple(counts), between[:found]
            room = found

    while True:
        low = _kth(sample, int(middle + margin)) if middle + margin < len(sample) else 0
        high = _kth(sample, int(middle - margin)) if middle - margin >= 1 else _LARGEST
        parts = share(sift, groups, size)
        counts = zip(*(part[1] for part in parts), strict=True)
        over_high, from_high, over_low, from_low = map(sum, counts)
        if over_high < k <= from_low:
            break
        margin *= 4
    if k <= from_high or k > over_low:
        cutoff, at = (high, 0) if k <= from_high else (low, 2)
        return cutoff, {first: (n[at], n[at + 1] - n[at]) for first, n, _ in parts}
    cutoff = _kth(np.concatenate([between for *_, between in parts]), k - from_high)
    return cutoff, {
        first: (n[1] + int(np.count_nonzero(b > cutoff)), int(np.count_nonzero(b == cutoff)))
        for first, n, b in parts
    }


def _taken_before(turn: int, rule: tuple[int, int, int]) -> int:
    _, wanted, ties = rule
    if not ties:
        return min(turn, wanted)
    whole = ((turn & ~63) - 1) * wanted // ties + 1
    return whole + sum(_takes(earlier, rule) for earlier in range(turn & ~63, turn))


@anywhere
def _takes(turn: int, rule: tuple[int, int, int]) -> bool:
    """`ranking.spread`, or the first ties if their number is given as 0."""
    _, wanted, ties = rule
    if not ties:
        return turn < wanted
    if turn < ties & ~63:
        turn ^= (turn >> 6) * GOLDEN >> 26 & 63
    return turn * wanted % ties < wanted


@kernel
def _kth(ranks: np.ndarray, k: int) -> int:
    """Return the k-th largest."""
    padded = np.empty(len(ranks) + LANES, np.int32)
    for i in range(len(ranks)):
        padded[i] = ranks[i]
    address = int64(padded.ctypes.data)
    rank = kth_key(address, len(ranks), k, address)[0]
    padded[0] = 0  # numba frees an array after its last use.
    return rank


@kernel
def _sample(runs: Runs, table: Table, count: int) -> np.ndarray:
    """Rank a few neighbours from each of `count` equal stretches."""
    address, kind, size, length = runs[:4]
    sample, taken = np.empty(count * simd.RUN + LANES, np.int32), 0
    for i in range(count):
        run, place = divmod(i * size // count + hashed_below(i, size // count), length)
        place &= -simd.RUN
        position = run * length + place
        some = min(simd.RUN, length - place, size - position)
        lanes = narrow.load(address + (kind >> 1) * position, some, kind)
        ranks = levels.ranks(lanes, runs, table, levels.lines_of(runs, run), run, place)
        simd.store_run(int64(sample.ctypes.data) + 4 * taken, ranks)
        taken += some
    return sample[:taken]


@kernel
def _sift(
    first: int, last: int, runs: Runs, table: Table, limits: Any, between: np.ndarray
) -> tuple[int, int, int, int, int]:
    """Count the ranks between the limits, which are stored if they fit, and over and from each."""
    address, kind, size, length = runs[:4]
    low, high = limits
    found = over_high = from_high = over_low = from_low = 0
    for run in range(first * LANES, min(last * LANES, -(-size // length))):
        lines, end = levels.lines_of(runs, run), min(length, size - run * length)
        for place in range(0, end, LANES):
            at = address + (kind >> 1) * (run * length + place)
            simd.prefetch(at + AHEAD)
            ranks = levels.ranks(narrow.load(at, end - place, kind), runs, table, lines, run, place)
            inside = first_lanes(end - place)
            upper = integers.above(ranks, splat(high - 1)) & inside
            lower = integers.above(ranks, splat(low))
            over_high += simd.count_bits(integers.above(ranks, splat(high)))
            from_high += simd.count_bits(upper)
            over_low += simd.count_bits(lower)
            from_low += simd.count_bits(integers.above(ranks, splat(low - 1)) & inside)
            to = int64(between.ctypes.data) + 4 * min(found, len(between) - LANES)
            found += simd.store_flagged(to, ranks, lower & ~upper)
    return found, over_high, from_high, over_low, from_low


@inline
def _convert(source: int, source_kind: int, target: int, target_kind: int, count: int) -> None:
    for i in range(0, count, LANES):
        lanes = narrow.load(source + (source_kind >> 1) * i, count - i, source_kind)
        narrow.store(target + (target_kind >> 1) * i, lanes, count - i, target_kind)


@inline
def _append_bits(words: int, position: int, bits: uint64) -> None:
    at = words + 8 * (position >> 6)
    simd.write_word(at, simd.read_word(at) | bits << uint64(position & 63))
    spilled = bits >> uint64(1) >> uint64(~position & 63)
    if spilled:
        simd.write_word(at + 8, spilled)


@kernel
def _emit(first: int, last: int, runs: Runs, table: Table, rule: Any, start: Any, out: Any) -> None:
    address, kind, size, length = runs[:4]
    values, out_kind, places, bitmap = out
    written, turn = start
    cutoff = rule[0]
    held: Any = int64(0)
    scratch = np.empty((2, _BLOCK + LANES), np.int32)
    numbers, indices = int64(scratch.ctypes.data), int64(scratch[1].ctypes.data)
    stop = min(last * LANES, -(-size // length))
    for run in range(first * LANES, stop):
        lines, end = levels.lines_of(runs, run), min(length, size - run * length)
        for place in range(0, end, LANES):
            position = run * length + place
            at = address + (kind >> 1) * position
            simd.prefetch(at + AHEAD)
            lanes = narrow.load(at, end - place, kind)
            ranks = levels.ranks(lanes, runs, table, lines, run, place)
            keep = integers.above(ranks, splat(cutoff))
            tied = integers.above(ranks, splat(cutoff - 1)) & first_lanes(end - place) & ~keep
            while tied and (rule[2] or turn < rule[1]):
                rest = tied & (tied - uint64(1))
                keep |= (tied ^ rest) * uint64(_takes(turn, rule))
                tied, turn = rest, turn + 1
            if bitmap:
                _append_bits(places, position, keep)
            else:
                simd.store_places(indices + 4 * held, position, keep)
            held += simd.store_flagged(numbers + 4 * held, lanes, keep)
            if held >= _BLOCK or (run + 1 == stop and place + LANES >= end):
                _convert(numbers, int64(FP32), values + (out_kind >> 1) * written, out_kind, held)
                for i in range(0 if bitmap else held):
                    simd.int32s(places + 4 * written)[i] = simd.int32s(indices)[i]
                written, held = written + held, 0
    scratch[0, 0] = 0  # numba frees an array after its last use.


@kernel
def _count_ones(words: int, count: int, blocks: int) -> np.ndarray:
    """Return the entries that a bitmap keeps before each block, and in all."""
    starts, ones = np.zeros(blocks + 1, int64), 0
    for word in range(count):
        ones += simd.count_bits(simd.read_word(words + 8 * word))
        starts[word // (_BLOCK // LANES) + 1] = ones
    return starts


@kernel
def _expand(first: int, last: int, kept: Any, starts: np.ndarray, target: Any) -> None:
    values, kind, places, bitmap = kept
    address, out_kind, size = target
    scratch = np.empty((3, _BLOCK + LANES), np.int32)
    numbers = int64(scratch.ctypes.data)
    for block in range(first, last):
        origin, start, count = block * _BLOCK, starts[block], starts[block + 1] - starts[block]
        length, indices = min(_BLOCK, size - origin), places + 4 * start
        if bitmap:
            indices, held = int64(scratch[2].ctypes.data), 0
            for position in range(origin, origin + length, LANES):
                word = simd.read_word(places + (position >> 3))
                held += simd.store_places(indices + 4 * held, position, word)
        _convert(values + (kind >> 1) * start, kind, numbers, int64(FP32), count)
        out = address + (out_kind >> 1) * origin
        dense = out if out_kind == FP32 else int64(scratch[1].ctypes.data)
        for i in range(length):
            simd.int32s(dense)[i] = 0
        for i in range(count):
            simd.int32s(dense)[simd.int32s(indices)[i] - origin] = simd.int32s(numbers)[i]
        if dense != out:
            _convert(dense, int64(FP32), out, out_kind, length)
    scratch[0, 0] = 0  # numba frees an array after its last use.
