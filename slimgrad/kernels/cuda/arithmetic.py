"""Storing a Sum, taking its signs, and reading single entries.

A table with a row for each part, and one for the totals, describes Vectors to the device.
"""

from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl

from slimgrad.kernels.cuda import launch
from slimgrad.kernels.cuda.launch import as_word, kernel
from slimgrad.kernels.operands import (
    WORD,
    Exchange,
    Operand,
    Signs,
    Sparse,
    SparseRows,
    Vector,
    ceil_div,
    check_terms,
    check_vector,
    shape_of,
)

_TILE, _BLOCKS = 1024, 16  # Entries, and blocks of signs, for one program.

# The columns: where the part starts among entries, tiles, words and blocks; the address to write
# to; then the address and the weight of each of three Vectors.
_OFFSET, _FIRST_TILE, _FIRST_WORD, _FIRST_BLOCK, _OUT, _TERMS = map(tl.constexpr, range(6))
_COLUMNS = tl.constexpr(11)


def assign(out: Vector, source: Operand) -> None:
    check_terms(source, Sparse, SparseRows, Signs)
    vectors = [(weight, term) for weight, term in source.terms if isinstance(term, Vector)]
    packed = [(weight, term) for weight, term in source.terms if isinstance(term, Signs)]
    block = packed[0][1].block if packed else WORD
    rows = _rows(out, block)
    for column, (weight, vector) in enumerate(vectors):
        if vector.sizes != out.sizes:
            raise ValueError(f"cannot add Vectors with parts {vector.sizes} and {out.sizes}")
        rows[:-1, 5 + 2 * column], rows[:-1, 6 + 2 * column] = vector.addresses, _bits(weight)
    if any((t.block, len(t.words), len(t.scales)) != (block, *rows[-1, 2:4]) for _, t in packed):
        raise ValueError("Signs must fit the Vector")
    table = _upload(rows, out)
    # In `x = x + sparse`, only the listed entries need a visit.
    if packed or len(vectors) != 1 or vectors[0][1] is not out or np.any(vectors[0][0] != 1):
        coded = [[t.words.data_ptr(), t.scales.data_ptr(), _bits(w)] for w, t in packed]
        places = launch.upload(np.array(coded, np.int64), out.device) if coded else table[0]
        kinds = len(vectors), isinstance(source, Exchange), _TILE
        launch.run(_combine, int(rows[-1, 1]), *table, places, len(packed), block, *kinds)
    for weight, term in source.terms:
        if isinstance(term, Sparse):
            _visit(table, term.indices, term.values, float(weight), writing=True)
        elif isinstance(term, SparseRows) and len(term.indices) == 1:
            _visit(table, term.indices[0], term.values[0], float(weight), writing=True)
        elif isinstance(term, SparseRows) and term.indices.numel():
            _add_rows(table, out.size, term, float(weight))


def flattened(source: Operand) -> torch.Tensor:
    """Evaluate a Sum of Vectors into one new tensor."""
    check_terms(source)
    shape = shape_of(source)
    flat = shape.parts[0].new_empty(shape.size)
    assign(Vector(flat.split(shape.sizes)), source)
    return flat


def gather(vector: Vector, indices: torch.Tensor) -> torch.Tensor:
    values = vector.parts[0].new_zeros(len(indices))
    _visit(_upload(_rows(vector, WORD), vector), indices, values, 1.0, writing=False)
    return values


def peak(vector: Vector) -> torch.Tensor:
    check_vector(vector)
    rows, key = _rows(vector, WORD), vector.parts[0].new_zeros((), dtype=torch.int32)
    launch.run(_peak, int(rows[-1, 1]), *_upload(rows, vector), key, _TILE)
    return key.view(torch.float32)


def signs(source: Operand, block: int) -> Signs:
    flat, shape = flattened(source), shape_of(source)
    rows = _rows(shape, block)
    word_count, block_count = rows[-1, 2:4].tolist()
    words, scales = flat.new_empty(word_count, dtype=torch.int64), flat.new_empty(block_count)
    arguments = *_upload(rows, shape), flat, words, scales, block, _BLOCKS
    launch.run(_signs, ceil_div(block_count, _BLOCKS), *arguments)
    return Signs(words, scales, block)


