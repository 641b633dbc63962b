"""The two passes of a softmax over a slice of its columns, in plain torch.

Other backends equal these up to rounding, since each has its own exponential.
"""

from typing import NamedTuple

import torch
from torch import Tensor


class ByRow(NamedTuple):
    """Columns with an entry for each row, in fp32 but for the places. This backend takes fp64."""

    tops: Tensor  # Taken from the entries, before the exponential.
    factors: Tensor  # Of the exponentials.
    places: Tensor  # int64: the one word whose entry gets the value added.
    values: Tensor


def normalizers(x: Tensor) -> tuple[Tensor, Tensor]:
    """Return, as columns of fp32 or wider, each row's top and the sum of ``exp(x - top)``.

    A top is the largest entry, moved into the finite range. A NaN makes the sum NaN.
    """
    x = x.to(torch.promote_types(x.dtype, torch.float32))
    tops = x.amax(1, keepdim=True).clamp_(torch.finfo(x.dtype).min, torch.finfo(x.dtype).max)
    return tops, (x - tops).exp_().sum(1, keepdim=True)


def exponentials(x: Tensor, start: int, by_row: ByRow, dtype: torch.dtype) -> Tensor:
    """Return ``exp(x - tops) * factors``, plus each row's value if its place is in this slice.

    That is a cross-entropy's gradient. The slice's first column has the place `start`.
    """
    inside = (places := by_row.places - start).clamp(0, x.shape[1] - 1)
    scaled = (x - by_row.tops).exp_().mul_(by_row.factors)
    return scaled.scatter_add_(1, inside, by_row.values.where(inside == places, 0)).to(dtype)


def check(x: Tensor, by_row: ByRow) -> None:
    """Raw addresses reach compiled code, so this is the last place to catch a wrong column."""
    (rows, _), kinds = x.shape, (torch.float32, torch.float32, torch.int64, torch.float32)
    for column, dtype in zip(by_row, kinds, strict=True):
        fits = (column.shape, column.dtype, column.device) == ((rows, 1), dtype, x.device)
        if not (fits and column.is_contiguous()):
            raise ValueError(f"expected a column of {rows} entries of {dtype} on {x.device}")
