"""Reading and writing a part in fp32 or in bf16, by its address in `Vector.tagged`."""

import triton
import triton.language as tl

from slimgrad.kernels.cuda.halves import narrowed, widened


@triton.jit
def load(address: tl.tensor, at: tl.tensor, inside: tl.tensor) -> tl.tensor:
    if (address & 1) != 0:
        halves = (address - 1).to(tl.pointer_type(tl.int16))
        x = widened(tl.load(halves + at, inside, other=0), True)
    else:
        x = tl.load(address.to(tl.pointer_type(tl.float32)) + at, inside, other=0.0)
    return x


@triton.jit
def store(address: tl.tensor, at: tl.tensor, x: tl.tensor, inside: tl.tensor) -> None:
    if (address & 1) != 0:
        tl.store((address - 1).to(tl.pointer_type(tl.int16)) + at, narrowed(x, True), inside)
    else:
        tl.store(address.to(tl.pointer_type(tl.float32)) + at, x, inside)


@triton.jit
def advanced(address: tl.tensor, entries: tl.tensor) -> tl.tensor:
    return address + entries * (4 - 2 * (address & 1))
