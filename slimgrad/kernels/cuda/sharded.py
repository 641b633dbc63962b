"""`selection`, for all the shards of a Vector in one set of launches."""

import torch
import triton
import triton.language as tl

from slimgrad.kernels.cuda import launch, wire
from slimgrad.kernels.cuda.arithmetic import assign, flattened
from slimgrad.kernels.cuda.launch import kernel
from slimgrad.kernels.cuda.selection import find_cutoff
from slimgrad.kernels.cuda.wire import COUNT, FIRST, LENGTH, PICKS, START, locate
from slimgrad.kernels.operands import Operand, Sparse, Vector, ceil_div
from slimgrad.kernels.shards import Shards

_TILE = tl.constexpr(2048)


def encode_shards(source: Operand, shards: Shards) -> tuple[torch.Tensor, Sparse]:
    shards.check_source(source)
    flat = flattened(source)
    table, number = launch.upload(shards.table, flat.device), len(shards.sizes)
    tiles = ceil_div(shards.longest, _TILE.value)
    histograms = flat.new_zeros(number, 4, 256, dtype=torch.int32)
    grid = number * tiles, table, tiles, flat, histograms
    for known in range(4):
        launch.run(_histogram, *grid, known)
    counts = histograms.new_empty(number, tiles, 2)
    launch.run(_count, *grid, counts)
    before = counts.cumsum(1, dtype=torch.int32).sub_(counts)
    indices, values = histograms.new_empty(shards.count), flat.new_empty(shards.count)
    launch.run(_collect, *grid, before, indices, values)
    message = wire.write(Sparse(indices, values), shards, table)
    return message, Sparse(indices, wire.read_values(message, shards, table))


def extract_shards(source: Operand, shards: Shards, residual: Vector) -> torch.Tensor:
    shards.check_source(source, residual)
    message, decoded = encode_shards(source, shards)
    assign(residual, residual - decoded)
    return message


def decode_shards(message: torch.Tensor, shards: Shards) -> Sparse:
    message = shards.check_message(message)
    return wire.read(message, shards, launch.upload(shards.table, message.device))


def add_shards(out: Vector, message: torch.Tensor, shards: Shards, weight: float) -> None:
    shards.check_target(out)
    assign(out, out + shards.by_sender(decode_shards(message, shards)) * weight)


@triton.jit
def _entries(
    table: tl.tensor, tiles: tl.tensor, flat: tl.tensor, histograms: tl.tensor
) -> tl.tensor:
    """Return the row, the histograms, and this tile's places, entries and keys, -1 past the end."""
    shard, row, tile = locate(table, tiles)
    at = tile * _TILE + tl.arange(0, _TILE)
    inside = at < tl.load(row + LENGTH)
    x = tl.load(flat + tl.load(row + START) + at, inside)
    keys = tl.where(inside, x.to(tl.int32, bitcast=True) & 0x7FFFFFFF, -1)
    return row, histograms + shard * 4 * 256, at, x, keys


@triton.jit
def _picks(row: tl.tensor) -> tl.tensor:
    """An empty shard counts as one pick. Its histograms are empty, so its cutoff is zero."""
    return tl.maximum(tl.load(row + PICKS), 1).to(tl.int32)


@kernel
def _histogram(
    table: tl.tensor, tiles: tl.int32, flat: tl.tensor, histograms: tl.tensor, KNOWN: tl.constexpr
) -> None:
    row, own, _at, _x, keys = _entries(table, tiles, flat, histograms)
    prefix, _ties = find_cutoff(own, _picks(row), KNOWN)
    leading = keys >> (24 - 8 * KNOWN)
    counts = tl.histogram(leading & 255, 256, mask=leading >> 8 == prefix)
    tl.atomic_add(own + KNOWN * 256 + tl.arange(0, 256), counts, counts > 0, sem="relaxed")


@kernel
def _count(
    table: tl.tensor, tiles: tl.int32, flat: tl.tensor, histograms: tl.tensor, counts: tl.tensor
) -> None:
    row, own, _at, _x, keys = _entries(table, tiles, flat, histograms)
    cutoff, _ties = find_cutoff(own, _picks(row), 4)
    tl.store(counts + 2 * tl.program_id(0), tl.sum((keys > cutoff).to(tl.int32)))
    tl.store(counts + 2 * tl.program_id(0) + 1, tl.sum((keys == cutoff).to(tl.int32)))


@kernel
def _collect(
    table: tl.tensor,
    tiles: tl.int32,
    flat: tl.tensor,
    histograms: tl.tensor,
    before: tl.tensor,
    indices: tl.tensor,
    values: tl.tensor,
) -> None:
    row, own, at, x, keys = _entries(table, tiles, flat, histograms)
    cutoff, ties = find_cutoff(own, _picks(row), 4)
    larger, earlier = (
        tl.load(before + 2 * tl.program_id(0)),
        tl.load(before + 2 * tl.program_id(0) + 1),
    )
    tied = keys == cutoff
    keep = (keys > cutoff) | (tied & (earlier + tl.cumsum(tied.to(tl.int32)) <= ties))
    slot = larger + tl.minimum(earlier, ties) + tl.cumsum(keep.to(tl.int32)) - 1
    count = tl.load(row + COUNT)
    # If so, every entry is listed, and no zero has a sign.
    filled = at < tl.where(count > tl.load(row + PICKS), count, 0)
    x = tl.where(filled & ~(keep & (keys > 0)), 0.0, x)
    slot = tl.where(filled, at, slot.to(tl.int64))
    keep = (keep | filled) & (slot < count)
    tl.store(indices + tl.load(row + FIRST) + slot, (tl.load(row + START) + at).to(tl.int32), keep)
    tl.store(values + tl.load(row + FIRST) + slot, x, keep)
