"""The interface of codecs."""

from typing import NamedTuple, Protocol

import torch

from slimgrad import kernels
from slimgrad.kernels.operands import Operand, Vector
from slimgrad.kernels.shards import Layout, Messages

# Where each shard starts, and where the last one ends. With None, the whole Vector is one shard.
Cuts = tuple[int, ...] | None


class Packet(NamedTuple):
    """A message, and exactly what its receivers will decode."""

    message: torch.Tensor
    decoded: Operand


class Decoder(Protocol):
    def receive(self, message: torch.Tensor, shape: Vector, report: torch.Tensor) -> Operand:
        """Return what was encoded. Damage goes into the report, or raises MessageError."""


class Codec:
    """Its messages have sizes that both ends know. So one call serves all shards and senders."""

    def layout(self, shape: Vector, cuts: Cuts = None) -> Layout:
        raise NotImplementedError

    def encode(self, source: Operand, cuts: Cuts = None) -> Packet:
        """Compress each shard of a Sum of Vectors, and join the messages."""
        raise NotImplementedError

    def extract(self, source: Operand, residual: Vector, cuts: Cuts = None) -> torch.Tensor:
        """Return the same messages, and subtract what they hold from the residual."""
        message, decoded = self.encode(source, cuts)
        kernels.assign(residual, residual - decoded)
        return message

    def receive(
        self,
        message: torch.Tensor,
        shape: Vector,
        report: torch.Tensor,
        cuts: Cuts = None,
        senders: int = 1,
    ) -> Messages:
        return kernels.receive(message, self.layout(shape, cuts).of(senders), report)
