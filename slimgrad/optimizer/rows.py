"""Sharing an optimizer's second moment between the ranks, as its mean over each row.

A rank divides a gradient by its own history alone. A word or a class that it seldom meets would
then count as much as on the ranks that know it well.
"""

import math
from collections.abc import Iterable, Sequence
from itertools import accumulate

import torch

from slimgrad.kernels.operands import ceil_div
from slimgrad.kernels.picks import Part
from slimgrad.layout.buckets import Parameter, Piece
from slimgrad.layout.shards import ParameterShard

_NARROWEST, _JOINED = 16, 64  # Rows narrower than the first are joined, up to the second.
_ENTRIES = 6400  # For each mean that a step sends, which then takes under 2% of its bytes.
_PERIODS = 10, 50  # Steps between two measurements: at least, and at most.


class Rows:
    """Those of whole parameters, or of pieces of them."""

    def __init__(self, held: Sequence[Parameter | Piece]) -> None:
        pieces = [p if isinstance(p, Piece) else Piece(p, 0, p.weights.numel()) for p in held]
        self._slots = {piece.parameter.name: slot for slot, piece in enumerate(pieces)}
        self._shapes = [*map(_shape, pieces)]
        counts = [ceil_div(phase + size, width) * (size > 0) for size, phase, width in self._shapes]
        *self._firsts, self.count = accumulate(counts, initial=0)
        self._counts = counts
        entries = sum(size for size, _, _ in self._shapes)
        self.period = min(max(_ENTRIES * self.count // max(entries, 1), _PERIODS[0]), _PERIODS[1])

    def part(self, piece: Piece) -> Part:
        """It is for the rows of whole parameters."""
        slot = self._slots[piece.parameter.name]
        _, phase, width = self._shapes[slot]
        row, phase = divmod(phase + piece.start, width) if piece.start < piece.stop else (0, 0)
        return Part(piece.stop - piece.start, slot, self._firsts[slot] + row, phase, width)

    def means(
        self, squares: Iterable[torch.Tensor | None], device: torch.device, roots: bool = False
    ) -> torch.Tensor:
        """A parameter gives a square for each entry, or their sum, or nothing for zeros.

        With `roots`, it gives the roots of those.
        """

        def mean(rows: torch.Tensor) -> torch.Tensor:
            if not roots:
                return rows.mean(1, dtype=torch.float32)
            wide = torch.promote_types(rows.dtype, torch.float32)
            return torch.linalg.vector_norm(rows, dim=1, dtype=wide).float() ** 2 / rows.shape[1]

        found = [torch.zeros(0, device=device)]
        for square, (size, phase, width), count in zip(
            squares, self._shapes, self._counts, strict=True
        ):
            if square is None or not size:
                found.append(found[0].new_zeros(count))
            elif square.numel() != size:
                found.append((mean(square.view(1, 1)) / size).expand(count))
            else:
                found += map(mean, _as_rows(square.reshape(-1), phase, width))
        return torch.cat([each.to(device) for each in found])

    def adjust(self, flats: Iterable[torch.Tensor | None], table: torch.Tensor) -> None:
        """Multiply each row by the table's first column, and add its second."""
        for flat, (_, phase, width), first in zip(flats, self._shapes, self._firsts, strict=True):
            for rows in () if flat is None else _as_rows(flat, phase, width):
                own, first = table[first : first + len(rows)].to(rows), first + len(rows)
                torch.addcmul(own[:, 1:], rows, own[:, :1], out=rows)

    def spread(self, by_parameter: torch.Tensor) -> torch.Tensor:
        """Repeat each parameter's value for its rows."""
        counts = torch.tensor(self._counts, device="cpu").to(by_parameter.device, non_blocking=True)
        return by_parameter.repeat_interleave(counts, output_size=self.count)


def _as_rows(flat: torch.Tensor, phase: int, width: int) -> list[torch.Tensor]:
    """The first row and the last may be cut short."""
    head = min(-phase % width, len(flat))
    tail = (len(flat) - head) % width
    parts = flat.split([head, len(flat) - head - tail, tail])
    return [part.view(-1, min(width, len(part))) for part in parts if len(part)]


def _shape(piece: Piece) -> tuple[int, int, int]:
    """Return its entries, where in a row they start, and a row's width."""
    parameter = piece.parameter
    width = max(math.prod(parameter.shape[1:]), 1)
    width *= _JOINED // width if width < _NARROWEST else 1
    start = parameter.range[0] if isinstance(parameter, ParameterShard) else 0
    return piece.stop - piece.start, (start + piece.start) % width, width
