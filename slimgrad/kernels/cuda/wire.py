"""Writing and reading the messages of all shards at once. `kernels.shards` gives the layout.

Each shard has the same number of programs, `tiles`. Those past its end do nothing.
"""

import torch
import triton
import triton.language as tl

from slimgrad.errors import require
from slimgrad.kernels import shards as layout
from slimgrad.kernels.cuda import launch
from slimgrad.kernels.cuda.indices import low_mask
from slimgrad.kernels.cuda.launch import as_flags, as_word, kernel
from slimgrad.kernels.cuda.packing import rounded
from slimgrad.kernels.operands import NAN_BITS, WORD, Sparse, ceil_div
from slimgrad.kernels.shards import Shards

START, LENGTH, PICKS, COUNT, FIRST = map(
    tl.constexpr, (layout.START, layout.LENGTH, layout.PICKS, layout.COUNT, layout.FIRST)
)
_LOW, _STEP, _LOW_WORDS, _WORDS, _AT = map(
    tl.constexpr, (layout.LOW, layout.STEP, layout.LOW_WORDS, layout.WORDS, layout.AT)
)
_FP32, _BF16, _INT8, _SOME = map(tl.constexpr, (layout.FP32, layout.BF16, layout.INT8, layout.SOME))
_COLUMNS, _HEADER, _TOTAL = map(tl.constexpr, (layout.AT + 1, layout.HEADER, layout.CHECK_TOTAL))
_NAN_BITS, _GROUPS, _TILE = map(tl.constexpr, (NAN_BITS, 16, 16 * WORD))
_LEAST_SCALE = tl.constexpr(torch.finfo(torch.float32).tiny)
_MOST_SCALE = tl.constexpr(torch.finfo(torch.float32).max / 128)


def write(picked: Sparse, shards: Shards, table: torch.Tensor) -> torch.Tensor:
    message = table.new_zeros(shards.nbytes, dtype=torch.uint8)
    _over(_write_indices, shards.most, table, message, picked.indices)
    _over(_write_values, shards.most, table, message, picked.values, shards.format)
    _over(_seal, 1, table, message, _totals(message, shards, table))
    return message


def read(message: torch.Tensor, shards: Shards, table: torch.Tensor) -> Sparse:
    high = shards.table[:, layout.WORDS] - shards.table[:, layout.LOW_WORDS]
    bits = max(WORD * int(high.max()), 1)
    ones = table.new_empty(len(shards.sizes), ceil_div(bits, _TILE.value))
    _over(_count_ones, bits, table, message, ones)
    ends, indices = ones.cumsum(1), table.new_zeros(shards.count, dtype=torch.int32)
    _over(_read_indices, bits, table, message, ends, indices)
    faults = _totals(message, shards, table) - layout.CHECK_TOTAL
    found = ends[:, -1].contiguous()
    _over(_finish_indices, max(shards.most, 1), table, message, found, indices, faults)
    require((faults == 0).all(), layout.CORRUPT)
    return Sparse(indices, read_values(message, shards, table))


def read_values(message: torch.Tensor, shards: Shards, table: torch.Tensor) -> torch.Tensor:
    values = table.new_empty(shards.count, dtype=torch.float32)
    _over(_read_values, shards.most, table, message, values, shards.format)
    return values


