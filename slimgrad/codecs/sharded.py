"""Top-k on each shard of a Vector, with all the shards' messages in one tensor."""

from functools import lru_cache
from itertools import pairwise

import torch

from slimgrad import kernels
from slimgrad.codecs.message import Packet
from slimgrad.codecs.sparse import TopKCodec
from slimgrad.errors import MessageError
from slimgrad.kernels.operands import Operand, Sparse, Vector, check_terms, mean, shape_of

Cuts = tuple[int, ...]


class ShardedTopKCodec:
    """`cuts` are the shards' offsets, from 0 to the size. Each message is `TopKCodec`'s."""

    def __init__(self, density: float, values: str) -> None:
        self._codec = TopKCodec(density, values)

    def sizes(self, cuts: Cuts) -> list[int]:
        """Return the bytes of each shard's message."""
        return [self._codec.size(_shape(stop - start)) for start, stop in pairwise(cuts)]

    def encode(self, source: Operand, cuts: Cuts) -> Packet:
        check_terms(source)
        shape = shape_of(source)
        flat = shape.parts[0].new_empty(shape.size)
        kernels.assign(Vector(flat.split(shape.sizes)), source)
        packets = [self._codec.encode(Vector([flat[a:b]])) for a, b in pairwise(cuts)]
        message = torch.cat([packet.message for packet in packets])
        return Packet(message, self.decode(message, cuts))

    def decode(self, message: torch.Tensor, cuts: Cuts) -> Sparse:
        found = self._split(message, [stop - start for start, stop in pairwise(cuts)])
        indices = [shard.indices + start for shard, start in zip(found, cuts, strict=False)]
        return Sparse(torch.cat(indices), torch.cat([shard.values for shard in found]))

    def decode_mean(self, message: torch.Tensor, length: int, senders: int) -> Operand:
        """Return the mean of several senders' messages for one shard."""
        return mean(self._split(message, [length] * senders))

    def _split(self, message: torch.Tensor, lengths: list[int]) -> list[Sparse]:
        shapes = [_shape(length) for length in lengths]
        sizes = [self._codec.size(shape) for shape in shapes]
        if len(message) != sum(sizes):
            raise MessageError(f"a message has {len(message)} bytes, not {sum(sizes)}")
        return list(map(self._codec.decode, message.split(sizes), shapes))


@lru_cache(maxsize=1024)
def _shape(size: int) -> Vector:
    return Vector([torch.empty(size, device="meta")])
