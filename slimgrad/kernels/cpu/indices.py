"""Packing rising indices as Elias-Fano or as a bitmap."""

import numpy as np
import torch
from numpy import uint64

from slimgrad.errors import MessageError
from slimgrad.kernels.cpu import simd
from slimgrad.kernels.cpu.compiling import kernel
from slimgrad.kernels.operands import IndexCode

_ZERO, _ONE, _SIX, _LAST = map(uint64, (0, 1, 6, 63))


def pack_indices(indices: torch.Tensor, code: IndexCode) -> torch.Tensor:
    words = np.zeros(code.words, uint64)
    unsigned = indices.numpy().view(np.uint32)
    if code.low:
        _pack_low(unsigned, code.low, words.ctypes.data)
    _pack_high(unsigned, uint64(code.low), uint64(not code.bitmap), words[code.low_words :])
    return torch.from_numpy(words.view(np.int64))


def unpack_indices(words: torch.Tensor, code: IndexCode) -> torch.Tensor:
    indices = np.empty(code.count, np.int32)
    layout = uint64(code.low), uint64(not code.bitmap), code.low_words, code.size
    if len(words) != code.words or not _unpack(words.numpy().view(uint64), indices, *layout):
        raise MessageError(f"a message does not hold {code.count} rising indices below {code.size}")
    return torch.from_numpy(indices)


@kernel
def _pack_low(indices: np.ndarray, low: int, words: int) -> None:
    """The high words follow, and are still zeros, so these writes of 8 bytes do no harm."""
    eighths = len(indices) >> 3 if low <= 8 else 0
    for eighth in range(eighths):
        word = simd.join_low_bits(np.int64(indices.ctypes.data) + 32 * eighth, 0, low)
        simd.write_word(words + eighth * low, word)
    word = _ZERO
    for i in range(8 * eighths, len(indices)):
        word |= uint64(indices[i] & (1 << low) - 1) << uint64(i * low & 7)
        simd.write_word(words + (i * low >> 3), word)
        word >>= uint64((i * low & 7) + low & ~7)


@kernel
def _pack_high(indices: np.ndarray, low: uint64, step: uint64, words: np.ndarray) -> None:
    word = at = _ZERO
    for i in range(len(indices)):
        position = (uint64(indices[i]) >> low) + uint64(i) * step
        word = simd.if_equal(at, position >> _SIX, word) | _ONE << (position & _LAST)
        at = position >> _SIX
        words[at] = word


@kernel
def _unpack(
    words: np.ndarray, indices: np.ndarray, low: uint64, step: uint64, low_words: int, size: int
) -> bool:
    """Fill `indices`, and say whether the words were a valid code."""
    ones = 0
    for at in range(low_words, len(words)):
        ones += simd.count_bits(words[at])
    if ones != len(indices):
        return False
    mask = (_ONE << low) - _ONE
    base = np.int64(words.ctypes.data)
    i = bit = taken = _ZERO
    previous, rising = np.int64(-1), True
    for at in range(low_words, len(words)):
        word, first = words[at], uint64(at - low_words) << _SIX
        while word:
            # The high words follow the low ones, so this read of 8 bytes stays inside.
            bits = simd.read_word(base + 4 * np.int64(bit >> uint64(5))) >> (bit & uint64(31))
            index = np.int64((first + uint64(simd.lowest_bit(word)) - taken) << low | bits & mask)
            rising &= bool(index > previous)
            indices[i] = previous = index
            i += _ONE
            bit += low
            taken += step
            word &= word - _ONE
    return rising and bool(previous < size)
