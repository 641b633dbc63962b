"""Checking messages in one launch, and adding them in another, straight from their bytes.

An index's high part is its place among the high bits, less the ones before it if the code is
Elias-Fano. A tile is `_HIGHS` high parts. The check leaves a bookmark for each tile of each
message: how many indices come before it. So a program can add every sender's entries to its own
tile, in order, with no atomics and nothing decoded in memory.
"""

import torch
import triton
import triton.language as tl

from slimgrad.kernels import shards
from slimgrad.kernels.cuda import launch, wire
from slimgrad.kernels.cuda.launch import kernel
from slimgrad.kernels.cuda.segments import Table, entries, key_of
from slimgrad.kernels.cuda.wire import COUNT, LENGTH, LOW, LOW_WORDS, STEP, WORDS, read_values
from slimgrad.kernels.operands import WORD, ceil_div
from slimgrad.kernels.reports import DAMAGED, PEAK
from slimgrad.kernels.shards import Layout, Messages, Shards

_HIGHS, _CHUNK, _TILE, _SUMMED = map(tl.constexpr, (256, 512, 1024, 4096))
_PEAK, _DAMAGED = tl.constexpr(PEAK), tl.constexpr(DAMAGED)
_MOST_PROGRAMS = 128  # For a message. Each counts the ones before its own.


def receive(message: torch.Tensor, layout: Layout, report: torch.Tensor) -> Messages:
    message, indexed = layout.check_message(message), isinstance(layout, Shards)
    rows, tiles, places = layout.of(1).table[:-1], 0, layout.most
    if indexed:
        highest = (rows[:, shards.LENGTH] - 1) >> rows[:, shards.LOW]
        tiles = int(highest.max()) // _HIGHS.value + 1
        places = max(places, WORD * int((rows[:, shards.WORDS] - rows[:, shards.LOW_WORDS]).max()))
    span = _TILE.value * max(ceil_div(places + 1, _TILE.value * _MOST_PROGRAMS), 4)
    each, marks = 1 + ceil_div(places + 1, span), report.new_empty(len(layout.sizes), tiles)
    arguments = each, span, message, marks, tiles, report, layout.format, indexed
    launch.run(
        _check, len(marks) * each, wire.table_of(layout, message.device), *arguments, warps=8
    )
    return Messages(message, layout, report, marks)


def add(out: Table, messages: Messages, weight: float) -> None:
    marks, device, source = messages.bookmarks, messages.data.device, messages.values or messages
    if marks is None or messages.report is None:
        raise TypeError("top-k messages must be received before they are added")
    count, tiles = len(marks) // messages.senders, marks.shape[1]
    arguments = [wire.table_of(messages.layout, device), messages.data, marks, tiles, count]
    arguments += [wire.table_of(source.layout, device), source.data, messages.senders, weight]
    arguments += [messages.report, launch.halt(device), source.layout.format]
    launch.run(_add, count * tiles, *out.search, *arguments, registers=128)


@triton.jit
def _flags(message: tl.tensor, row: tl.tensor, place: tl.tensor) -> tl.tensor:
    """Return some high bits. A message that holds every entry has none, and counts as all ones."""
    first, words = tl.load(row + LOW_WORDS), tl.load(row + WORDS)
    halves = wire.header_of(message, row) + 2 + 2 * first
    half = tl.load(halves + (place >> 5), (place >= 0) & (place >> 6 < words - first), other=0)
    flags = (half >> (place & 31) & 1).to(tl.int32)
    return tl.where(words > 0, flags, (place < tl.load(row + COUNT)).to(tl.int32))


@triton.jit
def _step(row: tl.tensor) -> tl.tensor:
    return tl.load(row + STEP) * (tl.load(row + WORDS) > 0)


@triton.jit
def _low_bits(message: tl.tensor, row: tl.tensor, i: tl.tensor, wanted: tl.tensor) -> tl.tensor:
    """The high words follow the low ones, so the second of these halves is always there."""
    low = tl.load(row + LOW)
    halves = wire.words_of(message, row).to(tl.pointer_type(tl.uint32)) + (i * low >> 5)
    pair = tl.load(halves, wanted & (low > 0), other=0).to(tl.int64)
    pair |= tl.load(halves + 1, wanted & (low > 0), other=0).to(tl.int64) << 32
    return pair >> (i * low & 31) & ((1 << low) - 1)


@triton.jit
def _ones(halves: tl.tensor) -> tl.tensor:
    halves -= halves >> 1 & 0x55555555
    halves = (halves & 0x33333333) + (halves >> 2 & 0x33333333)
    return tl.sum(((halves + (halves >> 4) & 0x0F0F0F0F) * 0x01010101) >> 24)


