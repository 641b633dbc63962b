"""The ranks of `ranking`: one pass measures the lines, and later ones rank as they read."""

import torch
import triton
import triton.language as tl

from slimgrad.kernels import ranking, tiles
from slimgrad.kernels.cuda import launch
from slimgrad.kernels.cuda.launch import kernel
from slimgrad.kernels.operands import IndexCode, ceil_div

_RUNS, _PLACES, _LINES = tl.constexpr(32), tl.constexpr(128), tl.constexpr(1024)
_LEVEL_SHIFT, _INFINITY = tl.constexpr(ranking.LEVEL_SHIFT), tl.constexpr(tiles.INFINITY)
_SURE, _LIKELY = tl.constexpr(ranking.SURE), tl.constexpr(ranking.LIKELY)
_LEAST_GAP, _MOST_GAP = tl.constexpr(ranking.LEAST_GAP), tl.constexpr(ranking.MOST_GAP)
_SOMEWHAT, _WIDELY = tl.constexpr(ranking.SOMEWHAT), tl.constexpr(ranking.WIDELY)
_POOLED = tl.constexpr(ranking.POOLED)
_LOWEST, _HIGHEST = tl.constexpr(ranking.LOWEST), tl.constexpr(ranking.HIGHEST)
_PEAK, _NO_PEAK = tl.constexpr(ranking.PEAK), tl.constexpr(ranking.NO_PEAK)
_ALWAYS, GOLDEN = tl.constexpr(ranking.ALWAYS), tl.constexpr(ranking.GOLDEN)


def layout(x: torch.Tensor, code: IndexCode) -> tuple[int, int, int, int, int]:
    """Return a run's length, a sample's runs, the features, 1 if a run is in one, and the odds."""
    samples, _, features, after = x.shape
    length = ranking.run_length(x)
    return length, code.size // samples // length, features, int(after > 1), ranking.odds(code)


def room(x: torch.Tensor) -> int:
    """Return the int32 zeros that `measure` needs."""
    return 6 * (x.shape[0] + x.shape[2]) + 2


