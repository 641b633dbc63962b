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
from numba.extending import intrinsic, models, register_model

LANES = 64
_LINE = 64  # Bytes in a cache line.
RUN = _LINE // 4

_I32, _I64, _F32 = ir.IntType(32), ir.IntType(64), ir.FloatType()
_FLOATS, _INTS = ir.VectorType(_F32, LANES), ir.VectorType(_I32, LANES)
_BYTES, _NIBBLES = (ir.VectorType(ir.IntType(8), count) for count in (LANES, LANES // 2))
_FLAGS = ir.VectorType(ir.IntType(1), LANES)

Builder: TypeAlias = ir.IRBuilder
Value: TypeAlias = ir.Value
Pointer: TypeAlias = Any


class _LanesType(types.Type):
    def __init__(self) -> None:
        super().__init__(name="slimgrad.lanes")


@register_model(_LanesType)
class _LanesModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: Any) -> None:
        super().__init__(manager, numba_type, _FLOATS)


_lanes = _LanesType()


def _operation(result: Any, *arguments: Any) -> Callable[[Callable[..., Any]], Any]:
    """Turn a function that emits LLVM code into one that compiled code can call."""

    def decorate(emit: Callable[..., Any]) -> Any:
        def generate(context: Any, builder: Builder, _: Any, values: Any) -> Any:
            value = emit(builder, *values)
            return context.get_dummy_value() if value is None else value

        typed = result(*arguments), generate
        # numba reads the number of arguments from the typing function's own signature.
        typing = {
            1: lambda _, a: typed,
            2: lambda _, a, b: typed,
            3: lambda _, a, b, c: typed,
            7: lambda _, a, b, c, d, e, f, g: typed,
        }[len(arguments)]
        typing.__name__ = emit.__name__
        return intrinsic(typing)

    return decorate


def _call(builder: Builder, name: str, result: Any, *values: Value) -> Value:
    signature = ir.FunctionType(result, [value.type for value in values])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), values)


def _broadcast(builder: Builder, scalar: Value, count: int = LANES) -> Value:
    blank = ir.Constant(ir.VectorType(scalar.type, count), ir.Undefined)
    first = builder.insert_element(blank, scalar, _I32(0))
    return builder.shuffle_vector(first, blank, ir.Constant(ir.VectorType(_I32, count), None))


def _first_lanes(builder: Builder, count: Value) -> Value:
    return builder.bitcast(builder.sub(builder.shl(_I64(1), count), _I64(1)), _FLAGS)


def _prefetch(builder: Builder, address: Value) -> None:
    pointer = builder.inttoptr(address, ir.IntType(8).as_pointer())
    _call(builder, "llvm.prefetch.p0", ir.VoidType(), pointer, _I32(0), _I32(3), _I32(1))


def _magnitude_bits(builder: Builder, lanes: Value) -> Value:
    return builder.and_(builder.bitcast(lanes, _INTS), ir.Constant(_INTS, 0x7FFFFFFF))


@_operation(_lanes, types.int64, types.int64)
def load(builder: Builder, address: Value, count: Value) -> Value:
    """Read up to `count` entries. Memory past them is not touched, and their lanes are zero."""
    pointer = builder.inttoptr(address, _FLOATS.as_pointer())
    result = cgutils.alloca_once(builder, _FLOATS)
    whole = builder.icmp_signed(">=", count, _I64(LANES))
    with builder.if_else(whole, likely=True) as (full, short):
        with full:
            builder.store(builder.load(pointer, align=4), result)
        with short:
            arguments = pointer, _I32(4), _first_lanes(builder, count), ir.Constant(_FLOATS, None)
            builder.store(_call(builder, "llvm.masked.load.v64f32.p0", _FLOATS, *arguments), result)
    return builder.load(result)


@_operation(types.void, types.int64, _lanes, types.int64)
def store(builder: Builder, address: Value, lanes: Value, count: Value) -> None:
    """Write up to `count` entries."""
    pointer = builder.inttoptr(address, _FLOATS.as_pointer())
    whole = builder.icmp_signed(">=", count, _I64(LANES))
    with builder.if_else(whole, likely=True) as (full, short):
        with full:
            builder.store(lanes, pointer, align=4)
        with short:
            arguments = lanes, pointer, _I32(4), _first_lanes(builder, count)
            _call(builder, "llvm.masked.store.v64f32.p0", ir.VoidType(), *arguments)


