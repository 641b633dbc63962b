"""Rounding to floats of a few bits, and adding them up. `kernels.small_floats` defines both."""

from typing import Any

import numpy as np
import torch
from llvmlite import ir
from numba import types
from numpy import float32, int32, int64

from slimgrad.kernels.cpu import simd, wire
from slimgrad.kernels.cpu.codegen import (
    FLOATS,
    I32,
    INTS,
    LANES,
    Builder,
    Lanes,
    Value,
    broadcast,
    greater,
    magnitude_bits,
    operation,
)
from slimgrad.kernels.cpu.compiling import kernel
from slimgrad.kernels.cpu.launch import Table, row, stream, tabulate
from slimgrad.kernels.operands import Exchange, Operand, Vector, check_terms, shape_of
from slimgrad.kernels.small_floats import (
    BLOCK,
    LEAST_SCALE,
    MOST_SCALE,
    Rounded,
    SmallFloat,
    block_lengths,
)

_BYTES = ir.VectorType(ir.IntType(8), LANES)
_INFINITY = 0x7F800000


def extract(form: SmallFloat, source: Operand) -> tuple[Rounded, float]:
    """Round a Sum, and return its largest magnitude after that, or NaN if it is not finite.

    The state of an Exchange is left with the Sum less what was rounded.
    """
    check_terms(source)
    shape = shape_of(source)
    codes = np.empty(shape.size + LANES, np.uint8)
    scales = np.empty(len(block_lengths(shape)), np.int16)
    table, block = tabulate(source, shape), np.empty(BLOCK, float32)
    if isinstance(source, Exchange) and source.afterwards is not source.state:
        raise TypeError("this kernel cannot round an Exchange with a rest")
    count, peak = _extract(table, _constants(form), codes, scales, block)
    rounded = torch.from_numpy(codes[:count]), torch.from_numpy(scales).view(torch.bfloat16)
    return Rounded(*rounded), peak


def add(form: SmallFloat, out: Vector, rounded: Rounded, weight: float, first: bool) -> None:
    """``out += weight * rounded``, where the `first` term finds zeros."""
    codes, scales = rounded.codes.numpy(), rounded.scales.view(torch.int16).numpy()
    lengths = block_lengths(out)
    if len(scales) != len(lengths) or len(codes) != lengths[scales != 0].sum():
        raise ValueError(f"{len(codes)} codes and {len(scales)} scales do not fit the Vector")
    places = np.array(out.offsets), np.array(out.addresses)
    last = np.zeros(LANES, np.uint8)
    _add(places, _constants(form), (codes, scales, last), float32(weight), first)


def _constants(form: SmallFloat) -> tuple[int, int, int]:
    """Return the mantissa's bits, the sign's place, and what fp32's bias is more than ours."""
    return form.mantissa, sum(form), 128 - (1 << form.exponent - 1)


class _Form:
    """The `_constants`, and what follows from them, in every lane."""

    def __init__(self, builder: Builder, constants: Value) -> None:
        mantissa, sign, bias = (
            broadcast(builder, builder.trunc(builder.extract_value(constants, i), I32))
            for i in range(3)
        )
        self.dropped, self.to_sign = builder.sub(INTS(23), mantissa), builder.sub(INTS(31), sign)
        self.largest = builder.sub(builder.shl(INTS(1), sign), INTS(1))
        self.offset, self.normal = builder.shl(bias, mantissa), builder.shl(INTS(1), mantissa)
        # The subnormals' step, and two over it.
        power = builder.sub(builder.add(bias, INTS(1)), mantissa)
        self.step, self.halves = (
            builder.bitcast(builder.shl(biased, INTS(23)), FLOATS)
            for biased in (power, builder.sub(INTS(255), power))
        )


_CONSTANTS = types.UniTuple(types.int64, 3)


@operation(Lanes, Lanes, types.float32, _CONSTANTS)
def _nearest(builder: Builder, lanes: Value, scale: Value, constants: Value) -> Value:
    """Return the codes of the quotients, as int32."""
    form, quotients = _Form(builder, constants), builder.fdiv(lanes, broadcast(builder, scale))

    def lesser(a: Value, b: Value) -> Value:
        return builder.select(builder.icmp_signed("<", a, b), a, b)

    # Both count half steps. Each is right in its own range, and the smaller one outside of it.
    keys = magnitude_bits(builder, quotients)
    least_normal = builder.shl(builder.add(form.offset, form.normal), form.dropped)
    small = builder.bitcast(lesser(keys, least_normal), FLOATS)
    subnormal = builder.fptosi(builder.fmul(small, form.halves), INTS)
    normal = builder.lshr(keys, builder.sub(form.dropped, INTS(1)))
    halves = greater(builder, subnormal, builder.sub(normal, builder.shl(form.offset, INTS(1))))
    steps = lesser(builder.lshr(builder.add(halves, INTS(1)), INTS(1)), form.largest)
    negative = builder.and_(builder.bitcast(lanes, INTS), builder.neg(steps))
    sign = builder.lshr(builder.and_(negative, INTS(-(1 << 31))), form.to_sign)
    return builder.bitcast(builder.or_(steps, sign), FLOATS)


