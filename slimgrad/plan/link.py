"""Measuring the link between nodes, with the engine's own collectives."""

import statistics
from collections.abc import Callable
from typing import NamedTuple

import torch

from slimgrad.comm.agreement import gather_json
from slimgrad.diagnostics.meter import ring_bytes
from slimgrad.drivers.driver import Context
from slimgrad.plan.prediction import PAYLOAD
from slimgrad.plan.timing import seconds

_LEAST, _MOST = 1 << 15, 1 << 26  # Bytes of a collective's result.
_ENOUGH = 0.5  # Seconds that a collective must spend on its bytes.
_REPEATS = 5


class Link(NamedTuple):
    bandwidth: float  # Bits a second of one node, each way.
    latency: float  # Seconds for one hop of a small collective, with any handshakes.
    ring_bandwidth: float  # What an all-reduce over all ranks gets out of it.


def measure_link(context: Context) -> Link:
    """All ranks call it. None of it is counted as traffic."""
    between, everyone, device = context.meter.transport, context.everyone.transport, context.device

    def gather(size: int) -> float:
        own = torch.zeros(max(size // between.size, 1), dtype=torch.uint8, device=device)
        between.all_gather("link.gather", own, [len(own)] * between.size)()
        return len(own) * (between.size - 1) * everyone.size // between.size

    def reduce(size: int) -> float:
        own = torch.zeros(max(size // 4, 1), device=device)
        everyone.all_reduce("link.reduce", own)()
        return ring_bytes(own.nbytes, everyone.size)

    def timed(collective: Callable[[int], float], size: int, times: int) -> float:
        """All ranks get the same time, so that they go on alike."""
        own = seconds(lambda: [collective(size) for _ in range(times)]) / times
        return statistics.mean(gather_json(everyone, "link.seconds", own, device))

    def rate(collective: Callable[[int], float]) -> tuple[float, float]:
        collective(0)  # It may connect the ranks.
        idle, size = min(timed(collective, 0, _REPEATS) for _ in range(_REPEATS)), _LEAST
        while size < _MOST and timed(collective, size, 1) < _ENOUGH + 2 * idle:
            size *= 2
        sent, busy = collective(size), timed(collective, size, _REPEATS)
        return 8 * sent / max(busy - idle, busy / 2) / PAYLOAD, idle

    (bandwidth, idle), (ring_bandwidth, _) = rate(gather), rate(reduce)
    return Link(bandwidth, idle / (between.size - 1), ring_bandwidth)