@_operation(_lanes, types.int64)
def load_run(builder: Builder, address: Value) -> Value:
    """Read RUN entries, repeated over the lanes."""
    run = builder.load(builder.inttoptr(address, ir.VectorType(_F32, RUN).as_pointer()), align=4)
    return builder.shuffle_vector(run, run, _INTS([lane % RUN for lane in range(LANES)]))


@_operation(types.void, types.int64, _lanes)
def store_run(builder: Builder, address: Value, lanes: Value) -> None:
    run = builder.shuffle_vector(lanes, lanes, ir.VectorType(_I32, RUN)(list(range(RUN))))
    builder.store(run, builder.inttoptr(address, run.type.as_pointer()), align=4)


@_operation(types.void, types.int64)
def prefetch(builder: Builder, address: Value) -> None:
    """Ask for one load's worth of memory. Any address is safe."""
    for offset in range(0, 4 * LANES, _LINE):
        _prefetch(builder, builder.add(address, _I64(offset)))


@_operation(types.void, types.int64)
def prefetch_line(builder: Builder, address: Value) -> None:
    _prefetch(builder, address)


@_operation(_lanes, types.float32)
def splat(builder: Builder, scalar: Value) -> Value:
    return _broadcast(builder, scalar)


@_operation(_lanes, _lanes, _lanes)
def add(builder: Builder, a: Value, b: Value) -> Value:
    return builder.fadd(a, b)


@_operation(_lanes, _lanes, types.float32)
def times(builder: Builder, lanes: Value, factor: Value) -> Value:
    return builder.fmul(lanes, _broadcast(builder, factor))


@_operation(_lanes, _lanes)
def magnitude(builder: Builder, lanes: Value) -> Value:
    return builder.bitcast(_magnitude_bits(builder, lanes), _FLOATS)


def _halves(builder: Builder, vector: Value) -> list[Value]:
    half = vector.type.count // 2
    picks = [ir.VectorType(_I32, half)(list(range(at, at + half))) for at in (0, half)]
    return [builder.shuffle_vector(vector, vector, pick) for pick in picks]


def _fold(builder: Builder, lanes: Value, join: Callable[[Value, Value], Value]) -> Value:
    while lanes.type.count > 1:
        lanes = join(*_halves(builder, lanes))
    return builder.extract_element(lanes, _I32(0))


def _pick(builder: Builder, order: str, a: Value, b: Value) -> Value:
    return builder.select(builder.fcmp_ordered(order, a, b), a, b)


@_operation(types.float32, _lanes)
def total(builder: Builder, lanes: Value) -> Value:
    """Sum the lanes by adding halves."""
    return _fold(builder, lanes, builder.fadd)


@_operation(types.float32, _lanes)
def least(builder: Builder, lanes: Value) -> Value:
    return _fold(builder, lanes, partial(_pick, builder, "<"))


@_operation(types.float32, _lanes)
def most(builder: Builder, lanes: Value) -> Value:
    return _fold(builder, lanes, partial(_pick, builder, ">"))


def _larger(builder: Builder, a: Value, b: Value) -> Value:
    return builder.select(builder.icmp_signed(">", a, b), a, b)


@_operation(_lanes, _lanes, _lanes)
def larger(builder: Builder, magnitudes: Value, lanes: Value) -> Value:
    """Keep the larger magnitude in each lane. They are compared as integers, so NaN wins."""
    keys = _larger(builder, builder.bitcast(magnitudes, _INTS), _magnitude_bits(builder, lanes))
    return builder.bitcast(keys, _FLOATS)


@_operation(types.int32, _lanes)
def largest_key(builder: Builder, lanes: Value) -> Value:
    return _fold(builder, _magnitude_bits(builder, lanes), partial(_larger, builder))


@_operation(_lanes, _lanes, types.float32, types.float32)
def on_grid(builder: Builder, lanes: Value, origin: Value, top: Value) -> Value:
    """Round to whole numbers, add `origin`, and clamp to between 0 and `top`."""
    lanes = builder.fadd(
        _call(builder, "llvm.rint.v64f32", _FLOATS, lanes), _broadcast(builder, origin)
    )
    lanes = _pick(builder, ">", lanes, ir.Constant(_FLOATS, None))
    return _pick(builder, "<", lanes, _broadcast(builder, top))


