"""Writing and reading one shard's message, at raw addresses. `kernels.shards` gives the layout.

`shard` is a row of `Shards.table`. Buffers of entries have room for 64 lanes past their end.
"""

import numpy as np
from numpy import float32, int32, int64, uint32, uint64

from slimgrad.kernels.cpu import simd
from slimgrad.kernels.cpu.compiling import inline, inner
from slimgrad.kernels.operands import NAN_BITS
from slimgrad.kernels.shards import (
    BF16,
    CHECK_TOTAL,
    COUNT,
    FP32,
    HEADER,
    INT8,
    LENGTH,
    LOW,
    LOW_WORDS,
    SOME,
    START,
    STEP,
    WORDS,
)

LANES = simd.LANES
_KEY, _INFINITY, _LARGEST_BF16 = 0x7FFFFFFF, 0x7F800000, 0x7F7F0000
_LEAST_SCALE, _MOST_SCALE = np.finfo(float32).tiny, float32(np.finfo(float32).max / 128)
_ONE, _SIX, _LAST = map(uint64, (1, 6, 63))


@inner
def shortfall(message: int, size: int) -> int32:
    """Return what the message's words lack of their total, which is zero once it is sealed."""
    words, total = simd.int32s(message), int32(0)
    for i in range(size >> 2):
        total = int32(total + words[i])
    return int32(CHECK_TOTAL - total)


@inner
def write_indices(message: int, shard: simd.Pointer, indices: int) -> None:
    """The message's bytes must be zero."""
    count, start, low, step = shard[COUNT], shard[START], shard[LOW], shard[STEP]
    index = simd.int32s(indices)
    if not shard[WORDS]:
        return
    for i in range(count, count + 8):
        index[i] = start
    # Each write's upper bytes are zeros, in words that are still to be written.
    if 0 < low <= 8:
        for eighth in range((count + 7) >> 3):
            word = simd.join_low_bits(indices + 32 * eighth, start, low)
            simd.write_word(message + HEADER + eighth * low, word)
    elif low:
        word = uint64(0)
        for i in range(count):
            bit = i * low
            word |= uint64((index[i] - start) & ((1 << low) - 1)) << uint64(bit & 7)
            simd.write_word(message + HEADER + (bit >> 3), word)
            word >>= uint64(((bit & 7) + low) & ~7)
    high = message + HEADER + 8 * shard[LOW_WORDS]
    word = at = uint64(0)
    for i in range(count):
        place = uint64(((index[i] - start) >> low) + i * step)
        word = simd.if_equal(at, place >> _SIX, word) | _ONE << (place & _LAST)
        at = place >> _SIX
        simd.write_word(high + 8 * int64(at), word)


@inner
def read_indices(message: int, shard: simd.Pointer, indices: int, spare: int) -> bool:
    """Say whether the words were a valid code. This writes `count` indices and no more."""
    count, start, low, step = shard[COUNT], shard[START], shard[LOW], shard[STEP]
    index, place, lows = simd.int32s(indices), simd.int32s(spare), message + HEADER
    if not shard[WORDS]:
        for i in range(count):
            index[i] = start + i
        return True
    highs, found, last = lows + 8 * shard[LOW_WORDS], 0, 0
    for at in range(shard[WORDS] - shard[LOW_WORDS]):
        word = simd.read_word(highs + 8 * at)
        found += simd.store_places(spare + 4 * found, LANES * at, word)
        last = LANES * at if word else last
        if found > count:
            return False
    if found < count:
        return False
    # The high parts never fall, so if the last is in range, none overflows.
    if last + (place[count - 1] & 63) - (count - 1) * step > (shard[LENGTH] - 1) >> low:
        return False
    # The high words follow the low ones, so these reads of 8 bytes stay inside.
    eighths = count >> 3 if low <= 8 else 0
    for eighth in range(eighths):
        word = simd.read_word(lows + eighth * low)
        simd.add_low_bits(indices, spare, 8 * eighth, word, low, step, start)
    for i in range(8 * eighths, count):
        bits = int64(simd.read_word(lows + (i * low >> 3)) >> uint64(i * low & 7))
        index[i] = start + ((place[i] - i * step) << low | bits & ((1 << low) - 1))
    falls = int32(0)
    for i in range(count - 1):
        falls = int32(falls | int32(index[i + 1] - index[i] - 1))
    return bool(falls >= 0) and bool(uint32(index[count - 1] - start) < shard[LENGTH])


