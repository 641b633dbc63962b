"""An entropy coder for bytes: range ANS, with frequencies that are fitted to each message.

Four states take turns, so that their chains of loads overlap. Each codes two symbols in a turn, and
then trades at most one 32-bit word with the stream. A message is:

- the length of a bitmap, and the bitmap, of the symbols that occur;
- each one's frequency less one, as uint16. The frequencies add up to `TOTAL`;
- the words, and then the four states.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numpy import int64, uint64

from slimgrad.errors import MessageError
from slimgrad.kernels.cpu import simd
from slimgrad.kernels.cpu.codegen import I64, Builder, Value, operation
from slimgrad.kernels.cpu.compiling import inline, kernel

ROUND = 8  # Symbols in one turn of all states. A message holds whole rounds.
_BITS = 16
TOTAL = 1 << _BITS
_FIRST = uint64(1 << 32)  # The least state. Encoding starts there, so decoding must end there.
_STATES = 32  # Bytes.
_WORD, _PRECISION = uint64(32), uint64(_BITS)


def encode(symbols: np.ndarray) -> list[np.ndarray]:
    """Return the pieces of a message for contiguous uint8 symbols."""
    if len(symbols) % ROUND:
        raise ValueError(f"{len(symbols)} symbols are not whole rounds of {ROUND}")
    if not len(symbols):
        return []
    frequencies = _fit(_count(symbols))
    present = np.flatnonzero(frequencies)
    bitmap = np.packbits(frequencies[: present[-1] + 1] > 0)
    stream = np.empty(2 * len(symbols) + _STATES + 8, np.uint8)
    start = _encode(symbols, frequencies, stream, np.empty((256, 4), uint64))
    table = (frequencies[present] - 1).astype(np.uint16).view(np.uint8)
    return [np.array([len(bitmap)], np.uint8), bitmap, table, stream[start:]]


def decode(message: np.ndarray, count: int) -> np.ndarray:
    """Return `count` symbols from contiguous bytes, or raise MessageError."""
    symbols = np.empty(count, np.uint8)
    if not count and not len(message):
        return symbols
    if len(message) > _STATES and message[0] <= 32 and not count % ROUND:
        table = 1 + int(message[0])
        present = np.flatnonzero(np.unpackbits(message[1:table]))
        stream, frequencies = table + 2 * len(present), np.zeros(256, int64)
        if stream + _STATES <= len(message):
            frequencies[present] = message[table:stream].view(np.uint16).astype(int64) + 1
        memory = np.empty(512 + TOTAL // 8, int64)
        if frequencies.sum() == TOTAL and _decode(message[stream:], frequencies, symbols, memory):
            return symbols
    raise MessageError(f"a message of {len(message)} bytes is not a code for {count} symbols")


def _fit(counts: np.ndarray) -> np.ndarray:
    """Give each symbol that occurs at least 1, and the others shares of what that leaves."""
    rare = (counts > 0) & (counts * TOTAL < 2 * counts.sum())
    shares = np.where(rare, 0, counts).cumsum()
    return np.diff(shares * (TOTAL - rare.sum()) // shares[-1], prepend=0) + rare


@kernel
def _count(symbols: np.ndarray) -> np.ndarray:
    # In one table, each count of a frequent symbol would wait for the one before.
    counts, total = np.zeros((ROUND, 256 + 16), np.uint32), np.zeros(256, int64)
    for at in range(0, len(symbols), ROUND):
        word = simd.read_word(int64(symbols.ctypes.data) + at)
        for i in range(ROUND):
            counts[i, word >> uint64(8 * i) & uint64(255)] += np.uint32(1)
    for i in range(ROUND):
        for symbol in range(256):
            total[symbol] += counts[i, symbol]
    return total


@operation(types.uint64, types.uint64, types.uint64)
def _high_product(builder: Builder, a: Value, b: Value) -> Value:
    wide = ir.IntType(128)
    product = builder.mul(builder.zext(a, wide), builder.zext(b, wide))
    return builder.trunc(builder.lshr(product, wide(64)), I64)


@operation(types.uint64, *[types.uint64] * 4)
def _if_below(builder: Builder, a: Value, b: Value, then: Value, otherwise: Value) -> Value:
    """Choose with no branch to mispredict."""
    chosen = builder.select(builder.icmp_unsigned("<", a, b), then, otherwise)
    chosen.set_metadata("unpredictable", builder.module.add_metadata([]))
    return chosen


@inline
def _push(state: uint64, row: int) -> uint64:
    """`row` is the address of a symbol's frequency, its start and its reciprocal."""
    frequency = simd.read_word(row)
    quotient = _high_product(state, simd.read_word(row + 16))  # It may be one too small.
    quotient += uint64(state - quotient * frequency >= frequency)
    return state + simd.read_word(row + 8) + quotient * (uint64(TOTAL) - frequency)


