"""Handing kernels their operands, and spreading them over torch's threads."""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from typing import Any, TypeVar

import numpy as np
import torch

from slimgrad.kernels.cpu import simd
from slimgrad.kernels.cpu.compiling import inline
from slimgrad.kernels.operands import MAX_VECTORS, Exchange, Operand, Vector

T = TypeVar("T")

_GRAIN = 1 << 18  # With fewer entries than this, a thread costs more than it saves.
_AHEAD = 1024  # Bytes. Memory keeps streaming while a mispredicted branch is resolved.

# The parts' offsets, each Vector's address and weight by part, the number of Vectors, and whether
# they are an Exchange.
Table = tuple[np.ndarray, np.ndarray, np.ndarray, int, bool]


def tabulate(source: Operand, shape: Vector) -> Table:
    """Describe the Vectors of a Sum to compiled code."""
    vectors = [(weight, term) for weight, term in source.terms if isinstance(term, Vector)]
    addresses = np.zeros((len(shape.sizes), MAX_VECTORS), np.int64)
    weights = np.zeros(addresses.shape, np.float32)
    for column, (weight, vector) in enumerate(vectors):
        if vector.sizes != shape.sizes:
            raise ValueError(f"cannot add Vectors with parts {vector.sizes} and {shape.sizes}")
        addresses[:, column], weights[:, column] = vector.addresses, weight
    return np.array(shape.offsets), addresses, weights, len(vectors), isinstance(source, Exchange)


@inline
def row(table: Table, part: int) -> Any:
    """Look up one part, with its addresses shifted so that positions in the whole index them."""
    offsets, at, weight, vectors, exchange = table
    shift = 4 * offsets[part]
    return (
        (at[part, 0] - shift, at[part, 1] - shift, at[part, 2] - shift),
        (weight[part, 0], weight[part, 1], weight[part, 2]),
        vectors,
        exchange,
    )


@inline
def to_line(address: int) -> int:
    """Return the entries before the next cache line. Stores that straddle two lines are slow."""
    return -(address >> 2) & (simd.RUN - 1)


@inline
def evaluate(terms: Any, position: int, count: int, write: bool) -> Any:
    """Compute the Sum at up to `count` positions of a `row`. `write` carries out an Exchange."""
    at, weight, vectors, _ = terms
    if vectors == 0:
        return simd.splat(np.float32(0))
    lanes = simd.times(simd.load(at[0] + 4 * position, count), weight[0])
    if vectors > 1:
        state = simd.load(at[1] + 4 * position, count)
        lanes = simd.add(lanes, simd.times(state, weight[1]))
        if write:
            simd.store(at[0] + 4 * position, state, count)
            simd.store(at[1] + 4 * position, lanes, count)
    if vectors > 2:
        lanes = simd.add(lanes, simd.times(simd.load(at[2] + 4 * position, count), weight[2]))
    return lanes


@inline
def stream(terms: Any, position: int, count: int) -> Any:
    """`evaluate`, in the loop that walks over each position once."""
    at, _, vectors, exchange = terms
    if vectors > 0:
        simd.prefetch(at[0] + 4 * position + _AHEAD)
    if vectors > 1:
        simd.prefetch(at[1] + 4 * position + _AHEAD)
    if vectors > 2:
        simd.prefetch(at[2] + 4 * position + _AHEAD)
    return evaluate(terms, position, count, exchange)


# Keyed by process too, because a forked child inherits a pool but not its threads.
_pools: dict[tuple[int, int], ThreadPoolExecutor] = {}


def _pool() -> ThreadPoolExecutor:
    key = os.getpid(), torch.get_num_threads() - 1
    return _pools.get(key) or _pools.setdefault(
        key, ThreadPoolExecutor(key[1], thread_name_prefix="slimgrad")
    )


def stop_threads() -> None:
    while _pools:
        (process, _), pool = _pools.popitem()
        if process == os.getpid():
            pool.shutdown()


def threads_for(entries: int) -> int:
    return min(torch.get_num_threads(), entries // _GRAIN)


def spread(work: Callable[[int, int], T], shape: Vector, step: int = simd.LANES) -> list[T]:
    """Run `work(start, stop)` over the Vector, cut at multiples of `step` within its parts."""
    threads = threads_for(shape.size)
    if threads <= 1:
        return [work(0, shape.size)]
    offsets = np.array(shape.offsets)
    cuts = np.arange(threads + 1) * shape.size // threads
    cuts -= (cuts - offsets[offsets.searchsorted(cuts, side="right") - 1]) % step
    return _run(work, cuts.tolist())


def share(work: Callable[..., T], items: int, entries: int, *more: Any) -> list[T]:
    """Run `work(first, last, *more)` over items of like cost, which have so many entries in all."""
    threads = min(threads_for(entries), items)
    if threads <= 1:
        return [work(0, items, *more)]
    return _run(work, [items * thread // threads for thread in range(threads + 1)], *more)


def _run(work: Callable[..., T], cuts: list[int], *more: Any) -> list[T]:
    first, *others = pairwise(cuts)
    pool = _pool()
    futures = [pool.submit(work, *span, *more) for span in others]
    try:
        result = work(*first, *more)
    finally:  # The other threads use raw addresses, so the tensors must outlive them.
        rest = [future.result() for future in futures]
    return [result, *rest]
