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

from typing import NamedTuple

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


class Quantized(NamedTuple):
    codes: torch.Tensor  # int32. A word holds one column of ``32 // bits`` rows, the first lowest.
    scales: torch.Tensor  # bf16, for each tile and column. Infinite if an entry was not finite.
    grids: torch.Tensor  # uint8, for each row and group: its span, and the code of zero.


def _shapes(rows: int, columns: int, bits: int) -> tuple[tuple[int, ...], ...]:
    words = ceil_div(rows, 32 // bits)
    return (words, columns), (ceil_div(words, WORDS), columns), (rows, ceil_div(columns, WORD), 2)


def blank(like: torch.Tensor, bits: int) -> Quantized:
    rows, columns = like.shape
    codes, scales, grids = _shapes(rows, columns, bits)
    return Quantized(
        like.new_empty(codes, dtype=torch.int32),
        like.new_empty(scales, dtype=torch.bfloat16),
        like.new_empty(grids, dtype=torch.uint8),
    )


def blank_matrix(packed: Quantized, dtype: torch.dtype) -> torch.Tensor:
    return packed.codes.new_empty((packed.grids.shape[0], packed.codes.shape[1]), dtype=dtype)


def check(
    matrix: torch.Tensor,
    packed: Quantized,
    bits: int,
    centers: torch.Tensor | None,
    by_column: bool,
) -> None:
    """Raw addresses reach compiled code, so this is the last place to catch a wrong layout."""
    rows, columns = matrix.shape
    codes, scales, grids = packed
    whole = codes.is_contiguous() and scales.is_contiguous() and grids.is_contiguous()
    if not whole or (codes.shape, scales.shape, grids.shape) != _shapes(rows, columns, bits):
        raise ValueError(f"the packed tensor does not fit {rows} rows of {columns} entries")
    check_matrix(matrix, centers, by_column)


def check_matrix(matrix: torch.Tensor, centers: torch.Tensor | None, by_column: bool) -> None:
    rows, columns = matrix.shape
    fits = columns <= 1 or matrix.stride(1) == 1
    if centers is not None:
        fits &= centers.shape == (columns if by_column else rows,) and centers.is_contiguous()
        fits &= centers.dtype is torch.float32
    if not fits:
        raise ValueError(f"a stride or a center does not fit {rows} rows of {columns} entries")
