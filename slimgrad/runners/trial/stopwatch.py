"""Timing a script's steps, and finding its peak memory."""

import re
import statistics
import time
from collections.abc import Callable, Sequence
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import torch

from slimgrad.plan.forecast import Pace
from slimgrad.synchronizer import Synchronizer

UNTIMED = 3  # Steps, which compile kernels and connect ranks.


class _Mark(NamedTuple):
    """Totals so far, in the order of a `Pace`."""

    seconds: float
    computing: float
    inside: float
    passes: int
    sent: float
    stock_sent: float
    stock_passes: int


class Stopwatch:
    def __init__(self) -> None:
        self._marks: list[_Mark] = []
        self._is_periodic = False
        self.peak = 0  # Bytes.
        self.gauge: dict[str, float] = {}

    @property
    def steps(self) -> int:
        return len(self._marks)

    def mark(self, passes: int, synchronizers: Sequence[Synchronizer]) -> None:
        """Call it at the same point of each step. It never waits for the device."""
        now, stats = time.perf_counter(), [each.step.stats() for each in synchronizers]

        def total(*keys: str) -> float:
            return sum(each[key] for each in stats for key in keys)

        own = total("encode_seconds", "wait_seconds", "decode_seconds")
        inside = sum(each.context.health.inside_seconds for each in synchronizers)
        rings = sum(each.meter.stock_passes for each in synchronizers)
        sent = total("bytes_sent"), total("dense_bytes")
        self._marks.append(_Mark(now, now - own, inside, passes, *sent, rings))
        self._is_periodic = any(hasattr(each.method.spec, "period") for each in synchronizers)
        self.gauge = {key: stats[0][key] for key in ("progress", "alignment")} if stats else {}
        self.peak = max(self.peak, _peak())

    def pace(self) -> Pace | None:
        """A median leaves out a step that evaluates, but also a method's costly step in several."""
        pairs = pairwise(self._marks[UNTIMED - 1 :])
        if not (steps := [[b - a for a, b in zip(*pair, strict=True)] for pair in pairs]):
            return None
        usual: Callable[..., float] = statistics.mean if self._is_periodic else statistics.median
        seconds, computing, inside, *counts = zip(*steps, strict=True)
        times = statistics.median(computing), min(inside)  # Any more was a wait for a rank.
        return Pace(usual(seconds), *times, *map(statistics.mean, counts))


def forget_peak() -> None:
    if torch.cuda.is_initialized():
        torch.cuda.reset_peak_memory_stats()
    else:
        Path("/proc/self/clear_refs").write_text("5")


def _peak() -> int:
    if torch.cuda.is_initialized():
        return torch.cuda.max_memory_allocated()
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])
