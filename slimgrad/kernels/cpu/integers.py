"""Vector operations on lanes that hold the bits of int32 numbers."""

from collections.abc import Callable
from typing import Any

from numba import types

from slimgrad.kernels.cpu.codegen import (
    FLOATS,
    I64,
    INTS,
    LANES,
    Builder,
    Lanes,
    Value,
    broadcast,
    fold,
    greater,
    operation,
)


def _binary(combine: Callable[[Builder, Value, Value], Value]) -> Any:
    def emit(builder: Builder, a: Value, b: Value) -> Value:
        result = combine(builder, builder.bitcast(a, INTS), builder.bitcast(b, INTS))
        return builder.bitcast(result, FLOATS)

    return operation(Lanes, Lanes, Lanes)(emit)


add, subtract, multiply = _binary(Builder.add), _binary(Builder.sub), _binary(Builder.mul)
both, either, shift_right = _binary(Builder.and_), _binary(Builder.or_), _binary(Builder.lshr)
maximum = _binary(greater)
minimum = _binary(lambda builder, a, b: builder.select(builder.icmp_signed("<", a, b), a, b))


@operation(Lanes, types.int32)
def splat(builder: Builder, scalar: Value) -> Value:
    return builder.bitcast(broadcast(builder, scalar), FLOATS)


@operation(Lanes, types.int32)
def multiples(builder: Builder, step: Value) -> Value:
    """Count from zero in steps, modulo 2**32."""
    return builder.bitcast(builder.mul(broadcast(builder, step), INTS(list(range(LANES)))), FLOATS)


@operation(types.uint64, Lanes, Lanes)
def above(builder: Builder, a: Value, b: Value) -> Value:
    flags = builder.icmp_signed(">", builder.bitcast(a, INTS), builder.bitcast(b, INTS))
    return builder.bitcast(flags, I64)


@operation(Lanes, Lanes, Lanes, Lanes, Lanes)
def if_above(builder: Builder, a: Value, b: Value, then: Value, otherwise: Value) -> Value:
    flags = builder.icmp_signed(">", builder.bitcast(a, INTS), builder.bitcast(b, INTS))
    return builder.select(flags, then, otherwise)


@operation(types.int32, Lanes)
def total(builder: Builder, lanes: Value) -> Value:
    return fold(builder, builder.bitcast(lanes, INTS), builder.add)
