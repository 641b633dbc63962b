"""Storing a Sum, and reading a Vector's single entries."""

import numpy as np
import torch
import triton
import triton.language as tl

from slimgrad.kernels.cuda import launch, receiving, segments, wire
from slimgrad.kernels.cuda.blocks import as_messages
from slimgrad.kernels.cuda.launch import as_flags, kernel
from slimgrad.kernels.cuda.segments import (
    COLUMNS,
    FIRST_BLOCK,
    FIRST_WORD,
    OFFSET,
    OUT,
    SHARD,
    Table,
    entries,
    evaluate,
    floats,
    is_wide,
    locate,
    within,
)
from slimgrad.kernels.operands import (
    WORD,
    Operand,
    Signs,
    Sparse,
    Vector,
    ceil_div,
    check_terms,
)
from slimgrad.kernels.reports import DAMAGED
from slimgrad.kernels.shards import Messages, SignShards, check_messages

_LINES, _DAMAGED = tl.constexpr(32), tl.constexpr(DAMAGED)  # A line is 64 entries.
_TILE, _SCATTERED = _LINES.value * WORD, 256  # Entries for one program.


def assign(out: Vector, source: Operand) -> None:
    """One launch adds the Vectors, and the first term if it is signs. Other terms take one each."""
    check_terms(source, Sparse, Signs, Messages)
    check_messages(out, source)
    vectors = [(weight, term) for weight, term in source.terms if isinstance(term, Vector)]
    coded = [
        (float(weight), as_messages(term, out) if isinstance(term, Signs) else term)
        for weight, term in source.terms
        if not isinstance(term, Vector)
    ]
    if coded and _are_signs(coded[0][1]):
        _combine_into(out, source, *coded.pop(0))
    # In `x = x + sparse`, only the listed entries need a visit.
    elif len(vectors) != 1 or vectors[0][1] is not out or np.any(vectors[0][0] != 1):
        _combine_into(out, source, 0.0, None)
    for weight, term in coded:
        if _are_signs(term):
            _combine_into(out, out, weight, term)
        elif isinstance(term, Messages):
            receiving.add(_places(out), term, weight)
        elif isinstance(term, Sparse):
            _visit(out, term.indices, term.values, weight, writing=True)


def gather(vector: Vector, indices: torch.Tensor) -> torch.Tensor:
    values = vector.parts[0].new_zeros(len(indices))
    _visit(vector, indices, values, 1.0, writing=False)
    return values


def _are_signs(term: Operand) -> bool:
    return isinstance(term, Messages) and isinstance(term.layout, SignShards)


def _places(vector: Vector) -> Table:
    return segments.tabulate(vector, None, _TILE)


def _combine_into(out: Vector, source: Operand, weight: float, signs: Operand | None) -> None:
    nothing, layout = launch.zeros(out.device), None
    coded: tuple[object, ...] = nothing, nothing, nothing, 0, 0, 1, weight, -1
    if isinstance(signs, Messages) and isinstance(layout := signs.layout, SignShards):
        rows, report = wire.table_of(layout, out.device), signs.report
        counts = len(layout.cuts) - 1, layout.senders, layout.block // WORD
        coded = (
            rows,
            signs.data,
            nothing if report is None else report,
            *counts,
            weight,
            layout.format,
        )
    table, halt = segments.tabulate(out, source, _TILE, layout), launch.halt(out.device)
    launch.run(
        _combine, table.programs, *table.search, halt, *coded, *segments.kinds(source), warps=8
    )


def _visit(
    vector: Vector, indices: torch.Tensor, values: torch.Tensor, weight: float, writing: bool
) -> None:
    count, halt = min(len(indices), len(values)), launch.halt(vector.device)
    arguments = indices.contiguous(), values.contiguous(), count, weight, halt, writing, _SCATTERED
    launch.run(_scatter, ceil_div(count, _SCATTERED), *_places(vector).search, *arguments)


@kernel
def _combine(
    table: tl.tensor,
    rows: tl.int32,
    depth: tl.int32,
    halt: tl.tensor,
    shards: tl.tensor,
    message: tl.tensor,
    report: tl.tensor,
    count: tl.int32,
    senders: tl.int32,
    lines: tl.int32,
    weight: tl.float32,
    FORMAT: tl.constexpr,
    VECTORS: tl.constexpr,
    EXCHANGE: tl.constexpr,
) -> None:
    """There are signs unless the format is negative: in `count` shards, and blocks of `lines`."""
    if tl.load(halt) != 0:
        return
    row, skipped, length = locate(table, rows, depth, tl.program_id(0), _LINES * 64)
    senders = tl.where(tl.load(report + _DAMAGED) != 0, 0, senders)
    signs = shards, message, count, senders, lines, weight
    if is_wide(row, length):
        _store(row, skipped, length, *signs, FORMAT, VECTORS, EXCHANGE, True)
    else:
        _store(row, skipped, length, *signs, FORMAT, VECTORS, EXCHANGE, False)


@triton.jit
def _store(
    row: tl.tensor,
    skipped: tl.tensor,
    length: tl.tensor,
    shards: tl.tensor,
    message: tl.tensor,
    count: tl.tensor,
    senders: tl.tensor,
    lines: tl.tensor,
    weight: tl.tensor,
    FORMAT: tl.constexpr,
    VECTORS: tl.constexpr,
    EXCHANGE: tl.constexpr,
    WIDE: tl.constexpr,
) -> None:
    line = tl.arange(0, _LINES)
    at = line[:, None] * 64 + tl.arange(0, 64)[None, :]
    inside = within(at, length, WIDE)
    total = evaluate(row, skipped, at, inside, True, VECTORS, EXCHANGE, WIDE)
    if FORMAT >= 0:
        used, number = line * 64 < length, (skipped // 64).to(tl.int32) + line
        word, block = (
            tl.load(row + FIRST_WORD) + number,
            tl.load(row + FIRST_BLOCK) + number // lines,
        )
        for sender in range(senders):
            shard = shards + (sender * count + tl.load(row + SHARD)) * wire.COLUMNS
            flags = as_flags(tl.load(wire.words_of(message, shard) + word, used, other=0))
            scale = wire.read_values(message, shard, block, used, FORMAT) * weight
            total += scale[:, None] * (1 - 2 * flags).to(tl.float32)
    tl.store(floats(row + OUT, skipped, WIDE) + at, total, inside)


@kernel
def _scatter(
    table: tl.tensor,
    rows: tl.int32,
    depth: tl.int32,
    indices: tl.tensor,
    values: tl.tensor,
    count: tl.int32,
    weight: tl.float32,
    halt: tl.tensor,
    WRITING: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Indices do not repeat within a term, and terms go one by one, so nothing is atomic."""
    at = tl.program_id(0) * TILE + tl.arange(0, TILE)
    index = tl.load(indices + at, at < count, other=-1)
    inside = (index >= 0) & (index < tl.load(table + rows * COLUMNS + OFFSET))
    entry = entries(table, rows, depth, index)
    if WRITING:
        inside &= tl.load(halt) == 0
        tl.store(entry, tl.load(entry, inside) + tl.load(values + at, inside) * weight, inside)
    else:
        tl.store(values + at, tl.load(entry, inside), inside)
