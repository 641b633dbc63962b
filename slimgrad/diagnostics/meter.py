"""Counting the bytes that cross the link."""

import copy
import threading
from collections.abc import Sequence

import torch

from slimgrad.comm.transport import Pending, Transport
from slimgrad.logs import on_first

COUNTERS = ("steps", "bytes_sent", "bytes_received", "dense_bytes", "bytes_inside_node")


def ring_bytes(size: int, ranks: int) -> int:
    """Return what each rank sends in a ring all-reduce of `size` bytes."""
    return 2 * size * (ranks - 1) // ranks


class Meter:
    """A Transport that counts for another. What a rank sends to itself is free.

    `crossing` is the share of its traffic that leaves the node. For a ring over all ranks, that
    is one part in `node_size`.
    """

    def __init__(self, transport: Transport) -> None:
        self._lock = threading.Lock()
        self.counts = dict.fromkeys(COUNTERS, 0)
        self.crossing = 1.0
        self.stock_passes = 0  # Of a ring. Each takes its latency.
        self.connect(transport)

    def connect(self, transport: Transport) -> None:
        self.transport, self.rank, self.size = transport, transport.rank, transport.size
        self.log = on_first(self.rank)
        self.sends_ragged_at_once = getattr(transport, "sends_ragged_at_once", False)

    def over(self, transport: Transport, crossing: float | None = None) -> "Meter":
        """Return a Meter over another transport that adds to the same counts."""
        other = copy.copy(self)
        other.connect(transport)
        other.crossing = self.crossing if crossing is None else crossing
        return other

    def log_savings(self) -> None:
        steps, sent, dense = (self.counts[key] for key in ("steps", "bytes_sent", "dense_bytes"))
        where = " to other nodes" if self.crossing < 1 else ""
        if sent:
            unit, name = (1e6, "MB") if sent >= 1e4 else (1e3, "kB")
            saving = f"{dense / sent:,.1f}x fewer bytes" if dense >= sent else "no saving"
            self.log.info(
                f"{steps:,} step{'s' * (steps != 1)} sent {sent / unit:,.2f} {name} from rank 0"
                f"{where} in place of {dense / unit:,.2f} {name}: {saving}"
            )

    def all_reduce(self, name: str, tensor: torch.Tensor) -> Pending[torch.Tensor]:
        moved = ring_bytes(tensor.nbytes, self.size)
        self.count(moved, moved)
        return self.transport.all_reduce(name, tensor)

    def all_gather(
        self, name: str, message: torch.Tensor, sizes: Sequence[int]
    ) -> Pending[torch.Tensor]:
        self.count(len(message) * (self.size - 1), sum(sizes) - len(message))
        return self.transport.all_gather(name, message, sizes)

    def all_gather_ragged(self, name: str, message: torch.Tensor) -> Pending[list[torch.Tensor]]:
        prefixes = 8 * (self.size - 1)
        self.count(prefixes + len(message) * (self.size - 1), prefixes)
        pending = self.transport.all_gather_ragged(name, message)

        def wait() -> list[torch.Tensor]:
            messages = pending()
            self.count(0, sum(other.numel() for other in messages) - len(message))
            return messages

        return wait

    def all_to_all(
        self, name: str, messages: torch.Tensor, sent: Sequence[int], received: Sequence[int]
    ) -> Pending[torch.Tensor]:
        self.count(sum(sent) - sent[self.rank], sum(received) - received[self.rank])
        return self.transport.all_to_all(name, messages, sent, received)

    def count(self, sent: int, received: int) -> None:
        with self._lock:
            self.counts["bytes_sent"] += (leaving := round(sent * self.crossing))
            self.counts["bytes_received"] += round(received * self.crossing)
            self.counts["bytes_inside_node"] += sent - leaving

    def count_inside(self, sent: int) -> None:
        """Count what the engine has sent inside the node."""
        self.counts["bytes_inside_node"] += sent

    def count_stock(self, sent: int, passes: int = 1) -> None:
        """Count what the stock engine would have sent over this transport."""
        self.stock_passes += passes * (sent > 0)
        self.counts["dense_bytes"] += round(sent * self.crossing)
