"""Encoding all the shards of a Vector in one call. A thread takes whole shards."""

from typing import Any

import numpy as np
import torch
from numpy import int64

from slimgrad.kernels.cpu import simd, wire
from slimgrad.kernels.cpu.compiling import inner, kernel
from slimgrad.kernels.cpu.launch import Table, share, spread, tabulate, threads_for
from slimgrad.kernels.cpu.scattering import add_rows, subtract
from slimgrad.kernels.cpu.scratch import scratch
from slimgrad.kernels.cpu.selection import top_k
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
    table = tabulate(source, shape)
    picked = top_k(source, shards.shards[0].picks) if _needs_threads(shards) else None
    return _encoded(table, shards, _NOWHERE, _addresses(decoded), picked), decoded


def extract_shards(source: Operand, shards: Shards, residual: Vector) -> torch.Tensor:
    shape, target = shards.check_source(source, residual), np.array(residual.addresses)
    if not _needs_threads(shards):
        return _encoded(tabulate(source, shape), shards, target, (0, 0))
    message, sent = encode_shards(source, shards)
    offsets, rows = np.array(shape.offsets), (*_addresses(sent), 1, shards.count)
    spread(lambda start, stop: add_rows(offsets, target, start, stop, rows, np.float32(-1)), shape)
    return message


def _needs_threads(shards: Shards) -> bool:
    """Threads take whole shards, unless there is only one. Then `top_k` divides it among them."""
    return len(shards.sizes) == 1 and threads_for(shards.size) > 1


def _blank(shards: Shards) -> Sparse:
    columns = np.empty(shards.count, np.int32), np.empty(shards.count, np.float32)
    return Sparse(*map(torch.from_numpy, columns))


def _addresses(sparse: Sparse) -> tuple[int, int]:
    return sparse.indices.data_ptr(), sparse.values.data_ptr()


def _encoded(
    table: Table,
    shards: Shards,
    target: np.ndarray,
    out: tuple[int, int],
    picked: Sparse | None = None,
) -> torch.Tensor:
    message, room = np.zeros(shards.nbytes, np.uint8), room_for(shards.longest, shards.most)

    def encode(first: int, last: int) -> None:
        memory = scratch("shard", 4 * room)[: 4 * room]
        if picked:
            memory[: len(picked.indices)] = picked.indices.numpy()
            memory[room : room + len(picked.values)] = picked.values.numpy().view(np.int32)
        rows = shards.table[first : last + 1]
        _encode(table, rows, shards.format, message, target, out, memory, bool(picked))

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
    picked: bool,
) -> None:
    """What is sent is subtracted from the `target` if there is one, and else stored in `out`.

    If the entries are `picked` already, they are in the memory, where `sift` would leave them.
    """
    indices, quarter = int64(memory.ctypes.data), len(memory)
    values = indices + quarter
    buffers = indices, values, values + quarter, values + 2 * quarter
    hint = int64(0), np.bool_(False)
    for number in range(len(shards) - 1):
        shard = simd.int64s(int64(shards.ctypes.data) + number * shards.strides[0])
        start, count, at = shard[START], shard[COUNT], int64(message.ctypes.data) + shard[AT]
        if count:
            if not picked:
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