@inline
def _push_two(state: uint64, at: uint64, symbols: int, table: int) -> tuple[uint64, uint64]:
    first = table + 32 * int64(simd.uint8s(symbols)[0])
    second = table + 32 * int64(simd.uint8s(symbols)[1])
    high, limit = state >> _WORD, simd.read_word(first) * simd.read_word(second)
    simd.write_index(at - uint64(4), state)  # If it is not due, the next word replaces it.
    state, at = _if_below(high, limit, state, high), _if_below(high, limit, at, at - uint64(4))
    return _push(_push(state, second), first), at


@kernel
def _encode(
    symbols: np.ndarray, frequencies: np.ndarray, stream: np.ndarray, rows: np.ndarray
) -> int64:
    """Fill the stream from its end, and return where it starts."""
    start = 0
    for symbol in range(256):
        rows[symbol, 0], rows[symbol, 1] = frequencies[symbol], start
        rows[symbol, 2] = ~uint64(0) // uint64(max(frequencies[symbol], 1))
        start += frequencies[symbol]
    table, end = int64(rows.ctypes.data), int64(stream.ctypes.data) + len(stream) - _STATES
    a = b = c = d = _FIRST
    at, source = uint64(end), int64(symbols.ctypes.data)
    for place in range(source + len(symbols) - ROUND, source - 1, -ROUND):
        d, at = _push_two(d, at, place + 6, table)
        c, at = _push_two(c, at, place + 4, table)
        b, at = _push_two(b, at, place + 2, table)
        a, at = _push_two(a, at, place, table)
    for i, state in enumerate((a, b, c, d)):
        simd.write_word(end + 8 * i, state)
    return int64(at) - int64(stream.ctypes.data)


@inline
def _pop_two(state: uint64, at: uint64, out: int, table: int) -> Any:
    """`table` is the address of the frequencies, of the starts, and of each slot's symbol."""
    for i in range(2):
        slot = state & uint64(TOTAL - 1)
        simd.uint8s(out)[i] = symbol = simd.uint8s(table + 4096)[slot]
        row = table + 8 * int64(symbol)
        state = simd.read_word(row) * (state >> _PRECISION) + (slot - simd.read_word(row + 2048))
    longer = state << _WORD | uint64(np.uint32(simd.read_index(at)))
    return _if_below(state, _FIRST, longer, state), _if_below(state, _FIRST, at + uint64(4), at)


@kernel
def _decode(
    stream: np.ndarray, frequencies: np.ndarray, symbols: np.ndarray, memory: np.ndarray
) -> bool:
    """Say whether the stream was a code for so many symbols."""
    table, start = int64(memory.ctypes.data), 0
    for symbol in range(256):
        memory[symbol], memory[256 + symbol] = frequencies[symbol], start
        for slot in range(start, start + frequencies[symbol]):
            simd.uint8s(table + 4096)[slot] = symbol
        start += frequencies[symbol]
    at, out = uint64(stream.ctypes.data), int64(symbols.ctypes.data)
    end = int64(at) + len(stream) - _STATES
    a, b = simd.read_word(end), simd.read_word(end + 8)
    c, d = simd.read_word(end + 16), simd.read_word(end + 24)
    for place in range(out, out + len(symbols), ROUND):
        if int64(at) > end:  # A round reads 16 bytes at most, so it stays within the states.
            return False
        a, at = _pop_two(a, at, place, table)
        b, at = _pop_two(b, at, place + 2, table)
        c, at = _pop_two(c, at, place + 4, table)
        d, at = _pop_two(d, at, place + 6, table)
    return int64(at) == end and a == b == c == d == _FIRST
