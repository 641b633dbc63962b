"""The exact top k of every shard, in one pass over memory, five launches and no wait.

A sample brackets the k-th magnitude. The pass over the source keeps what reaches the bracket's
floor, and three histograms of those candidates narrow the bracket to one key. If the sample has
misled, one program goes over the whole shard again: that is slow, and all but never happens.

Programs learn of each other's work only between launches, and add only whole numbers, so the result
does not depend on the order in which they run.
"""

import torch
import triton
import triton.language as tl

from slimgrad.kernels.cuda import launch, segments, wire
from slimgrad.kernels.cuda.launch import kernel
from slimgrad.kernels.cuda.segments import (
    OFFSET,
    SHARD,
    SINCE,
    UNTIL,
    Table,
    evaluate,
    find,
    is_wide,
    key_of,
    locate,
    within,
)
from slimgrad.kernels.operands import Operand, Sparse, Vector, ceil_div
from slimgrad.kernels.shards import Shards

_SAMPLE, _SPACING = tl.constexpr(4096), tl.constexpr(64)  # The most entries, and the least gap.
_TILE, _CHUNK = tl.constexpr(2048), tl.constexpr(512)  # Of the source, and of candidates.
_BITS, _BINS, _LAST_BINS = tl.constexpr(11), tl.constexpr(2048), tl.constexpr(512)

# A shard's state: its histograms, and before them each level's lowest key and bins' width as a
# shift. The first bin's count is never needed, so its cell counts the keys above the last bin.
_REACHED, _BRACKET, _NARROWED, _FINAL = map(tl.constexpr, (0, 2, 4, 6))
_TOTALS, _COARSE, _SPARE, _FINE, _STATE = map(tl.constexpr, (8, *range(8 + 512, 6665, 2048)))


def select(
    source: Operand, shards: Shards, out: Vector, blank: torch.Tensor
) -> tuple[Sparse, Table]:
    """Return the entries, and a table that writes to `out`. The int32 of `blank` become zeros."""
    # Each program reads the counts of all before it, so there must not be too many.
    span = min(max(triton.next_power_of_2(shards.size >> 10), 8192), 32768)
    table, rows = segments.tabulate(out, source, span, shards), wire.table_of(shards, out.device)
    count, programs, kinds = len(shards.sizes), table.programs, segments.kinds(source)
    state, found = blank.new_empty(count, _STATE.value), blank.new_empty(programs)
    tails = blank.new_empty(_LAST_BINS.value + 1, programs)
    # Only the start of each program's span is touched.
    values, places = (blank.new_empty(out.size, dtype=t) for t in (torch.float32, torch.int16))
    picked = Sparse(blank.new_empty(shards.count), values.new_empty(shards.count))
    samplers = count + ceil_div(len(blank), _SAMPLE.value)
    launch.run(
        _sample, samplers, *table.search, rows, count, state, blank, len(blank), kinds[0], warps=16
    )
    common = *table.search, span, rows, state, found, values
    launch.run(_sift, programs, *common, places, launch.halt(out.device), *kinds, warps=8)
    launch.run(_narrow, programs, *common, places, *kinds, warps=8, registers=128)
    launch.run(_count, programs, *common, tails)
    launch.run(_collect, programs, *common, places, tails, picked.indices, picked.values)
    return picked, table


