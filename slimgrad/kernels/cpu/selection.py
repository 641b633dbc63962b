"""Exact selection in one pass over memory.

A sample gives a floor a little below the k-th magnitude. One vector pass collects what reaches
the floor, and a radix selection trims those candidates to k. Magnitudes are compared as integer
keys, which orders NaN and inf above every number.
"""

import math
from typing import Any

import numpy as np
import torch

from slimgrad.kernels.cpu import simd
from slimgrad.kernels.cpu.compiling import kernel
from slimgrad.kernels.cpu.launch import Table, evaluate, row, spread, stream, tabulate
from slimgrad.kernels.operands import Exchange, Operand, Sparse, check_terms, shape_of

LANES = simd.LANES
_KEY = np.int32(0x7FFFFFFF)
_RUN = 16  # Neighbours sampled together, since they share a cache line.
_SAMPLED_SHARE = 1 / 192
_LEAST_RUNS = 256
_BINS = 2048

Entries = tuple[np.ndarray, np.ndarray]  # Indices and values.


def top_k(source: Operand, k: int) -> Sparse:
    check_terms(source)
    shape = shape_of(source)
    if k == 0:
        return _sparse([(np.empty(0, np.int32), np.empty(0, np.float32))])
    table = tabulate(source, shape)
    runs = max(int(shape.size * _SAMPLED_SHARE) // _RUN, _LEAST_RUNS)
    sample = _sample(table, runs) if runs * _RUN * 2 <= shape.size else np.empty(0, np.int32)
    expected = k * len(sample) / shape.size
    # Neighbours are alike in real gradients, so the margin is wider than independence asks.
    rank = int(expected + 6 * math.sqrt(expected)) + 4

    def collect(start: int, stop: int) -> Entries:
        return _collect_largest(table, start, stop, floor, k)

    for attempt in (rank, 4 * rank, len(sample) + 1):
        floor = _kth_key(sample, attempt)[0] if attempt <= len(sample) else 0
        found = spread(collect, shape)
        if sum(len(indices) for indices, _ in found) >= k:
            break
        if isinstance(source, Exchange):
            table = tabulate(source.afterwards, shape)
    picked = _sparse(found)
    if len(picked.indices) > k:
        _trim(picked.indices.numpy(), picked.values.numpy(), k)
    return Sparse(picked.indices[:k], picked.values[:k])


def at_least(source: Operand, threshold: float) -> Sparse:
    check_terms(source)
    shape = shape_of(source)
    table = tabulate(source, shape)
    floor = int(np.float32(threshold).view(np.int32))
    return _sparse(spread(lambda start, stop: _collect_all(table, start, stop, floor), shape))


def _sparse(found: list[Entries]) -> Sparse:
    columns = found[0] if len(found) == 1 else map(np.concatenate, zip(*found, strict=True))
    return Sparse(*map(torch.from_numpy, columns))


@kernel
def _sample(table: Table, runs: int) -> np.ndarray:
    """Read one run from each of `runs` equal stretches, at a hashed place that no period fits."""
    offsets = table[0]
    size = offsets[-1]
    sample = np.empty(runs * _RUN, np.float32)
    taken = part = 0
    for run in range(runs):
        mixed = np.uint64(run + 1) * np.uint64(0x9E3779B97F4A7C15)
        mixed = (mixed ^ (mixed >> np.uint64(29))) * np.uint64(0xBF58476D1CE4E5B9)
        position = run * size // runs + (np.int64(mixed >> np.uint64(40)) * (size // runs) >> 24)
        while position >= offsets[part + 1]:
            part += 1
        position -= (position - offsets[part]) % _RUN
        count = min(_RUN, offsets[part + 1] - position)
        lanes = evaluate(row(table, part), position, count, False)
        simd.store(np.int64(sample.ctypes.data) + 4 * taken, lanes, count)
        taken += count
    return sample[:taken].view(np.int32)


@kernel
def _scan(
    table: Table, start: int, stop: int, floor: int, entries: Entries, count: int
) -> tuple[int, int]:
    """Append what reaches the floor until `stop` or no room is left. Return where, and how many."""
    offsets = table[0]
    indices, values = entries
    room = len(indices) - LANES
    spill = np.empty(LANES, np.float32)
    for part in range(np.searchsorted(offsets, start, side="right") - 1, len(offsets) - 1):
        terms = row(table, part)
        end = min(stop, offsets[part + 1])
        for position in range(max(start, offsets[part]), end, LANES):
            if count > room:
                return position, count
            lanes = stream(terms, position, end - position)
            hits = simd.reaching(lanes, floor)
            if end - position < LANES:
                hits &= (np.uint64(1) << np.uint64(end - position)) - np.uint64(1)
            simd.store(np.int64(spill.ctypes.data), lanes, LANES)
            at = np.uint64(count)
            count += simd.count_bits(hits)
            # Two at a time, hit or not: a spare write costs less than a mispredicted branch.
            while True:
                for _ in range(2):
                    lane = simd.lowest_bit(hits | np.uint64(1 << 63))
                    indices[at], values[at] = position + lane, spill[np.uint64(lane)]
                    at += np.uint64(1)
                    hits &= hits - np.uint64(1)
                if not hits:
                    break
    return stop, count


@kernel
def _collect_largest(table: Table, start: int, stop: int, floor: int, k: int) -> Entries:
    """Return candidates that include the k largest of those that reach the floor."""
    capacity = min(2 * k + 4096, stop - start) + LANES
    indices, values = np.empty(capacity, np.int32), np.empty(capacity, np.float32)
    count: Any = np.int64(0)  # A literal would make numba compile _scan twice.
    while True:
        start, count = _scan(table, start, stop, floor, (indices, values), count)
        if start == stop:
            return indices[:count], values[:count]
        # A later entry must now beat the k-th outright, so ties cost nothing more.
        floor, count = _trim(indices[:count], values[:count], k) + 1, k


@kernel
def _collect_all(table: Table, start: int, stop: int, floor: int) -> Entries:
    capacity = (stop - start) // 32 + LANES
    indices, values = np.empty(capacity, np.int32), np.empty(capacity, np.float32)
    count: Any = np.int64(0)  # A literal would make numba compile _scan twice.
    while True:
        start, count = _scan(table, start, stop, floor, (indices, values), count)
        if start == stop:
            return indices[:count], values[:count]
        indices, values = np.concatenate((indices, indices)), np.concatenate((values, values))


@kernel
def _trim(indices: np.ndarray, values: np.ndarray, k: int) -> int:
    """Move the k largest to the front, in order, and return the key of the least of them."""
    bits = values.view(np.int32)
    cutoff, ties = _kth_key(bits, k)
    kept = np.uint64(0)
    for i in range(len(bits)):
        key = bits[i] & _KEY
        keep = key > cutoff
        if key == cutoff:
            keep = ties > 0
            ties -= 1
        indices[kept], bits[kept] = indices[i], bits[i]
        kept += np.uint64(keep)
    return cutoff


@kernel
def _kth_key(bits: np.ndarray, k: int) -> tuple[int, int]:
    """Return the k-th largest key, and how many of the k largest equal it."""
    while True:
        least, most = _KEY, np.int32(0)
        for i in range(len(bits)):
            key = np.int32(bits[i] & _KEY)
            least, most = min(least, key), max(most, key)
        if least == most:
            return int(least), k
        shift = 0
        while (most - least) >> shift >= _BINS:
            shift += 1
        counts = np.zeros(_BINS, np.int32)
        for i in range(len(bits)):
            counts[np.uint64(((bits[i] & _KEY) - least) >> shift)] += 1
        chosen = _BINS - 1
        while counts[chosen] < k:
            k -= counts[chosen]
            chosen -= 1
        inside = np.empty(counts[chosen], np.int32)
        taken = np.uint64(0)
        for i in range(len(bits)):
            if ((bits[i] & _KEY) - least) >> shift == chosen:
                inside[taken] = bits[i]
                taken += np.uint64(1)
        bits = inside
