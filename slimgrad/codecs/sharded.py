"""Top-k on each shard of a Vector, with all the shards' messages in one tensor."""

from functools import lru_cache
from itertools import pairwise

import torch

from slimgrad import kernels
from slimgrad.codecs.message import Packet
from slimgrad.codecs.sparse import TopKCodec, share_of
from slimgrad.kernels.operands import Operand, Sparse, Vector
from slimgrad.kernels.shards import Shard, Shards

Cuts = tuple[int, ...]


class ShardedTopKCodec:
    """`cuts` are the shards' offsets, from 0 to the size. Each message is `TopKCodec`'s.

    `extract`, `add` and `add_mean` give the results of `encode` and `decode` with an `assign`, but
    sooner: they work while a shard is in the cache, and allocate nothing for decoded entries.
    """

    def __init__(self, density: float, values: str) -> None:
        self.density, self.values = density, values

    def sizes(self, cuts: Cuts) -> list[int]:
        """Return the bytes of each shard's message."""
        return list(self._shards(cuts).sizes)

    def count(self, cuts: Cuts) -> int:
        """Return the entries in all shards' messages."""
        return self._shards(cuts).count

    def encode(self, source: Operand, cuts: Cuts) -> Packet:
        return Packet(*kernels.encode_shards(source, self._shards(cuts)))

    def decode(self, message: torch.Tensor, cuts: Cuts) -> Sparse:
        return kernels.decode_shards(message, self._shards(cuts))

    def extract(self, source: Operand, cuts: Cuts, residual: Vector) -> torch.Tensor:
        """Return the message of `encode`, and subtract what it holds from the residual."""
        return kernels.extract_shards(source, self._shards(cuts), residual)

    def add(self, out: Vector, message: torch.Tensor, cuts: Cuts, weight: float = 1.0) -> None:
        """``out += weight * decode(message, cuts)``"""
        kernels.add_shards(out, message, self._shards(cuts), weight)

    def add_mean(self, out: Vector, message: torch.Tensor, senders: int) -> None:
        """Add the mean of several senders' messages for one shard, in their order."""
        kernels.add_shards(out, message, self._shards((0, out.size), senders), 1 / senders)

    def _shards(self, cuts: Cuts, senders: int = 1) -> Shards:
        return _layout(self.density, self.values, cuts, senders)


@lru_cache(maxsize=4096)
def _layout(density: float, values: str, cuts: Cuts, senders: int) -> Shards:
    if len(cuts) < 2 or cuts[0] != 0 or any(stop < start for start, stop in pairwise(cuts)):
        raise ValueError(f"cuts must rise from 0 to the size, unlike {cuts}")
    count = TopKCodec(density, values).count
    shards = [Shard(a, b - a, share_of(b - a, density), count(b - a)) for a, b in pairwise(cuts)]
    return Shards(shards, values, senders)
