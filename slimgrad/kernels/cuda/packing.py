"""Packing activations as one bit or a few bits an entry, and a max-pool's indices as bytes."""

import numpy as np
import torch
import triton
import triton.language as tl

from slimgrad.kernels import tiles
from slimgrad.kernels.cuda import launch
from slimgrad.kernels.cuda.bits import load_flags, store_flags
from slimgrad.kernels.cuda.launch import kernel
from slimgrad.kernels.cuda.levels import magnitude
from slimgrad.kernels.operands import WORD, ceil_div
from slimgrad.kernels.reference import check_groups
from slimgrad.kernels.tiles import Format
from slimgrad.kernels.windows import Windows

_FLAGS = tl.constexpr(4096)  # Of a mask, for one program.
_MAXIMA, _CENTERS = tl.constexpr(2048), tl.constexpr(128)
_DITHER = tl.constexpr(tiles.DITHER)
_WORDS, _INFINITY = tl.constexpr(tiles.WORDS), tl.constexpr(tiles.INFINITY)
_LEAST_SCALE, _MOST_SCALE = tl.constexpr(tiles.LEAST_SCALE), tl.constexpr(tiles.MOST_SCALE)
_LEVEL_SHIFT, _DITHER_UNIT = tl.constexpr(tiles.LEVEL_SHIFT), tl.constexpr(tiles.DITHER_UNIT)
_LEAST_SPAN, _SPAN_SHIFT = tl.constexpr(tiles.LEAST_SPAN), tl.constexpr(tiles.SPAN_SHIFT)


def pack_mask(flat: torch.Tensor) -> torch.Tensor:
    words = flat.new_empty(ceil_div(len(flat), WORD), dtype=torch.int64)
    _over_flags(_pack_mask, flat, words)
    return words


def unpack_mask(words: torch.Tensor, value: float, size: int, dtype: torch.dtype) -> torch.Tensor:
    if dtype is torch.double:
        return unpack_mask(words, 1.0, size, torch.bool).double().mul_(value)
    check_groups(size, words)
    out = words.new_empty(size, dtype=dtype)
    _over_flags(_unpack_mask, out, words, 1.0 if dtype is torch.bool else value)
    return out


def pack_places(indices: torch.Tensor, windows: Windows) -> torch.Tensor:
    places = indices.new_empty(indices.shape, dtype=torch.uint8)
    _over_windows(indices.contiguous(), places, windows, packing=True)
    return places


def unpack_places(places: torch.Tensor, windows: Windows) -> torch.Tensor:
    indices = places.new_empty(places.shape, dtype=torch.int64)
    _over_windows(indices, places.contiguous(), windows, packing=False)
    return indices


def quantize(x: torch.Tensor, form: Format, centers: torch.Tensor | None) -> torch.Tensor:
    packed = form.blank_packed(x, centers)
    if form.finds_centers:
        sample, size = x, (form.rows, form.columns, form.stride)
        if not form.by_column:
            size = len(sample := form.sample(x)), form.rows, form.rows
        programs, typical = ceil_div(form.features, _CENTERS.value), form.centers == "typical"
        launch.run(_centers, programs, sample, *size, packed, form.centers_at, typical)
    _over_tiles(_quantize, x, form.stride, packed, form, centers)
    return packed


def dequantize(
    packed: torch.Tensor, form: Format, centers: torch.Tensor | None, dtype: torch.dtype
) -> torch.Tensor:
    out = form.blank(packed, centers, dtype)
    _over_tiles(_dequantize, out, form.columns, packed, form, centers)
    return out


def _over_tiles(
    work: object,
    x: torch.Tensor,
    stride: int,
    packed: torch.Tensor,
    form: Format,
    given: torch.Tensor | None,
) -> None:
    """One program has 64 columns of a tile."""
    centers = (packed, form.centers_at) if given is None else (given.view(torch.int32), 0)
    parts = packed, form.scales_at, form.grids_at, *centers
    settings = tiles.DITHER * form.dithered, form.bits, form.centers is not None, form.by_column
    programs = form.tiles * ceil_div(form.columns, WORD)
    launch.run(work, programs, x, form.rows, form.columns, stride, *parts, *settings)