@_operation(types.void, types.int64, _lanes, types.int64)
def store_codes(builder: Builder, address: Value, lanes: Value, width: Value) -> None:
    """Write whole numbers as 64 bytes, or as 32 with the second half in the high nibbles."""
    codes = builder.fptosi(lanes, _INTS)
    with builder.if_else(builder.icmp_signed("==", width, _I64(LANES))) as branches:
        for branch, kind in zip(branches, (_BYTES, _NIBBLES), strict=True):
            with branch:
                if kind is _NIBBLES:
                    low, high = _halves(builder, codes)
                    codes = builder.or_(low, builder.shl(high, ir.Constant(high.type, 4)))
                pointer = builder.inttoptr(address, kind.as_pointer())
                builder.store(builder.trunc(codes, kind), pointer, align=1)


@_operation(_lanes, types.int64, types.int64)
def load_codes(builder: Builder, address: Value, width: Value) -> Value:
    result = cgutils.alloca_once(builder, _BYTES)
    with builder.if_else(builder.icmp_signed("==", width, _I64(LANES))) as branches:
        for branch, kind in zip(branches, (_BYTES, _NIBBLES), strict=True):
            with branch:
                codes = builder.load(builder.inttoptr(address, kind.as_pointer()), align=1)
                if kind is _NIBBLES:
                    low = builder.and_(codes, ir.Constant(kind, 15))
                    high = builder.lshr(codes, ir.Constant(kind, 4))
                    codes = builder.shuffle_vector(low, high, _INTS(list(range(LANES))))
                builder.store(codes, result)
    return builder.sitofp(builder.zext(builder.load(result), _INTS), _FLOATS)


@_operation(types.uint64, _lanes)
def positive(builder: Builder, lanes: Value) -> Value:
    """Flag the lanes that are above zero, or NaN."""
    return builder.bitcast(builder.fcmp_unordered(">", lanes, ir.Constant(_FLOATS, None)), _I64)


@_operation(_lanes, types.uint64, types.float32)
def masked(builder: Builder, word: Value, value: Value) -> Value:
    """Give `value` where the word has a bit, and zero elsewhere."""
    flags = builder.bitcast(word, _FLAGS)
    return builder.select(flags, _broadcast(builder, value), ir.Constant(_FLOATS, None))


@_operation(types.uint64, _lanes, types.int64)
def reaching(builder: Builder, lanes: Value, key: Value) -> Value:
    """Flag the lanes whose magnitude, read as an integer, is at least `key`."""
    below = _broadcast(builder, builder.trunc(builder.sub(key, _I64(1)), _I32))
    return builder.bitcast(builder.icmp_signed(">", _magnitude_bits(builder, lanes), below), _I64)


@_operation(types.uint64, _lanes)
def sign_bits(builder: Builder, lanes: Value) -> Value:
    negative = builder.icmp_signed("<", builder.bitcast(lanes, _INTS), ir.Constant(_INTS, None))
    return builder.bitcast(negative, _I64)


@_operation(_lanes, types.uint64, _lanes)
def only(builder: Builder, word: Value, lanes: Value) -> Value:
    """Keep the lanes for which the word has a bit, and zero the rest."""
    return builder.select(builder.bitcast(word, _FLAGS), lanes, ir.Constant(_FLOATS, None))


@_operation(_lanes, types.uint64, types.float32)
def signed(builder: Builder, word: Value, scale: Value) -> Value:
    """Give `-scale` where the word has a bit, and `scale` elsewhere."""
    minus, plus = _broadcast(builder, builder.fneg(scale)), _broadcast(builder, scale)
    return builder.select(builder.bitcast(word, _FLAGS), minus, plus)


@_operation(types.int64, types.uint64)
def lowest_bit(builder: Builder, word: Value) -> Value:
    return builder.cttz(word, ir.IntType(1)(1))


@_operation(types.int64, types.uint64)
def count_bits(builder: Builder, word: Value) -> Value:
    return builder.ctpop(word)


def _reader(result: Any, llvm_type: Any) -> Any:
    def read(builder: Builder, address: Value) -> Value:
        return builder.load(builder.inttoptr(address, llvm_type.as_pointer()), align=1)

    return _operation(result, types.int64)(read)


read_float = _reader(types.float32, _F32)
read_index = _reader(types.int32, _I32)
read_word = _reader(types.uint64, _I64)


@_operation(types.void, types.int64, types.float32)
def write_float(builder: Builder, address: Value, value: Value) -> None:
    builder.store(value, builder.inttoptr(address, _F32.as_pointer()), align=4)


@_operation(types.void, types.int64, types.uint64)
def write_word(builder: Builder, address: Value, word: Value) -> None:
    builder.store(word, builder.inttoptr(address, _I64.as_pointer()), align=1)


