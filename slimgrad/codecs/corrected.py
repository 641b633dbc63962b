"""Top-k messages with a second value at each index, in a frame of their own."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import lru_cache

import torch

from slimgrad import kernels
from slimgrad.codecs import message as framing
from slimgrad.codecs.codec import Cuts, Packet
from slimgrad.codecs.sparse import TopKCodec
from slimgrad.codecs.values import FORMATS
from slimgrad.errors import MessageError
from slimgrad.kernels.operands import Sparse, Vector
from slimgrad.kernels.shards import Messages, Shard, Shards


@dataclass(frozen=True, eq=False, kw_only=True)
class Corrected(Messages):
    correction: Messages


class CorrectedCodec(TopKCodec):
    """`encode` gives the first part of a message, and `correct` completes it. It has one shard."""

    def correct(self, packet: Packet, correction: Callable[[Sparse], torch.Tensor]) -> Packet:
        """Return the whole message, and the correction as it will be decoded."""
        sent, values = packet.decoded, FORMATS[self.values]
        assert isinstance(sent, Sparse)
        data, count = values.encode(correction(sent)), len(sent.indices)
        message = torch.cat([packet.message, framing.frame(count, [data])])
        return Packet(message, Sparse(sent.indices, values.decode(data, count)))

    def receive(
        self,
        message: torch.Tensor,
        shape: Vector,
        report: torch.Tensor,
        cuts: Cuts = None,
        senders: int = 1,
    ) -> Corrected:
        layouts = (first := self.layout(shape)), _every_entry(first.count, self.values)
        sizes = [layout.nbytes for layout in layouts]
        if len(message) != senders * sum(sizes):
            raise MessageError(f"a message has {len(message)} bytes, not {senders * sum(sizes)}")
        sent, second = (
            kernels.receive(part.flatten(), layout.of(senders), report)
            for part, layout in zip(message.view(senders, -1).split(sizes, 1), layouts, strict=True)
        )
        return Corrected(**vars(sent), correction=replace(sent, values=second))


@lru_cache(maxsize=1 << 14)
def _every_entry(count: int, values: str) -> Shards:
    return Shards([Shard(0, count, count, count)], values)
