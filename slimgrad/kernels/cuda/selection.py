"""Exact selection. The k-th magnitude is found a byte at a time, and stays on the device."""

import torch
import triton
import triton.language as tl

from slimgrad.kernels import reference
from slimgrad.kernels.cuda import launch
from slimgrad.kernels.cuda.arithmetic import flattened
from slimgrad.kernels.cuda.launch import kernel
from slimgrad.kernels.operands import Operand, Sparse, Vector, ceil_div

_TILE = 2048


def top_k(source: Operand, k: int) -> Sparse:
    flat = flattened(source)
    size, tiles = len(flat), ceil_div(len(flat), _TILE) if k else 0
    histograms = flat.new_zeros(4, 256, dtype=torch.int32)
    for known in range(4):
        launch.run(_histogram, tiles, flat, size, histograms, k, known, _TILE)
    counts = histograms.new_empty(2, tiles)
    launch.run(_count, tiles, flat, size, histograms, k, counts, tiles, _TILE)
    before = counts.cumsum(1, dtype=torch.int32).sub_(counts)
    indices, values = histograms.new_empty(k), flat.new_empty(k)
    launch.run(_collect, tiles, flat, size, histograms, k, before, tiles, indices, values, _TILE)
    return Sparse(indices, values)


def at_least(source: Operand, threshold: float) -> Sparse:
    return reference.at_least(Vector([flattened(source)]), threshold)


@triton.jit
def _keys(flat: tl.tensor, size: tl.tensor, TILE: tl.constexpr) -> tl.tensor:
    """Return this tile's magnitudes as integers, and -1 past the end."""
    at = tl.program_id(0) * TILE + tl.arange(0, TILE)
    bits = tl.load(flat + at, at < size).to(tl.int32, bitcast=True)
    return tl.where(at < size, bits & 0x7FFFFFFF, -1)


@triton.jit
def find_cutoff(histograms: tl.tensor, k: tl.tensor, known: tl.tensor) -> tl.tensor:
    """Return the first bytes of the k-th key, and how many of the k largest begin with them."""
    bins, prefix = tl.arange(0, 256), k * 0
    for byte in range(known):
        counts = tl.load(histograms + byte * 256 + bins)
        above = tl.sum(counts) - tl.cumsum(counts)
        chosen = tl.sum((above >= k).to(tl.int32))
        k -= tl.sum(tl.where(bins == chosen, above, 0))
        prefix = prefix * 256 + chosen
    return prefix, k


@kernel
def _histogram(
    flat: tl.tensor,
    size: tl.int32,
    histograms: tl.tensor,
    k: tl.int32,
    KNOWN: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    prefix, _ = find_cutoff(histograms, k, KNOWN)
    leading = _keys(flat, size, TILE) >> (24 - 8 * KNOWN)
    counts = tl.histogram(leading & 255, 256, mask=leading >> 8 == prefix)
    tl.atomic_add(histograms + KNOWN * 256 + tl.arange(0, 256), counts, counts > 0, sem="relaxed")


@kernel
def _count(
    flat: tl.tensor,
    size: tl.int32,
    histograms: tl.tensor,
    k: tl.int32,
    counts: tl.tensor,
    tiles: tl.int32,
    TILE: tl.constexpr,
) -> None:
    cutoff, _ = find_cutoff(histograms, k, 4)
    keys = _keys(flat, size, TILE)
    tl.store(counts + tl.program_id(0), tl.sum((keys > cutoff).to(tl.int32)))
    tl.store(counts + tiles + tl.program_id(0), tl.sum((keys == cutoff).to(tl.int32)))


@kernel
def _collect(
    flat: tl.tensor,
    size: tl.int32,
    histograms: tl.tensor,
    k: tl.int32,
    before: tl.tensor,
    tiles: tl.int32,
    indices: tl.tensor,
    values: tl.tensor,
    TILE: tl.constexpr,
) -> None:
    cutoff, ties = find_cutoff(histograms, k, 4)
    keys, tile = _keys(flat, size, TILE), tl.program_id(0)
    earlier = tl.load(before + tiles + tile)
    tied = keys == cutoff
    keep = (keys > cutoff) | (tied & (earlier + tl.cumsum(tied.to(tl.int32)) <= ties))
    slot = tl.load(before + tile) + tl.minimum(earlier, ties) + tl.cumsum(keep.to(tl.int32)) - 1
    at = tile * TILE + tl.arange(0, TILE)
    keep &= slot < k
    tl.store(indices + slot, at, keep)
    tl.store(values + slot, tl.load(flat + at, keep), keep)