def _array(kind: Any, llvm_type: Any) -> Any:
    """Loops that index an address this way can be vectorized."""

    def pointer(builder: Builder, address: Value) -> Value:
        return builder.inttoptr(address, llvm_type.as_pointer())

    return _operation(types.CPointer(kind), types.int64)(pointer)


floats = _array(types.float32, _F32)
int8s = _array(types.int8, ir.IntType(8))
uint16s = _array(types.uint16, ir.IntType(16))
int32s = _array(types.int32, _I32)
int64s = _array(types.int64, _I64)


@_operation(types.uint64, types.uint64, types.uint64, types.uint64)
def if_equal(builder: Builder, a: Value, b: Value, word: Value) -> Value:
    """Give the word if a equals b, and else zero, with no branch to mispredict."""
    chosen = builder.select(builder.icmp_unsigned("==", a, b), word, _I64(0))
    chosen.set_metadata("unpredictable", builder.module.add_metadata([]))
    return chosen


_EIGHT, _EIGHT_WORDS = ir.VectorType(_I32, 8), ir.VectorType(_I64, 8)


def _eight(builder: Builder, address: Value) -> Value:
    return builder.inttoptr(address, _EIGHT.as_pointer())


def _eight_of(builder: Builder, scalar: Value) -> Value:
    return _broadcast(builder, builder.trunc(scalar, _I32), 8)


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
        byte = builder.and_(builder.lshr(word, _I64(first)), _I64(255))
        places = builder.zext(builder.load(builder.gep(table, [byte]), align=8), _EIGHT)
        builder.store(make(first, places), _eight(builder, address), align=4)
        address = builder.add(address, builder.shl(builder.ctpop(byte), _I64(2)))
    return builder.ctpop(word)


@_operation(types.int64, types.int64, _lanes, types.uint64)
def store_flagged(builder: Builder, address: Value, lanes: Value, word: Value) -> Value:
    """Write the flagged lanes side by side, and count them. The rest of 64 may get garbage."""
    whole = builder.bitcast(lanes, _INTS)

    def permuted(first: int, places: Value) -> Value:
        # LLVM turns this pattern into one permutation where the machine has it.
        eight = builder.shuffle_vector(whole, whole, _EIGHT(list(range(first, first + 8))))
        result = ir.Constant(_EIGHT, ir.Undefined)
        for lane in map(_I32, range(8)):
            entry = builder.extract_element(eight, builder.extract_element(places, lane))
            result = builder.insert_element(result, entry, lane)
        return result

    return _store_by_bytes(builder, address, word, permuted)


@_operation(types.int64, types.int64, types.int64, types.uint64)
def store_places(builder: Builder, address: Value, origin: Value, word: Value) -> Value:
    """The same, for lanes that count up from `origin` as int32."""
    origins = _eight_of(builder, origin)

    def shifted(first: int, places: Value) -> Value:
        return builder.add(builder.add(origins, _EIGHT(first)), places)

    return _store_by_bytes(builder, address, word, shifted)


def _fields(builder: Builder, width: Value) -> tuple[Value, Value]:
    """Return where eight fields of a word start, and a mask of their width."""
    starts = builder.mul(_broadcast(builder, width, 8), _EIGHT_WORDS(list(range(8))))
    return starts, _eight_of(builder, builder.sub(builder.shl(_I64(1), width), _I64(1)))


@_operation(types.uint64, types.int64, types.int64, types.int64)
def join_low_bits(builder: Builder, address: Value, origin: Value, width: Value) -> Value:
    """Pack the low `width` bits, 8 at most, of eight int32 less `origin`."""
    starts, mask = _fields(builder, width)
    eight = builder.sub(builder.load(_eight(builder, address), align=4), _eight_of(builder, origin))
    fields = builder.shl(builder.zext(builder.and_(eight, mask), _EIGHT_WORDS), starts)
    return _fold(builder, fields, builder.or_)


@_operation(types.void, *[types.int64] * 3, types.uint64, *[types.int64] * 3)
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
    out, places = (builder.add(base, builder.shl(rank, _I64(2))) for base in (out, places))
    low = builder.trunc(builder.lshr(_broadcast(builder, word, 8), starts), _EIGHT)
    ranks = builder.add(_eight_of(builder, rank), _EIGHT(list(range(8))))
    ranks = builder.and_(ranks, _eight_of(builder, builder.neg(step)))
    high = builder.sub(builder.load(_eight(builder, places), align=4), ranks)
    index = builder.or_(builder.shl(high, _eight_of(builder, width)), builder.and_(low, mask))
    builder.store(builder.add(index, _eight_of(builder, origin)), _eight(builder, out), align=4)
