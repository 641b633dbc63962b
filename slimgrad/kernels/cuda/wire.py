"""Writing the messages of all shards at once, and reading values. `kernels.shards` has the layout.

Each shard has the same number of programs, `tiles`. Those past its end do nothing.
"""

import weakref

import torch
import triton
import triton.language as tl

from slimgrad.kernels import shards
from slimgrad.kernels.cuda import launch
from slimgrad.kernels.cuda.launch import as_word, kernel
from slimgrad.kernels.cuda.packing import rounded
from slimgrad.kernels.cuda.segments import Table, entries, key_of
from slimgrad.kernels.operands import NAN_BITS, WORD, Sparse, ceil_div
from slimgrad.kernels.shards import Layout

START, LENGTH, PICKS, COUNT, LOW, STEP, LOW_WORDS, WORDS, STATED, FIRST, AT = map(
    tl.constexpr, range(shards.START, shards.AT + 1)
)
COLUMNS, TOTAL = tl.constexpr(shards.AT + 1), tl.constexpr(shards.CHECK_TOTAL)
_FP32, _BF16, _INT8, _SOME = map(tl.constexpr, (shards.FP32, shards.BF16, shards.INT8, shards.SOME))
_HEADER, _NAN_BITS, _GROUPS = map(tl.constexpr, (shards.HEADER, NAN_BITS, 8))
_LEAST_SCALE = tl.constexpr(torch.finfo(torch.float32).tiny)
_MOST_SCALE = tl.constexpr(torch.finfo(torch.float32).max / 128)

_tables: "weakref.WeakKeyDictionary[Layout, dict[launch.Queue, torch.Tensor]]"
_tables = weakref.WeakKeyDictionary()


def table_of(layout: Layout, device: torch.device) -> torch.Tensor:
    uploaded, queue = _tables.setdefault(layout, {}), launch.queue_of(device)
    if queue not in uploaded:
        uploaded[queue] = launch.upload(layout.table, device)
    return uploaded[queue]


def write(message: torch.Tensor, layout: Layout, picked: Sparse, residual: Table | None) -> None:
    """Fill a message of zeros, and round the values as it has. They leave the residual, if any.

    Without indices, the words are the caller's to write, and to take off the check.
    """
    table = table_of(layout, message.device)
    tiles = ceil_div(layout.most, _GROUPS.value * WORD) or 1
    indexed, halt = picked.indices.numel() > 0, launch.halt(message.device)
    target = residual.search if residual else (table, 0, 0)
    arguments = message, picked.indices, picked.values, *target, halt, layout.format, indexed
    launch.run(_write, len(layout.sizes) * tiles, table, tiles, *arguments, registers=128)


@triton.jit
def header_of(message: tl.tensor, row: tl.tensor) -> tl.tensor:
    return (message + tl.load(row + AT)).to(tl.pointer_type(tl.int32))


@triton.jit
def words_of(message: tl.tensor, row: tl.tensor) -> tl.tensor:
    return (message + tl.load(row + AT) + _HEADER).to(tl.pointer_type(tl.int64))


@triton.jit
def checksum(halves: tl.tensor) -> tl.tensor:
    """Add modulo 2**32."""
    return tl.sum(halves.to(tl.int64)).to(tl.int32)


@triton.jit
def sum_of_halves(words: tl.tensor) -> tl.tensor:
    return checksum((words + (words >> 32)).to(tl.int32))


