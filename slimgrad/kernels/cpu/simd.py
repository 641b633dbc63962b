"""64 fp32 lanes as a numba value.

Each operation emits portable LLVM vector code, which LLVM lowers to the registers of the
machine at hand. 64 lanes make a comparison fill one word.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeAlias

from llvmlite import ir
from numba import types
from numba.core import cgutils

from slimgrad.kernels.cpu.codegen import (
    F32,
    FLAGS,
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
    fold,
    greater,
    magnitude_bits,
    operation,
    pick,
)

_LINE = 64  # Bytes in a cache line.
RUN = _LINE // 4

Pointer: TypeAlias = Any


def _prefetch(builder: Builder, address: Value, locality: int = 3) -> None:
    pointer = builder.inttoptr(address, ir.IntType(8).as_pointer())
    call(builder, "llvm.prefetch.p0", ir.VoidType(), pointer, I32(0), I32(locality), I32(1))


@operation(Lanes, types.int64, types.int64)
def load(builder: Builder, address: Value, count: Value) -> Value:
    """Read up to `count` entries. Memory past them is not touched, and their lanes are zero."""
    pointer = builder.inttoptr(address, FLOATS.as_pointer())
    result = cgutils.alloca_once(builder, FLOATS)
    whole = builder.icmp_signed(">=", count, I64(LANES))
    with builder.if_else(whole, likely=True) as (full, short):
        with full:
            builder.store(builder.load(pointer, align=4), result)
        with short:
            arguments = pointer, I32(4), first_lanes(builder, count), ir.Constant(FLOATS, None)
            builder.store(call(builder, "llvm.masked.load.v64f32.p0", FLOATS, *arguments), result)
    return builder.load(result)


@operation(types.void, types.int64, Lanes, types.int64)
def store(builder: Builder, address: Value, lanes: Value, count: Value) -> None:
    """Write up to `count` entries."""
    pointer = builder.inttoptr(address, FLOATS.as_pointer())
    whole = builder.icmp_signed(">=", count, I64(LANES))
    with builder.if_else(whole, likely=True) as (full, short):
        with full:
            builder.store(lanes, pointer, align=4)
        with short:
            arguments = lanes, pointer, I32(4), first_lanes(builder, count)
            call(builder, "llvm.masked.store.v64f32.p0", ir.VoidType(), *arguments)


@operation(Lanes, types.int64)
def load_run(builder: Builder, address: Value) -> Value:
    """Read RUN entries, repeated over the lanes."""
    run = builder.load(builder.inttoptr(address, ir.VectorType(F32, RUN).as_pointer()), align=4)
    return builder.shuffle_vector(run, run, INTS([lane % RUN for lane in range(LANES)]))


@operation(types.void, types.int64, Lanes)
def store_run(builder: Builder, address: Value, lanes: Value) -> None:
    run = builder.shuffle_vector(lanes, lanes, ir.VectorType(I32, RUN)(list(range(RUN))))
    builder.store(run, builder.inttoptr(address, run.type.as_pointer()), align=4)


@operation(types.void, types.int64)
def prefetch(builder: Builder, address: Value) -> None:
    """Ask for one load's worth of memory. Any address is safe."""
    for offset in range(0, 4 * LANES, _LINE):
        _prefetch(builder, builder.add(address, I64(offset)))


@operation(types.void, types.int64)
def prefetch_line(builder: Builder, address: Value) -> None:
    _prefetch(builder, address)


@operation(types.void, types.int64)
def prefetch_far(builder: Builder, address: Value) -> None:
    """Ask for a line in the second cache, which can wait for more lines at once than the first."""
    _prefetch(builder, address, 2)


@operation(Lanes, types.float32)
def splat(builder: Builder, scalar: Value) -> Value:
    return broadcast(builder, scalar)


@operation(Lanes, Lanes, Lanes)
def add(builder: Builder, a: Value, b: Value) -> Value:
    return builder.fadd(a, b)


@operation(Lanes, Lanes, types.float32)
def times(builder: Builder, lanes: Value, factor: Value) -> Value:
    return builder.fmul(lanes, broadcast(builder, factor))


@operation(Lanes, Lanes)
def squared(builder: Builder, lanes: Value) -> Value:
    return builder.fmul(lanes, lanes)


@operation(Lanes, types.uint64, Lanes)
def flipped(builder: Builder, word: Value, lanes: Value) -> Value:
    """Negate the lanes for which the word has a bit."""
    return builder.select(builder.bitcast(word, FLAGS), builder.fneg(lanes), lanes)


@operation(Lanes, Lanes)
def magnitude(builder: Builder, lanes: Value) -> Value:
    return builder.bitcast(magnitude_bits(builder, lanes), FLOATS)


@operation(types.float32, Lanes)
def total(builder: Builder, lanes: Value) -> Value:
    """Sum the lanes by adding halves."""
    return fold(builder, lanes, builder.fadd)