def _over_windows(
    indices: torch.Tensor, places: torch.Tensor, windows: Windows, packing: bool
) -> None:
    size, (first, counts, strides, kernel, dilations) = places.numel(), windows
    grids = places.shape[2], first, *counts, *strides, *kernel, *dilations
    launch.run(_places, ceil_div(size, _MAXIMA.value), indices, places, size, *grids, packing)


def _over_flags(work: object, flat: torch.Tensor, words: torch.Tensor, *more: float) -> None:
    numbers, size = flat.view(torch.uint8) if flat.dtype is torch.bool else flat, flat.numel()
    launch.run(work, ceil_div(size, _FLAGS.value), numbers, size, words, words.numel(), *more)


@triton.jit
def rounded(x: tl.tensor) -> tl.tensor:
    """To the nearest even whole number: at this size, fp32 has no fractions."""
    return (x + 12582912.0) - 12582912.0


# Triton notes whether an `np.int64` is a multiple of 16, for wide loads and stores. It would note
# that of an `int` too, but cut it to 32 bits.
@kernel
def _pack_mask(flat: tl.tensor, size: np.int64, words: tl.tensor, count: tl.int64) -> None:
    start = tl.program_id(0).to(tl.int64) * _FLAGS
    at = start + tl.arange(0, _FLAGS)
    x = tl.load(flat + at, at < size, other=0)
    if x.dtype != tl.float64:
        x = x.to(tl.float32)
    store_flags(words, start, count * 64, ~(x <= 0))


@kernel
def _unpack_mask(
    out: tl.tensor, size: np.int64, words: tl.tensor, count: tl.int64, value: tl.float32
) -> None:
    start = tl.program_id(0).to(tl.int64) * _FLAGS
    at, flags = start + tl.arange(0, _FLAGS), load_flags(words, start, count * 64, _FLAGS)
    tl.store(out + at, flags.to(tl.float32) * value, at < size)


@triton.jit
def _point(i: tl.tensor, rows: tl.tensor, columns: tl.tensor, steps: tl.tuple) -> tl.tensor:
    """Return the flat index of a grid's i-th point."""
    line = i // columns
    return line // rows * steps[0] + line % rows * steps[1] + i % columns * steps[2]


