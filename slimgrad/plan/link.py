"""Measuring the link between nodes, with the engine's own collectives."""

import math
import statistics
from collections.abc import Callable
from typing import NamedTuple

import torch

from slimgrad.comm.agreement import gather_json
from slimgrad.diagnostics.meter import ring_bytes
from slimgrad.drivers.driver import Context
from slimgrad.plan.prediction import PAYLOAD
from slimgrad.plan.timing import seconds

_LEAST, _MOST = 1 << 16, 1 << 26  # Bytes of a collective's result.
_ENOUGH = 0.5  # Seconds that a collective must spend on its bytes.
_SAMPLING = 3.0  # Seconds for which it is then repeated,
_REPEATS = 5  # or so many times.


class Link(NamedTuple):
    bandwidth: float  # Bits a second of one node, each way, for messages such as ours.
    latency: float  # Seconds for one hop of a small collective, with any handshakes.
    ring_bandwidth: float  # The same two, for an all-reduce over all ranks.
    ring_latency: float


def measure_link(context: Context) -> Link:
    """All ranks call it. None of it is counted as traffic."""
    between, everyone, device = context.meter.transport, context.everyone.transport, context.device
    overlaps = context.engine.overlaps_backward and context.engine.stock_buckets != 1

    def round_trip(size: int) -> float:
        sizes = [max(size // between.size, 1)] * between.size
        own = torch.zeros(sum(sizes), dtype=torch.uint8, device=device)
        between.all_to_all("link.up", own, sizes, sizes)()
        between.all_gather("link.down", own[: sizes[0]], sizes)()
        return 2 * sum(sizes[1:]) * everyone.size // between.size

    def reduce(size: int) -> float:
        """Buckets that travel side by side fill each other's pauses."""
        parts = torch.zeros(2 if size and overlaps else 1, max(size // 8, 1), device=device)
        for wait in [everyone.all_reduce(f"link.{i}", part) for i, part in enumerate(parts)]:
            wait()
        return ring_bytes(parts.nbytes, everyone.size)

    def timed(collective: Callable[[int], float], size: int, times: int) -> tuple[float, float]:
        """Return the seconds and the bytes of one. All ranks get the same, and go on alike."""
        sent: list[float] = []
        own = seconds(lambda: sent.extend(collective(size) for _ in range(times))) / times
        return statistics.mean(gather_json(everyone, "link.seconds", own, device)), sent[0]

    def rate(collective: Callable[[int], float]) -> tuple[float, float]:
        collective(0)  # It may connect the ranks.
        idle, size = min(timed(collective, 0, 2)[0] for _ in range(3)), _LEAST
        # On a far link, TCP reaches its full rate only in a transfer of many round trips.
        while (busy := timed(collective, size, 1)[0]) < _ENOUGH + 6 * idle and size < _MOST:
            size *= 2
        busy, sent = timed(collective, size, min(math.ceil(_SAMPLING / busy), _REPEATS))
        return 8 * sent / max(busy - idle, busy / 2) / PAYLOAD, idle / 2 / (between.size - 1)

    return Link(*rate(round_trip), *rate(reduce))
