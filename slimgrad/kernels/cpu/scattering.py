"""Adding decoded entries to a Vector. The indices were checked, and rise within each row."""

from typing import Any

import numpy as np

from slimgrad.kernels.cpu import simd
from slimgrad.kernels.cpu.compiling import inline, inner, kernel
from slimgrad.kernels.cpu.sifting import part_at

_TILE = 4096  # Entries. All rows are added to a tile while it is in the first-level cache.
_LOOKAHEAD = 64  # Scattered entries whose cache misses overlap.


@inline
def _first_from(index: simd.Pointer, low: int, high: int, position: int) -> int:
    while low < high:
        middle = (low + high) >> 1
        low, high = (middle + 1, high) if index[middle] < position else (low, middle)
    return low


@inner
def subtract(
    offsets: np.ndarray, target: np.ndarray, indices: int, values: int, count: int
) -> None:
    """For a shard that was just read. Its end is likeliest to be in the cache, so it goes first."""
    index, value, i = simd.int32s(indices), simd.floats(values), count - 1
    while i >= 0:
        part = part_at(offsets, index[i])
        out, first = target[part] - 4 * offsets[part], offsets[part]
        while i >= 0 and index[i] >= first:
            simd.prefetch_line(out + 4 * index[max(i - _LOOKAHEAD, 0)])
            simd.floats(out)[index[i]] -= value[i]
            i -= 1


@inner
def _add_row(offsets: np.ndarray, target: np.ndarray, row: Any, weight: float) -> None:
    """`row` is the addresses of the indices and of the values, and their number."""
    index, value, count = simd.int32s(row[0]), simd.floats(row[1]), row[2]
    first = 0
    while first < count:
        part = part_at(offsets, index[first])
        out = simd.floats(target[part] - 4 * offsets[part])
        last = _first_from(index, first, count, offsets[part + 1])
        # Four streams, as in `sweeps`.
        quarter = (last - first) >> 2
        for i in range(first, first + quarter):
            for j in range(4):
                out[index[i + j * quarter]] += value[i + j * quarter] * weight
        for i in range(first + 4 * quarter, last):
            out[index[i]] += value[i] * weight
        first = last


@kernel
def add_rows(
    offsets: np.ndarray, target: np.ndarray, start: int, stop: int, rows: Any, weight: float
) -> None:
    """`rows` is the addresses of the indices and of the values, and their shape."""
    indices, values, height, count = rows
    index, value = simd.int32s(indices), simd.floats(values)
    cursors = np.empty(height, np.int64)
    for row in range(height):
        cursors[row] = _first_from(index, row * count, (row + 1) * count, start)
    if height * count * simd.RUN < offsets[-1]:  # Many cache lines need no visit.
        for row in range(height):
            first = cursors[row]
            entries = _first_from(index, first, (row + 1) * count, stop) - first
            _add_row(offsets, target, (indices + 4 * first, values + 4 * first, entries), weight)
        return
    stride = 4 * offsets[-1] // max(height * count, 1) + 1
    for part in range(len(target)):
        out, end = target[part] - 4 * offsets[part], min(stop, offsets[part + 1])
        for tile in range(max(start, offsets[part]), end, _TILE):
            # The next tile arrives meanwhile, at the pace of the additions.
            soon, limit = out + 4 * (tile + _TILE), min(tile + _TILE, end)
            for row in range(height):
                i = cursors[row]
                while i < (row + 1) * count and index[i] < limit:
                    simd.prefetch_line(soon)
                    simd.floats(out)[index[i]] += value[i] * weight
                    i, soon = i + 1, soon + stride
                cursors[row] = i
