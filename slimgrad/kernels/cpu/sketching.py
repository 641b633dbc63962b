"""Count sketches. The counters stay in the first-level cache."""

from typing import Any

import numpy as np
import torch

from slimgrad.kernels.cpu import simd, tagged
from slimgrad.kernels.cpu.compiling import inline, kernel
from slimgrad.kernels.cpu.launch import share
from slimgrad.kernels.operands import Vector, check_vector
from slimgrad.kernels.sketches import FIRST, SECOND, SPAN, WIDTH, rows_of

LANES = simd.LANES


def sketch(vector: Vector, seed: int) -> torch.Tensor:
    check_vector(vector)
    parts = np.array(vector.offsets), np.array(vector.tagged), np.cumsum([0, *rows_of(vector)])
    out = torch.empty(parts[2][-1], 2, WIDTH, dtype=torch.float32, device="cpu")
    at = out.data_ptr()
    share(lambda first, last: _sketch(parts, seed << 32, at, first, last), len(out), vector.size)
    return out


@inline
def _hash(key: int) -> np.uint64:
    x = np.uint64(key)
    for factor in FIRST, SECOND, FIRST:
        x *= np.uint64(factor)
        x ^= x >> np.uint64(32)
    return x


@inline
def _count(counters: int, source: Any, signs: np.uint64, count: int) -> None:
    signed = simd.flipped(signs, source)
    simd.store(counters, simd.add(simd.load(counters, count), signed), count)


@kernel
def _sketch(parts: tuple[np.ndarray, ...], salt: int, out: int, first: int, last: int) -> None:
    offsets, addresses, rows = parts
    for row in range(first, last):
        part = np.searchsorted(rows, row, "right") - 1
        begin = offsets[part] + (row - rows[part]) * SPAN
        end, address = min(begin + SPAN, offsets[part + 1]), addresses[part]
        counters = out + 8 * WIDTH * row
        for lane in range(0, 2 * WIDTH, LANES):
            simd.store(counters + 4 * lane, simd.splat(np.float32(0)), LANES)
        for tile in range(begin, end, WIDTH):
            turn = np.int64(_hash(~(salt + tile)) % np.uint64(WIDTH))
            for lane in range(0, min(WIDTH, end - tile), LANES):
                at, count = tile + lane - offsets[part], min(LANES, end - tile - lane)
                source, squares = tagged.stream(address, at, count), counters + 4 * (WIDTH + lane)
                total = simd.add(simd.load(squares, LANES), simd.squared(source))
                simd.store(squares, total, LANES)
                signs, place = _hash(salt + tile + lane), (lane + turn) & (WIDTH - 1)
                room = WIDTH - place
                _count(counters + 4 * place, source, signs, min(count, room))
                if room < count:
                    rest = tagged.load(address, at + room, count - room)
                    _count(counters, rest, signs >> np.uint64(room), count - room)