@kernel
def _check(
    table: tl.tensor,
    each: tl.int32,
    span: tl.int32,
    message: tl.tensor,
    marks: tl.tensor,
    tiles: tl.int32,
    report: tl.tensor,
    FORMAT: tl.constexpr,
    INDEXED: tl.constexpr,
) -> None:
    """A message's first program adds up its words. Each other has a span of values and of bits."""
    number, program = tl.program_id(0) // each, tl.program_id(0) % each - 1
    row, start = table + number * wire.COLUMNS, program.to(tl.int64) * span
    wrong = each < 0
    if program < 0:
        header, total = wire.header_of(message, row), tl.zeros([_SUMMED], tl.int32)
        size = (tl.load(row + wire.COLUMNS + wire.AT) - tl.load(row + wire.AT)) // 4
        for first in range(0, size, _SUMMED):
            at = first + tl.arange(0, _SUMMED)
            total += tl.load(header + at, at < size, other=0)
        wrong = (wire.checksum(total) != wire.TOTAL) | (
            tl.load(header) != tl.load(row + wire.STATED)
        )
    else:
        keys, stop = tl.zeros([_TILE], tl.int32), tl.minimum(start + span, tl.load(row + COUNT))
        for first in range(start, stop, _TILE):
            i = first + tl.arange(0, _TILE)
            keys = tl.maximum(keys, key_of(read_values(message, row, i, i < stop, FORMAT)))
        tl.atomic_max(report + _PEAK, tl.max(keys), start < stop, sem="relaxed")
        if INDEXED:
            own = marks + number.to(tl.int64) * tiles
            wrong = _check_indices(message, row, start, span, own, tiles, program == each - 2)
    tl.atomic_or(report + _DAMAGED, 1, wrong, sem="relaxed")


@triton.jit
def _check_indices(
    message: tl.tensor,
    row: tl.tensor,
    start: tl.tensor,
    span: tl.tensor,
    marks: tl.tensor,
    tiles: tl.tensor,
    last: tl.tensor,
) -> tl.tensor:
    """Leave the bookmarks, and say whether an index falls, is too large, or is one too many."""
    count, step, lane = tl.load(row + COUNT), _step(row), tl.arange(0, _TILE)
    high_words = tl.load(row + WORDS) - tl.load(row + LOW_WORDS)
    halves = wire.header_of(message, row) + 2 + 2 * tl.load(row + LOW_WORDS)
    seen, stop = (
        tl.minimum(start, count) * (high_words <= 0),
        tl.minimum(start // 32, 2 * high_words),
    )
    for first in range(0, stop, _TILE):
        seen += _ones(tl.load(halves + first + lane, first + lane < stop, other=0))
    faults = tl.zeros([_TILE], tl.int32)
    for first in range(start, start + span, _TILE):
        place = first + lane
        flags = _flags(message, row, place)
        follows = (_flags(message, row, place - 1) > 0) & (step > 0)  # In the same high part.
        i = seen + (tl.cumsum(flags) - flags)
        high, wanted = place - i * step, (flags > 0) & (i < count)
        tl.store(
            marks + high // _HIGHS,
            i.to(tl.int32),
            ~follows & (high % _HIGHS == 0) & (high < tiles * _HIGHS),
        )
        bits = _low_bits(message, row, i, wanted)
        falls = follows & (bits <= _low_bits(message, row, i - 1, wanted & follows))
        beyond = (high << tl.load(row + LOW) | bits) >= tl.load(row + LENGTH)
        faults |= (wanted & (falls | beyond)).to(tl.int32)
        seen += tl.sum(flags)
    return (tl.max(faults) > 0) | (last & (seen != count))


@kernel
def _add(
    out: tl.tensor,
    rows: tl.int32,
    depth: tl.int32,
    table: tl.tensor,
    message: tl.tensor,
    marks: tl.tensor,
    tiles: tl.int32,
    count: tl.int32,
    value_table: tl.tensor,
    values: tl.tensor,
    senders: tl.int32,
    weight: tl.float32,
    report: tl.tensor,
    halt: tl.tensor,
    FORMAT: tl.constexpr,
) -> None:
    """`count` is the number of shards."""
    shard, tile = tl.program_id(0) // tiles, tl.program_id(0) % tiles
    own = table + shard * wire.COLUMNS
    low, step, lowest = tl.load(own + LOW), _step(own), tile.to(tl.int64) * _HIGHS
    highest = (tl.load(own + LENGTH) - 1) >> low
    idle = (lowest > highest) | (tl.load(report + _DAMAGED) != 0) | (tl.load(halt) != 0)
    for sender in range(tl.where(idle, 0, senders)):
        number = (sender * count + shard).to(tl.int64)
        row, mark, more = (
            table + number * wire.COLUMNS,
            marks + number * tiles + tile,
            lowest + _HIGHS <= highest,
        )
        seen = tl.load(mark).to(tl.int64)
        end = tl.where(more, tl.load(mark + 1, more, other=0), tl.load(own + COUNT))
        for first in range(lowest + seen * step, lowest + _HIGHS + (end - 1) * step, _CHUNK):
            place = first + tl.arange(0, _CHUNK)
            flags = _flags(message, row, place)
            i = seen + (tl.cumsum(flags) - flags)
            wanted = (flags > 0) & (i < end)
            index = (place - i * step) << low | _low_bits(message, row, i, wanted)
            x = read_values(values, value_table + number * wire.COLUMNS, i, wanted, FORMAT)
            entry = entries(out, rows, depth, tl.load(own + wire.START) + index)
            tl.store(entry, tl.load(entry, wanted) + x * weight, wanted)
            seen += tl.sum(flags)
        tl.debug_barrier()  # Another thread may meet the same entry in the next message.
