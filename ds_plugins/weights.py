"""Sharing the new weights at ZeRO stages 1 and 2, compressed.

Each owner sends ``C(master - shared)`` for its slice, and every rank, the owner included, adds
that to its shared weights. What C leaves out stays in the difference, so this is error feedback
with no state of its own.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from ds_plugins.config import Options
from slimgrad import kernels
from slimgrad.codecs.codec import Codec
from slimgrad.codecs.sign import SignCodec
from slimgrad.codecs.sparse import TopKCodec
from slimgrad.comm.transport import TorchTransport
from slimgrad.diagnostics.meter import Meter
from slimgrad.drivers.verdict import raise_if_any_damaged
from slimgrad.kernels import reports
from slimgrad.kernels.operands import Vector

_BLOCK = 128


class Partitioned(NamedTuple):
    """One parameter group."""

    shared: Sequence[torch.Tensor]  # The model's flat weights, rank by rank.
    master: torch.Tensor  # This rank's slice, as the optimizer has it.
    ranks: Any
    size: int  # Up to the last parameter's end. Padding follows it.
    gaps: Sequence[tuple[int, int]]  # The padding between parameters, if they are aligned.


class WeightSharing:
    def __init__(self, options: Options, bucket_size: int, meter: Meter) -> None:
        self._bucket_size, self._meter = bucket_size, meter
        self._codec: Codec | None = None
        if options.weights == "sign":
            self._codec = SignCodec(_BLOCK, "bf16")
        elif options.weights == "topk":
            self._codec = TopKCodec(options.weight_density, "bf16")
        self._before: list[torch.Tensor] = []

    def remember(self, groups: Sequence[Partitioned]) -> None:
        """Keep this rank's shared slices, which the step overwrites with the masters."""
        if self._codec is not None:
            self._before = [g.shared[TorchTransport(g.ranks).rank].detach().clone() for g in groups]

    @torch.no_grad()
    def share(self, groups: Sequence[Partitioned], changed: bool) -> bool:
        """Count the traffic. Return False if DeepSpeed is to gather the weights itself."""
        moved = sum(g.shared[0].nbytes * (len(g.shared) - 1) for g in groups)
        self._meter.count_stock(moved)
        if self._codec is None:
            self._meter.count(moved, moved)
            return False
        for group, before in zip(groups, self._before, strict=True):
            if len(group.shared) > 1:
                transport = self._meter.over(TorchTransport(group.ranks))
                group.shared[transport.rank].copy_(before)
                if changed:
                    self._send(group, self._codec, transport)
                    _clear_padding(group)
        self._before = []
        return True

    def _send(self, group: Partitioned, codec: Codec, transport: Meter) -> None:
        spans = list(zip(*(s.detach().split(self._bucket_size) for s in group.shared), strict=True))
        pending = []
        for span, master in zip(spans, group.master.detach().split(self._bucket_size), strict=True):
            own = span[transport.rank]
            change = Vector([master.to(own.device, torch.float32)]) - Vector([own.float()])
            message = codec.encode(change).message
            sizes = [len(message)] * transport.size
            pending.append(transport.all_gather("weights", message, sizes))
        report, received = reports.blank(group.shared[0].device), []
        for span, wait in zip(spans, pending, strict=True):
            shape = Vector([span[0]])  # Only its size counts.
            received.append(codec.receive(wait(), shape, report, senders=len(span)))
        raise_if_any_damaged(transport.transport, "weights.verdict", report[reports.DAMAGED])
        for span, messages in zip(spans, received, strict=True):
            for rank, weights in enumerate(span):
                wide = Vector([weights.float()])
                kernels.assign(wide, wide + messages.between(rank, rank + 1))
                weights.copy_(wide.parts[0])


def _clear_padding(group: Partitioned) -> None:
    """Checkpoints leave the padding out, so it must not come to matter."""
    room = len(group.shared[0])
    for start, stop in (*group.gaps, (group.size, room * len(group.shared))):
        for rank in range(start // room, (stop - 1) // room + 1):
            group.shared[rank][max(start - rank * room, 0) : stop - rank * room] = 0
