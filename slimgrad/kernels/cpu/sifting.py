"""The top k of one shard, for densities at which a branch for each hit would cost too much.

As in `selection`, a sample gives a floor, and what reaches it is trimmed to k. But a shard may be
small, so everything here is vector code that allocates nothing. Buffers are raw addresses, with
room for 64 lanes past their end.
"""

import math
from typing import Any

import numpy as np
from numpy import int64, uint64

from slimgrad.kernels.cpu import simd
from slimgrad.kernels.cpu.compiling import anywhere, inline, inner
from slimgrad.kernels.cpu.launch import Table, row, stream, to_line

LANES = simd.LANES
_KEY = 0x7FFFFFFF
_RUN = simd.RUN  # Neighbours sampled together, since they share a cache line.
_GUESSES = 32  # Pivots taken from the data. After that the range is halved, which is sure to end.

# A floor for the next shard, and whether to try it in place of a sample: only if the one before it
# would have served this shard well. It changes no result.
Hint = tuple[int, bool]


@anywhere
def _capacity(k: int) -> int:
    """Return how many candidates may be held before they are trimmed."""
    return 2 * k + 512


@anywhere
def _runs(length: int) -> int:
    """A larger sample saves candidates, by the root of its size. This balances the two costs."""
    return int(0.03 * length ** (2 / 3)) + 4


def room_for(length: int, k: int) -> int:
    """Return the entries in each of the four buffers of `sift`."""
    return max(_capacity(k), _RUN * _runs(length)) + 2 * LANES


@inner
def sift(table: Table, start: int, stop: int, k: int, buffers: Any, hint: Hint) -> Hint:
    """Leave the indices and values of the k largest in the first two buffers, in order."""
    indices, values, sample, spare = buffers
    count: Any = int64(0)
    again: Any = np.bool_(False)
    taken = rank = least = reached = cutoff = 0
    attempt = 0 if hint[1] else 1
    while count < k:
        if attempt == 1 and stop - start > 2 * _capacity(0):
            taken = _sample(table, start, stop, again, sample, spare)
            expected = k * taken / (stop - start)
            # The margin is narrow, because a second pass finds the shard in the cache.
            rank = int(expected + 3 * math.sqrt(expected)) + 2
        floor = hint[0] if attempt == 0 else 0
        if attempt < 3 and 0 < attempt * rank <= taken:
            floor = kth_key(sample, taken, attempt * rank, spare)[0]
        position, count, reached, least, cutoff = start, int64(0), 0, floor, floor
        while position < stop:
            span, limits = (position, stop), (floor, count, _capacity(k))
            position, count = _scan(table, span, limits, indices, values, again)
            if count > k:
                reached += count - k
                cutoff, count = _trim(indices, values, count, k, spare), k
                floor = cutoff + 1  # A later entry must beat it outright, so ties cost no more.
        attempt, again = attempt + 1, np.bool_(True)
    # The floor that would have let just a safe number of spare candidates through.
    margin = int((cutoff - least) * (k / 8 + 4 * math.sqrt(k)) / max(reached, 1))
    floor = max(cutoff - margin, 0)
    return floor, 2 * abs(floor - hint[0]) < margin


@inline
def part_at(offsets: np.ndarray, position: int) -> int:
    low, high = 0, len(offsets) - 1
    while high - low > 1:
        middle = (low + high) >> 1
        low, high = (middle, high) if offsets[middle] <= position else (low, middle)
    return low


@inline
def first_lanes(count: int) -> uint64:
    return ~uint64(0) if count >= LANES else (uint64(1) << uint64(count)) - uint64(1)


@inline
def hashed_below(seed: int, limit: int) -> Any:
    """Return a hashed number below the limit, which no period in the data fits."""
    mixed = uint64(seed + 1) * uint64(0x9E3779B97F4A7C15)
    mixed = (mixed ^ (mixed >> uint64(29))) * uint64(0xBF58476D1CE4E5B9)
    return int64(mixed >> uint64(33)) * limit >> 31


@inner
def _sample(table: Table, start: int, stop: int, again: bool, sample: int, spare: int) -> int:
    """Read one run from each of some equal stretches, and return the number of entries."""
    offsets, addresses, weights, vectors, exchange = table
    first = 1 if again and exchange else 0  # By then the state holds the first two terms.
    runs, taken, part = _runs(stop - start), 0, part_at(offsets, start)
    stretch, parts, places = (
        (stop - start) // runs,
        simd.int32s(spare),
        simd.int32s(spare + 4 * runs),
    )
    for run in range(runs):
        position = start + run * stretch + hashed_below(start + run, stretch)
        while position >= offsets[part + 1]:
            part += 1
        place = position - offsets[part]
        place -= ((addresses[part, 0] >> 2) + place) & (_RUN - 1)
        if (
            max(start - offsets[part], 0)
            <= place
            <= min(stop, offsets[part + 1]) - offsets[part] - _RUN
        ):
            parts[taken], places[taken] = part, place
            taken += 1
    # These loops are short and have no branch to mispredict, so their cache misses overlap.
    for vector in range(first, vectors):
        for run in range(taken):
            part = uint64(parts[run])
            lanes = simd.load_run(addresses[part, vector] + 4 * places[run])
            lanes = simd.times(
                lanes, np.float32(1) if vector == first == 1 else weights[part, vector]
            )
            if vector > first:
                lanes = simd.add(simd.load_run(sample + 4 * _RUN * run), lanes)
            simd.store_run(sample + 4 * _RUN * run, lanes)
    return taken * _RUN


