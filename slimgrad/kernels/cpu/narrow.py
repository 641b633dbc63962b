"""Vector operations for activations: lanes that are narrower in memory, and fields of bits."""

from collections.abc import Callable
from typing import Any

import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils

from slimgrad.kernels.cpu.codegen import (
    FLOATS,
    I32,
    I64,
    INTS,
    LANES,
    Builder,
    Lanes,
    Value,
    broadcast,
    call,
    first_lanes,
    operation,
    pick,
)

# A type's kind is a number whose bits above the lowest are its size in bytes.
FP32, BF16, FP16, BOOL = 8, 4, 5, 2
KINDS = {torch.float32: FP32, torch.bfloat16: BF16, torch.half: FP16, torch.bool: BOOL}

_SHORTS, _BYTES = (ir.VectorType(ir.IntType(bits), LANES) for bits in (16, 8))
_HALVES = ir.VectorType(ir.HalfType(), LANES)
_IN_MEMORY = {FP32: INTS, BF16: _SHORTS, FP16: _SHORTS, BOOL: _BYTES}


def _widened(builder: Builder, raw: Value, kind: int) -> Value:
    if kind == FP16:
        return builder.fpext(builder.bitcast(raw, _HALVES), FLOATS)
    if kind == BOOL:
        return builder.uitofp(raw, FLOATS)
    if kind == BF16:
        raw = builder.shl(builder.zext(raw, INTS), INTS(16))
    return builder.bitcast(raw, FLOATS)


def _narrowed(builder: Builder, lanes: Value, kind: int) -> Value:
    if kind == FP16:
        return builder.bitcast(builder.fptrunc(lanes, _HALVES), _SHORTS)
    if kind == BOOL:
        return builder.zext(builder.fcmp_unordered("!=", lanes, FLOATS(None)), _BYTES)
    bits = builder.bitcast(lanes, INTS)
    if kind == FP32:
        return bits
    odd = builder.and_(builder.lshr(bits, INTS(16)), INTS(1))
    near = builder.lshr(builder.add(builder.add(bits, INTS(0x7FFF)), odd), INTS(16))
    is_nan = builder.fcmp_unordered("uno", lanes, lanes)
    return builder.trunc(builder.select(is_nan, INTS(0x7FC0), near), _SHORTS)


def _each_case(
    builder: Builder, kind: Value, count: Value, emit: Callable[[int, Any], None]
) -> None:
    """Call ``emit(kind, the lanes in use or None for all)`` in a branch for each case."""
    whole = builder.icmp_signed(">=", count, I64(LANES))
    for known in _IN_MEMORY:
        with (
            builder.if_then(builder.icmp_signed("==", kind, I64(known))),
            builder.if_else(whole, likely=True) as (full, short),
        ):
            with full:
                emit(known, None)
            with short:
                emit(known, first_lanes(builder, count))


@operation(Lanes, types.int64, types.int64, types.int64)
def load(builder: Builder, address: Value, count: Value, kind: Value) -> Value:
    """Read up to `count` entries of a kind. The other lanes are zero."""
    result = cgutils.alloca_once(builder, FLOATS)

    def emit(known: int, used: Any) -> None:
        vector = _IN_MEMORY[known]
        pointer = builder.inttoptr(address, vector.as_pointer())
        if used is None:
            raw = builder.load(pointer, align=1)
        else:
            name = f"llvm.masked.load.v64{vector.element}.p0"
            raw = call(builder, name, vector, pointer, I32(1), used, vector(None))
        builder.store(_widened(builder, raw, known), result)

    _each_case(builder, kind, count, emit)
    return builder.load(result)


@operation(types.void, types.int64, Lanes, types.int64, types.int64)
def store(builder: Builder, address: Value, lanes: Value, count: Value, kind: Value) -> None:
    """Write up to `count` entries, rounded to the nearest of a kind."""

    def emit(known: int, used: Any) -> None:
        raw = _narrowed(builder, lanes, known)
        pointer = builder.inttoptr(address, raw.type.as_pointer())
        if used is None:
            builder.store(raw, pointer, align=1)
        else:
            name = f"llvm.masked.store.v64{raw.type.element}.p0"
            call(builder, name, ir.VoidType(), raw, pointer, I32(1), used)

    _each_case(builder, kind, count, emit)


@operation(Lanes, Lanes, Lanes)
def product(builder: Builder, a: Value, b: Value) -> Value:
    return builder.fmul(a, b)


@operation(Lanes, Lanes, Lanes)
def difference(builder: Builder, a: Value, b: Value) -> Value:
    return builder.fsub(a, b)


@operation(Lanes, Lanes, Lanes)
def scaled(builder: Builder, lanes: Value, factors: Value) -> Value:
    """Multiply, but give zero for a factor of zero, even beside inf or NaN."""
    used = builder.fcmp_ordered(">", factors, FLOATS(None))
    return builder.select(used, builder.fmul(lanes, factors), FLOATS(None))


@operation(Lanes, Lanes, types.float32, types.float32)
def codes(builder: Builder, lanes: Value, origin: Value, top: Value) -> Value:
    """Round, add `origin`, and clamp to between 0 and `top`. The lanes then hold integers' bits."""
    whole = call(builder, "llvm.rint.v64f32", FLOATS, lanes)
    lanes = pick(builder, ">", builder.fadd(whole, broadcast(builder, origin)), FLOATS(None))
    lanes = pick(builder, "<", lanes, broadcast(builder, top))
    return builder.bitcast(builder.fptosi(lanes, INTS), FLOATS)


@operation(Lanes, Lanes, Lanes, types.int32)
def with_field(builder: Builder, words: Value, field: Value, shift: Value) -> Value:
    field = builder.shl(builder.bitcast(field, INTS), broadcast(builder, shift))
    return builder.bitcast(builder.or_(builder.bitcast(words, INTS), field), FLOATS)


@operation(Lanes, Lanes, types.int32, types.int32)
def field_of(builder: Builder, words: Value, shift: Value, mask: Value) -> Value:
    field = builder.lshr(builder.bitcast(words, INTS), broadcast(builder, shift))
    return builder.sitofp(builder.and_(field, broadcast(builder, mask)), FLOATS)
