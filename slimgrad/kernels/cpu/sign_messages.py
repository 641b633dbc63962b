"""Writing and reading the scaled signs of all shards in one call."""

import numpy as np
import torch
from numpy import int64

from slimgrad.kernels.cpu import simd, wire
from slimgrad.kernels.cpu.arithmetic import signs
from slimgrad.kernels.cpu.compiling import kernel
from slimgrad.kernels.cpu.scratch import scratch
from slimgrad.kernels.operands import Operand, Signs
from slimgrad.kernels.shards import AT, COUNT, FIRST, HEADER, STATED, WORDS, SignShards


def encode_signs(source: Operand, layout: SignShards) -> torch.Tensor:
    layout.check_source(source)
    exact = signs(layout.split_terms(source), layout.block)
    scales = exact.scales.mul_(0).add_(1) if layout.unit else exact.scales
    message, spare = np.empty(layout.nbytes // 8, int64), scratch("shard", layout.most + simd.LANES)
    _write(message, layout.table, layout.format, exact.words.numpy(), scales.numpy(), spare)
    return torch.from_numpy(message.view(np.uint8))


def decode_signs(message: torch.Tensor, layout: SignShards) -> Signs | None:
    """Read one sender's messages. Return None if they are damaged."""
    data, scales = message.view(torch.int64), np.empty(layout.count, np.float32)
    if not _read_scales(data.numpy(), layout.table, layout.format, scales):
        return None
    spans = zip(
        (layout.table[:-1, AT] // 8 + 1).tolist(), layout.table[:-1, WORDS].tolist(), strict=True
    )
    words = [data[first : first + count] for first, count in spans]
    return Signs(
        torch.cat(words) if words[1:] else words[0], torch.from_numpy(scales), layout.block
    )


@kernel
def _write(
    message: np.ndarray,
    shards: np.ndarray,
    form: int,
    words: np.ndarray,
    scales: np.ndarray,
    spare: np.ndarray,
) -> None:
    values, taken = int64(spare.ctypes.data), 0
    for number in range(len(shards) - 1):
        shard, end = shards[number], shards[number + 1, AT]
        at, first = int64(message.ctypes.data) + shard[AT], shard[AT] // 8 + 1
        for i in range(shard[WORDS]):
            simd.int64s(at + HEADER)[i] = simd.int64s(int64(words.ctypes.data))[taken + i]
        taken += shard[WORDS]
        for i in range(first + shard[WORDS], end // 8):
            message[i] = 0
        for i in range(shard[COUNT]):  # `write_values` needs room past their end.
            simd.floats(values)[i] = scales[shard[FIRST] + i]
        wire.write_values(at + HEADER + 8 * shard[WORDS], form, values, shard[COUNT])
        message[first - 1] = shard[STATED]
        simd.int32s(at)[1] = wire.shortfall(at, end - shard[AT])


@kernel
def _read_scales(message: np.ndarray, shards: np.ndarray, form: int, scales: np.ndarray) -> bool:
    for number in range(len(shards) - 1):
        shard = shards[number]
        at, out = int64(message.ctypes.data) + shard[AT], int64(scales.ctypes.data)
        size = shards[number + 1, AT] - shard[AT]
        if wire.shortfall(at, size) or simd.int32s(at)[0] != shard[STATED]:
            return False
        wire.read_values(at + HEADER + 8 * shard[WORDS], form, out + 4 * shard[FIRST], shard[COUNT])
    return True