@inline
def bf16(bits: int) -> int:
    """Round to the nearest even, but never to inf."""
    key = min(bits & _KEY, _LARGEST_BF16)
    rounded = (key + 0x7FFF + (key >> 16 & 1)) >> 16 | (bits >> 16 & 0x8000)
    return rounded if bits & _KEY < _INFINITY else NAN_BITS >> 16


@inner
def write_values(data: int, form: int, values: int, count: int) -> None:
    bits, groups = simd.int32s(values), (count + LANES - 1) // LANES
    simd.store(values + 4 * count, simd.splat(float32(0)), LANES)
    if form == FP32:
        for i in range(count):
            simd.int32s(data)[i] = bits[i] if bits[i] & _KEY < _INFINITY else NAN_BITS
    elif form == BF16:
        for i in range(count):
            simd.uint16s(data)[i] = bf16(bits[i])
    elif form == INT8:
        for group in range(groups):
            lanes = simd.load(values + 4 * LANES * group, LANES)
            if simd.reaching(lanes, _INFINITY):
                simd.int32s(data)[group] = NAN_BITS
                continue
            scale = simd.most(simd.magnitude(lanes)) / float32(127)
            scale = min(max(scale, _LEAST_SCALE), _MOST_SCALE)
            simd.write_float(data + 4 * group, scale)
            for i in range(LANES * group, min(LANES * group + LANES, count)):
                steps = np.rint(simd.floats(values)[i] / scale)
                simd.int8s(data + 4 * groups)[i] = int32(
                    min(max(steps, float32(-127)), float32(127))
                )
    else:
        for group in range(groups):
            lanes = simd.load(values + 4 * LANES * group, LANES)
            word, sizes = simd.sign_bits(lanes), simd.magnitude(lanes)
            length, moving = min(count - LANES * group, LANES), simd.reaching(lanes, 1)
            if simd.count_bits(moving) == length or simd.reaching(lanes, _INFINITY):
                code = bf16(float32(simd.total(sizes) / float32(length)).view(int32))
            else:
                up = simd.total(simd.only(moving & ~word, sizes))
                down = simd.total(simd.only(moving & word, sizes))
                word = moving & (word if down > up else ~word)
                mean = float32(max(up, down) / float32(max(simd.count_bits(word), 1)))
                code = bf16(mean.view(int32)) & ~1 | SOME | int64(down > up)
            simd.write_word(data + 8 * group, word)
            simd.uint16s(data + 8 * groups)[group] = code


@inner
def read_values(data: int, form: int, values: int, count: int) -> None:
    """This writes `count` entries and no more."""
    bits, groups = simd.int32s(values), (count + LANES - 1) // LANES
    if form == FP32:
        for i in range(count):
            bits[i] = simd.int32s(data)[i]
    elif form == BF16:
        for i in range(count):
            bits[i] = simd.uint16s(data)[i] << 16
    elif form == INT8:
        for group in range(groups):
            scale = simd.read_float(data + 4 * group)
            for i in range(LANES * group, min(LANES * group + LANES, count)):
                simd.floats(values)[i] = float32(simd.int8s(data + 4 * groups)[i]) * scale
    else:
        for group in range(groups):
            word, code = (
                simd.read_word(data + 8 * group),
                int64(simd.uint16s(data + 8 * groups)[group]),
            )
            if code & SOME:
                mean = int32((code & (SOME - 2)) << 16 | (code & 1) << 31).view(float32)
                lanes = simd.masked(word, mean)
            else:
                lanes = simd.signed(word, int32(code << 16).view(float32))
            lanes = simd.add(simd.splat(float32(0)), lanes)  # No negative zeros.
            simd.store(values + 4 * LANES * group, lanes, count - LANES * group)
