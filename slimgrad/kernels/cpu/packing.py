"""Packing activations as one bit, or as a few bits, an entry."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from slimgrad.kernels import reference
from slimgrad.kernels.cpu import integers, narrow, simd
from slimgrad.kernels.cpu.compiling import inline, kernel
from slimgrad.kernels.cpu.launch import share
from slimgrad.kernels.cpu.narrow import KINDS
from slimgrad.kernels.operands import ceil_div
from slimgrad.kernels.tiles import (
    DITHER,
    DITHER_UNIT,
    INFINITY,
    LEAST_SCALE,
    LEAST_SPAN,
    LEVEL_SHIFT,
    MOST_SCALE,
    SPAN_SHIFT,
    WORDS,
    Format,
    Numbers,
)

LANES = simd.LANES
_AHEAD = 2048  # Bytes.
_ROWS_AHEAD = 12
_ROW, _HEIGHT = 4 * LANES, 16 * WORDS  # A strip's bytes in a row, and its rows at 2 bits.

# The address, the kind, the rows, the columns, and the entries from one row to the next.
Matrix = tuple[int, int, int, int, int]
# The addresses of the codes, scales, grids and centers or 0; the bits; whether by column; dithered.
Packed = tuple[int, int, int, int, int, int, int]


def pack_mask(flat: torch.Tensor) -> torch.Tensor:
    if flat.dtype not in KINDS:  # A tiny fp64 number would become zero in fp32.
        flat = (flat <= 0).logical_not_()
    words = flat.new_empty(ceil_div(len(flat), LANES), dtype=torch.int64)
    _over_words(_pack_mask, flat.contiguous(), words)
    return words


def unpack_mask(words: torch.Tensor, value: float, size: int, dtype: torch.dtype) -> torch.Tensor:
    if dtype not in KINDS:
        return unpack_mask(words, 1.0, size, torch.float32).to(dtype).mul_(value)
    reference.check_groups(size, words)
    out = words.new_empty(size, dtype=dtype)
    _over_words(_unpack_mask, out, words.contiguous(), np.float32(value))
    return out


def _over_words(
    work: Callable[..., None], flat: torch.Tensor, words: torch.Tensor, *more: object
) -> None:
    arguments = flat.data_ptr(), KINDS[flat.dtype], flat.numel(), words.data_ptr(), *more
    share(work, words.numel(), flat.numel(), *arguments)


def quantize(x: torch.Tensor, form: Format, centers: torch.Tensor | None) -> torch.Tensor:
    packed, floats, stride = form.blank_packed(x, centers), x, form.stride
    if x.dtype not in KINDS:
        floats, stride = form.matrix(x).float().contiguous(), form.columns
    matrix = floats.data_ptr(), KINDS[floats.dtype], form.rows, form.columns, stride
    at = packed.data_ptr()
    if form.finds_centers:
        sampled = matrix
        if not form.by_column:
            sample = form.sample(x).to(floats.dtype)
            sampled = sample.data_ptr(), matrix[1], len(sample), form.rows, form.rows
        _centers(sampled, at + 4 * form.centers_at, form.centers == "typical")
    given = 0 if centers is None else centers.data_ptr()
    share(_quantize, form.tiles, form.entries, matrix, at, given, form.numbers)
    return packed


def dequantize(
    packed: torch.Tensor, form: Format, centers: torch.Tensor | None, dtype: torch.dtype
) -> torch.Tensor:
    if dtype not in KINDS:
        return dequantize(packed, form, centers, torch.float32).to(dtype)
    out, given = form.blank(packed, centers, dtype), 0 if centers is None else centers.data_ptr()
    matrix = out.data_ptr(), KINDS[dtype], form.rows, form.columns, form.columns
    share(_dequantize, form.tiles, form.entries, matrix, packed.data_ptr(), given, form.numbers)
    return out


@kernel
def _pack_mask(first: int, last: int, address: int, kind: int, size: int, words: int) -> None:
    for word in range(first, last):
        at = address + (kind >> 1) * word * LANES
        simd.prefetch(at + _AHEAD)
        simd.write_word(words + 8 * word, simd.positive(narrow.load(at, size - word * LANES, kind)))


@kernel
def _unpack_mask(
    first: int, last: int, address: int, kind: int, size: int, words: int, value: float
) -> None:
    for word in range(first, last):
        at = address + (kind >> 1) * word * LANES
        simd.prefetch(at + _AHEAD)
        lanes = simd.masked(simd.read_word(words + 8 * word), value)
        narrow.store(at, lanes, size - word * LANES, kind)


@inline
def _parts(at: int, given: int, numbers: Numbers) -> Packed:
    scales, grids, centers, finds_centers, bits, by_column, dithered = numbers
    centers = at + 4 * centers if finds_centers else given
    return at, at + 4 * scales, at + 4 * grids, centers, bits, by_column, dithered


@inline
def address_of(matrix: Matrix, row: int, column: int) -> int:
    address, kind, _, _, stride = matrix
    return address + (kind >> 1) * (row * stride + column)


@inline
def _center(packed: Packed, row: int, column: int, count: int) -> object:
    _, _, _, centers, _, by_column, _ = packed
    if by_column:
        return simd.load(centers + 4 * column, count)
    return simd.masked(
        ~np.uint64(0) >> np.uint64(max(LANES - count, 0)), simd.read_float(centers + 4 * row)
    )


@inline
def _span(code: int) -> np.float32:
    return np.int32((code << SPAN_SHIFT) + LEAST_SPAN).view(np.float32)


@inline
def _dither(packed: Packed, row: int) -> np.float32:
    return np.float32(np.int16(row * DITHER * packed[6])) * np.float32(DITHER_UNIT)


@inline
def _fetch(matrix: Matrix, packed: Packed, start: int, height: int, column: int, strip: int) -> Any:
    """Copy 64 columns of a tile, centered and as fp32, and return the largest key."""
    peaks, count = integers.splat(0), matrix[3] - column
    for i in range(height):
        lanes = narrow.load(address_of(matrix, start + i, column), count, matrix[1])
        simd.prefetch(address_of(matrix, start + i + _ROWS_AHEAD, column))
        if packed[3]:
            lanes = narrow.difference(lanes, _center(packed, start + i, column, count))
        simd.store(strip + _ROW * i, lanes, LANES)
        peaks = simd.larger(peaks, lanes)
    return min(simd.largest_key(peaks), INFINITY)


@inline
def _evened_peaks(strip: int, height: int, highest: int, tops: int) -> Any:
    levels = used = 0
    for i in range(height):
        top = min(simd.largest_key(simd.load(strip + _ROW * i, LANES)), INFINITY)
        simd.int32s(tops)[i] = top
        levels, used = levels + (top >> LEVEL_SHIFT), used + (top > 0)
    typical, peaks = levels // max(used, 1) << LEVEL_SHIFT, integers.splat(0)
    for i in range(height):
        lift = integers.splat(highest - max(simd.read_index(tops + 4 * i), typical))
        keys = simd.magnitude(simd.load(strip + _ROW * i, LANES))
        keys = integers.minimum(keys, integers.splat(INFINITY))
        peaks = integers.maximum(peaks, integers.add(keys, lift))
    return peaks


@inline
def _scales(peaks: Any) -> Any:
    scales = integers.maximum(peaks, integers.splat(LEAST_SCALE))
    scales = integers.minimum(scales, integers.splat(MOST_SCALE))
    scales = integers.both(integers.add(scales, integers.splat(0xFFFF)), integers.splat(~0xFFFF))
    infinity = integers.splat(INFINITY)
    return integers.if_above(infinity, peaks, scales, infinity)


@inline
def _fit_grids(reaches: int, height: int, top: int, shifts: int, grids: int, inverses: int) -> None:
    """From each row's `narrow.reaches`, store its grid, and the steps in a unit."""
    zero = integers.splat(0)
    for first in range(0, height, LANES):
        at = reaches + 4 * simd.RUN * first
        for vectors in 8, 4, 2:
            for i in range(vectors):
                pair = (
                    simd.load(at + 2 * _ROW * i, LANES),
                    simd.load(at + _ROW * (2 * i + 1), LANES),
                )
                simd.store(at + _ROW * i, narrow.pair_maxima(*pair), LANES)
        pair = simd.load(at, LANES), simd.load(at + _ROW, LANES)
        up = integers.maximum(narrow.evens(*pair), zero)
        down = integers.maximum(narrow.odds(*pair), zero)
        spans = integers.subtract(simd.add(up, down), integers.splat(LEAST_SPAN))
        spans = integers.add(integers.maximum(spans, zero), integers.splat((1 << SPAN_SHIFT) - 1))
        spans = integers.both(spans, integers.splat(-1 << SPAN_SHIFT))
        inverse = narrow.quotient(np.float32(top), integers.add(spans, integers.splat(LEAST_SPAN)))
        shift = simd.load(shifts + 4 * first, LANES)
        origins = narrow.rounded(narrow.difference(narrow.product(down, inverse), shift), 0)
        spans = integers.shift_right(spans, integers.splat(SPAN_SHIFT))
        simd.store(grids + 4 * first, narrow.with_field(spans, origins, 8), LANES)
        simd.store(inverses + 4 * first, inverse, LANES)