@operation(types.float32, Lanes)
def least(builder: Builder, lanes: Value) -> Value:
    return fold(builder, lanes, partial(pick, builder, "<"))


@operation(types.float32, Lanes)
def most(builder: Builder, lanes: Value) -> Value:
    return fold(builder, lanes, partial(pick, builder, ">"))


@operation(Lanes, Lanes, Lanes)
def larger(builder: Builder, magnitudes: Value, lanes: Value) -> Value:
    """Keep the larger magnitude in each lane. They are compared as integers, so NaN wins."""
    keys = greater(builder, builder.bitcast(magnitudes, INTS), magnitude_bits(builder, lanes))
    return builder.bitcast(keys, FLOATS)


@operation(types.int32, Lanes)
def largest_key(builder: Builder, lanes: Value) -> Value:
    return fold(builder, magnitude_bits(builder, lanes), partial(greater, builder))


@operation(types.uint64, Lanes)
def positive(builder: Builder, lanes: Value) -> Value:
    """Flag the lanes that are above zero, or NaN."""
    return builder.bitcast(builder.fcmp_unordered(">", lanes, ir.Constant(FLOATS, None)), I64)


@operation(Lanes, types.uint64, types.float32)
def masked(builder: Builder, word: Value, value: Value) -> Value:
    """Give `value` where the word has a bit, and zero elsewhere."""
    flags = builder.bitcast(word, FLAGS)
    return builder.select(flags, broadcast(builder, value), ir.Constant(FLOATS, None))


@operation(types.uint64, Lanes, types.int64)
def reaching(builder: Builder, lanes: Value, key: Value) -> Value:
    """Flag the lanes whose magnitude, read as an integer, is at least `key`."""
    below = broadcast(builder, builder.trunc(builder.sub(key, I64(1)), I32))
    return builder.bitcast(builder.icmp_signed(">", magnitude_bits(builder, lanes), below), I64)


@operation(types.uint64, Lanes)
def sign_bits(builder: Builder, lanes: Value) -> Value:
    negative = builder.icmp_signed("<", builder.bitcast(lanes, INTS), ir.Constant(INTS, None))
    return builder.bitcast(negative, I64)


@operation(Lanes, types.uint64, Lanes)
def only(builder: Builder, word: Value, lanes: Value) -> Value:
    """Keep the lanes for which the word has a bit, and zero the rest."""
    return builder.select(builder.bitcast(word, FLAGS), lanes, ir.Constant(FLOATS, None))


@operation(Lanes, types.uint64, types.float32)
def signed(builder: Builder, word: Value, scale: Value) -> Value:
    """Give `-scale` where the word has a bit, and `scale` elsewhere."""
    minus, plus = broadcast(builder, builder.fneg(scale)), broadcast(builder, scale)
    return builder.select(builder.bitcast(word, FLAGS), minus, plus)


@operation(types.int64, types.uint64)
def lowest_bit(builder: Builder, word: Value) -> Value:
    return builder.cttz(word, ir.IntType(1)(1))


@operation(types.int64, types.uint64)
def count_bits(builder: Builder, word: Value) -> Value:
    return builder.ctpop(word)


def _reader(result: Any, llvm_type: Any) -> Any:
    def read(builder: Builder, address: Value) -> Value:
        return builder.load(builder.inttoptr(address, llvm_type.as_pointer()), align=1)

    return operation(result, types.int64)(read)


read_float = _reader(types.float32, F32)
read_index = _reader(types.int32, I32)
read_word = _reader(types.uint64, I64)


@operation(types.void, types.int64, types.float32)
def write_float(builder: Builder, address: Value, value: Value) -> None:
    builder.store(value, builder.inttoptr(address, F32.as_pointer()), align=4)


@operation(types.void, types.int64, types.uint64)
def write_word(builder: Builder, address: Value, word: Value) -> None:
    builder.store(word, builder.inttoptr(address, I64.as_pointer()), align=1)


@operation(types.void, types.int64, types.int64)
def write_index(builder: Builder, address: Value, number: Value) -> None:
    """Write the low 32 bits."""
    builder.store(builder.trunc(number, I32), builder.inttoptr(address, I32.as_pointer()), align=1)


def _array(kind: Any, llvm_type: Any) -> Any:
    """Loops that index an address this way can be vectorized."""

    def pointer(builder: Builder, address: Value) -> Value:
        return builder.inttoptr(address, llvm_type.as_pointer())

    return operation(types.CPointer(kind), types.int64)(pointer)


floats = _array(types.float32, F32)
int8s = _array(types.int8, ir.IntType(8))
uint8s = _array(types.uint8, ir.IntType(8))
uint16s = _array(types.uint16, ir.IntType(16))
int32s = _array(types.int32, I32)
int64s = _array(types.int64, I64)


