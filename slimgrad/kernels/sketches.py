"""Count sketches, which add up over ranks and keep a vector's norm, in plain torch."""

import torch
from torch.nn.functional import pad

from slimgrad.kernels.operands import WORD, Vector, ceil_div, check_vector

WIDTH = 1024  # Counters in a sketch, and entries in a tile.
SPAN = 64 * WIDTH  # Entries of one part that share a row of the result.
# Odd factors of the hash, as int64. They are those of SplitMix64.
FIRST, SECOND = 0xBF58476D1CE4E5B9 - (1 << 64), 0x94D049BB133111EB - (1 << 64)


def rows_of(vector: Vector) -> list[int]:
    return [ceil_div(size, SPAN) for size in vector.sizes]


def sketch(vector: Vector, seed: int) -> torch.Tensor:
    """Return [rows, 2, WIDTH]: for each span its counters, and sums of its squares.

    Gradients have low rank and heavy columns. So every entry has a sign of its own, and every tile
    is rotated before it is added to the counters. `seed` is below 2**31.
    """
    check_vector(vector)
    found = [torch.zeros(0, 2, WIDTH, device=vector.device)]
    lanes = torch.arange(WIDTH, device=vector.device)
    for part, offset, rows in zip(vector.parts, vector.offsets, rows_of(vector), strict=False):
        size = min(ceil_div(len(part), WIDTH) * WIDTH, SPAN)
        spans = pad(part.float(), (0, rows * size - len(part))).view(rows, size)
        starts = torch.arange(rows, device=vector.device)[:, None] * SPAN + offset + (seed << 32)
        sums = spans.new_zeros(rows, 2, WIDTH)
        for at in range(0, size, WIDTH):
            x, keys = spans[:, at : at + WIDTH], starts + at
            signs = _hash(keys + lanes // WORD * WORD) >> lanes % WORD & 1
            sums[:, 0] += x.where(signs == 0, -x).gather(1, (lanes - _hash(~keys)) % WIDTH)
            sums[:, 1] += x * x
        found.append(sums)
    return torch.cat(found)


def _hash(x: torch.Tensor) -> torch.Tensor:
    for factor in FIRST, SECOND, FIRST:
        x = x * factor
        x = x ^ (x >> 32 & 0xFFFFFFFF)
    return x
