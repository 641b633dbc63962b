"""The format of a quantized matrix.

A tile is the rows that fill `WORDS` rows of codes. Each of its columns is divided by a scale, so
that a feature in small units is not lost beside a large one. Then each group of 64 entries in a row
gets an even grid that passes through zero, so that a small sample is not lost either. With features
along the rows, the 64 columns of a group share one scale.

A scale is the column's largest magnitude once the rows are evened: a row counts as if its peak in
that group were the tile's, and one below the typical peak as if it had the typical one. Otherwise a
few tokens with huge activations would set the scales, and distort all other tokens. Magnitudes are
read as integers, which are nearly their logarithms.

If it is dithered, each row's grid is shifted by its own part of a step. Zeros then do not stay, but
rows that are much alike no longer err alike.
"""

import math
from collections.abc import Sequence
from typing import Literal

import torch

from slimgrad.kernels.operands import WORD, ceil_div

WORDS = 16
# As the bits of an fp32 number. Within these limits, a scale's inverse is a normal number.
LEAST_SCALE, MOST_SCALE, INFINITY = 1 << 23, 252 << 23, 255 << 23
LEAST_SPAN = 99 << 23  # 2**-28.
LEVEL_SHIFT = 16  # Peaks are averaged without these bits, so that their sum fits.
# A row's shift is its index times the golden ratio, as int16, in units that keep it below a half.
DITHER, DITHER_UNIT = 40503, 255 / 2**24
SPAN_SHIFT = 20  # A span keeps 3 bits of its mantissa.


# What is taken out of each feature first. Those that are found are stored with the codes.
Centers = Literal["given", "shared", "typical"] | None
FOUND = "shared", "typical"
Numbers = tuple[int, int, int, int, int, int, int]  # A format, for compiled code.


class Format:
    """How tensors of one layout are quantized, each into one tensor of int32.

    A layout is a shape and its strides. A matrix may have gaps between its rows. Any other tensor
    must have none, and its memory is read as the matrix. The features are the columns, or the rows.
    """

    def __init__(
        self,
        layout: tuple[Sequence[int], Sequence[int]],
        size: tuple[int, int],
        bits: int,
        by_column: bool = True,
        dithered: bool = False,
        centers: Centers = None,
    ) -> None:
        (self.shape, self.strides), (self.rows, self.columns) = layout, size
        self.bits, self.by_column, self.dithered, self.centers = bits, by_column, dithered, centers
        self.finds_centers = centers in FOUND
        self.stride, self._dense_strides = self.columns, self.strides
        if self.shape == size and (self.columns == 1 or self.strides[1] == 1):
            self.stride, self._dense_strides = self.strides[0], (self.columns, 1)
        else:
            reach = 1 + sum((n - 1) * step for n, step in zip(*layout, strict=True))
            if not math.prod(self.shape) == reach == math.prod(size):
                raise ValueError(f"a tensor of shape {list(self.shape)} is no matrix of {size}")
        self.tiles = ceil_div(self.rows, 32 // bits * WORDS)
        self.features = self.columns if by_column else self.rows
        self.scales_at, self.grids_at, self.centers_at, self.words = places(
            *size, bits, self.features * self.finds_centers
        )
        self.entries, starts = math.prod(size), (self.scales_at, self.grids_at, self.centers_at)
        finds = int(self.finds_centers)
        self.numbers: Numbers = *starts, finds, bits, int(by_column), int(dithered)

    @classmethod
    def of(cls, matrix: torch.Tensor, *settings: object) -> "Format":
        return cls((matrix.shape, matrix.stride()), tuple(matrix.shape), *settings)  # type: ignore[arg-type]

    def matrix(self, x: torch.Tensor) -> torch.Tensor:
        return x.detach().as_strided((self.rows, self.columns), (self.stride, 1))

    def sample(self, x: torch.Tensor) -> torch.Tensor:
        """Return the matrix from whose columns the centers come."""
        if self.by_column:
            return self.matrix(x)
        # An odd step avoids one place in each row of an image.
        return self.matrix(x)[:, :: self.columns // 27 | 1].T.contiguous()

    def blank_packed(self, x: torch.Tensor, centers: torch.Tensor | None) -> torch.Tensor:
        """Raw addresses reach compiled code, so this is the last place to catch a wrong layout."""
        if x.shape != self.shape or x.stride() != self.strides or self._misfits(centers):
            raise ValueError(f"a tensor does not fit {self.rows} rows of {self.columns} entries")
        return x.new_empty(self.words, dtype=torch.int32)

    def blank(
        self, packed: torch.Tensor, centers: torch.Tensor | None, dtype: torch.dtype
    ) -> torch.Tensor:
        if packed.nbytes != 4 * self.words or not packed.is_contiguous() or self._misfits(centers):
            raise ValueError(f"a tensor does not fit {self.rows} rows of {self.columns} entries")
        return packed.new_empty_strided(self.shape, self._dense_strides, dtype=dtype)

    def _misfits(self, centers: torch.Tensor | None) -> bool:
        if centers is None or self.centers != "given":
            return centers is not None or self.centers == "given"
        is_plain = centers.dtype is torch.float32 and centers.is_contiguous()
        return not is_plain or centers.shape != (self.features,)

    def parts(self, packed: torch.Tensor) -> dict[str, torch.Tensor]:
        """Return views of it. The words between them are never written."""
        words, groups = ceil_div(self.rows, 32 // self.bits), ceil_div(self.columns, WORD)

        def part(start: int, dtype: torch.dtype, *shape: int) -> torch.Tensor:
            return packed[start:].view(dtype)[: math.prod(shape)].view(shape)

        return {
            # A word holds one column of ``32 // bits`` rows, the first lowest.
            "codes": part(0, torch.int32, words, self.columns),
            # For each tile and column. Infinite if an entry was not finite.
            "scales": part(self.scales_at, torch.bfloat16, self.tiles, self.columns),
            # For each row and group: its span, and the code of zero.
            "grids": part(self.grids_at, torch.uint8, self.rows, groups, 2),
            "centers": part(self.centers_at, torch.float32, self.features * self.finds_centers),
        }


def places(rows: int, columns: int, bits: int, centers: int) -> tuple[int, int, int, int]:
    """Return the words at which the scales, the grids and the centers start, and the end.

    Each start is a multiple of 16, for wide loads. A size may be a compiler's symbol.
    """
    words = ceil_div(rows, 32 // bits)
    scales = 16 * ceil_div(words * columns, 16)
    grids = scales + 16 * ceil_div(ceil_div(words, WORDS) * columns, 32)
    end = grids + 16 * ceil_div(rows * ceil_div(columns, WORD), 32)
    return scales, grids, end, end + centers
