"""The numba type of 64 lanes, and what operations on it need to emit LLVM code."""

from collections.abc import Callable
from typing import Any, TypeAlias

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, register_model

LANES = 64

I32, I64, F32 = ir.IntType(32), ir.IntType(64), ir.FloatType()
FLOATS, INTS = ir.VectorType(F32, LANES), ir.VectorType(I32, LANES)
FLAGS = ir.VectorType(ir.IntType(1), LANES)

Builder: TypeAlias = ir.IRBuilder
Value: TypeAlias = ir.Value


class _LanesType(types.Type):
    def __init__(self) -> None:
        super().__init__(name="slimgrad.lanes")


@register_model(_LanesType)
class _LanesModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: Any) -> None:
        super().__init__(manager, numba_type, FLOATS)


Lanes = _LanesType()


def operation(result: Any, *arguments: Any) -> Callable[[Callable[..., Any]], Any]:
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
            4: lambda _, a, b, c, d: typed,
            7: lambda _, a, b, c, d, e, f, g: typed,
        }[len(arguments)]
        typing.__name__ = emit.__name__
        return intrinsic(typing)

    return decorate


def call(builder: Builder, name: str, result: Any, *values: Value) -> Value:
    signature = ir.FunctionType(result, [value.type for value in values])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), values)


def broadcast(builder: Builder, scalar: Value, count: int = LANES) -> Value:
    blank = ir.Constant(ir.VectorType(scalar.type, count), ir.Undefined)
    first = builder.insert_element(blank, scalar, I32(0))
    return builder.shuffle_vector(first, blank, ir.Constant(ir.VectorType(I32, count), None))


def first_lanes(builder: Builder, count: Value) -> Value:
    return builder.bitcast(builder.sub(builder.shl(I64(1), count), I64(1)), FLAGS)


def magnitude_bits(builder: Builder, lanes: Value) -> Value:
    return builder.and_(builder.bitcast(lanes, INTS), ir.Constant(INTS, 0x7FFFFFFF))


def _halves(builder: Builder, vector: Value) -> list[Value]:
    half = vector.type.count // 2
    picks = [ir.VectorType(I32, half)(list(range(at, at + half))) for at in (0, half)]
    return [builder.shuffle_vector(vector, vector, pick) for pick in picks]


def fold(builder: Builder, lanes: Value, join: Callable[[Value, Value], Value]) -> Value:
    while lanes.type.count > 1:
        lanes = join(*_halves(builder, lanes))
    return builder.extract_element(lanes, I32(0))


def pick(builder: Builder, order: str, a: Value, b: Value) -> Value:
    return builder.select(builder.fcmp_ordered(order, a, b), a, b)


def greater(builder: Builder, a: Value, b: Value) -> Value:
    return builder.select(builder.icmp_signed(">", a, b), a, b)
