"""The ranks of `ranking`: one pass measures the lines, and later ones rank as they read."""

from typing import Any

import numpy as np
import torch

from slimgrad.kernels import ranking
from slimgrad.kernels.cpu import integers, narrow, simd
from slimgrad.kernels.cpu.compiling import inline, kernel
from slimgrad.kernels.cpu.integers import splat
from slimgrad.kernels.cpu.launch import share
from slimgrad.kernels.operands import IndexCode
from slimgrad.kernels.ranking import (
    ALWAYS,
    GOLDEN,
    HIGHEST,
    LEAST_GAP,
    LEVEL_SHIFT,
    LIKELY,
    LOWEST,
    MOST_GAP,
    NO_PEAK,
    PEAK,
    POOLED,
    SOMEWHAT,
    SURE,
    WIDELY,
)
from slimgrad.kernels.tiles import INFINITY

LANES = simd.LANES
AHEAD = 2048  # Bytes.
_FLAT_RUN = 1024
# A lane counts entries above the sum of their levels, and has room for this many.
_COUNT_SHIFT, _ROOM = 20, 256

# The address, the kind, the size, the length of a run, the runs in a sample, the features if a run
# lies within one and else 0, the samples, and the odds.
Runs = tuple[int, int, int, int, int, int, int, int]
# The address and the width of what `measure` returns.
Table = tuple[int, int]


