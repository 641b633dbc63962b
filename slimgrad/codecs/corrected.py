"""Top-k messages with a second value at each index, in a frame of their own."""

from collections.abc import Callable
from dataclasses import dataclass

import torch

from slimgrad.codecs import message as framing
from slimgrad.codecs.message import Packet
from slimgrad.codecs.sparse import TopKCodec
from slimgrad.kernels.operands import Sparse, Vector


@dataclass(frozen=True, eq=False)
class Corrected(Sparse):
    correction: Sparse

    @property
    def numbers(self) -> list[torch.Tensor]:
        return [self.values, self.correction.values]


class CorrectedCodec(TopKCodec):
    """`encode` gives the first part of a message, and `correct` completes it."""

    def size(self, shape: Vector) -> int:
        return super().size(shape) + framing.framed_size([self.values.size(self.count(shape.size))])

    def correct(self, packet: Packet, correction: Callable[[Sparse], torch.Tensor]) -> Packet:
        sent = packet.decoded
        assert isinstance(sent, Sparse)
        data = self.values.encode(correction(sent))
        message = torch.cat([packet.message, framing.frame(len(sent.indices), [data])])
        return Packet(message, self._join(sent, data))

    def decode(self, message: torch.Tensor, shape: Vector) -> Corrected:
        first = super().size(shape)
        sent = super().decode(message[:first], shape)
        (data,) = framing.unframe(message[first:], [self.values.size(len(sent.indices))])
        return self._join(sent, data)

    def _join(self, sent: Sparse, data: torch.Tensor) -> Corrected:
        correction = Sparse(sent.indices, self.values.decode(data, len(sent.indices)))
        return Corrected(sent.indices, sent.values, correction)
