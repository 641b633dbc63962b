"""Rounding to floats of a few bits, in plain torch. `cpu.small_floats` must equal it bit for bit.

Each block is divided by its scale: its mean magnitude, in bf16. Each part of a Vector starts a new
block. An entry's code is the byte with its sign, exponent and mantissa. Ties round away from zero,
and zero has no sign. A block whose mean is zero has a scale of zero, and no codes.
"""

from functools import cache
from typing import NamedTuple

import numpy as np
import torch

from slimgrad.kernels.operands import Vector

BLOCK = 1024
# Within these limits, neither a quotient nor a product is infinite.
LEAST_SCALE, MOST_SCALE = 1e-30, 1e33


class SmallFloat(NamedTuple):
    """Its bits, besides the sign. It has subnormals, and neither inf nor NaN."""

    exponent: int
    mantissa: int


class Rounded(NamedTuple):
    codes: torch.Tensor
    scales: torch.Tensor


def block_lengths(shape: Vector) -> np.ndarray:
    sizes = np.array(shape.sizes)
    blocks = -(-sizes // BLOCK)
    lengths, filled = np.full(blocks.sum(), BLOCK), sizes > 0
    lengths[blocks.cumsum()[filled] - 1] = (sizes[filled] - 1) % BLOCK + 1
    return lengths


def round_to(form: SmallFloat, vector: Vector, means: torch.Tensor) -> Rounded:
    """Take finite entries, and their blocks' mean magnitudes."""
    scales = means.clamp(LEAST_SCALE, MOST_SCALE).bfloat16() * (means > 0)
    spread, levels = _spread(scales, vector), _levels(form, vector.device)
    quotients, half = (vector.joined() / spread)[spread > 0], len(levels) // 2
    between = (levels[: half - 1] + levels[1:half]) / 2
    steps = torch.bucketize(quotients.abs(), between, out_int32=True, right=True).byte()
    return Rounded(steps.add_((quotients < 0) & (steps > 0), alpha=half), scales)


def expand(form: SmallFloat, rounded: Rounded, shape: Vector) -> torch.Tensor:
    spread, levels = _spread(rounded.scales, shape), _levels(form, shape.device)
    values = levels.index_select(0, rounded.codes.int() & len(levels) - 1)
    return torch.zeros_like(spread).masked_scatter_(spread > 0, values).mul_(spread)


@cache
def _levels(form: SmallFloat, device: torch.device) -> torch.Tensor:
    """Return the value of each code."""
    powers, fractions = np.divmod(np.arange(1 << sum(form)), 1 << form.mantissa)
    bias = (1 << form.exponent - 1) - 1
    sizes = ((powers > 0) + fractions / (1 << form.mantissa)) * 2.0 ** (powers.clip(1) - bias)
    return torch.tensor([*sizes, *-sizes], dtype=torch.float32, device=device)


def _spread(scales: torch.Tensor, shape: Vector) -> torch.Tensor:
    lengths = torch.from_numpy(block_lengths(shape)).to(shape.device)
    return scales.float().repeat_interleave(lengths, output_size=shape.size)