def _rows(vector: Vector, block: int) -> np.ndarray:
    sizes = np.array([0, *vector.sizes])
    rows = np.zeros((len(sizes), _COLUMNS.value), np.int64)
    for column, unit in enumerate((1, _TILE, WORD, block)):
        rows[:, column] = (-(-sizes // unit)).cumsum()
    rows[:-1, 4] = vector.addresses
    return rows


def _upload(rows: np.ndarray, vector: Vector) -> tuple[torch.Tensor, int, int]:
    """Return the table, its number of parts, and the depth of a search in it."""
    parts = len(vector.parts)
    return launch.upload(rows, vector.device), parts, (parts - 1).bit_length()


def _bits(weight: Any) -> np.ndarray:
    return np.asarray(weight, np.float32).view(np.int32)


def _visit(
    table: Any, indices: torch.Tensor, values: torch.Tensor, weight: float, writing: bool
) -> None:
    count = min(len(indices), len(values))
    arguments = indices.contiguous(), values.contiguous(), count, weight, writing, _TILE // 4
    launch.run(_scatter, ceil_div(count, _TILE // 4), *table, *arguments)


def _add_rows(table: Any, size: int, term: SparseRows, weight: float) -> None:
    indices, values, tile = term.indices.contiguous(), term.values.contiguous(), _TILE // 2
    height, tiles = len(indices), ceil_div(size, tile)
    edges = torch.arange(tiles + 1, device=indices.device).mul_(tile).clamp_(max=size).int()
    firsts = torch.searchsorted(indices, edges.repeat(height, 1))
    arguments = indices, values, height, indices.shape[1], firsts, weight, tile
    launch.run(_scatter_rows, tiles, *table, *arguments)


@triton.jit
def _find(
    table: tl.tensor, parts: tl.tensor, depth: tl.tensor, column: tl.constexpr, value: tl.tensor
) -> tl.tensor:
    """Return the row of the last part that starts at or before the value."""
    part = value * 0
    for level in range(depth):
        guess = tl.minimum(part + (1 << (depth - 1 - level)), parts - 1)
        part = tl.where(tl.load(table + guess * _COLUMNS + column) <= value, guess, part)
    return table + part * _COLUMNS


@triton.jit
def _floats(cell: tl.tensor) -> tl.tensor:
    return tl.load(cell).to(tl.pointer_type(tl.float32))


@triton.jit
def _weight(cell: tl.tensor) -> tl.tensor:
    return tl.load(cell).to(tl.int32).to(tl.float32, bitcast=True)


@kernel
def _combine(
    table: tl.tensor,
    parts: tl.int32,
    depth: tl.int32,
    coded: tl.tensor,
    terms: tl.int32,
    block: tl.int32,
    VECTORS: tl.constexpr,
    EXCHANGE: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    row = _find(table, parts, depth, _FIRST_TILE, tl.program_id(0))
    at = (tl.program_id(0) - tl.load(row + _FIRST_TILE)) * TILE + tl.arange(0, TILE)
    inside = at < tl.load(row + _COLUMNS + _OFFSET) - tl.load(row + _OFFSET)
    total = tl.zeros([TILE], tl.float32)
    if VECTORS > 0:
        total = tl.load(_floats(row + _TERMS) + at, inside) * _weight(row + _TERMS + 1)
    if VECTORS > 1:
        state = tl.load(_floats(row + _TERMS + 2) + at, inside)
        total += state * _weight(row + _TERMS + 3)
        if EXCHANGE:
            tl.store(_floats(row + _TERMS) + at, state, inside)
            tl.store(_floats(row + _TERMS + 2) + at, total, inside)
    if VECTORS > 2:
        total += tl.load(_floats(row + _TERMS + 4) + at, inside) * _weight(row + _TERMS + 5)
    for term in range(terms):
        words = tl.load(coded + 3 * term).to(tl.pointer_type(tl.int64))
        word = tl.load(words + tl.load(row + _FIRST_WORD) + at // 64, inside)
        scales = _floats(coded + 3 * term + 1) + tl.load(row + _FIRST_BLOCK)
        scale = tl.load(scales + at // block, inside) * _weight(coded + 3 * term + 2)
        total += scale * (1 - 2 * ((word >> (at % 64)) & 1)).to(tl.float32)
    tl.store(_floats(row + _OUT) + at, total, inside)


@kernel
def _scatter(
    table: tl.tensor,
    parts: tl.int32,
    depth: tl.int32,
    indices: tl.tensor,
    values: tl.tensor,
    count: tl.int32,
    weight: tl.float32,
    WRITING: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Indices do not repeat within a term, and terms go one by one, so nothing is atomic."""
    at = tl.program_id(0) * TILE + tl.arange(0, TILE)
    index = tl.load(indices + at, at < count, other=-1)
    inside = (index >= 0) & (index < tl.load(table + parts * _COLUMNS + _OFFSET))
    row = _find(table, parts, depth, _OFFSET, index)
    entry = _floats(row + _OUT) + (index - tl.load(row + _OFFSET))
    if WRITING:
        tl.store(entry, tl.load(entry, inside) + tl.load(values + at, inside) * weight, inside)
    else:
        tl.store(values + at, tl.load(entry, inside), inside)


@kernel
def _scatter_rows(
    table: tl.tensor,
    parts: tl.int32,
    depth: tl.int32,
    indices: tl.tensor,
    values: tl.tensor,
    height: tl.int32,
    count: tl.int32,
    firsts: tl.tensor,
    weight: tl.float32,
    TILE: tl.constexpr,
) -> None:
    """A program owns a tile of the Vector, and adds the rows to it in order."""
    size = tl.load(table + parts * _COLUMNS + _OFFSET)
    firsts += tl.program_id(0)
    for _ in range(height):
        at = tl.load(firsts) + tl.arange(0, TILE)
        index = tl.load(indices + at, at < tl.load(firsts + 1), other=-1)
        inside = (index >= 0) & (index < size)
        row = _find(table, parts, depth, _OFFSET, index)
        entry = _floats(row + _OUT) + (index - tl.load(row + _OFFSET))
        tl.store(entry, tl.load(entry, inside) + tl.load(values + at, inside) * weight, inside)
        tl.debug_barrier()  # Another thread may meet the same entry in the next row.
        firsts += tl.num_programs(0) + 1
        indices += count
        values += count


@kernel
def _peak(
    table: tl.tensor, parts: tl.int32, depth: tl.int32, key: tl.tensor, TILE: tl.constexpr
) -> None:
    row = _find(table, parts, depth, _FIRST_TILE, tl.program_id(0))
    at = (tl.program_id(0) - tl.load(row + _FIRST_TILE)) * TILE + tl.arange(0, TILE)
    inside = at < tl.load(row + _COLUMNS + _OFFSET) - tl.load(row + _OFFSET)
    bits = tl.load(_floats(row + _OUT) + at, inside, other=0.0).to(tl.int32, bitcast=True)
    tl.atomic_max(key, tl.max(bits & 0x7FFFFFFF), sem="relaxed")


@kernel
def _signs(
    table: tl.tensor,
    parts: tl.int32,
    depth: tl.int32,
    flat: tl.tensor,
    words: tl.tensor,
    scales: tl.tensor,
    block: tl.int32,
    BLOCKS: tl.constexpr,
) -> None:
    number = tl.program_id(0) * BLOCKS + tl.arange(0, BLOCKS)
    row = _find(table, parts, depth, _FIRST_BLOCK, number)
    within = (number - tl.load(row + _FIRST_BLOCK)) * block
    start = tl.load(row + _OFFSET) + within
    length = tl.minimum(tl.load(row + _COLUMNS + _OFFSET) - start, block)
    word = tl.load(row + _FIRST_WORD) + within // 64
    sums = tl.zeros([BLOCKS, 64], tl.float32)
    for line in range(block // 64):
        at = line * 64 + tl.arange(0, 64)[None, :]
        x = tl.load(flat + start[:, None] + at, at < length[:, None], other=0.0)
        sums += tl.abs(x)
        tl.store(words + word + line, as_word(x.to(tl.int32, bitcast=True) < 0), line * 64 < length)
    for level in tl.static_range(6):  # By halves, as the reference adds.
        sums = tl.sum(tl.reshape(sums, [BLOCKS, 2, 32 >> level]), axis=1)
    mean = tl.div_rn(tl.reshape(sums, [BLOCKS]), tl.maximum(length, 1).to(tl.float32))
    tl.store(scales + number, mean, length > 0)
