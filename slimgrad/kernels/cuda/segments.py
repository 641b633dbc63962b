"""Describing Vectors to the device, and reading a Sum of them there.

A segment is a range of entries within one part and one shard. A table has a row for each, and one
for the totals. A program works on one `unit` of a segment. Tables are kept on the device, since a
training step comes back to the same addresses.
"""

from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl

from slimgrad.kernels.caches import on_device
from slimgrad.kernels.cuda import launch
from slimgrad.kernels.operands import MAX_VECTORS, WORD, Exchange, Operand, Vector, Weight
from slimgrad.kernels.shards import Layout, SignShards

# Where the segment starts among entries and programs; its shard, and that shard's first and last
# programs; whether all addresses are multiples of 16; the address to write to; and the address and
# weight of each Vector.
OFFSET, FIRST, SHARD, SINCE, UNTIL, ALIGNED, OUT, TERMS = map(tl.constexpr, range(8))
# For signs: its first word and its first block within the shard.
FIRST_WORD, FIRST_BLOCK, COLUMNS = (tl.constexpr(7 + 2 * MAX_VECTORS + i) for i in range(3))

Addresses = tuple[tuple[int, ...], ...]  # Of the parts: of the written Vector, then of each term.
Weights = tuple[bytes, ...]  # Of each term, in fp32.
Shape = tuple[tuple[int, ...], tuple[int, ...], int, int]  # Offsets, cuts, unit and block.


class Table(NamedTuple):
    search: tuple[torch.Tensor, int, int]  # The rows, their number, and the depth of a search.
    programs: int


def tabulate(out: Vector, source: Operand | None, unit: int, layout: Layout | None = None) -> Table:
    terms = []
    for weight, term in source.terms if source else ():
        if isinstance(term, Vector):
            if term.sizes != out.sizes:
                raise ValueError(f"cannot add Vectors with parts {term.sizes} and {out.sizes}")
            terms.append((term.addresses, weight))
    return describe(out, terms, unit, layout)


def describe(
    out: Vector,
    terms: Sequence[tuple[tuple[int, ...], Weight]],
    unit: int,
    layout: Layout | None = None,
) -> Table:
    """The same, for terms that are given by the addresses of their parts."""
    weights = tuple(np.asarray(weight, np.float32).tobytes() for _, weight in terms)
    cuts, block = layout.cuts if layout else (0, out.size), 0
    if isinstance(layout, SignShards):
        block = layout.block
    shape = tuple(out.offsets), cuts, unit, block
    addresses = out.addresses, *(at for at, _ in terms)
    return tables(launch.queue_of(out.device), shape, addresses)(weights)


def by_part(out: Vector, unit: int) -> Table:
    """Give each part one segment, wherever it lies in memory. Its address is tagged."""
    shape = tuple(out.offsets), (0, out.size), unit, WORD
    return _by_part(launch.queue_of(out.device), shape, out.tagged)


@on_device(1 << 11)  # Each may have a row for every gradient, and those may never come back.
def _by_part(queue: launch.Queue, shape: Shape, addresses: tuple[int, ...]) -> Table:
    return _table(queue, shape, (addresses,), ())


def kinds(source: Operand) -> tuple[int, bool]:
    """Return the constants for `evaluate`."""
    return sum(isinstance(term, Vector) for _, term in source.terms), isinstance(source, Exchange)


@on_device(1 << 15)  # A few for each bucket of a large model.
def tables(queue: launch.Queue, shape: Shape, addresses: Addresses) -> Callable[[Weights], Table]:
    """Weights may follow the learning rate, and then never come back."""
    return lru_cache(maxsize=8)(partial(_table, queue, shape, addresses))


