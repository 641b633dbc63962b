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
    """Return a run's length, a sample's runs, the samples, the features or 0, and the odds.

    The features are given where a run lies within one.
    """
    samples, _, features, after = x.shape
    length = ranking.run_length(x)
    return (
        length,
        code.size // samples // length,
        samples,
        features * (after > 1),
        ranking.odds(code),
    )


def measure(x: torch.Tensor, code: IndexCode) -> torch.Tensor:
    """Return a shift and a peak for each line: the samples', and then the features'."""
    lines, length = x.shape[0] + x.shape[2], ranking.run_length(x)
    sums, table = x.new_zeros(lines, 3, dtype=torch.int64), x.new_empty(lines, 2, dtype=torch.int32)
    programs = ceil_div(code.size // length, _RUNS.value) * ceil_div(length, _PLACES.value)
    launch.run(_sum, programs, x, code.size, sums, *layout(x, code))
    guards = ranking.guard(x, code, 0), ranking.guard(x, code, 2)
    launch.run(_settle, 1, sums, table, x.shape[0], lines, *guards)
    return table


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
    table: tl.tensor,
    length: tl.tensor,
    each: tl.tensor,
    samples: tl.tensor,
    features: tl.tensor,
    odds: tl.tensor,
) -> tl.tensor:
    """Keys past the end must be zero."""
    used, run = (keys > 0) & (keys < _INFINITY), at // length
    place = at - run * length
    feature = samples + tl.where(features > 0, run % tl.maximum(features, 1), place)
    # A shift is the low half of a pair, and a peak the high half.
    pairs = table.to(tl.pointer_type(tl.int64))
    one, other = (
        tl.load(pairs + run // each, used, other=0),
        tl.load(pairs + feature, used, other=0),
    )
    shifted = keys + tl.minimum(one.to(tl.int32) + other.to(tl.int32), _HIGHEST - keys)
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


@kernel
def _sum(
    x: tl.tensor,
    size: tl.int32,
    sums: tl.tensor,
    length: tl.int32,
    each: tl.int32,
    samples: tl.int32,
    features: tl.int32,
    odds: tl.int32,
) -> None:
    """Add to each line's sum of levels, count of entries and highest mark."""
    across = tl.cdiv(length, _PLACES)
    run = tl.program_id(0) // across * _RUNS + tl.arange(0, _RUNS)
    place = tl.program_id(0) % across * _PLACES + tl.arange(0, _PLACES)
    inside = (run < size // length)[:, None] & (place < length)[None, :]
    keys = magnitude(tl.load(x + run[:, None] * length + place[None, :], inside, other=0))
    used = ((keys > 0) & (keys < _INFINITY)).to(tl.int32)
    levels = (keys >> _LEVEL_SHIFT) * used
    marks = _marks(keys, run[:, None] + place[None, :], odds) * used
    level, count, mark = tl.sum(levels, 1), tl.sum(used, 1), tl.max(marks, 1)
    _add(sums, run // each, level, count, mark)
    if features > 0:
        _add(sums, samples + run % features, level, count, mark)
    else:
        _add(sums, samples + place, tl.sum(levels, 0), tl.sum(used, 0), tl.max(marks, 0))


@triton.jit
def _read(sums: tl.tensor, line: tl.tensor, lines: tl.tensor, field: tl.constexpr) -> tl.tensor:
    return tl.load(sums + 3 * line.to(tl.int64) + field, line < lines, other=0)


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
    differ = tl.max(sure) | (excess > _WIDELY * lines).to(tl.int32)
    return differ, differ | (excess > _SOMEWHAT * lines).to(tl.int32)


@kernel
def _settle(
    sums: tl.tensor,
    table: tl.tensor,
    samples: tl.int32,
    lines: tl.int32,
    sample_guard: tl.int32,
    feature_guard: tl.int32,
) -> None:
    lanes = tl.arange(0, _LINES)
    levels, counts = tl.zeros([_LINES], tl.int64), tl.zeros([_LINES], tl.int64)
    for first in range(0, samples, _LINES):
        levels += _read(sums, first + lanes, samples, 0)
        counts += _read(sums, first + lanes, samples, 1)
    level = tl.sum(levels) // tl.maximum(tl.sum(counts), 1)
    samples_differ, samples_uneven = _judge(sums, 0, samples, level)
    features_differ, features_uneven = _judge(sums, samples, lines, level)
    for first in range(0, lines, _LINES):
        line = first + lanes
        gap, count = _gaps(sums, line, lines, level)
        differ = tl.where(line < samples, samples_differ, features_differ)
        moved = (differ > 0) & (gap * gap * count > _LIKELY)
        guard = tl.where(line < samples, sample_guard, feature_guard)
        guard += samples_uneven | features_uneven
        peak = tl.where(guard >= _ALWAYS, _read(sums, line, lines, 2).to(tl.int32), _NO_PEAK)
        at = table + 2 * line.to(tl.int64)
        tl.store(at, tl.where(moved, gap << _LEVEL_SHIFT, 0), line < lines)
        tl.store(at + 1, peak, line < lines)