def measure(x: torch.Tensor, code: IndexCode, zeros: torch.Tensor) -> torch.Tensor:
    """Return a word for each feature and then each sample: a shift, and above it a peak."""
    lines, length = x.shape[0] + x.shape[2], ranking.run_length(x)
    table, guards = (
        x.new_empty(lines, dtype=torch.int64),
        (ranking.guard(x, code, a) for a in (0, 2)),
    )
    programs = ceil_div(code.size // length, _RUNS.value) * ceil_div(length, _PLACES.value)
    sums = zeros.view(torch.int64)
    arguments = x, code.size, sums, *layout(x, code), table, lines, *guards
    launch.run(_sum, programs, *arguments, warps=8, registers=128)
    return table


@triton.jit
def ends_last(ended: tl.tensor) -> tl.tensor:
    """Count this program as ended. The last one then sees all that the others wrote, in L2.

    So it can finish their work without another launch, and no program waits for another.
    """
    tl.debug_barrier()
    return tl.atomic_add(ended, 1, sem="acq_rel") == tl.num_programs(0) - 1


@triton.jit
def magnitude(entries: tl.tensor) -> tl.tensor:
    return entries.to(tl.float32).to(tl.int32, bitcast=True) & 0x7FFFFFFF


@triton.jit
def _marks(keys: tl.tensor, turn: tl.tensor, odds: tl.tensor) -> tl.tensor:
    return keys & -2 | ((turn * GOLDEN >> 16 & 0xFFFF) < odds).to(tl.int32)


@triton.jit
def fair_ranks(
    keys: tl.tensor,
    at: tl.tensor,
    inside: tl.tensor,
    table: tl.tensor,
    length: tl.tensor,
    each: tl.tensor,
    features: tl.tensor,
    by_run: tl.tensor,
    odds: tl.tensor,
) -> tl.tensor:
    used, run, place = (keys > 0) & (keys < _INFINITY), at // length, at % length
    one = tl.load(table + features + run // each, inside, other=0)
    if by_run:
        other = tl.load(table + run % features, inside, other=0)
    else:
        other = tl.load(table + place, inside, other=0)
    shifted = keys + tl.minimum(one.to(tl.int32) + other.to(tl.int32), -keys + _HIGHEST)
    shifted = tl.maximum(shifted, tl.minimum(keys, _LOWEST))
    peaks = tl.minimum((one >> 32).to(tl.int32), (other >> 32).to(tl.int32))
    return tl.where(used, tl.where(_marks(keys, run + place, odds) < peaks, shifted, _PEAK), keys)


@triton.jit
def _add(
    sums: tl.tensor, line: tl.tensor, level: tl.tensor, count: tl.tensor, mark: tl.tensor
) -> None:
    at = sums + 3 * line.to(tl.int64)
    tl.atomic_add(at, level.to(tl.int64), count > 0, sem="relaxed")
    tl.atomic_add(at + 1, count.to(tl.int64), count > 0, sem="relaxed")
    tl.atomic_max(at + 2, mark.to(tl.int64), count > 0, sem="relaxed")


# Triton is left to note whether `length` is a multiple of 16, for wide loads.
@kernel
def _sum(
    x: tl.tensor,
    size: tl.int32,
    sums: tl.tensor,
    length: int,
    each: tl.int32,
    features: tl.int32,
    by_run: tl.int32,
    odds: tl.int32,
    table: tl.tensor,
    lines: tl.int32,
    sample_guard: tl.int32,
    feature_guard: tl.int32,
) -> None:
    """Add to each line's sum of levels, count of entries and highest mark, and make the table."""
    across = tl.cdiv(length, _PLACES)
    run = tl.program_id(0) // across * _RUNS + tl.arange(0, _RUNS)
    place = tl.program_id(0) % across * _PLACES + tl.arange(0, _PLACES)
    inside = (run < size // length)[:, None] & (place < length)[None, :]
    keys = magnitude(tl.load(x + run[:, None] * length + place[None, :], inside, other=0))
    used = ((keys > 0) & (keys < _INFINITY)).to(tl.int32)
    levels = (keys >> _LEVEL_SHIFT) * used
    marks = _marks(keys, run[:, None] + place[None, :], odds) * used
    level, count, mark = tl.sum(levels, 1), tl.sum(used, 1), tl.max(marks, 1)
    _add(sums, features + run // each, level, count, mark)
    if by_run:
        _add(sums, run % features, level, count, mark)
    else:
        _add(sums, place, tl.sum(levels, 0), tl.sum(used, 0), tl.max(marks, 0))
    if ends_last(sums + 3 * lines.to(tl.int64)):
        _settle(sums, table, features, lines, sample_guard, feature_guard)


@triton.jit
def _read(sums: tl.tensor, line: tl.tensor, lines: tl.tensor, field: tl.constexpr) -> tl.tensor:
    at = sums + 3 * line.to(tl.int64) + field
    return tl.load(at, line < lines, other=0, cache_modifier=".cg")


@triton.jit
def _gaps(sums: tl.tensor, line: tl.tensor, lines: tl.tensor, level: tl.tensor) -> tl.tensor:
    """Return how far the lines are below the level, and their counts."""
    count = _read(sums, line, lines, 1)
    gap = level - _read(sums, line, lines, 0) // tl.maximum(count, 1)
    gap = tl.minimum(tl.maximum(gap, -_MOST_GAP), _MOST_GAP)
    return gap.to(tl.int32), count


@triton.jit
def _judge(sums: tl.tensor, start: tl.tensor, stop: tl.tensor, level: tl.tensor) -> tl.tensor:
    """Say, as 0 or 1, whether the lines of an axis call for shifts, and for keeping the peaks."""
    pooled, used = tl.zeros([_LINES], tl.int64), tl.zeros([_LINES], tl.int64)
    sure = tl.zeros([_LINES], tl.int32)
    for first in range(start, stop, _LINES):
        gap, count = _gaps(sums, first + tl.arange(0, _LINES), stop, level)
        sure |= ((tl.abs(gap) >= _LEAST_GAP) & (gap * gap * count > _SURE)).to(tl.int32)
        pooled += gap * gap * tl.minimum(count, _POOLED)
        used += tl.minimum(count, 1)
    excess, lines = tl.sum(pooled) - _SURE, tl.sum(used)
    differ = tl.max(sure) | (excess > lines * _WIDELY).to(tl.int32)
    return differ, differ | (excess > lines * _SOMEWHAT).to(tl.int32)


@triton.jit
def _settle(
    sums: tl.tensor,
    table: tl.tensor,
    features: tl.tensor,
    lines: tl.tensor,
    sample_guard: tl.tensor,
    feature_guard: tl.tensor,
) -> None:
    lanes = tl.arange(0, _LINES)
    levels, counts = tl.zeros([_LINES], tl.int64), tl.zeros([_LINES], tl.int64)
    for first in range(0, features, _LINES):
        levels += _read(sums, first + lanes, features, 0)
        counts += _read(sums, first + lanes, features, 1)
    level = tl.sum(levels) // tl.maximum(tl.sum(counts), 1)
    features_differ, features_uneven = _judge(sums, 0, features, level)
    samples_differ, samples_uneven = _judge(sums, features, lines, level)
    for first in range(0, lines, _LINES):
        line = first + lanes
        gap, count = _gaps(sums, line, lines, level)
        differ = tl.where(line < features, features_differ, samples_differ)
        moved = (differ > 0) & (gap * gap * count > _LIKELY)
        guard = tl.where(line < features, feature_guard, sample_guard)
        guard += samples_uneven | features_uneven
        peak = tl.where(guard >= _ALWAYS, _read(sums, line, lines, 2), _NO_PEAK)
        shift = tl.where(moved, gap << _LEVEL_SHIFT, 0).to(tl.uint32, bitcast=True)
        tl.store(table + line, peak << 32 | shift.to(tl.int64), line < lines)
