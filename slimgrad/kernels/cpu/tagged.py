"""Reading and writing a part in fp32 or in bf16, by its address in `Vector.tagged`."""

from typing import Any

import numpy as np

from slimgrad.kernels.cpu import narrow, simd
from slimgrad.kernels.cpu.compiling import inline
from slimgrad.kernels.cpu.narrow import BF16
from slimgrad.kernels.operands import NAN_BITS

_AHEAD = 4096  # Bytes.


@inline
def load(address: int, at: int, count: int) -> Any:
    if address & 1:
        return narrow.load(address - 1 + 2 * at, count, BF16)
    return simd.load(address + 4 * at, count)


@inline
def stream(address: int, at: int, count: int) -> Any:
    """`load`, in the loop that walks over each entry once."""
    if address & 1:
        simd.prefetch_line(address + 2 * at + _AHEAD)
        simd.prefetch_line(address + 2 * at + _AHEAD + 64)
    else:
        simd.prefetch(address + 4 * at + _AHEAD)
    return load(address, at, count)


@inline
def store(address: int, at: int, lanes: Any, count: int) -> None:
    if address & 1:
        narrow.store(address - 1 + 2 * at, lanes, count, BF16)
    else:
        simd.store(address + 4 * at, lanes, count)


@inline
def subtract(address: int, at: int, amount: float) -> None:
    """From one entry."""
    if address & 1:
        entry = simd.uint16s(address - 1 + 2 * at)
        left = np.float32(np.uint32(np.int64(entry[0]) << 16).view(np.float32) - amount)
        bits = np.int64(left.view(np.uint32))
        entry[0] = (bits + 0x7FFF + (bits >> 16 & 1) if left == left else NAN_BITS) >> 16
    else:
        simd.floats(address + 4 * at)[0] -= amount
