"""Flags in words, a byte at a time: a thread's eight entries then need no other thread's."""

import triton
import triton.language as tl


@triton.jit
def store_flags(words: tl.tensor, start: tl.tensor, stop: tl.tensor, flags: tl.tensor) -> None:
    """Write the bytes that begin from bit `start`, a multiple of 8, and before bit `stop`."""
    BYTES: tl.constexpr = flags.shape[0] // 8
    packed = tl.sum(tl.reshape(flags.to(tl.int32), [BYTES, 8]) << tl.arange(0, 8)[None, :], axis=1)
    at = (start >> 3) + tl.arange(0, BYTES)
    tl.store(words.to(tl.pointer_type(tl.uint8)) + at, packed.to(tl.uint8), at * 8 < stop)


@triton.jit
def load_flags(
    words: tl.tensor, start: tl.tensor, stop: tl.tensor, COUNT: tl.constexpr
) -> tl.tensor:
    """Read them back, as 0 or 1. Later bytes are zeros."""
    at = (start >> 3) + tl.arange(0, COUNT // 8)
    packed = tl.load(words.to(tl.pointer_type(tl.uint8)) + at, at * 8 < stop, other=0).to(tl.int32)
    return tl.reshape(packed[:, None] >> tl.arange(0, 8)[None, :] & 1, [COUNT])