@kernel
def _write(
    table: tl.tensor,
    tiles: tl.int32,
    message: tl.tensor,
    indices: tl.tensor,
    values: tl.tensor,
    residual: tl.tensor,
    rows: tl.int32,
    depth: tl.int32,
    halt: tl.tensor,
    FORMAT: tl.constexpr,
    INDEXED: tl.constexpr,
) -> None:
    """The check is a sum, so each program takes its own part off it."""
    row, tile = table + tl.program_id(0) // tiles * COLUMNS, tl.program_id(0) % tiles
    count, first = tl.load(row + COUNT).to(tl.int32), tl.load(row + FIRST)
    group = tile * _GROUPS + tl.arange(0, _GROUPS)
    i = group[:, None] * 64 + tl.arange(0, 64)[None, :]
    inside, data = i < count, words_of(message, row) + tl.load(row + WORDS)
    x = tl.load(values + first + i, inside, other=0.0)
    written = _write_values(data, count, group, i, x, FORMAT)
    if INDEXED:
        index = tl.load(indices + first + i, inside, other=0)
        written += _write_indices(message, row, index, i, inside & (tl.load(row + WORDS) > 0))
        tl.debug_barrier()
        sent = read_values(message, row, i, inside, FORMAT)
        tl.store(values + first + i, sent, inside)
        if (rows > 0) & (tl.load(halt) == 0):
            entry = entries(residual, rows, depth, index)
            tl.store(entry, tl.load(entry, inside) - sent, inside)
    header, stated = header_of(message, row), tl.load(row + STATED).to(tl.int32)
    tl.store(header, stated, tile == 0)
    tl.atomic_add(header + 1, tl.where(tile == 0, TOTAL - stated, 0) - written, sem="relaxed")


@triton.jit
def _write_indices(
    message: tl.tensor, row: tl.tensor, index: tl.tensor, i: tl.tensor, inside: tl.tensor
) -> tl.tensor:
    """Return the sum of what was set."""
    halves, low = header_of(message, row) + 2, tl.load(row + LOW)
    index, i = tl.where(inside, index - tl.load(row + START), 0), i.to(tl.int64)
    bits = (index - (index >> low << low)) << (i * low & 31)
    lower, upper = bits.to(tl.int32), (bits >> 32).to(tl.int32)
    tl.atomic_or(halves + (i * low >> 5), lower, lower != 0, sem="relaxed")
    tl.atomic_or(halves + (i * low >> 5) + 1, upper, upper != 0, sem="relaxed")
    place = (index >> low) + i * tl.load(row + STEP)
    one = (inside.to(tl.int64) << (place & 31)).to(tl.int32)
    tl.atomic_or(halves + 2 * tl.load(row + LOW_WORDS) + (place >> 5), one, inside, sem="relaxed")
    return checksum(lower + upper + one)


@triton.jit
def _bf16(x: tl.tensor) -> tl.tensor:
    """Round to the nearest even, but never to inf. The result is the low half of an int32."""
    key = tl.minimum(key_of(x), 0x7F7F0000)
    near = (key + 0x7FFF + (key >> 16 & 1)) >> 16 | (x.to(tl.int32, bitcast=True) >> 16 & 0x8000)
    return tl.where(key_of(x) < 0x7F800000, near, _NAN_BITS >> 16)


@triton.jit
def _widened(half: tl.tensor) -> tl.tensor:
    return (half.to(tl.int32) << 16).to(tl.float32, bitcast=True)


@triton.jit
def by_halves(rows: tl.tensor) -> tl.tensor:
    """Sum each row of 64 in the reference's order."""
    HEIGHT: tl.constexpr = rows.shape[0]
    for level in tl.static_range(6):
        rows = tl.sum(tl.reshape(rows, [HEIGHT, 2, 32 >> level]), axis=1)
    return tl.reshape(rows, [HEIGHT])


@triton.jit
def _put(data: tl.tensor, i: tl.tensor, bits: tl.tensor, inside: tl.tensor) -> tl.tensor:
    """Store the low bits of int32, and return what they add to the sum of the message's words."""
    WIDTH: tl.constexpr = data.dtype.element_ty.primitive_bitwidth
    tl.store(data + i, bits.to(data.dtype.element_ty), inside)
    if WIDTH < 32:
        bits = (bits & ((1 << WIDTH) - 1)) << (i * WIDTH & 31)
    return checksum(tl.where(inside, bits, 0))