@kernel
def _places(
    indices: tl.tensor,
    places: tl.tensor,
    size: np.int64,
    channels: tl.int64,
    first: tl.int64,
    layers: tl.int64,
    rows: tl.int64,
    columns: tl.int64,
    layer_stride: tl.int64,
    row_stride: tl.int64,
    column_stride: tl.int64,
    depth: tl.int32,
    height: tl.int32,
    width: tl.int32,
    layer_gap: tl.int64,
    row_gap: tl.int64,
    column_gap: tl.int64,
    PACKING: tl.constexpr,
) -> None:
    at = tl.program_id(0).to(tl.int64) * _MAXIMA + tl.arange(0, _MAXIMA)
    strides, gaps = (layer_stride, row_stride, column_stride), (layer_gap, row_gap, column_gap)
    origin = first + _point(at // channels % (layers * rows * columns), rows, columns, strides)
    if PACKING:
        count, place = depth * height * width, tl.zeros([_MAXIMA], tl.int32)
        offset = tl.maximum(tl.load(indices + at, at < size) - origin, 0)
        offset = tl.minimum(offset, _point(count - 1, height, width, gaps))
        for turn in range(count):
            place = tl.where(offset == _point(turn, height, width, gaps), turn, place)
        tl.store(places + at, place.to(tl.uint8), at < size)
    else:
        place = tl.load(places + at, at < size).to(tl.int32)
        tl.store(indices + at, origin + _point(place, height, width, gaps), at < size)


@triton.jit
def _tile(columns: tl.tensor) -> tl.tensor:
    """Return this program's tile, group, rows of codes and columns."""
    groups = tl.cdiv(columns, 64)
    tile, group = (tl.program_id(0) // groups).to(tl.int64), tl.program_id(0) % groups
    word = tile * _WORDS + tl.arange(0, _WORDS)[:, None]
    return tile, group, word, group * 64 + tl.arange(0, 64)[None, :]


@triton.jit
def _parts(scales: tl.tensor, grids: tl.tensor, centers: tl.tensor) -> tl.tensor:
    """Give each its type. That is cheaper here than in views on the host."""
    return (
        scales.to(tl.pointer_type(tl.int16)),
        grids.to(tl.pointer_type(tl.uint8)),
        centers.to(tl.pointer_type(tl.float32)),
    )


@triton.jit
def _center(
    centers: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
    inside: tl.tensor,
    BY_COLUMN: tl.constexpr,
) -> tl.tensor:
    row, column = tl.broadcast(row, column)
    return tl.load(centers + (column if BY_COLUMN else row), inside, other=0)


@triton.jit
def _read(
    x: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    stride: tl.tensor,
    centers: tl.tensor,
    column: tl.tensor,
    row: tl.tensor,
    CENTERED: tl.constexpr,
    BY_COLUMN: tl.constexpr,
) -> tl.tensor:
    inside = (row < rows) & (column < columns)
    y = tl.load(x + row * stride + column, inside, other=0).to(tl.float32)
    if CENTERED:
        y -= _center(centers, row, column, inside, BY_COLUMN)
    return y


@triton.jit
def _key(entries: tl.tensor) -> tl.tensor:
    return tl.minimum(magnitude(entries), _INFINITY)


@triton.jit
def _shift(row: tl.tensor, dither: tl.tensor) -> tl.tensor:
    return (row * dither).to(tl.int16).to(tl.float32) * _DITHER_UNIT


@triton.jit
def _span(code: tl.tensor) -> tl.tensor:
    return ((code << _SPAN_SHIFT) + _LEAST_SPAN).to(tl.float32, bitcast=True)


# Triton is left to note whether `columns` and `stride` are multiples of 16, for wide loads.
@kernel
def _quantize(
    x: tl.tensor,
    rows: tl.int64,
    columns: int,
    stride: int,
    codes: tl.tensor,
    scales_at: np.int64,
    grids_at: np.int64,
    offsets: tl.tensor,
    centers_at: np.int64,
    dither: tl.int32,
    BITS: tl.constexpr,
    CENTERED: tl.constexpr,
    BY_COLUMN: tl.constexpr,
) -> None:
    DEPTH: tl.constexpr = 32 // BITS
    TOP: tl.constexpr = (1 << BITS) - 1
    scales, grids, centers = _parts(codes + scales_at, codes + grids_at, offsets + centers_at)
    tile, group, word, column = _tile(columns)
    source = x, rows, columns, stride, centers, column
    highest, levels = tl.zeros([_WORDS], tl.int32), tl.zeros([_WORDS], tl.int32)
    used = tl.zeros([_WORDS], tl.int32)
    for place in range(DEPTH):
        top = tl.max(_key(_read(*source, word * DEPTH + place, CENTERED, BY_COLUMN)), axis=1)
        highest, levels = tl.maximum(highest, top), levels + (top >> _LEVEL_SHIFT)
        used += (top > 0).to(tl.int32)
    peaks = tl.zeros([1, 64], tl.int32) + tl.max(highest)
    if BY_COLUMN:  # The tile is in the cache by now.
        typical = tl.sum(levels) // tl.maximum(tl.sum(used), 1) << _LEVEL_SHIFT
        evened = tl.zeros([_WORDS, 64], tl.int32)
        for place in range(DEPTH):
            keys = _key(_read(*source, word * DEPTH + place, CENTERED, BY_COLUMN))
            lift = peaks - tl.maximum(tl.max(keys, axis=1), typical)[:, None]
            evened = tl.maximum(evened, keys + lift)
        peaks = tl.max(evened, axis=0)[None, :]
    scale = (tl.minimum(tl.maximum(peaks, _LEAST_SCALE), _MOST_SCALE) + 0xFFFF) & -0x10000
    scale = tl.where(peaks < _INFINITY, scale, _INFINITY)
    tl.store(scales + tile * columns + column, (scale >> 16).to(tl.int16), column < columns)
    factor = tl.div_rn(tl.full([1, 64], 1, tl.float32), scale.to(tl.float32, bitcast=True))
    words = tl.zeros([_WORDS, 64], tl.int32)
    for place in range(DEPTH):
        row = word * DEPTH + place
        y = _read(*source, row, CENTERED, BY_COLUMN)
        y = tl.where(factor > 0, y, 0.0) * factor
        low = tl.minimum(tl.min(y, axis=1), 0.0)[:, None]
        high = tl.maximum(tl.max(y, axis=1), 0.0)[:, None]
        above = tl.maximum(((high - low).to(tl.int32, bitcast=True) & 0x7FFFFFFF) - _LEAST_SPAN, 0)
        span = ((above - 1) >> _SPAN_SHIFT) + 1
        inverse = tl.div_rn(tl.full([_WORDS, 1], TOP, tl.float32), _span(span))
        shift = _shift(row, dither)
        origin = rounded(-low * inverse - shift)
        grid = grids + 2 * (row * tl.cdiv(columns, 64) + group)
        tl.store(grid, span.to(tl.uint8), row < rows)
        tl.store(grid + 1, origin.to(tl.int32).to(tl.uint8), row < rows)
        code = (rounded(y * inverse + shift) + origin).to(tl.int32)
        words |= tl.minimum(tl.maximum(code, 0), TOP) << (place * BITS)
    tl.store(codes + word * columns + column, words, (word * DEPTH < rows) & (column < columns))


@kernel
def _dequantize(
    x: tl.tensor,
    rows: tl.int64,
    columns: int,
    stride: int,
    codes: tl.tensor,
    scales_at: np.int64,
    grids_at: np.int64,
    offsets: tl.tensor,
    centers_at: np.int64,
    dither: tl.int32,
    BITS: tl.constexpr,
    CENTERED: tl.constexpr,
    BY_COLUMN: tl.constexpr,
) -> None:
    DEPTH: tl.constexpr = 32 // BITS
    TOP: tl.constexpr = (1 << BITS) - 1
    scales, grids, centers = _parts(codes + scales_at, codes + grids_at, offsets + centers_at)
    tile, group, word, column = _tile(columns)
    words = tl.load(codes + word * columns + column, (word * DEPTH < rows) & (column < columns))
    scale = tl.load(scales + tile * columns + column, column < columns).to(tl.int32) << 16
    for place in range(DEPTH):
        row = word * DEPTH + place
        inside = (row < rows) & (column < columns)
        grid = grids + 2 * (row * tl.cdiv(columns, 64) + group)
        step = _span(tl.load(grid, row < rows).to(tl.int32)) * (1 / TOP)
        code = ((words >> (place * BITS)) & TOP) - tl.load(grid + 1, row < rows).to(tl.int32)
        y = (code.to(tl.float32) - _shift(row, dither)) * step * scale.to(tl.float32, bitcast=True)
        if CENTERED:
            y += _center(centers, row, column, inside, BY_COLUMN)
        tl.store(x + row * stride + column, y, inside)


@triton.jit
def _ordered(bits: tl.tensor) -> tl.tensor:
    return bits ^ (bits >> 31 & 0x7FFFFFFF)


@triton.jit
def _middle(a: tl.tensor, b: tl.tensor, c: tl.tensor, TYPICAL: tl.constexpr) -> tl.tensor:
    low, high = tl.minimum(a, b), tl.maximum(a, b)
    if TYPICAL:
        middle = tl.maximum(low, tl.minimum(high, c))
    else:
        middle = tl.maximum(tl.minimum(low, c), tl.minimum(tl.maximum(high, c), 0))
    return middle


@triton.jit
def _sampled(
    x: tl.tensor,
    rows: tl.tensor,
    stride: tl.tensor,
    inside: tl.tensor,
    TYPICAL: tl.constexpr,
    FIRST: tl.constexpr,
    COUNT: tl.constexpr,
) -> tl.tensor:
    if COUNT == 1:
        row = (FIRST * _DITHER & 0xFFFF) * rows >> 16
        entries = tl.load(x + row * stride, inside, other=0).to(tl.float32)
        keys = _ordered(entries.to(tl.int32, bitcast=True))
    else:
        THIRD: tl.constexpr = COUNT // 3
        a = _sampled(x, rows, stride, inside, TYPICAL, FIRST, THIRD)
        b = _sampled(x, rows, stride, inside, TYPICAL, FIRST + THIRD, THIRD)
        c = _sampled(x, rows, stride, inside, TYPICAL, FIRST + 2 * THIRD, THIRD)
        keys = _middle(a, b, c, TYPICAL)
    return keys


@kernel
def _centers(
    x: tl.tensor,
    rows: tl.int64,
    columns: int,
    stride: int,
    packed: tl.tensor,
    centers_at: np.int64,
    TYPICAL: tl.constexpr,
) -> None:
    column = tl.program_id(0) * _CENTERS + tl.arange(0, _CENTERS)
    keys = _sampled(x + column, rows, stride, column < columns, TYPICAL, 0, 27)
    tl.store(packed + centers_at + column, _ordered(keys), column < columns)
