"""A pass that only waits for memory.

One core gets more from memory when it follows four streams, and the hardware's prefetching serves
such plain loops better than ours. So it walks over several stretches of a part side by side.
"""

from typing import Any

from slimgrad.kernels.cpu import simd
from slimgrad.kernels.cpu.compiling import inline, kernel
from slimgrad.kernels.cpu.launch import Table, row, stream, to_line

LANES = simd.LANES
_PAGE = 1024  # Entries.


@inline
def _stretch(length: int, count: int) -> int:
    """Return a length for `count` stretches, at which they do not compete for a cache's sets."""
    pages = length // (count * _PAGE)
    return max(pages * _PAGE - 3 * LANES, 0)


@inline
def _exchange_run(at: Any, weight: Any, position: int) -> None:
    gradient, state = simd.load_run(at[0] + 4 * position), simd.load_run(at[1] + 4 * position)
    total = simd.add(simd.times(gradient, weight[0]), simd.times(state, weight[1]))
    simd.store_run(at[0] + 4 * position, state)
    simd.store_run(at[1] + 4 * position, total)


@kernel
def exchange(table: Table, start: int, stop: int) -> None:
    """Carry out an Exchange of two Vectors, whose result is wanted only in its state."""
    offsets = table[0]
    for part in range(len(offsets) - 1):
        begin, end = max(start, offsets[part]), min(stop, offsets[part + 1])
        terms = row(table, part)
        at, weight = terms[0], terms[1]
        head = min(to_line(at[1] + 4 * begin), end - begin)
        if head > 0:
            stream(terms, begin, head)
            begin += head
        stretch = _stretch(end - begin, 2)
        for position in range(begin, begin + stretch, simd.RUN):
            _exchange_run(at, weight, position)
            _exchange_run(at, weight, position + stretch)
        for position in range(begin + 2 * stretch, end, LANES):
            stream(terms, position, end - position)
