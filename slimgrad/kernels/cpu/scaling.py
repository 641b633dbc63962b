"""Scaling tensors in place."""

import numpy as np
import torch

from slimgrad.kernels.cpu import narrow, simd, tagged
from slimgrad.kernels.cpu.compiling import kernel
from slimgrad.kernels.cpu.launch import spread
from slimgrad.kernels.operands import Vector, check_factor

LANES = simd.LANES


def scale(out: Vector, factor: torch.Tensor, divide: bool) -> None:
    check_factor(factor, out)
    given = np.array(out.offsets), np.array(out.tagged), np.float32(factor.item()), divide
    if given[2] != 1:
        spread(lambda start, stop: _scale(*given, start, stop), out)


@kernel
def _scale(
    offsets: np.ndarray, addresses: np.ndarray, factor: float, divide: bool, start: int, stop: int
) -> None:
    by = simd.splat(factor)
    for part in range(len(addresses)):
        address, end = addresses[part], min(stop, offsets[part + 1]) - offsets[part]
        for at in range(max(start - offsets[part], 0), end, LANES):
            x = tagged.stream(address, at, end - at)
            x = narrow.ratio(x, by) if divide else narrow.product(x, by)
            tagged.store(address, at, x, end - at)
