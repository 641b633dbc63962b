"""Sparse messages: the count, the indices, then the values."""

from functools import lru_cache
from itertools import pairwise

import torch

from slimgrad import kernels
from slimgrad.codecs import message as framing
from slimgrad.codecs.codec import Codec, Cuts, Packet
from slimgrad.codecs.values import FORMATS
from slimgrad.kernels.operands import IndexCode, Operand, Sparse, Vector, shape_of
from slimgrad.kernels.shards import Messages, Shard, Shards


def share_of(size: int, density: float) -> int:
    """Return k: the share `density` of the entries, and at least one."""
    return min(max(round(density * size), 1), size)


class TopKCodec(Codec):
    """Keeps the k largest entries of each shard."""

    def __init__(self, density: float, values: str) -> None:
        self.density, self.values = density, values

    def layout(self, shape: Vector, cuts: Cuts = None) -> Shards:
        return _layout(self.density, self.values, (0, shape.size) if cuts is None else cuts)

    def encode(self, source: Operand, cuts: Cuts = None) -> Packet:
        return Packet(*kernels.encode_shards(source, self.layout(shape_of(source), cuts)))

    def extract(self, source: Operand, residual: Vector, cuts: Cuts = None) -> torch.Tensor:
        """It subtracts while a shard is in the cache, and keeps no decoded entries."""
        return kernels.extract_shards(source, self.layout(shape_of(source), cuts), residual)


class SparseCodec:
    """Carries any number of entries that were picked already."""

    def __init__(self, values: str) -> None:
        self.values = values

    def pack(self, picked: Sparse, shape: Vector) -> Packet:
        count = _count_sent(shape.size, len(picked.indices), self.values)
        if count > len(picked.indices):
            dense = picked.values.new_zeros(count).index_add_(0, picked.indices, picked.values)
            picked = Sparse(torch.arange(count, dtype=torch.int32, device=shape.device), dense)
        words = kernels.pack_indices(picked.indices, IndexCode.smallest(shape.size, count))
        data = FORMATS[self.values].encode(picked.values)
        rounded = Sparse(picked.indices, FORMATS[self.values].decode(data, count))
        return Packet(framing.frame(count, [words, data]), rounded)

    def receive(self, message: torch.Tensor, shape: Vector, report: torch.Tensor) -> Messages:
        count = framing.read_count(message, shape.size)
        layout = Shards([Shard(0, shape.size, count, count)], self.values)
        return kernels.receive(message, layout, report)


def _count_sent(size: int, count: int, values: str) -> int:
    """Near a density of 1, zeros cost less than indices. So no message is larger than dense."""
    sparse, full = (
        framing.framed_size([8 * IndexCode.smallest(size, n).words, FORMATS[values].size(n)])
        for n in (count, size)
    )
    return count if sparse <= full or values == "sign" else size


@lru_cache(maxsize=1 << 14)
def _layout(density: float, values: str, cuts: tuple[int, ...]) -> Shards:
    if len(cuts) < 2 or cuts[0] != 0 or any(stop < start for start, stop in pairwise(cuts)):
        raise ValueError(f"cuts must rise from 0 to the size, unlike {cuts}")
    shards = []
    for start, stop in pairwise(cuts):
        picks = share_of(stop - start, density)
        shards.append(Shard(start, stop - start, picks, _count_sent(stop - start, picks, values)))
    return Shards(shards, values)
