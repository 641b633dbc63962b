"""Vector operations for activations: lanes that are narrower in memory, and fields of bits."""

from collections.abc import Callable, Iterable
from functools import partial, reduce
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

_WHOLE = 0x4B400000  # The bits of 1.5 * 2**23. Near it, fp32 numbers are the whole numbers.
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
    near = builder.add(builder.add(bits, INTS(0x7FFF)), odd)
    is_nan = builder.fcmp_unordered("uno", lanes, lanes)
    halves = builder.bitcast(
        builder.select(is_nan, INTS(0x7FC00000), near), ir.VectorType(_SHORTS.element, 2 * LANES)
    )
    return _shuffled(builder, halves, halves, range(1, 2 * LANES, 2))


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
def ratio(builder: Builder, a: Value, b: Value) -> Value:
    return builder.fdiv(a, b)


@operation(Lanes, Lanes, Lanes)
def difference(builder: Builder, a: Value, b: Value) -> Value:
    return builder.fsub(a, b)


@operation(Lanes, Lanes, Lanes)
def scaled(builder: Builder, lanes: Value, factors: Value) -> Value:
    """Multiply, but give zero for a factor of zero, even beside inf or NaN."""
    used = builder.fcmp_ordered(">", factors, FLOATS(None))
    return builder.select(used, builder.fmul(lanes, factors), FLOATS(None))


@operation(Lanes, types.float32, Lanes)
def quotient(builder: Builder, scalar: Value, lanes: Value) -> Value:
    return builder.fdiv(broadcast(builder, scalar), lanes)


def _shuffled(builder: Builder, a: Value, b: Value, picks: Iterable[int]) -> Value:
    picks = list(picks)
    return builder.shuffle_vector(a, b, ir.VectorType(I32, len(picks))(picks))


@operation(Lanes, Lanes)
def reaches(builder: Builder, lanes: Value) -> Value:
    """Begin to find the largest entry in lanes 0 to 7, and the largest negated one in 8 to 15."""
    quarters = [_shuffled(builder, lanes, lanes, range(at, at + 16)) for at in range(0, LANES, 16)]
    up = reduce(partial(pick, builder, ">"), quarters)
    down = builder.fneg(reduce(partial(pick, builder, "<"), quarters))
    halves = (
        _shuffled(builder, up, down, [*range(at, at + 8), *range(at + 16, at + 24)])
        for at in (0, 8)
    )
    run = pick(builder, ">", *halves)
    return _shuffled(builder, run, run, [*range(16)] * 4)


@operation(Lanes, Lanes, Lanes)
def evens(builder: Builder, a: Value, b: Value) -> Value:
    return _shuffled(builder, a, b, range(0, 2 * LANES, 2))


@operation(Lanes, Lanes, Lanes)
def odds(builder: Builder, a: Value, b: Value) -> Value:
    return _shuffled(builder, a, b, range(1, 2 * LANES, 2))


@operation(Lanes, Lanes, Lanes)
def pair_maxima(builder: Builder, a: Value, b: Value) -> Value:
    """Keep the larger of each two neighbours, of a and then of b."""
    return pick(builder, ">", *(_shuffled(builder, a, b, range(i, 2 * LANES, 2)) for i in (0, 1)))


@operation(Lanes, Lanes, types.int32)
def rounded(builder: Builder, lanes: Value, origin: Value) -> Value:
    """Round small numbers to the nearest even int32, and add `origin`."""
    bits = builder.bitcast(builder.fadd(lanes, builder.bitcast(INTS(_WHOLE), FLOATS)), INTS)
    offset = broadcast(builder, builder.sub(origin, I32(_WHOLE)))
    return builder.bitcast(builder.add(bits, offset), FLOATS)


@operation(Lanes, Lanes, Lanes, types.int32)
def with_field(builder: Builder, words: Value, field: Value, shift: Value) -> Value:
    field = builder.shl(builder.bitcast(field, INTS), broadcast(builder, shift))
    return builder.bitcast(builder.or_(builder.bitcast(words, INTS), field), FLOATS)


@operation(Lanes, Lanes, types.int32, types.int32, types.int32)
def field_of(builder: Builder, words: Value, shift: Value, mask: Value, origin: Value) -> Value:
    """Return a field of each word, less `origin`, as fp32."""
    field = builder.lshr(builder.bitcast(words, INTS), broadcast(builder, shift))
    field = builder.or_(builder.and_(field, broadcast(builder, mask)), INTS(_WHOLE))
    zero = broadcast(builder, builder.add(origin, I32(_WHOLE)))
    return builder.fsub(builder.bitcast(field, FLOATS), builder.bitcast(zero, FLOATS))