def runs_of(x: torch.Tensor, code: IndexCode, fair: bool) -> Runs:
    samples, _, features, after = x.shape
    length = ranking.run_length(x) if fair else _FLAT_RUN
    each = max(code.size // samples // length, 1)
    source = x.data_ptr(), narrow.KINDS[x.dtype], code.size
    return *source, length, each, features * (after > 1), samples, ranking.odds(code)


def measure(x: torch.Tensor, code: IndexCode, runs: Runs) -> np.ndarray:
    """Return a row of shifts and a row of peaks: the samples', the features', and spare lanes."""
    lines = x.shape[0] + x.shape[2]
    sums, *others = share(
        lambda first, last: _sum(first, last, runs, lines), code.size // runs[3], code.size
    )
    for other in others:
        sums[:2] += other[:2]
        np.maximum(sums[2], other[2], out=sums[2])
    return _settle(sums, x.shape[0], (ranking.guard(x, code, 0), ranking.guard(x, code, 2)))


def like_the_paper_below(table: np.ndarray) -> int:
    """Return the cutoff under which the paper's ranks pick the same entries, or 0."""
    return 0 if table[0].any() else min(int(table[1, :-LANES].min()), HIGHEST) & ~1


@inline
def lines_of(runs: Runs, run: int) -> tuple[Any, Any]:
    """Return the run's sample and its first feature, as lines."""
    _, _, _, _, each, features, samples, _ = runs
    sample = np.int64(np.uint32(run) // np.uint32(each))
    return sample, samples + (np.int64(np.uint32(run) % np.uint32(features)) if features else 0)


@inline
def _marks(keys: Any, turn: int, odds: int) -> Any:
    draws = integers.add(splat(turn * GOLDEN), integers.multiples(GOLDEN))
    draws, even = integers.shift_right(draws, splat(16)), integers.both(keys, splat(-2))
    return integers.if_above(splat(odds), draws, integers.either(keys, splat(1)), even)


@inline
def _if_used(keys: Any, then: Any, otherwise: Any) -> Any:
    # The sum wraps around for all but zero, so that one comparison tests both ends.
    wrapped = integers.add(keys, splat(NO_PEAK))
    return integers.if_above(splat(INFINITY - 1 - 2**31), wrapped, then, otherwise)


@inline
def _repeated(address: int) -> Any:
    return splat(simd.read_index(address))


@inline
def ranks(lanes: Any, runs: Runs, table: Table, lines: Any, run: int, place: int) -> Any:
    """An empty table gives the paper's rule."""
    keys, (address, width) = simd.magnitude(lanes), table
    if width == 0:
        return keys
    sample, feature = address + 4 * lines[0], address + 4 * lines[1]
    if runs[5]:
        shifts, peaks = _repeated(feature), _repeated(feature + 4 * width)
    else:
        at = feature + 4 * place
        shifts, peaks = simd.load(at, LANES), simd.load(at + 4 * width, LANES)
    shifts = integers.add(shifts, _repeated(sample))
    shifted = integers.add(keys, integers.minimum(shifts, integers.subtract(splat(HIGHEST), keys)))
    shifted = integers.maximum(shifted, integers.minimum(keys, splat(LOWEST)))
    peaks = integers.minimum(peaks, _repeated(sample + 4 * width))
    shifted = integers.if_above(peaks, _marks(keys, run + place, runs[7]), shifted, splat(PEAK))
    return _if_used(keys, shifted, keys)


@kernel
def _sum(first: int, last: int, runs: Runs, lines: int) -> np.ndarray:
    """Return each line's sum of levels, count of entries and highest mark."""
    address, kind, _, length, _, features, samples, odds = runs
    sums, zero, low_bits = np.zeros((3, lines), np.int64), splat(0), (1 << _COUNT_SHIFT) - 1
    columns = np.zeros((2, lines - samples + LANES), np.int32)
    tallies, tops = np.int64(columns.ctypes.data), np.int64(columns[1].ctypes.data)
    for run in range(first, last):
        sample, feature = lines_of(runs, run)
        for start in range(0, length, _ROOM * LANES):
            tally = top = zero
            for place in range(start, min(start + _ROOM * LANES, length), LANES):
                at = address + (kind >> 1) * (run * length + place)
                simd.prefetch(at + AHEAD)
                keys = simd.magnitude(narrow.load(at, length - place, kind))
                levels = integers.shift_right(keys, splat(LEVEL_SHIFT))
                levels = _if_used(keys, integers.either(levels, splat(low_bits + 1)), zero)
                marks = _if_used(keys, _marks(keys, run + place, odds), zero)
                tally, top = integers.add(tally, levels), integers.maximum(top, marks)
                if not features:
                    levels = integers.add(levels, simd.load(tallies + 4 * place, LANES))
                    marks = integers.maximum(marks, simd.load(tops + 4 * place, LANES))
                    simd.store(tallies + 4 * place, levels, LANES)
                    simd.store(tops + 4 * place, marks, LANES)
            level = integers.total(integers.both(tally, splat(low_bits)))
            count = integers.total(integers.shift_right(tally, splat(_COUNT_SHIFT)))
            peak = simd.largest_key(top)
            for i in range(2 if features else 1):
                line = feature if i else sample
                sums[0, line] += level
                sums[1, line] += count
                sums[2, line] = max(sums[2, line], peak)
        if not features and (run + 1 == last or (run + 1) % _ROOM == 0):
            for i in range(length):
                sums[0, samples + i] += columns[0, i] & low_bits
                sums[1, samples + i] += columns[0, i] >> _COUNT_SHIFT
                sums[2, samples + i], columns[0, i] = columns[1, i], 0
    return sums


@kernel
def _settle(sums: np.ndarray, samples: int, guards: tuple[int, int]) -> np.ndarray:
    lines = sums.shape[1]
    table, uneven = np.zeros((2, lines + LANES), np.int32), False
    levels = count = 0
    for line in range(samples):
        levels, count = levels + sums[0, line], count + sums[1, line]
    level = levels // max(count, 1)
    for first, last in (0, samples), (samples, lines):
        differ, pooled, used = False, -SURE, 0
        for line in range(first, last):
            count = sums[1, line]
            gap = min(max(level - sums[0, line] // max(count, 1), -MOST_GAP), MOST_GAP)
            differ |= abs(gap) >= LEAST_GAP and gap * gap * count > SURE
            pooled, used = pooled + gap * gap * min(count, POOLED), used + min(count, 1)
            table[0, line] = gap << LEVEL_SHIFT if gap * gap * count > LIKELY else 0
        uneven |= differ or pooled > SOMEWHAT * used
        if not differ and pooled <= WIDELY * used:
            table[0, first:last] = 0
    for line in range(lines):
        guarded = sums[1, line] > 0 and guards[int(line >= samples)] + uneven >= ALWAYS
        table[1, line] = sums[2, line] if guarded else NO_PEAK
    return table