@triton.jit
def _write_values(
    data: tl.tensor,
    count: tl.tensor,
    group: tl.tensor,
    i: tl.tensor,
    x: tl.tensor,
    FORMAT: tl.constexpr,
) -> tl.tensor:
    """Return the sum of what was written."""
    groups, inside, keys = (count + 63) // 64, i < count, key_of(x)
    bits, int32s = x.to(tl.int32, bitcast=True), data.to(tl.pointer_type(tl.int32))
    if FORMAT == _FP32:
        written = _put(int32s, i, tl.where(keys < 0x7F800000, bits, _NAN_BITS), inside)
    elif FORMAT == _BF16:
        written = _put(data.to(tl.pointer_type(tl.int16)), i, _bf16(x), inside)
    elif FORMAT == _INT8:
        finite = tl.max(keys, axis=1) < 0x7F800000
        x = tl.where(finite[:, None], x, 0.0)
        scale = tl.div_rn(tl.max(tl.abs(x), axis=1), tl.full([_GROUPS], 127, tl.float32))
        scale = tl.maximum(scale, tl.full([_GROUPS], _LEAST_SCALE, tl.float32))
        scale = tl.minimum(scale, tl.full([_GROUPS], _MOST_SCALE, tl.float32))
        sent = tl.where(finite, scale.to(tl.int32, bitcast=True), _NAN_BITS)
        steps = rounded(tl.div_rn(x, tl.broadcast_to(scale[:, None], [_GROUPS, 64]))).to(tl.int32)
        steps = tl.minimum(tl.maximum(steps, -127), 127)
        written = _put(int32s, group, sent, group < groups)
        written += _put((int32s + groups).to(tl.pointer_type(tl.int8)), i, steps, inside)
    else:
        moving, minus = keys > 0, bits < 0
        length = tl.maximum(tl.minimum(count - 64 * group, 64), 1)
        some = (tl.sum(moving.to(tl.int32), axis=1) < length) & (tl.max(keys, axis=1) < 0x7F800000)
        up, down = by_halves(tl.where(minus, 0.0, x)), by_halves(tl.where(minus, tl.abs(x), 0.0))
        flags = tl.where(some[:, None], moving & (minus == (down > up)[:, None]), minus)
        tl.store(data + group, as_word(flags), group < groups)
        total = tl.where(some, tl.where(down > up, down, up), by_halves(tl.abs(x)))
        length = tl.where(some, tl.maximum(tl.sum(flags.to(tl.int32), axis=1), 1), length)
        code = _bf16(tl.div_rn(total, length.to(tl.float32)))
        code = tl.where(some, (code & -2) | _SOME | (down > up).to(tl.int32), code)
        written = _put((data + groups).to(tl.pointer_type(tl.int16)), group, code, group < groups)
        written += sum_of_halves(as_word(flags))
    return written


@triton.jit
def read_values(
    message: tl.tensor, row: tl.tensor, i: tl.tensor, inside: tl.tensor, FORMAT: tl.constexpr
) -> tl.tensor:
    """Return a message's i-th values."""
    data, groups = words_of(message, row) + tl.load(row + WORDS), (tl.load(row + COUNT) + 63) // 64
    numbers = data.to(tl.pointer_type(tl.float32))
    if FORMAT == _FP32:
        x = tl.load(numbers + i, inside, other=0.0)
    elif FORMAT == _BF16:
        x = _widened(tl.load(data.to(tl.pointer_type(tl.int16)) + i, inside, other=0))
    elif FORMAT == _INT8:
        steps = tl.load((numbers + groups).to(tl.pointer_type(tl.int8)) + i, inside, other=0)
        x = steps.to(tl.float32) * tl.load(numbers + (i >> 6), inside, other=0.0)
    else:
        codes = (data + groups).to(tl.pointer_type(tl.int16))
        code = tl.load(codes + (i >> 6), inside, other=0).to(tl.int32)
        half = tl.load(data.to(tl.pointer_type(tl.int32)) + (i >> 5), inside, other=0)
        flag = (half >> (i & 31) & 1).to(tl.int32)
        mean = _widened((code & (_SOME - 2)) | (code & 1) * _SOME)
        x = _widened(code) * (1 - 2 * flag).to(tl.float32)
        x = tl.where(code < 0, tl.where(flag == 1, mean, 0.0), x)
        x = tl.where(x == 0, 0.0, x)  # No negative zeros.
    return x