@kernel
def _quantize(first: int, last: int, matrix: Matrix, own: int, given: int, form: Numbers) -> None:
    """Each stage runs over all rows of a strip, so that no row waits for its own grid."""
    packed = _parts(own, given, form)
    _, kind, rows, columns, stride = matrix
    codes, scales, grids, _, bits, by_column, _ = packed
    groups, depth, top = -(-columns // LANES), 32 // bits, (1 << bits) - 1
    scratch = np.empty(_HEIGHT * (LANES + simd.RUN + 3) + simd.RUN, np.float32)
    strip = (np.int64(scratch.ctypes.data) + 63) & -64
    reaches = strip + _ROW * _HEIGHT
    fitted = reaches + 4 * simd.RUN * _HEIGHT
    inverses, shifts = fitted + 4 * _HEIGHT, fitted + 8 * _HEIGHT
    for tile in range(first, last):
        start = tile * WORDS * depth
        height = min(WORDS * depth, rows - start)
        for i in range(height):
            simd.write_float(shifts + 4 * i, _dither(packed, start + i))
        for column in range(0, columns, LANES):
            count = columns - column
            highest = _fetch(matrix, packed, start, height, column, strip)
            if by_column:
                scale = _scales(_evened_peaks(strip, height, highest, fitted))
            else:
                scale = _scales(integers.splat(highest))
            narrow.store(scales + 2 * (tile * columns + column), scale, count, narrow.BF16)
            factors = narrow.quotient(np.float32(1), scale)
            # The next strip is asked for bit by bit, so that memory works while this one is coded.
            ahead = address_of(matrix, start, column + LANES)
            ahead = ahead if count > LANES else address_of(matrix, start + height, np.int64(0))
            for i in range(height):
                simd.prefetch_far(ahead + (kind >> 1) * stride * i)
                simd.prefetch_far(ahead + (kind >> 1) * (stride * i + 32))
                lanes = narrow.scaled(simd.load(strip + _ROW * i, LANES), factors)
                simd.store(strip + _ROW * i, lanes, LANES)
                simd.store_run(reaches + 4 * simd.RUN * i, narrow.reaches(lanes))
            _fit_grids(reaches, height, top, shifts, fitted, inverses)
            for word in range(-(-height // depth)):
                words = integers.splat(0)
                for i in range(word * depth, min(word * depth + depth, height)):
                    simd.prefetch_far(ahead + (kind >> 1) * (stride * i + 16))
                    simd.prefetch_far(ahead + (kind >> 1) * (stride * i + 48))
                    grid = simd.read_index(fitted + 4 * i)
                    simd.uint16s(grids)[(start + i) * groups + column // LANES] = grid
                    lanes = simd.load(strip + _ROW * i, LANES)
                    lanes = simd.times(lanes, simd.read_float(inverses + 4 * i))
                    lanes = simd.add(lanes, simd.splat(simd.read_float(shifts + 4 * i)))
                    lanes = integers.minimum(narrow.rounded(lanes, grid >> 8), integers.splat(top))
                    words = narrow.with_field(words, lanes, (i - word * depth) * bits)
                simd.store(codes + 4 * ((tile * WORDS + word) * columns + column), words, count)
    scratch[0] = 0  # numba frees an array after its last use.


@kernel
def _dequantize(first: int, last: int, matrix: Matrix, own: int, given: int, form: Numbers) -> None:
    packed = _parts(own, given, form)
    _, kind, rows, columns, _ = matrix
    codes, scales, grids, centers, bits, _, _ = packed
    groups, depth, top = -(-columns // LANES), 32 // bits, (1 << bits) - 1
    part = np.float32(1 / top)
    word, place = first * WORDS, 0
    for row in range(first * WORDS * depth, min(last * WORDS * depth, rows)):
        shift = simd.splat(_dither(packed, row))
        for column in range(0, columns, LANES):
            count, at = columns - column, address_of(matrix, row, column)
            simd.prefetch(at + _AHEAD)
            grid = np.int64(simd.uint16s(grids)[row * groups + column // LANES])
            words = simd.load(codes + 4 * (word * columns + column), count)
            lanes = narrow.difference(narrow.field_of(words, place * bits, top, grid >> 8), shift)
            lanes = simd.times(lanes, _span(grid & 255) * part)
            scale = narrow.load(scales + 2 * (word // WORDS * columns + column), count, narrow.BF16)
            lanes = narrow.product(lanes, scale)
            if centers:
                lanes = simd.add(lanes, _center(packed, row, column, count))
            narrow.store(at, lanes, count, kind)
        word, place = (word, place + 1) if place + 1 < depth else (word + 1, 0)


@inline
def _ordered(lanes: Any) -> Any:
    # Subtracting from this, as integers, flips all bits but the sign's.
    flipped = integers.subtract(integers.splat(0x7FFFFFFF), lanes)
    return integers.if_above(integers.splat(0), lanes, flipped, lanes)


@kernel
def _centers(matrix: Matrix, out: int, typical: bool) -> None:
    _, kind, rows, columns, _ = matrix
    scratch = np.empty(27 * LANES, np.float32)
    keys = np.int64(scratch.ctypes.data)
    for column in range(0, columns, LANES):
        for i in range(27):
            at = address_of(matrix, (i * DITHER & 0xFFFF) * rows >> 16, column)
            simd.store(keys + _ROW * i, _ordered(narrow.load(at, columns - column, kind)), LANES)
        low, high = simd.load(keys, LANES), simd.load(keys, LANES)
        for i in range(1, 27):
            low = integers.minimum(low, simd.load(keys + _ROW * i, LANES))
            high = integers.maximum(high, simd.load(keys + _ROW * i, LANES))
        for count in 9 * typical, 3 * typical, int(typical):
            for i in range(count):
                at = keys + 3 * _ROW * i
                a, b = simd.load(at, LANES), simd.load(at + _ROW, LANES)
                below = integers.minimum(integers.maximum(a, b), simd.load(at + 2 * _ROW, LANES))
                simd.store(keys + _ROW * i, integers.maximum(integers.minimum(a, b), below), LANES)
        if not typical:
            simd.store(
                keys, integers.maximum(integers.minimum(high, integers.splat(0)), low), LANES
            )
        simd.store(out + 4 * column, _ordered(simd.load(keys, LANES)), columns - column)
    scratch[0] = 0  # numba frees an array after its last use.