@operation(Lanes, Lanes, _CONSTANTS)
def _levels(builder: Builder, lanes: Value, constants: Value) -> Value:
    form, codes = _Form(builder, constants), builder.bitcast(lanes, INTS)
    steps = builder.and_(codes, form.largest)
    subnormal = builder.bitcast(builder.fmul(builder.sitofp(steps, FLOATS), form.step), INTS)
    normal = builder.shl(builder.add(steps, form.offset), form.dropped)
    keys = builder.select(builder.icmp_signed("<", steps, form.normal), subnormal, normal)
    sign = builder.and_(builder.shl(codes, form.to_sign), INTS(-(1 << 31)))
    return builder.bitcast(builder.or_(keys, sign), FLOATS)


@operation(types.void, types.int64, Lanes)
def _store_codes(builder: Builder, address: Value, codes: Value) -> None:
    narrow = builder.trunc(builder.bitcast(codes, INTS), _BYTES)
    builder.store(narrow, builder.inttoptr(address, _BYTES.as_pointer()), align=1)


@operation(Lanes, types.int64)
def _load_codes(builder: Builder, address: Value) -> Value:
    narrow = builder.load(builder.inttoptr(address, _BYTES.as_pointer()), align=1)
    return builder.bitcast(builder.zext(narrow, INTS), FLOATS)


@kernel
def _extract(
    table: Table, form: Any, codes: np.ndarray, scales: np.ndarray, block: np.ndarray
) -> tuple[int, Any]:
    offsets, held, out = table[0], int64(block.ctypes.data), int64(codes.ctypes.data)
    number, count, peak = 0, 0, float32(0)
    for part in range(len(offsets) - 1):
        terms = row(table, part)
        for first in range(offsets[part], offsets[part + 1], BLOCK):
            length = min(BLOCK, offsets[part + 1] - first)
            sums, most = simd.splat(float32(0)), int32(0)
            for i in range(0, length, LANES):
                lanes = stream(terms, first + i, length - i)
                simd.store(held + 4 * i, lanes, LANES)
                sums = simd.add(sums, simd.magnitude(lanes))
            for i in range(length):
                most = max(most, int32(simd.int32s(held)[i] & 0x7FFFFFFF))
            mean = simd.total(sums) / float32(length)
            scales[number], number = 0, number + 1
            if most >= _INFINITY:
                peak = float32(np.nan)
            elif mean > 0:
                mean = min(max(mean, float32(LEAST_SCALE)), float32(MOST_SCALE))
                scales[number - 1] = bits = wire.bf16(float32(mean).view(int32))
                scale = int32(bits << 16).view(float32)
                for i in range(0, length, LANES):
                    for vector in range(2):  # The next block arrives meanwhile.
                        simd.prefetch(terms[0][vector] + 4 * (first + BLOCK + i))
                    lanes = simd.load(held + 4 * i, LANES)
                    nearest = _nearest(lanes, scale, form)
                    _store_codes(out + count + i, nearest)
                    if terms[3]:
                        left = simd.add(lanes, simd.times(_levels(nearest, form), -scale))
                        simd.store(terms[0][1] + 4 * (first + i), left, length - i)
                count += length
                top = _levels(_nearest(simd.splat(int32(most).view(float32)), scale, form), form)
                if simd.most(top) * scale > peak:
                    peak = simd.most(top) * scale
    return count, peak


@kernel
def _add(places: Any, form: Any, rounded: Any, weight: float, first: bool) -> None:
    offsets, addresses = places
    codes, scales, last = rounded
    number = taken = 0
    for part in range(len(addresses)):
        size = offsets[part + 1] - offsets[part]
        for start in range(0, size, BLOCK):
            bits, number = scales[number], number + 1
            scale = int32(bits << 16).view(float32)
            for position in range(start, min(start + BLOCK, size), LANES):
                at, length = addresses[part] + 4 * position, min(size - position, LANES)
                simd.prefetch(at + 4 * BLOCK)
                lanes = simd.splat(float32(0))
                if bits:
                    source = int64(codes.ctypes.data) + taken
                    if length < LANES:  # A whole load could leave the codes' memory.
                        for i in range(length):
                            last[i] = codes[taken + i]
                        source = int64(last.ctypes.data)
                    lanes = simd.times(_levels(_load_codes(source), form), scale)
                    taken += length
                lanes = simd.times(lanes, weight)
                simd.store(at, lanes if first else simd.add(simd.load(at, length), lanes), length)


@kernel
def pair(codes: np.ndarray, pairs: np.ndarray) -> None:
    """Put two codes of four bits in each byte."""
    both, out = simd.uint16s(codes.ctypes.data), simd.uint8s(pairs.ctypes.data)
    for i in range(min(len(codes) // 2, len(pairs))):
        out[i] = both[i] | both[i] >> 4


@kernel
def unpair(pairs: np.ndarray, codes: np.ndarray) -> None:
    both, source = simd.uint16s(codes.ctypes.data), simd.uint8s(pairs.ctypes.data)
    for i in range(min(len(codes) // 2, len(pairs))):
        both[i] = (source[i] | source[i] << 4) & 0x0F0F
