"""The kernels for `picks`. A block's 64 groups are the 64 lanes, so each takes one plain pass."""

from typing import Any

import numpy as np
import torch
from llvmlite import ir
from numba import types

from slimgrad.kernels.cpu import integers, simd, tagged
from slimgrad.kernels.cpu.codegen import (
    F32,
    FLAGS,
    FLOATS,
    I64,
    INTS,
    Builder,
    Lanes,
    Value,
    broadcast,
    call,
    operation,
    pick,
)
from slimgrad.kernels.cpu.compiling import inline, kernel
from slimgrad.kernels.cpu.launch import share, to_line
from slimgrad.kernels.cpu.narrow import product, ratio
from slimgrad.kernels.operands import NAN_BITS, Vector
from slimgrad.kernels.picks import (
    AT,
    BLOCK,
    LENGTH,
    MOST_UNITS,
    PART,
    PHASE,
    ROW,
    SKIP,
    SLOT,
    WIDTH,
    Picks,
    Units,
    check_table,
)
from slimgrad.kernels.reports import DAMAGED
from slimgrad.kernels.shards import CHECK_TOTAL

LANES = simd.LANES
_HALF = np.float32(0.5)


def extract_picks(residual: Vector, picks: Picks, units: Units, damping: float) -> torch.Tensor:
    picks.check_units(residual, units)
    second = units.second.tagged if units.second else [0] * len(residual.sizes)
    addresses, message = np.array([residual.tagged, second]), np.zeros(picks.nbytes, np.uint8)
    tables = units.slots.data_ptr(), 0 if units.rows is None else units.rows.data_ptr()
    given = picks.table, _code(picks), addresses, *tables, damping, message.ctypes.data
    share(lambda first, last: _extract(*given, first, last), picks.blocks, picks.size)
    message.view(np.uint32)[picks.heads[:-1] // 2] = _shortfalls(message, picks.heads, picks.words)
    return torch.from_numpy(message)


def check_picks(messages: torch.Tensor, picks: Picks, report: torch.Tensor) -> None:
    picks.senders(messages)
    if _shortfalls(messages.numpy(), picks.heads, picks.words).any():
        report[DAMAGED] = 1


def add_picks(
    out: Vector, messages: torch.Tensor, picks: Picks, factors: torch.Tensor, report: torch.Tensor
) -> None:
    picks.check_vector(out)
    check_table(factors, picks.slots, out)
    count, margin = picks.senders(messages), np.zeros(LANES, np.uint16)  # For loads of whole lanes.
    halves = np.concatenate([margin, messages.numpy().view(np.uint16), margin])
    senders = halves[LANES:-LANES].reshape(count, -1)
    if not report[DAMAGED]:
        given = picks.table, _code(picks), np.array(out.tagged), factors.data_ptr(), senders
        share(lambda first, last: _add(*given, first, last), picks.blocks, picks.size)


def _code(picks: Picks) -> tuple[int, int, int]:
    return picks.group, picks.digits, picks.words


@operation(Lanes, Lanes)
def _root(builder: Builder, lanes: Value) -> Value:
    return call(builder, "llvm.sqrt.v64f32", FLOATS, lanes)


@operation(Lanes, Lanes, Lanes)
def _higher(builder: Builder, a: Value, b: Value) -> Value:
    return pick(builder, ">", a, b)


@operation(Lanes, types.uint64, Lanes, Lanes)
def _blend(builder: Builder, word: Value, flagged: Value, others: Value) -> Value:
    return builder.select(builder.bitcast(word, FLAGS), flagged, others)


@operation(Lanes, Lanes, types.int64)
def _symbols(builder: Builder, values: Value, line: Value) -> Value:
    plus = builder.sitofp(builder.add(builder.shl(line, I64(1)), I64(1)), F32)
    minus, negative = builder.fadd(plus, F32(1)), builder.fcmp_ordered("<", values, FLOATS(None))
    return builder.select(negative, broadcast(builder, minus), broadcast(builder, plus))


@operation(types.uint64, Lanes, Lanes)
def _not_within(builder: Builder, a: Value, b: Value) -> Value:
    return builder.bitcast(builder.fcmp_unordered(">", a, b), I64)


@operation(types.uint64, Lanes, Lanes)
def _equal(builder: Builder, a: Value, b: Value) -> Value:
    return builder.bitcast(builder.fcmp_ordered("==", a, b), I64)


@operation(Lanes, Lanes, Lanes, Lanes)
def _if_equal(builder: Builder, a: Value, b: Value, lanes: Value) -> Value:
    return builder.select(builder.fcmp_ordered("==", a, b), lanes, ir.Constant(FLOATS, None))


@operation(Lanes, Lanes, Lanes)
def _whole(builder: Builder, numbers: Value, inverses: Value) -> Value:
    """Divide whole numbers of up to 16 bits, and round down. The half makes that exact."""
    quotients = builder.fmul(builder.fadd(numbers, ir.Constant(FLOATS, 0.5)), inverses)
    return builder.sitofp(builder.fptosi(quotients, INTS), FLOATS)


@operation(Lanes, types.int64)
def _halves(builder: Builder, address: Value) -> Value:
    """Read 64 uint16. Without AVX-512, a masked load would take them one by one."""
    pointer = builder.inttoptr(address, ir.VectorType(ir.IntType(16), LANES).as_pointer())
    return builder.uitofp(builder.load(pointer, align=2), FLOATS)


@operation(types.void, types.int64, Lanes)
def _store_places(builder: Builder, address: Value, lines: Value) -> None:
    """Write where each column's entry on these lines lies in its block, as int32."""
    places = builder.add(
        builder.mul(builder.fptosi(lines, INTS), INTS(LANES)), INTS([*range(LANES)])
    )
    builder.store(places, builder.inttoptr(address, INTS.as_pointer()), align=4)


@inline
def _from_lane(lane: int) -> np.uint64:
    return ~np.uint64(0) << np.uint64(lane)


@inline
def _blocks_of(segment: np.ndarray, group: int, first: int, last: int) -> Any:
    """Return those of a segment's blocks, counted from its start, that are in this range."""
    count = -(-segment[LENGTH] // (LANES * group))
    return range(max(first - segment[BLOCK], 0), min(last - segment[BLOCK], count))


@inline
def _by_row(square: Any, pair: int, left: int, width: int, count: int) -> Any:
    """Scale by the row at `pair`, which has `left` more entries, and by those that follow it."""
    times, plus = simd.splat(simd.read_float(pair)), simd.splat(simd.read_float(pair + 4))
    while left < count:
        pair += 8
        times = _blend(_from_lane(left), simd.splat(simd.read_float(pair)), times)
        plus = _blend(_from_lane(left), simd.splat(simd.read_float(pair + 4)), plus)
        left += width
    if left == count:
        pair, left = pair + 8, left + width
    return simd.add(product(square, times), plus), pair, left - count


@inline
def _read_symbols(symbols: Any, scale: float) -> Any:
    """Return each column's line, which is -1 for no pick, and its value."""
    pairs = _whole(simd.add(symbols, simd.splat(np.float32(1))), simd.splat(_HALF))
    negative = _equal(simd.times(pairs, np.float32(2)), symbols)
    return simd.add(pairs, simd.splat(np.float32(-1))), simd.signed(negative, scale)


@inline
def _magnitude(sizes: Any, damping: float) -> Any:
    """Return the lanes that are kept, and the bits of their magnitude."""
    mean, kept = np.float32(0), np.uint64(0)
    present = simd.positive(sizes)  # Or a NaN would keep the lanes past the end, too.
    for _ in range(3):
        kept = present & _not_within(sizes, simd.splat(mean * np.float32(0.5)))
        mean = simd.total(simd.only(kept, sizes)) / np.float32(max(simd.count_bits(kept), 1))
    bits = np.int64(np.float32(mean * np.float32(damping)).view(np.uint32)) & 0x7FFFFFFF
    bits = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16
    return kept, bits if bits < 0x7F80 else NAN_BITS >> 16


@kernel
def _extract(
    table: np.ndarray,
    code: tuple[int, int, int],
    addresses: np.ndarray,
    slots: int,
    rows: int,
    damping: float,
    halves: int,
    first: int,
    last: int,
) -> None:
    group, digits, words = code
    places, sent = np.empty(LANES, np.uint32), np.empty(LANES, np.float32)
    spread = np.zeros(2 * LANES, np.float32)
    zeros, ones = simd.splat(np.float32(0)), simd.splat(np.float32(1))
    nan = integers.splat(np.int32(NAN_BITS))
    for segment in table:
        residual, second = addresses[0, segment[PART]], addresses[1, segment[PART]]
        correction = simd.read_float(slots + 8 * segment[SLOT])
        eps, width = simd.splat(simd.read_float(slots + 8 * segment[SLOT] + 4)), segment[WIDTH]
        fixed = simd.add(_root(simd.splat(correction)), eps)
        for block in _blocks_of(segment, group, first, last):
            start = segment[SKIP] + block * LANES * group
            stop = min(start + LANES * group, segment[SKIP] + segment[LENGTH])
            row, within = divmod(segment[PHASE] + start, width)
            pair, left = rows + 8 * (segment[ROW] + row), width - within
            sizes, symbols, units = zeros, zeros, ones
            for at in range(start, stop, LANES):
                count = min(stop - at, LANES)
                x, unit, square = tagged.stream(residual, at, count), fixed, ones
                if second:
                    square = tagged.stream(second, at, count)
                square = simd.times(square, correction)
                if rows:
                    square, pair, left = _by_row(square, pair, left, width, count)
                if second or rows:
                    unit = simd.add(_root(square), eps)
                if second:
                    unit = _higher(simd.times(simd.magnitude(x), np.float32(1 / MOST_UNITS)), unit)
                value = ratio(x, unit)
                if count < LANES:
                    value = simd.only(~_from_lane(count), value)
                size = integers.minimum(simd.magnitude(value), nan)  # So that all NaNs tie.
                line = (at - start) // LANES
                symbols = integers.if_above(size, sizes, _symbols(value, line), symbols)
                units = integers.if_above(size, sizes, unit, units)
                sizes = integers.maximum(size, sizes)
            kept, bits = _magnitude(sizes, damping)
            simd.store(spread.ctypes.data, simd.only(kept, symbols), LANES)
            lines, values = _read_symbols(symbols, np.uint32(bits << 16).view(np.float32))
            _store_places(places.ctypes.data, lines)
            simd.store(sent.ctypes.data, product(values, units), LANES)
            while bits and kept:
                lane = np.uint64(simd.lowest_bit(kept))
                tagged.subtract(residual, start + places[lane], sent[lane])
                kept &= kept - np.uint64(1)
            numbers, out = zeros, simd.uint16s(halves + 2 * (segment[AT] + block * (words + 1)))
            for digit in range(digits - 1, -1, -1):
                own = simd.load(spread.ctypes.data + 4 * digit * words, LANES)
                numbers = simd.add(simd.times(numbers, np.float32(2 * group + 1)), own)
            simd.store(spread.ctypes.data, numbers, LANES)
            out[0] = bits
            for word in range(words):
                out[1 + word] = np.int32(spread[word])


@kernel
def _add(
    table: np.ndarray,
    code: tuple[int, int, int],
    addresses: np.ndarray,
    factors: int,
    senders: np.ndarray,
    first: int,
    last: int,
) -> None:
    group, _, words = code
    # For each sender and column: the line of its pick, which is -1 for none, and its value.
    picked = np.empty(len(senders) * 2 * LANES + simd.RUN, np.float32)
    picked = picked[to_line(picked.ctypes.data) :]
    inverses = ((2.0 * group + 1) ** -(np.arange(LANES) // words)).astype(np.float32)
    base, zeros = np.float32(2 * group + 1), simd.splat(np.float32(0))
    for segment in table:
        out = addresses[segment[PART]]
        keep = simd.read_float(factors + 8 * segment[SLOT])
        rate = simd.read_float(factors + 8 * segment[SLOT] + 4)
        for block in _blocks_of(segment, group, first, last):
            for sender in range(len(senders)):
                own = senders.ctypes.data + 2 * (sender * senders.shape[1] + segment[AT])
                own += 2 * block * (words + 1)
                scale = np.uint32(np.int64(simd.uint16s(own)[0]) << 16).view(np.float32)
                numbers = zeros
                for lane in range(0, LANES, words):
                    numbers = _blend(_from_lane(lane), _halves(own + 2 - 2 * lane), numbers)
                higher = _whole(numbers, simd.load(inverses.ctypes.data, LANES))
                symbols = simd.add(higher, simd.times(_whole(higher, simd.splat(1 / base)), -base))
                lines, values = _read_symbols(symbols, scale)
                at = picked.ctypes.data + 8 * LANES * sender
                simd.store(at, lines, LANES)
                simd.store(at + 4 * LANES, values, LANES)
            start = segment[SKIP] + block * LANES * group
            stop = min(start + LANES * group, segment[SKIP] + segment[LENGTH])
            for entry in range(start, stop, LANES):
                line, total = simd.splat(np.float32((entry - start) // LANES)), zeros
                for sender in range(len(senders)):
                    at = picked.ctypes.data + 8 * LANES * sender
                    values = simd.load(at + 4 * LANES, LANES)
                    total = simd.add(total, _if_equal(simd.load(at, LANES), line, values))
                old = simd.times(tagged.stream(out, entry, stop - entry), keep)
                tagged.store(out, entry, simd.add(old, simd.times(total, rate)), stop - entry)


@kernel
def _shortfalls(messages: np.ndarray, heads: np.ndarray, words: int) -> np.ndarray:
    """Return by how much each shard's sum, with its check, falls short of what it should be."""
    halves = messages.view(np.uint16)
    found = np.empty((len(halves) // heads[-1], len(heads) - 1), np.uint32)
    for sender in range(len(found)):
        for shard in range(len(heads) - 1):
            own = halves[sender * heads[-1] :][heads[shard] : heads[shard + 1]]
            total = np.int64(own[1]) * 0xFFFF  # That is the check's high half.
            for at in range(len(own)):  # Unlike a loop over the array, it is vectorized.
                total += own[at]
            found[sender, shard] = (len(own) - 2) // (words + 1) * CHECK_TOTAL - total
    return found.ravel()
