"""One bucket's messages: picks by block, or top-k where they carry more than signs."""

from typing import Protocol

import numpy as np
import torch

from slimgrad import kernels
from slimgrad.codecs.codec import Codec
from slimgrad.kernels.operands import Vector, Weight
from slimgrad.kernels.picks import Units
from slimgrad.layout.scratch import Scratch
from slimgrad.work.picking import plain_picks
from slimgrad.work.relay import Relay


class Coder(Protocol):
    sizes: list[int]  # In bytes, of each server's shard.
    entries: int  # That a message holds, at most.

    def extract(self, source: Vector) -> torch.Tensor:
        """Return the shards' messages, and subtract what they hold."""

    def add(self, out: Vector, messages: torch.Tensor, keep: Weight, weight: Weight) -> None:
        """``out = keep*out + weight*sum``, over one sender's messages or several."""

    def check(self, shape: Vector, messages: torch.Tensor) -> None:
        """Tell the report if they are damaged, as `add` would."""


class ByBlock:
    def __init__(
        self, shape: Vector, cuts: tuple[int, ...], report: torch.Tensor, group: int
    ) -> None:
        self._picks, self._report = plain_picks(tuple(shape.sizes), cuts, group), report
        self._shape, self.sizes, self.entries = shape, self._picks.sizes, self._picks.entries

    def extract(self, source: Vector) -> torch.Tensor:
        return kernels.extract_picks(source, self._picks, Units(_table(source, 1.0, 0.0)), 1.0)

    def add(self, out: Vector, messages: torch.Tensor, keep: Weight, weight: Weight) -> None:
        self.check(out, messages)
        kernels.add_picks(out, messages, self._picks, _table(out, keep, weight), self._report)

    def add_relayed(
        self, relay: Relay, outs: list[Vector], messages: torch.Tensor, keep: Weight, weight: Weight
    ) -> None:
        """Do what `add` does on each rank of the node, to vectors with the shards of all."""
        table = _table(self._shape, keep, weight)
        messages, picks, table = relay.share("landing", messages, self._picks, table)
        kernels.check_picks(messages, picks, self._report)
        for out in outs:
            kernels.add_picks(out, messages, picks, table, self._report)

    def check(self, shape: Vector, messages: torch.Tensor) -> None:
        kernels.check_picks(messages, self._picks, self._report)


class ByCodec:
    def __init__(
        self,
        shape: Vector,
        cuts: tuple[int, ...],
        report: torch.Tensor,
        codec: Codec,
        scratch: Scratch,
    ) -> None:
        self._codec, self._cuts, self._report, self._scratch = codec, cuts, report, scratch
        layout = codec.layout(shape, cuts)
        self.sizes, self.entries = list(layout.sizes), layout.entries

    def extract(self, source: Vector) -> torch.Tensor:
        return self._codec.extract(source, source, self._cuts)

    def add(self, out: Vector, messages: torch.Tensor, keep: Weight, weight: Weight) -> None:
        kernels.assign(out, out * keep + self._decode(out, messages) * weight)

    def check(self, shape: Vector, messages: torch.Tensor) -> None:
        self._decode(shape, messages)

    def _decode(self, shape: Vector, messages: torch.Tensor) -> Vector:
        total = Vector(self._scratch.take(shape.size, shape.device, "decoded").split(shape.sizes))
        senders = len(messages) // sum(self.sizes)
        received = self._codec.receive(messages, shape, self._report, self._cuts, senders)
        kernels.assign(total, received)
        return total


def _table(beside: Vector, first: Weight, second: Weight) -> torch.Tensor:
    table = np.empty((len(beside.sizes), 2), np.float32)
    table[:, 0], table[:, 1] = first, second
    return torch.from_numpy(table).to(beside.device, non_blocking=True)
