"""Packing activations as one bit, or as a few bits, an entry."""

from collections.abc import Callable

import numpy as np
import torch

from slimgrad.kernels import reference, tiles
from slimgrad.kernels.cpu import narrow, simd
from slimgrad.kernels.cpu.compiling import inline, kernel
from slimgrad.kernels.cpu.launch import share
from slimgrad.kernels.cpu.narrow import KINDS
from slimgrad.kernels.operands import ceil_div
from slimgrad.kernels.tiles import (
    INFINITY,
    LEAST_SCALE,
    LEAST_SPAN,
    MOST_SCALE,
    SPAN_SHIFT,
    WORDS,
    Quantized,
)

LANES = simd.LANES
_AHEAD = 2048  # Bytes.

# The address, the kind, the rows, the columns, and the entries from one row to the next.
Matrix = tuple[int, int, int, int, int]
# The addresses of the codes, scales, grids and centers or 0; the bits; whether by column.
Packed = tuple[int, int, int, int, int, int]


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
    share(lambda first, last: work(first, last, *arguments), words.numel(), flat.numel())


def quantize(
    matrix: torch.Tensor, bits: int, centers: torch.Tensor | None, by_column: bool
) -> Quantized:
    packed = tiles.blank(matrix, bits)
    matrix = matrix if matrix.dtype in KINDS else matrix.float()
    _over_tiles(_quantize, matrix, packed, bits, centers, by_column)
    return packed


def dequantize(
    packed: Quantized, bits: int, centers: torch.Tensor | None, by_column: bool, dtype: torch.dtype
) -> torch.Tensor:
    out = tiles.blank_matrix(packed, dtype if dtype in KINDS else torch.float32)
    _over_tiles(_dequantize, out, packed, bits, centers, by_column)
    return out.to(dtype)


def _over_tiles(
    work: Callable[..., None],
    x: torch.Tensor,
    packed: Quantized,
    bits: int,
    centers: torch.Tensor | None,
    by_column: bool,
) -> None:
    tiles.check(x, packed, bits, centers, by_column)
    matrix = x.data_ptr(), KINDS[x.dtype], *x.shape, x.stride(0)
    addresses = (0 if part is None else part.data_ptr() for part in (*packed, centers))
    form = *addresses, bits, int(by_column)
    share(lambda first, last: work(first, last, matrix, form), packed.scales.shape[0], x.numel())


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
def _address(matrix: Matrix, row: int, column: int) -> int:
    address, kind, _, _, stride = matrix
    return address + (kind >> 1) * (row * stride + column)


@inline
def _center(packed: Packed, row: int, column: int, count: int) -> object:
    _, _, _, centers, _, by_column = packed
    if by_column:
        return simd.load(centers + 4 * column, count)
    return simd.masked(
        ~np.uint64(0) >> np.uint64(max(LANES - count, 0)), simd.read_float(centers + 4 * row)
    )


@inline
def _read(matrix: Matrix, packed: Packed, row: int, column: int) -> object:
    count = matrix[3] - column
    lanes = narrow.load(_address(matrix, row, column), count, matrix[1])
    return narrow.difference(lanes, _center(packed, row, column, count)) if packed[3] else lanes


@inline
def _span(code: int) -> np.float32:
    return np.int32((code << SPAN_SHIFT) + LEAST_SPAN).view(np.float32)


@kernel
def _quantize(first: int, last: int, matrix: Matrix, packed: Packed) -> None:
    _, _, rows, columns, _ = matrix
    codes, scales, grids, _, bits, by_column = packed
    groups, depth, top = -(-columns // LANES), 32 // bits, np.float32((1 << bits) - 1)
    zero, factors = np.float32(0), np.empty(groups * LANES, np.float32)
    keys, scratch = factors.view(np.int32), np.int64(factors.ctypes.data)
    for tile in range(first, last):
        start, stop = tile * WORDS * depth, min((tile + 1) * WORDS * depth, rows)
        factors[:] = 0
        for row in range(start, stop):  # This brings the tile into the cache.
            for column in range(0, columns, LANES):
                simd.prefetch(_address(matrix, row, column) + _AHEAD)
                peaks = simd.load(scratch + 4 * column, LANES)
                peaks = simd.larger(peaks, _read(matrix, packed, row, column))
                simd.store(scratch + 4 * column, peaks, LANES)
        for column in range(0, 0 if by_column else columns, LANES):
            keys[column : column + LANES] = simd.largest_key(simd.load(scratch + 4 * column, LANES))
        halves = simd.uint16s(scales + 2 * tile * columns)
        for column in range(columns):
            key = (min(max(keys[column], LEAST_SCALE), MOST_SCALE) + 0xFFFF) & ~0xFFFF
            scale = np.int32(key if keys[column] < INFINITY else INFINITY)
            halves[column], factors[column] = scale >> 16, np.float32(1) / scale.view(np.float32)
        for word in range(tile * WORDS, -(-stop // depth)):
            for column in range(0, columns, LANES):
                words = simd.splat(zero)
                for row in range(word * depth, min(word * depth + depth, stop)):
                    lanes = _read(matrix, packed, row, column)
                    lanes = narrow.scaled(lanes, simd.load(scratch + 4 * column, LANES))
                    low, high = min(simd.least(lanes), zero), max(simd.most(lanes), zero)
                    above = max(np.float32(high - low).view(np.int32) - LEAST_SPAN, 0)
                    span = (above + (1 << SPAN_SHIFT) - 1) >> SPAN_SHIFT
                    inverse = top / _span(span)
                    origin = np.rint(-low * inverse)
                    grid = span | np.int32(origin) << 8
                    simd.uint16s(grids)[row * groups + column // LANES] = grid
                    lanes = narrow.codes(simd.times(lanes, inverse), origin, top)
                    words = narrow.with_field(words, lanes, (row - word * depth) * bits)
                simd.store(codes + 4 * (word * columns + column), words, columns - column)


@kernel
def _dequantize(first: int, last: int, matrix: Matrix, packed: Packed) -> None:
    _, kind, rows, columns, _ = matrix
    codes, scales, grids, centers, bits, _ = packed
    groups, depth, top = -(-columns // LANES), 32 // bits, (1 << bits) - 1
    part = np.float32(1 / top)
    for row in range(first * WORDS * depth, min(last * WORDS * depth, rows)):
        word, place = divmod(row, depth)
        for column in range(0, columns, LANES):
            count, at = columns - column, _address(matrix, row, column)
            simd.prefetch(at + _AHEAD)
            grid = np.int64(simd.uint16s(grids)[row * groups + column // LANES])
            words = simd.load(codes + 4 * (word * columns + column), count)
            lanes = narrow.field_of(words, place * bits, top)
            lanes = simd.add(lanes, simd.splat(np.float32(-(grid >> 8))))
            lanes = simd.times(lanes, _span(grid & 255) * part)
            scale = narrow.load(scales + 2 * (word // WORDS * columns + column), count, narrow.BF16)
            lanes = narrow.product(lanes, scale)
            if centers:
                lanes = simd.add(lanes, _center(packed, row, column, count))
            narrow.store(at, lanes, count, kind)