@operation(types.uint64, types.uint64, types.uint64, types.uint64)
def if_equal(builder: Builder, a: Value, b: Value, word: Value) -> Value:
    """Give the word if a equals b, and else zero, with no branch to mispredict."""
    chosen = builder.select(builder.icmp_unsigned("==", a, b), word, I64(0))
    chosen.set_metadata("unpredictable", builder.module.add_metadata([]))
    return chosen


_EIGHT, _EIGHT_WORDS = ir.VectorType(I32, 8), ir.VectorType(I64, 8)


def _eight(builder: Builder, address: Value) -> Value:
    return builder.inttoptr(address, _EIGHT.as_pointer())


def _eight_of(builder: Builder, scalar: Value) -> Value:
    return broadcast(builder, builder.trunc(scalar, I32), 8)


def _store_by_bytes(
    builder: Builder, address: Value, word: Value, make: Callable[[int, Value], Value]
) -> Value:
    """For each byte of the word, append ``make(its first bit, the places of its set bits)``."""
    name = "slimgrad.places"
    if name not in builder.module.globals:
        rows = [[bit for bit in range(8) if byte >> bit & 1] for byte in range(256)]
        data = cgutils.make_bytearray(b"".join(bytes(row).ljust(8, b"\0") for row in rows))
        cgutils.global_constant(builder.module, name, data).align = _LINE
    table = builder.bitcast(
        builder.module.globals[name], ir.VectorType(ir.IntType(8), 8).as_pointer()
    )
    for first in range(0, LANES, 8):
        byte = builder.and_(builder.lshr(word, I64(first)), I64(255))
        places = builder.zext(builder.load(builder.gep(table, [byte]), align=8), _EIGHT)
        builder.store(make(first, places), _eight(builder, address), align=4)
        address = builder.add(address, builder.shl(builder.ctpop(byte), I64(2)))
    return builder.ctpop(word)


@operation(types.int64, types.int64, Lanes, types.uint64)
def store_flagged(builder: Builder, address: Value, lanes: Value, word: Value) -> Value:
    """Write the flagged lanes side by side, and count them. The rest of 64 may get garbage."""
    whole = builder.bitcast(lanes, INTS)

    def permuted(first: int, places: Value) -> Value:
        # LLVM turns this pattern into one permutation where the machine has it.
        eight = builder.shuffle_vector(whole, whole, _EIGHT(list(range(first, first + 8))))
        result = ir.Constant(_EIGHT, ir.Undefined)
        for lane in map(I32, range(8)):
            entry = builder.extract_element(eight, builder.extract_element(places, lane))
            result = builder.insert_element(result, entry, lane)
        return result

    return _store_by_bytes(builder, address, word, permuted)


@operation(types.int64, types.int64, types.int64, types.uint64)
def store_places(builder: Builder, address: Value, origin: Value, word: Value) -> Value:
    """The same, for lanes that count up from `origin` as int32."""
    origins = _eight_of(builder, origin)

    def shifted(first: int, places: Value) -> Value:
        return builder.add(builder.add(origins, _EIGHT(first)), places)

    return _store_by_bytes(builder, address, word, shifted)


def _fields(builder: Builder, width: Value) -> tuple[Value, Value]:
    """Return where eight fields of a word start, and a mask of their width."""
    starts = builder.mul(broadcast(builder, width, 8), _EIGHT_WORDS(list(range(8))))
    return starts, _eight_of(builder, builder.sub(builder.shl(I64(1), width), I64(1)))


@operation(types.uint64, types.int64, types.int64, types.int64)
def join_low_bits(builder: Builder, address: Value, origin: Value, width: Value) -> Value:
    """Pack the low `width` bits, 8 at most, of eight int32 less `origin`."""
    starts, mask = _fields(builder, width)
    eight = builder.sub(builder.load(_eight(builder, address), align=4), _eight_of(builder, origin))
    fields = builder.shl(builder.zext(builder.and_(eight, mask), _EIGHT_WORDS), starts)
    return fold(builder, fields, builder.or_)


@operation(types.void, *[types.int64] * 3, types.uint64, *[types.int64] * 3)
def add_low_bits(
    builder: Builder,
    out: Value,
    places: Value,
    rank: Value,
    word: Value,
    width: Value,
    step: Value,
    origin: Value,
) -> None:
    """Turn eight places of an index code's high bits, from the `rank`-th on, into indices."""
    starts, mask = _fields(builder, width)
    out, places = (builder.add(base, builder.shl(rank, I64(2))) for base in (out, places))
    low = builder.trunc(builder.lshr(broadcast(builder, word, 8), starts), _EIGHT)
    ranks = builder.add(_eight_of(builder, rank), _EIGHT(list(range(8))))
    ranks = builder.and_(ranks, _eight_of(builder, builder.neg(step)))
    high = builder.sub(builder.load(_eight(builder, places), align=4), ranks)
    index = builder.or_(builder.shl(high, _eight_of(builder, width)), builder.and_(low, mask))
    builder.store(builder.add(index, _eight_of(builder, origin)), _eight(builder, out), align=4)