def _table(queue: launch.Queue, shape: Shape, of_parts: Addresses, weights: Weights) -> Table:
    offsets, cuts, unit, block = np.array(shape[0]), np.array(shape[1]), shape[2], shape[3]
    addresses = np.array(of_parts) - 4 * offsets[:-1]
    edges = np.union1d(offsets, cuts)
    if not block:  # Up to 3 entries at each end stand apart, so that the rest can be read wide.
        origins = addresses[-1, offsets.searchsorted(edges[:-1], "right") - 1] // 4
        heads, tails = (
            edges[:-1] + -(origins + edges[:-1]) % 4,
            edges[1:] - (origins + edges[1:]) % 4,
        )
        edges = np.union1d(edges, np.concatenate([ends[heads < tails] for ends in (heads, tails)]))
    starts, lengths = edges[:-1], np.diff(edges)
    parts, shards = (each.searchsorted(starts, "right") - 1 for each in (offsets, cuts))
    addresses = addresses[:, parts] + 4 * starts
    since, until = shards.searchsorted(shards), shards.searchsorted(shards, "right")

    def counted(size: int) -> np.ndarray:
        return np.concatenate([[0], (-(-lengths // size)).cumsum()])

    rows, firsts = np.zeros((len(edges), COLUMNS.value), np.int64), counted(unit)
    rows[:, OFFSET.value], rows[:, FIRST.value] = edges, firsts
    aligned = ~(addresses % 16).any(0)
    columns = [shards, firsts[since], firsts[until], aligned, addresses[0]]
    for at, weight in zip(addresses[1:], weights, strict=True):
        columns += [at, np.broadcast_to(np.frombuffer(weight, np.int32), len(offsets) - 1)[parts]]
    rows[:-1, SHARD.value : SHARD.value + len(columns)] = np.stack(columns, 1)
    for column, size in ((FIRST_WORD, WORD), (FIRST_BLOCK, block)) if block else ():
        rows[:-1, column.value] = counted(size)[:-1] - counted(size)[since]
    search = launch.upload(rows, queue.device), len(starts), max(len(starts) - 1, 0).bit_length()
    return Table(search, int(firsts[-1]))


@triton.jit
def find(
    table: tl.tensor, rows: tl.tensor, depth: tl.tensor, column: tl.constexpr, value: tl.tensor
) -> tl.tensor:
    """Return the last row that starts at or before the value."""
    row = (rows * 0 * value).to(tl.int32)
    for level in range(depth):
        guess = tl.minimum(row + (1 << (depth - 1 - level)), rows - 1)
        row = tl.where(tl.load(table + guess * COLUMNS + column) <= value, guess, row)
    return table + row * COLUMNS


@triton.jit
def locate(
    table: tl.tensor, rows: tl.tensor, depth: tl.tensor, program: tl.tensor, unit: tl.tensor
) -> tl.tensor:
    """Return a program's row, the segment's entries before its own, and how many it has."""
    row = find(table, rows, depth, FIRST, program)
    skipped = (program - tl.load(row + FIRST)) * unit
    left = tl.load(row + COLUMNS + OFFSET) - tl.load(row + OFFSET) - skipped
    return row, skipped, tl.minimum(left, unit).to(tl.int32)


@triton.jit
def is_wide(row: tl.tensor, length: tl.tensor) -> tl.tensor:
    return (tl.load(row + ALIGNED) != 0) & (length % 4 == 0)


@triton.jit
def within(at: tl.tensor, length: tl.tensor, WIDE: tl.constexpr) -> tl.tensor:
    """The rounding changes nothing. It lets Triton read 128 bits at once."""
    return at < (length // 4 * 4 if WIDE else length)


@triton.jit
def floats(cell: tl.tensor, skipped: tl.tensor, WIDE: tl.constexpr) -> tl.tensor:
    pointer = (tl.load(cell) + 4 * skipped).to(tl.pointer_type(tl.float32))
    return tl.multiple_of(pointer, 16) if WIDE else pointer


@triton.jit
def entries(table: tl.tensor, rows: tl.tensor, depth: tl.tensor, index: tl.tensor) -> tl.tensor:
    """Return where these entries of the written Vector are."""
    row = find(table, rows, depth, OFFSET, index)
    return floats(row + OUT, index - tl.load(row + OFFSET), False)


@triton.jit
def weight_in(cell: tl.tensor) -> tl.tensor:
    return tl.load(cell).to(tl.int32).to(tl.float32, bitcast=True)


@triton.jit
def evaluate(
    row: tl.tensor,
    skipped: tl.tensor,
    at: tl.tensor,
    inside: tl.tensor,
    writing: tl.tensor,
    VECTORS: tl.constexpr,
    EXCHANGE: tl.constexpr,
    WIDE: tl.constexpr,
    AGAIN: tl.constexpr = False,
) -> tl.tensor:
    """Add up the Vectors. `writing` carries out an Exchange, and `AGAIN` says that it was."""
    total = tl.zeros(inside.shape, tl.float32)
    if EXCHANGE and AGAIN:
        total = tl.load(floats(row + TERMS + 2, skipped, WIDE) + at, inside, other=0.0)
    elif VECTORS > 0:
        first = floats(row + TERMS, skipped, WIDE) + at
        total = tl.load(first, inside, other=0.0) * weight_in(row + TERMS + 1)
        if VECTORS > 1:
            second = floats(row + TERMS + 2, skipped, WIDE) + at
            state = tl.load(second, inside, other=0.0)
            total += state * weight_in(row + TERMS + 3)
            if EXCHANGE:
                tl.store(second, total, inside & writing)
                tl.store(first, state, inside & writing)
    if VECTORS > 2:
        third = floats(row + TERMS + 4, skipped, WIDE) + at
        total += tl.load(third, inside, other=0.0) * weight_in(row + TERMS + 5)
    return total


@triton.jit
def key_of(x: tl.tensor) -> tl.tensor:
    """As integers, magnitudes keep their order, with inf and NaN above all."""
    return x.to(tl.int32, bitcast=True) & 0x7FFFFFFF
