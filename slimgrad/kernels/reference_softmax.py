"""The two passes of a softmax over a slice of its columns, in plain torch.

Other backends equal these up to rounding, since each has its own exponential.
"""

from typing import NamedTuple

import torch
from torch import Tensor


class ByRow(NamedTuple):
    """Columns. The places are int64, and the others fp32, or fp64 for this backend."""

    tops: Tensor
    factors: Tensor
    places: Tensor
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
    kinds = torch.float32, torch.float32, torch.int64, torch.float32
    for column, dtype in zip(by_row, kinds, strict=True):
        if (
            column.shape != (x.shape[0], 1)
            or column.dtype is not dtype
            or not column.is_contiguous()
        ):
            raise ValueError(f"expected a column of {len(x)} entries of {dtype}")
