"""Encoding all the shards of a Vector in one call. A thread takes whole shards."""

from typing import Any

import numpy as np
import torch
from numpy import int64

from slimgrad.kernels.cpu import simd, wire
from slimgrad.kernels.cpu.compiling import inner, kernel
from slimgrad.kernels.cpu.launch import Table, share, tabulate
from slimgrad.kernels.cpu.scattering import subtract
from slimgrad.kernels.cpu.scratch import scratch
from slimgrad.kernels.cpu.sifting import room_for, sift
from slimgrad.kernels.operands import Operand, Sparse, Vector
from slimgrad.kernels.shards import (
    AT,
    COUNT,
    FIRST,
    HEADER,
    LENGTH,
    PICKS,
    START,
    WORDS,
    Shards,
)

_NOWHERE = np.empty(0, int64)


def encode_shards(source: Operand, shards: Shards) -> tuple[torch.Tensor, Sparse]:
    shape, decoded = shards.check_source(source), _blank(shards)
    return _encoded(tabulate(source, shape), shards, _NOWHERE, _addresses(decoded)), decoded


def extract_shards(source: Operand, shards: Shards, residual: Vector) -> torch.Tensor:
    table = tabulate(source, shards.check_source(source, residual))
    return _encoded(table, shards, np.array(residual.addresses), (0, 0))


def _blank(shards: Shards) -> Sparse:
    columns = np.empty(shards.count, np.int32), np.empty(shards.count, np.float32)
    return Sparse(*map(torch.from_numpy, columns))


def _addresses(sparse: Sparse) -> tuple[int, int]:
    return sparse.indices.data_ptr(), sparse.values.data_ptr()


def _encoded(
    table: Table, shards: Shards, target: np.ndarray, out: tuple[int, int]
) -> torch.Tensor:
    message, room = np.zeros(shards.nbytes, np.uint8), room_for(shards.longest, shards.most)

    def encode(first: int, last: int) -> None:
        memory = scratch("shard", 4 * room)[: 4 * room]
        _encode(table, shards.table[first : last + 1], shards.format, message, target, out, memory)

    share(encode, len(shards.sizes), shards.size)
    return torch.from_numpy(message)


@kernel
def _encode(
    table: Table,
    shards: np.ndarray,
    form: int,
    message: np.ndarray,
    target: np.ndarray,
    out: Any,
    memory: np.ndarray,
) -> None:
    """What is sent is subtracted from the `target` if there is one, and else stored in `out`."""
    indices, quarter = int64(memory.ctypes.data), len(memory)
    values = indices + quarter
    buffers = indices, values, values + quarter, values + 2 * quarter
    hint = int64(0), np.bool_(False)
    for number in range(len(shards) - 1):
        shard = simd.int64s(int64(shards.ctypes.data) + number * shards.strides[0])
        start, count, at = shard[START], shard[COUNT], int64(message.ctypes.data) + shard[AT]
        if count:
            hint = sift(table, start, start + shard[LENGTH], shard[PICKS], buffers, hint)
            if count > shard[PICKS]:
                _fill_gaps(indices, values, shard)
            data = at + HEADER + 8 * shard[WORDS]
            wire.write_values(data, form, values, count)
            wire.read_values(
                data, form, values if len(target) else out[1] + 4 * shard[FIRST], count
            )
            if len(target):
                subtract(table[0], target, indices, values, count)
            else:
                for i in range(count):
                    simd.int32s(out[0] + 4 * shard[FIRST])[i] = simd.int32s(indices)[i]
            wire.write_indices(at, shard, indices)
        simd.int32s(at)[0] = count
        simd.int32s(at)[1] = wire.shortfall(at, shards[number + 1, AT] - shard[AT])


@inner
def _fill_gaps(indices: int, values: int, shard: simd.Pointer) -> None:
    """List every entry of the shard, with zeros for those that were not picked."""
    index, value, left = simd.int32s(indices), simd.floats(values), shard[PICKS]
    for i in range(shard[LENGTH] - 1, -1, -1):
        number = np.float32(0)
        if left and index[left - 1] == shard[START] + i:
            left -= 1
            number += value[left]
        index[i], value[i] = shard[START] + i, number