@inner
def _scan(
    table: Table, span: Any, limits: Any, indices: int, values: int, again: bool
) -> tuple[int, int]:
    """Append what reaches the floor until the span or the room ends. Return where, and how many."""
    offsets = table[0]
    start, stop = span
    floor, count, capacity = limits
    part = part_at(offsets, start)
    # The casts keep numba from compiling `stream` again for each literal.
    while start < stop:
        terms = row(table, part)
        at, weight, vectors, exchange = terms
        if again and exchange:  # The state holds the first two terms by now.
            weight = np.float32(1), weight[2], weight[2]
            terms = (at[1], at[2], at[2]), weight, vectors - 1, False
        end = min(stop, offsets[part + 1])
        while start < end:
            if count >= capacity:
                return start, count
            length = min(to_line(at[min(vectors - 1, 1)] + 4 * start) or LANES, end - start)
            if length == LANES and terms[2] == 2 and terms[3]:
                # The usual Exchange gets a loop with no other case in it, which fits the registers.
                while start + LANES <= end and count < capacity:
                    lanes = stream((at, weight, int64(2), np.bool_(True)), start, int64(LANES))
                    count += _append(
                        lanes, simd.reaching(lanes, floor), start, indices, values, count
                    )
                    start += LANES
            elif length == LANES and terms[2] == 1:
                while start + LANES <= end and count < capacity:
                    lanes = stream(
                        (terms[0], weight, int64(1), np.bool_(False)), start, int64(LANES)
                    )
                    count += _append(
                        lanes, simd.reaching(lanes, floor), start, indices, values, count
                    )
                    start += LANES
            else:
                lanes = stream(terms, start, length)
                hits = simd.reaching(lanes, floor) & first_lanes(length)
                count += _append(lanes, hits, start, indices, values, count)
                start += length
        part += 1
    return stop, count


@inline
def _append(lanes: Any, hits: uint64, position: int, indices: int, values: int, count: int) -> int:
    simd.store_flagged(values + 4 * count, lanes, hits)
    return simd.store_places(indices + 4 * count, position, hits)


@inner
def _trim(indices: int, values: int, count: int, k: int, spare: int) -> int:
    """Move the k largest to the front, in order, and return the key of the least of them."""
    cutoff, ties = kth_key(values, count, k, spare)
    kept = 0
    for at in range(0, count, LANES):
        lanes, inside = simd.load(values + 4 * at, LANES), first_lanes(count - at)
        keep = simd.reaching(lanes, cutoff + 1) & inside
        tied = simd.reaching(lanes, cutoff) & inside & ~keep
        while tied and ties:
            rest = tied & (tied - uint64(1))
            keep, tied, ties = keep | (tied ^ rest), rest, ties - 1
        simd.store_flagged(indices + 4 * kept, simd.load(indices + 4 * at, LANES), keep)
        kept += simd.store_flagged(values + 4 * kept, lanes, keep)
    return cutoff


@inner
def kth_key(values: int, count: int, k: int, spare: int) -> tuple[int, int]:
    """Return the k-th largest key, and how many of the k largest equal it: a quickselect."""
    low, high, turn = 0, _KEY, int64(0)
    while low < high and count > 1:
        pivot = (low + high + 1) >> 1
        if turn < _GUESSES:
            pivot = max(_guess(values, count, k, turn), low + 1)
        turn += 1
        above = 0
        for at in range(0, count, LANES):
            hits = simd.reaching(simd.load(values + 4 * at, LANES), pivot)
            above += simd.count_bits(hits & first_lanes(count - at))
        if above >= k:
            low, left, flip = pivot, above, uint64(0)
        else:
            high, left, flip, k = pivot - 1, count - above, ~uint64(0), k - above
        if left < count:
            kept = 0
            for at in range(0, count, LANES):
                lanes = simd.load(values + 4 * at, LANES)
                keep = (simd.reaching(lanes, pivot) ^ flip) & first_lanes(count - at)
                kept += simd.store_flagged(spare + 4 * kept, lanes, keep)
            values, count = spare, left
    return (low if low == high else simd.read_index(values) & _KEY), k


@inline
def _guess(values: int, count: int, k: int, turn: int) -> int:
    """Of three keys, return the one that is likely to leave the fewest with the k-th."""
    a = simd.read_index(values + 4 * hashed_below(3 * turn, count)) & _KEY
    b = simd.read_index(values + 4 * hashed_below(3 * turn + 1, count)) & _KEY
    c = simd.read_index(values + 4 * hashed_below(3 * turn + 2, count)) & _KEY
    least, most = min(a, b, c), max(a, b, c)
    return most if 4 * k < count else least if 4 * k > 3 * count else a + b + c - least - most
