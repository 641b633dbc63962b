"""Storing a Sum, taking its signs, and reading single entries."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from slimgrad.kernels.cpu import simd, sweeps
from slimgrad.kernels.cpu.compiling import inline, kernel
from slimgrad.kernels.cpu.launch import Table, row, spread, stream, tabulate
from slimgrad.kernels.cpu.sifting import part_at
from slimgrad.kernels.operands import (
    Exchange,
    Operand,
    Signs,
    Sparse,
    SparseRows,
    Vector,
    check_terms,
    shape_of,
)

LANES = simd.LANES
_TILE = 4096  # Entries. Sparse terms are added to a tile while it is in the first-level cache.
_CHUNK = 16 * _TILE  # Entries of a few Vectors that fit the second-level cache.
_LOOKAHEAD = 48  # Scattered entries whose cache misses overlap.

# For each coded term: the addresses of its two arrays and the second's length; and its weight.
Coded = tuple[np.ndarray, np.ndarray]
# The Vectors of a Sum, the addresses that it goes to, its sparse terms, and if all entries change.
Write = tuple[Table, np.ndarray, Coded, bool]


def signs(source: Operand, block: int) -> Signs:
    check_terms(source)
    shape = shape_of(source)
    table = tabulate(source, shape)
    firsts = _firsts(shape, block)
    words, scales = np.empty(firsts[0][-1], np.int64), np.empty(firsts[1][-1], np.float32)
    spread(
        lambda start, stop: _signs(table, start, stop, block, firsts, words, scales), shape, block
    )
    return Signs(torch.from_numpy(words), torch.from_numpy(scales), block)


def assign(out: Vector, source: Operand) -> None:
    check_terms(source, Sparse, SparseRows, Signs)
    table = tabulate(source, out)
    if isinstance(source, Exchange) and source.afterwards is out:
        spread(lambda start, stop: sweeps.exchange(table, start, stop), out)
        return
    packed = [(w, t) for w, t in source.terms if isinstance(t, Signs)]
    if not packed:
        write = _write(out, source, table)
        spread(lambda start, stop: _assign_sparse(write, start, stop), out)
        return
    target, block = np.array(out.addresses), packed[0][1].block
    sparse = any(isinstance(t, Sparse | SparseRows) for _, t in source.terms)
    firsts = _firsts(out, block)
    fitting = block, firsts[0][-1], firsts[1][-1]
    if sparse or any((t.block, len(t.words), len(t.scales)) != fitting for _, t in packed):
        raise ValueError("Signs must fit the Vector, and cannot be mixed with Sparse terms")
    coded = _describe([(w, t.words, t.scales) for w, t in packed], torch.int64)
    spread(
        lambda start, stop: _assign_signs(table, start, stop, target, coded, block, firsts),
        out,
        block,
    )


def assign_in_turn(pairs: Sequence[tuple[Vector, Operand]]) -> None:
    """Make all assignments to one chunk before the next. They have one shape, and no Signs."""
    for _, source in pairs:
        check_terms(source, Sparse, SparseRows)
    writes = tuple(_write(out, source, tabulate(source, out)) for out, source in pairs)
    spread(lambda start, stop: _assign_chunks(writes, start, stop), pairs[0][0])


def gather(vector: Vector, indices: torch.Tensor) -> torch.Tensor:
    offsets, addresses = np.array(vector.offsets), np.array(vector.addresses)
    return torch.from_numpy(_gather(offsets, addresses, indices.numpy()))


def _firsts(shape: Vector, block: int) -> tuple[np.ndarray, np.ndarray]:
    """Return each part's first word and first block, and then the totals."""
    sizes = np.array([0, *shape.sizes])
    return (-(-sizes // LANES)).cumsum(), (-(-sizes // block)).cumsum()


def _write(out: Vector, source: Operand, table: Table) -> Write:
    sparse = [
        (w, t.indices, t.values) for w, t in source.terms if isinstance(t, Sparse | SparseRows)
    ]
    coded = _describe(sparse, torch.int32)
    rows = [len(indices) if indices.dim() == 2 else 1 for _, indices, _ in sparse]
    if any(count != 1 for count in rows):
        coded = _by_rows(coded, np.array(rows))
    # In `x = x + sparse`, only the listed entries need a visit.
    dense = not (table[3] == 1 and source.terms[0][1] is out and (table[2][:, 0] == 1).all())
    return table, np.array(out.addresses), coded, dense


def _describe(terms: list[tuple[Any, torch.Tensor, torch.Tensor]], dtype: torch.dtype) -> Coded:
    for _, codes, numbers in terms:
        typed = codes.dtype is dtype and numbers.dtype is torch.float32
        if not (typed and codes.is_contiguous() and numbers.is_contiguous()):
            raise TypeError(f"a coded term needs contiguous {dtype} and fp32 tensors")
    places = [(a.data_ptr(), b.data_ptr(), min(a.numel(), b.numel())) for _, a, b in terms]
    weights = [weight for weight, _, _ in terms]
    return np.array(places, np.int64).reshape(-1, 3), np.array(weights, np.float32)


@kernel
def _by_rows(coded: Coded, rows: np.ndarray) -> Coded:
    """Make a term of each row."""
    places, weights = np.empty((rows.sum(), 3), np.int64), np.empty(rows.sum(), np.float32)
    at = 0
    for term in range(len(rows)):
        for i in range(rows[term]):
            places[at, 2] = count = coded[0][term, 2] // rows[term]
            places[at, 0] = coded[0][term, 0] + 4 * i * count
            places[at, 1] = coded[0][term, 1] + 4 * i * count
            weights[at] = coded[1][term]
            at += 1
    return places, weights


@kernel
def _gather(offsets: np.ndarray, addresses: np.ndarray, indices: np.ndarray) -> np.ndarray:
    values = np.zeros(len(indices), np.float32)
    i = 0
    for part in range(len(addresses)):
        while i < len(indices) and offsets[part] <= indices[i] < offsets[part + 1]:
            values[i] = simd.read_float(addresses[part] + 4 * (indices[i] - offsets[part]))
            i += 1
    return values


@inline
def _first_from(indices: int, count: int, position: int) -> int:
    low, high = 0, count
    while low < high:
        middle = (low + high) // 2
        if simd.read_index(indices + 4 * middle) < position:
            low = middle + 1
        else:
            high = middle
    return low


@kernel
def _assign_chunks(writes: tuple[Write, ...], start: int, stop: int) -> None:
    for first in range(start, stop, _CHUNK):
        for write in writes:
            _assign_sparse(write, first, min(first + _CHUNK, stop))


@kernel
def _assign_sparse(write: Write, start: int, stop: int) -> None:
    table, target, (places, weights), dense = write
    offsets = table[0]
    stride = _TILE if dense else offsets[-1] + 1
    cursors = np.empty(len(weights), np.int64)
    for term in range(len(weights)):
        cursors[term] = _first_from(places[term, 0], places[term, 2], start)
    for part in range(part_at(offsets, start), part_at(offsets, stop - 1) + 1):
        terms, out = row(table, part), target[part] - 4 * offsets[part]
        end = min(stop, offsets[part + 1])
        for tile in range(max(start, offsets[part]), end, stride):
            length = min(stride, end - tile)
            for position in range(tile, tile + length if dense else tile, LANES):
                lanes = stream(terms, position, end - position)
                simd.prefetch(out + 4 * (position + _TILE))
                simd.store(out + 4 * position, lanes, end - position)
            for term in range(len(weights)):
                indices, values, count = places[term, 0], places[term, 1], places[term, 2]
                cursor, weight = cursors[term], weights[term]
                while cursor < count:
                    index = np.int64(simd.read_index(indices + 4 * cursor))
                    # Unsigned, so that no index, however wrong, leaves the tile.
                    if np.uint64(index - tile) >= np.uint64(length):
                        break
                    if not dense:
                        soon = simd.read_index(indices + 4 * min(cursor + _LOOKAHEAD, count - 1))
                        simd.prefetch_line(out + 4 * soon)
                    value = simd.read_float(values + 4 * cursor) * weight
                    simd.write_float(out + 4 * index, simd.read_float(out + 4 * index) + value)
                    cursor += 1
                cursors[term] = cursor


@kernel
def _assign_signs(
    table: Table, start: int, stop: int, target: np.ndarray, coded: Coded, block: int, firsts: Any
) -> None:
    offsets = table[0]
    places, weights = coded
    scales = np.empty(len(weights), np.float32)
    for part in range(len(target)):
        terms, out = row(table, part), target[part] - 4 * offsets[part]
        begin, end = max(start, offsets[part]), min(stop, offsets[part + 1])
        word = firsts[0][part] + (begin - offsets[part]) // LANES
        number = firsts[1][part] + (begin - offsets[part]) // block
        for first in range(begin, end, block):
            for term in range(len(weights)):
                scales[term] = simd.read_float(places[term, 1] + 4 * number) * weights[term]
            number += 1
            for position in range(first, min(first + block, end), LANES):
                lanes = stream(terms, position, end - position)
                for term in range(len(weights)):
                    bits = simd.read_word(places[term, 0] + 8 * word)
                    lanes = simd.add(lanes, simd.signed(bits, scales[term]))
                simd.prefetch(out + 4 * (position + _TILE))
                simd.store(out + 4 * position, lanes, end - position)
                word += 1


@kernel
def _signs(
    table: Table,
    start: int,
    stop: int,
    block: int,
    firsts: Any,
    words: np.ndarray,
    scales: np.ndarray,
) -> None:
    offsets = table[0]
    for part in range(len(offsets) - 1):
        terms = row(table, part)
        begin, end = max(start, offsets[part]), min(stop, offsets[part + 1])
        word = firsts[0][part] + (begin - offsets[part]) // LANES
        number = firsts[1][part] + (begin - offsets[part]) // block
        for first in range(begin, end, block):
            last = min(first + block, end)
            sums = simd.splat(np.float32(0))
            for position in range(first, last, LANES):
                lanes = stream(terms, position, end - position)
                sums = simd.add(sums, simd.magnitude(lanes))
                bits = simd.sign_bits(lanes)
                if end - position < LANES:
                    bits &= (np.uint64(1) << np.uint64(end - position)) - np.uint64(1)
                words[np.uint64(word)] = bits
                word += 1
            scales[number] = simd.total(sums) / np.float32(last - first)
            number += 1