@kernel
def _sample(
    table: tl.tensor,
    rows: tl.int32,
    depth: tl.int32,
    shards: tl.tensor,
    count: tl.int32,
    states: tl.tensor,
    blank: tl.tensor,
    size: tl.int32,
    VECTORS: tl.constexpr,
) -> None:
    """A program for each shard sets up its state. The others clear `blank`."""
    lane, program = tl.arange(0, _SAMPLE), tl.program_id(0)
    if program >= count:
        at = (program - count) * _SAMPLE + lane
        tl.store(blank + at, 0, at < size)
        return
    shard, state = shards + program * wire.COLUMNS, states + program.to(tl.int64) * _STATE
    length, picks = tl.load(shard + wire.LENGTH), tl.load(shard + wire.PICKS)
    # A shard that lists all its entries needs them all as candidates.
    taken = tl.minimum(length // _SPACING, _SAMPLE) * (tl.load(shard + wire.COUNT) == picks)
    stretch = length // tl.maximum(taken, 1)
    index = tl.load(shard + wire.START) + lane * stretch + _hashed_below(lane + program, stretch)
    row = find(table, rows, depth, OFFSET, index)
    x = evaluate(row, index - tl.load(row + OFFSET), 0, lane < taken, False, VECTORS, False, False)
    keys = tl.where(lane < taken, key_of(x), -1)
    expected = (picks * taken).to(tl.float32) / tl.maximum(length, 1).to(tl.float32)
    margin = 5 * tl.sqrt(expected)
    floor = _ranked(keys, (expected + margin).to(tl.int32) + 6)
    ceiling = _ranked(keys, (expected - margin).to(tl.int32) - 1)
    shift = tl.sum(((ceiling - floor) >> tl.arange(0, 32) >= _BINS).to(tl.int32))
    for first in range(0, _STATE, _SAMPLE):
        at = first + lane
        cells = tl.where(at == _BRACKET, floor, tl.where(at == _BRACKET + 1, shift, 0))
        tl.store(state + at, cells, at < _STATE)


@triton.jit
def _hashed_below(seed: tl.tensor, limit: tl.tensor) -> tl.tensor:
    """No period in the data fits it."""
    mixed = (seed + 1) * 0x61C88647
    mixed = (mixed ^ (mixed >> 15 & 0x1FFFF)) * 0x2C1B3C6D
    return (mixed >> 8 & 0xFFFFFF).to(tl.int64) * limit >> 24


@triton.jit
def _ranked(keys: tl.tensor, rank: tl.tensor) -> tl.tensor:
    """Return the rank-th largest key: 0 if there are too few, and the limit for a rank below 1."""
    key = rank * 0
    for bit in range(31):
        guess = key | 1 << (30 - bit)
        key = tl.where(tl.sum((keys >= guess).to(tl.int32)) >= rank, guess, key)
    return key


@triton.jit
def _compact(
    row: tl.tensor,
    skipped: tl.tensor,
    length: tl.tensor,
    floor: tl.tensor,
    values: tl.tensor,
    places: tl.tensor,
    writing: tl.tensor,
    VECTORS: tl.constexpr,
    EXCHANGE: tl.constexpr,
    WIDE: tl.constexpr,
    AGAIN: tl.constexpr,
) -> tl.tensor:
    """List the entries of a span that reach the floor, where that span starts. Count them."""
    start, count = tl.load(row + OFFSET) + skipped, length * 0
    for first in range(0, length, _TILE):
        at = first + tl.arange(0, _TILE)
        inside = within(at, length, WIDE)
        x = evaluate(row, skipped, at, inside, writing, VECTORS, EXCHANGE, WIDE, AGAIN)
        hit = inside & (key_of(x) >= floor)
        slot = count + tl.cumsum(hit.to(tl.int32)) - 1
        tl.store(values + start + slot, x, hit)
        tl.store(places + start + slot, at.to(tl.int16), hit)
        count += tl.sum(hit.to(tl.int32))
    tl.debug_barrier()  # Other threads read the list next.
    return count


@triton.jit
def _keys(values: tl.tensor, first: tl.tensor, count: tl.tensor, low: tl.tensor) -> tl.tensor:
    """Return how far some candidates' keys are above `low`, which is negative past their end."""
    at = first + tl.arange(0, _CHUNK)
    return tl.where(at < count, key_of(tl.load(values + at, at < count, other=0.0)) - low, -1)


@triton.jit
def _tally(
    values: tl.tensor, count: tl.tensor, low: tl.tensor, shift: tl.tensor, histogram: tl.tensor
) -> None:
    """The floor's own bin is left out, so a flood of equal keys, such as zeros, costs nothing."""
    above = count * 0
    for first in range(0, count, _CHUNK):
        bins = _keys(values, first, count, low) >> shift
        tl.atomic_add(histogram + bins, 1, (bins > 0) & (bins < _BINS), sem="relaxed")
        above += tl.sum((bins >= _BINS).to(tl.int32))
    tl.atomic_add(histogram, above, above > 0, sem="relaxed")


@triton.jit
def _search(histogram: tl.tensor, low: tl.tensor, shift: tl.tensor, k: tl.tensor) -> tl.tensor:
    """Return the lowest key of the bin that holds the k-th."""
    bins = tl.arange(0, _BINS)
    counts = tl.load(histogram + bins, volatile=True)
    reaching = tl.sum(counts) - tl.cumsum(counts) + counts + tl.load(histogram, volatile=True)
    return low + (tl.sum(((reaching >= k) & (bins > 0)).to(tl.int32)) << shift)


@triton.jit
def _shard_of(row: tl.tensor, shards: tl.tensor, states: tl.tensor) -> tl.tensor:
    """Return the shard's row, its state and its k."""
    shard = shards + tl.load(row + SHARD) * wire.COLUMNS
    return shard, states + tl.load(row + SHARD) * _STATE, tl.load(shard + wire.PICKS).to(tl.int32)


@kernel
def _sift(
    table: tl.tensor,
    rows: tl.int32,
    depth: tl.int32,
    span: tl.int32,
    shards: tl.tensor,
    states: tl.tensor,
    found: tl.tensor,
    values: tl.tensor,
    places: tl.tensor,
    halt: tl.tensor,
    VECTORS: tl.constexpr,
    EXCHANGE: tl.constexpr,
) -> None:
    row, skipped, length = locate(table, rows, depth, tl.program_id(0), span)
    _shard, state, _k = _shard_of(row, shards, states)
    floor, writing = tl.load(state + _BRACKET), tl.load(halt) == 0
    if is_wide(row, length):
        count = _compact(
            row, skipped, length, floor, values, places, writing, VECTORS, EXCHANGE, True, False
        )
    else:
        count = _compact(
            row, skipped, length, floor, values, places, writing, VECTORS, EXCHANGE, False, False
        )
    tl.store(found + tl.program_id(0), count)
    tl.atomic_add(state + _REACHED, count, sem="relaxed")
    own = values + tl.load(row + OFFSET) + skipped
    _tally(own, count, floor, tl.load(state + _BRACKET + 1), state + _COARSE)


@kernel
def _narrow(
    table: tl.tensor,
    rows: tl.int32,
    depth: tl.int32,
    span: tl.int32,
    shards: tl.tensor,
    states: tl.tensor,
    found: tl.tensor,
    values: tl.tensor,
    places: tl.tensor,
    VECTORS: tl.constexpr,
    EXCHANGE: tl.constexpr,
) -> None:
    """Each program tallies its own span. But if the bracket has missed, the first does it all."""
    since = tl.program_id(0)
    row, _skipped, _length = locate(table, rows, depth, since, span)
    _shard, state, k = _shard_of(row, shards, states)
    leads, until, histogram = since == tl.load(row + SINCE), since + 1, state + _COARSE
    low, shift = tl.load(state + _BRACKET), tl.load(state + _BRACKET + 1)
    if (tl.load(state + _REACHED) < k) | (tl.load(histogram) >= k):
        until, histogram = tl.where(leads, tl.load(row + UNTIL), 0).to(tl.int32), state + _SPARE
        low, shift = low * 0, shift * 0 + (31 - _BITS)
        for program in range(since, until):
            part, skipped, length = locate(table, rows, depth, program, span)
            count = _compact(
                part, skipped, length, low, values, places, False, VECTORS, EXCHANGE, False, True
            )
            tl.store(found + program, count)
            _tally(values + tl.load(part + OFFSET) + skipped, count, low, shift, histogram)
        tl.debug_barrier()
    low, shift = _search(histogram, low, shift, k), tl.maximum(shift - _BITS, 0)
    tl.store(state + _NARROWED, low, leads)
    tl.store(state + _NARROWED + 1, shift, leads)
    for program in range(since, until):
        part, skipped, _length = locate(table, rows, depth, program, span)
        count = tl.load(found + program, volatile=True)
        _tally(values + tl.load(part + OFFSET) + skipped, count, low, shift, state + _FINE)


@kernel
def _count(
    table: tl.tensor,
    rows: tl.int32,
    depth: tl.int32,
    span: tl.int32,
    shards: tl.tensor,
    states: tl.tensor,
    found: tl.tensor,
    values: tl.tensor,
    tails: tl.tensor,
) -> None:
    """Few keys are still in doubt. Count the candidates that reach each, and the one after them."""
    program = tl.program_id(0)
    row, skipped, _length = locate(table, rows, depth, program, span)
    _shard, state, k = _shard_of(row, shards, states)
    shift, own = tl.load(state + _NARROWED + 1), values + tl.load(row + OFFSET) + skipped
    low, width = _search(state + _FINE, tl.load(state + _NARROWED), shift, k), 1 << shift
    tl.store(state + _FINAL, low, program == tl.load(row + SINCE))
    count, bins = tl.load(found + program), tl.arange(0, _LAST_BINS)
    counts, reaching = tl.zeros([_LAST_BINS], tl.int32), count * 0
    for first in range(0, count, _CHUNK):
        keys = _keys(own, first, count, low)
        doubtful = (keys >= 0) & (keys < width)
        counts += tl.histogram(tl.where(doubtful, keys, 0), _LAST_BINS)
        counts -= tl.where(bins == 0, tl.sum((~doubtful).to(tl.int32)), 0)
        reaching += tl.sum((keys >= 0).to(tl.int32))
    beyond = reaching - tl.cumsum(counts)
    tl.store(tails + program, reaching)
    tl.store(tails + (bins + 1) * tl.num_programs(0) + program, beyond, bins < width)
    tl.atomic_add(state + _TOTALS + bins, beyond, (bins < width) & (beyond > 0), sem="relaxed")


@kernel
def _collect(
    table: tl.tensor,
    rows: tl.int32,
    depth: tl.int32,
    span: tl.int32,
    shards: tl.tensor,
    states: tl.tensor,
    found: tl.tensor,
    values: tl.tensor,
    places: tl.tensor,
    tails: tl.tensor,
    indices: tl.tensor,
    picked: tl.tensor,
) -> None:
    program, lane = tl.program_id(0), tl.arange(0, _CHUNK)
    row, skipped, _length = locate(table, rows, depth, program, span)
    shard, state, k = _shard_of(row, shards, states)
    step = tl.sum((tl.load(state + _TOTALS + tl.arange(0, _LAST_BINS)) >= k).to(tl.int32))
    cutoff, ties = tl.load(state + _FINAL) + step, k - tl.load(state + _TOTALS + step)
    # What the programs before this one hold above the cutoff, and at it.
    larger, earlier, tail = k * 0, k * 0, tails + step * tl.num_programs(0)
    for first in range(tl.load(row + SINCE).to(tl.int32), program, _CHUNK):
        before = first + lane < program
        larger += tl.sum(tl.load(tail + tl.num_programs(0) + first + lane, before, other=0))
        earlier += tl.sum(tl.load(tail + first + lane, before, other=0))
    earlier -= larger
    slot, start = larger + tl.minimum(earlier, ties), tl.load(row + OFFSET) + skipped
    filled, count = tl.load(shard + wire.COUNT) > k, tl.load(found + program)
    for first in range(0, count, _CHUNK):
        inside = first + lane < count
        x = tl.load(values + start + first + lane, inside, other=0.0)
        index = start + tl.load(places + start + first + lane, inside, other=0)
        tied = (inside & (key_of(x) == cutoff)).to(tl.int32)
        keep = (key_of(x) > cutoff) | ((tied > 0) & (earlier + tl.cumsum(tied) <= ties))
        at = slot + tl.cumsum(keep.to(tl.int32)) - 1
        slot, earlier = slot + tl.sum(keep.to(tl.int32)), earlier + tl.sum(tied)
        if filled:  # Every entry is listed, and no zero has a sign.
            x, keep = tl.where(keep & (key_of(x) > 0), x, 0.0), inside
            at = (index - tl.load(shard + wire.START)).to(tl.int32)
        tl.store(indices + tl.load(shard + wire.FIRST) + at, index.to(tl.int32), keep)
        tl.store(picked + tl.load(shard + wire.FIRST) + at, x, keep)