def _totals(message: torch.Tensor, shards: Shards, table: torch.Tensor) -> torch.Tensor:
    totals = table.new_zeros(len(shards.sizes), dtype=torch.int32)
    _over(_add_words, max(shards.sizes) // 4, table, message, totals)
    return totals


def _over(function: object, most: int, table: torch.Tensor, *arguments: object) -> None:
    """Run a kernel on every shard, with programs for `most` items of each."""
    tiles = ceil_div(most, _TILE.value)
    launch.run(function, (len(table) - 1) * tiles, table, tiles, *arguments)


@triton.jit
def locate(table: tl.tensor, tiles: tl.tensor) -> tl.tensor:
    """Return this program's shard, that shard's row of the table, and the tile within it."""
    shard = tl.program_id(0) // tiles
    return shard, table + shard * _COLUMNS, (tl.program_id(0) % tiles).to(tl.int64)


@triton.jit
def _words(message: tl.tensor, row: tl.tensor) -> tl.tensor:
    return (message + tl.load(row + _AT) + _HEADER).to(tl.pointer_type(tl.int64))


@triton.jit
def _header(message: tl.tensor, row: tl.tensor) -> tl.tensor:
    return (message + tl.load(row + _AT)).to(tl.pointer_type(tl.int32))


@triton.jit
def _coded(row: tl.tensor) -> tl.tensor:
    """Return how many indices are in the message: none, if it has every entry."""
    return tl.where(tl.load(row + _WORDS) > 0, tl.load(row + COUNT), 0)


@kernel
def _add_words(table: tl.tensor, tiles: tl.int32, message: tl.tensor, totals: tl.tensor) -> None:
    shard, row, tile = locate(table, tiles)
    at = tile * _TILE + tl.arange(0, _TILE)
    inside = 4 * at < tl.load(row + _COLUMNS + _AT) - tl.load(row + _AT)
    words = tl.load(_header(message, row) + at, inside, other=0)
    tl.atomic_add(totals + shard, tl.sum(words.to(tl.int64)).to(tl.int32), sem="relaxed")


@kernel
def _seal(table: tl.tensor, tiles: tl.int32, message: tl.tensor, totals: tl.tensor) -> None:
    shard, row, _ = locate(table, tiles)
    count = tl.load(row + COUNT)
    tl.store(_header(message, row), count.to(tl.int32))
    tl.store(_header(message, row) + 1, (-count - tl.load(totals + shard) + _TOTAL).to(tl.int32))


@kernel
def _write_indices(
    table: tl.tensor, tiles: tl.int32, message: tl.tensor, indices: tl.tensor
) -> None:
    _, row, tile = locate(table, tiles)
    i, words, low = tile * _TILE + tl.arange(0, _TILE), _words(message, row), tl.load(row + _LOW)
    inside = i < _coded(row)
    index = tl.load(indices + tl.load(row + FIRST) + i, inside) - tl.load(row + START)
    bits, word, shift = index & low_mask(low), words + i * low // 64, i * low % 64
    tl.atomic_or(word, bits << shift, inside & (bits != 0), sem="relaxed")
    spilled = bits >> 1 >> (63 - shift)
    tl.atomic_or(word + 1, spilled, inside & (spilled != 0), sem="relaxed")
    place = tl.where(inside, (index >> low) + i * tl.load(row + _STEP), 0)
    one = tl.full([_TILE], 1, tl.int64) << (place % 64)
    tl.atomic_or(words + tl.load(row + _LOW_WORDS) + place // 64, one, inside, sem="relaxed")


@triton.jit
def _high_flags(message: tl.tensor, row: tl.tensor, tile: tl.tensor) -> tl.tensor:
    at = tl.load(row + _LOW_WORDS) + tile * _GROUPS + tl.arange(0, _GROUPS)
    flags = as_flags(tl.load(_words(message, row) + at, at < tl.load(row + _WORDS), other=0))
    return tl.reshape(flags, [_TILE])


@kernel
def _count_ones(table: tl.tensor, tiles: tl.int32, message: tl.tensor, ones: tl.tensor) -> None:
    _, row, tile = locate(table, tiles)
    tl.store(ones + tl.program_id(0), tl.sum(_high_flags(message, row, tile)).to(tl.int64))


@kernel
def _read_indices(
    table: tl.tensor, tiles: tl.int32, message: tl.tensor, ends: tl.tensor, indices: tl.tensor
) -> None:
    _, row, tile = locate(table, tiles)
    flags, low = _high_flags(message, row, tile), tl.load(row + _LOW)
    i = tl.load(ends + tl.program_id(0) - 1, tile > 0, other=0) + tl.cumsum(flags) - 1
    wanted = (flags == 1) & (i < tl.load(row + COUNT))
    # The high words follow the low ones, so the second of these halves is always there.
    halves = _words(message, row).to(tl.pointer_type(tl.uint32)) + i * low // 32
    pair = tl.load(halves, wanted).to(tl.int64) | tl.load(halves + 1, wanted).to(tl.int64) << 32
    high = tile * _TILE + tl.arange(0, _TILE) - i * tl.load(row + _STEP)
    index = tl.minimum(
        high << low | (pair >> (i * low & 31)) & low_mask(low), tl.load(row + LENGTH)
    )
    tl.store(
        indices + tl.load(row + FIRST) + i, (tl.load(row + START) + index).to(tl.int32), wanted
    )


@kernel
def _finish_indices(
    table: tl.tensor,
    tiles: tl.int32,
    message: tl.tensor,
    found: tl.tensor,
    indices: tl.tensor,
    faults: tl.tensor,
) -> None:
    """Check the indices of a shard that has a code, and list those of one that has none."""
    shard, row, tile = locate(table, tiles)
    i, count, start = tile * _TILE + tl.arange(0, _TILE), tl.load(row + COUNT), tl.load(row + START)
    place, coded = indices + tl.load(row + FIRST) + i, _coded(row)
    tl.store(place, (start + i).to(tl.int32), i < count - coded)
    index, before = tl.load(place, i < coded), tl.load(place - 1, (i < coded) & (i > 0), other=-1)
    wrong = (i < coded) & ((index <= before) | (index >= start + tl.load(row + LENGTH)))
    miscount = (tl.load(_header(message, row)) ^ count) | (tl.load(found + shard) ^ coded)
    fault = tl.max(wrong.to(tl.int32)) | tl.where(miscount != 0, 1, 0)
    tl.atomic_or(faults + shard, fault, sem="relaxed")


@triton.jit
def _bf16(x: tl.tensor) -> tl.tensor:
    """Round to the nearest even, but never to inf."""
    bits = x.to(tl.int32, bitcast=True)
    key = tl.minimum(bits & 0x7FFFFFFF, 0x7F7F0000)
    near = (key + 0x7FFF + (key >> 16 & 1)) >> 16 | (bits >> 16 & 0x8000)
    return tl.where(bits & 0x7FFFFFFF < 0x7F800000, near, _NAN_BITS >> 16).to(tl.int16)


@triton.jit
def _widened(half: tl.tensor) -> tl.tensor:
    return (half.to(tl.int32) << 16).to(tl.float32, bitcast=True)


@triton.jit
def _groups(message: tl.tensor, row: tl.tensor, tile: tl.tensor) -> tl.tensor:
    """Return where the values lie, their count, and this program's groups and their entries."""
    group = tile * _GROUPS + tl.arange(0, _GROUPS)
    data = _words(message, row) + tl.load(row + _WORDS)
    return data, tl.load(row + COUNT), group, group[:, None] * 64 + tl.arange(0, 64)[None, :]


@triton.jit
def _by_halves(rows: tl.tensor) -> tl.tensor:
    """Sum each group in the reference's order."""
    for level in tl.static_range(6):
        rows = tl.sum(tl.reshape(rows, [_GROUPS, 2, 32 >> level]), axis=1)
    return tl.reshape(rows, [_GROUPS])


@kernel
def _write_values(
    table: tl.tensor, tiles: tl.int32, message: tl.tensor, values: tl.tensor, FORMAT: tl.constexpr
) -> None:
    _, row, tile = locate(table, tiles)
    data, count, group, at = _groups(message, row, tile)
    groups, inside = (count + 63) // 64, at < count
    x = tl.load(values + tl.load(row + FIRST) + at, inside, other=0.0)
    bits, int32s = x.to(tl.int32, bitcast=True), data.to(tl.pointer_type(tl.int32))
    if FORMAT == _FP32:
        tl.store(int32s + at, tl.where(bits & 0x7FFFFFFF < 0x7F800000, bits, _NAN_BITS), inside)
    elif FORMAT == _BF16:
        tl.store(data.to(tl.pointer_type(tl.int16)) + at, _bf16(x), inside)
    elif FORMAT == _INT8:
        finite = tl.max(bits & 0x7FFFFFFF, axis=1) < 0x7F800000
        x = tl.where(finite[:, None], x, 0.0)
        scale = tl.div_rn(tl.max(tl.abs(x), axis=1), tl.full([_GROUPS], 127, tl.float32))
        scale = tl.maximum(scale, tl.full([_GROUPS], _LEAST_SCALE, tl.float32))
        scale = tl.minimum(scale, tl.full([_GROUPS], _MOST_SCALE, tl.float32))
        sent = tl.where(finite, scale.to(tl.int32, bitcast=True), _NAN_BITS)
        tl.store(int32s + group, sent, group < groups)
        steps = rounded(tl.div_rn(x, tl.broadcast_to(scale[:, None], [_GROUPS, 64]))).to(tl.int32)
        steps = tl.minimum(tl.maximum(steps, -127), 127).to(tl.int8)
        tl.store((int32s + groups).to(tl.pointer_type(tl.int8)) + at, steps, inside)
    else:
        keys = bits & 0x7FFFFFFF
        moving, minus = keys > 0, bits < 0
        length = tl.maximum(tl.minimum(count - 64 * group, 64), 1).to(tl.int32)
        some = (tl.sum(moving.to(tl.int32), axis=1) < length) & (tl.max(keys, axis=1) < 0x7F800000)
        up, down = _by_halves(tl.where(minus, 0.0, x)), _by_halves(tl.where(minus, tl.abs(x), 0.0))
        flags = tl.where(some[:, None], moving & (minus == (down > up)[:, None]), minus)
        tl.store(data + group, as_word(flags), group < groups)
        total = tl.where(some, tl.where(down > up, down, up), _by_halves(tl.abs(x)))
        length = tl.where(some, tl.maximum(tl.sum(flags.to(tl.int32), axis=1), 1), length)
        scale = _bf16(tl.div_rn(total, length.to(tl.float32))).to(tl.int32)
        scale = tl.where(some, (scale & -2) | _SOME | (down > up).to(tl.int32), scale)
        scales = (data + groups).to(tl.pointer_type(tl.int16))
        tl.store(scales + group, scale.to(tl.int16), group < groups)


@kernel
def _read_values(
    table: tl.tensor, tiles: tl.int32, message: tl.tensor, values: tl.tensor, FORMAT: tl.constexpr
) -> None:
    _, row, tile = locate(table, tiles)
    data, count, group, at = _groups(message, row, tile)
    groups, inside, floats = (count + 63) // 64, at < count, data.to(tl.pointer_type(tl.float32))
    if FORMAT == _FP32:
        x = tl.load(floats + at, inside)
    elif FORMAT == _BF16:
        x = _widened(tl.load(data.to(tl.pointer_type(tl.int16)) + at, inside))
    elif FORMAT == _INT8:
        steps = tl.load((floats + groups).to(tl.pointer_type(tl.int8)) + at, inside)
        x = steps.to(tl.float32) * tl.load(floats + group, group < groups)[:, None]
    else:
        scales = (data + groups).to(tl.pointer_type(tl.int16))
        code = tl.load(scales + group, group < groups).to(tl.int32)[:, None]
        flags = as_flags(tl.load(data + group, group < groups))
        mean = _widened((code & (_SOME - 2)) | (code & 1) * _SOME)
        x = _widened(code) * (1 - 2 * flags).to(tl.float32)
        x = tl.where(code < 0, tl.where(flags == 1, mean, 0.0), x)
        x = tl.where(x == 0, 0.0, x)  # No negative zeros.
    tl.store(values + tl.load(row + FIRST) + at, x, inside)
