"""A step's time, from what a method costs on this machine and what the link carries."""

import itertools
import math
import statistics
from typing import NamedTuple

import torch

from slimgrad.config.settings import Spec
from slimgrad.diagnostics.meter import ring_bytes
from slimgrad.kernels.operands import ceil_div
from slimgrad.methods.method import UpdateMethod
from slimgrad.plan.timing import Echo, Rank, seconds

_PAYLOAD = 1448 / 1514  # Of an Ethernet frame, under TCP.
_BACKWARD = 2 / 3  # Of a step's computing.
_DENSE_BUCKET = 25 * 2**20 // 4  # Entries, as in DDP.
_TIMED = 1 << 24  # Entries. Beyond the caches, time is in proportion to them.


class Cost(NamedTuple):
    work: float  # Seconds of computing in a step.
    sent: float  # Bytes.
    early: float  # The share of them that can leave during backward.
    buckets: int
    hops: int  # In a step's collectives, one after another.


def dense(parameters: int, ranks: int, half: bool, device: str) -> Cost:
    """An engine's own ring all-reduce."""
    wide = torch.zeros(min(parameters, _TIMED), device=device)
    narrow = wide.half() if half else torch.zeros_like(wide)
    there_and_back = min(seconds(lambda: wide.copy_(narrow.copy_(wide))) for _ in range(3))
    buckets, sent = ceil_div(parameters, _DENSE_BUCKET), parameters * narrow.element_size()
    work = there_and_back * parameters / len(wide)
    return Cost(work, ring_bytes(sent, ranks), 1.0, buckets, 2 * buckets * (ranks - 1))


def compressed(spec: Spec, parameters: int, ranks: int, device: str) -> Cost:
    size = min(parameters, max(_TIMED, spec.bucket_size))
    echo = Echo(ranks)
    rank, generator = Rank(spec, echo, [size], device), torch.Generator(device)
    gradient = torch.randn(size, generator=generator.manual_seed(0), device=device)
    counts, method = rank.synchronizer.meter.counts, rank.synchronizer.method

    def measure(step: int) -> tuple[float, float]:
        counts.update(steps=spec.warmup_steps + step, bytes_sent=0)
        work = sum(rank.step(gradient.roll(1009 * next(shifts))))
        return work * parameters / size, counts["bytes_sent"] * parameters / size

    shifts = itertools.count()
    measure(0)  # It also compiles the kernels and touches the state's memory.
    work, usual = map(statistics.median, zip(*(measure(0) for _ in range(4)), strict=True))
    sent = usual
    if period := getattr(spec, "period", None):  # Its last step costs more.
        more_work, more_sent = measure(period - 1)
        work, sent = work + (more_work - work) / period, usual + (more_sent - usual) / period
    buckets, rounds = ceil_div(parameters, spec.bucket_size), 2 if echo.served else 1
    late = isinstance(method, UpdateMethod)  # Then one more collective asks if all is finite.
    early = 0.0 if late else min(usual / sent / rounds, 1.0)
    return Cost(work, sent, early, buckets, (rounds * buckets + late) * (ranks - 1))


class Setting(NamedTuple):
    compute: float  # Seconds of a step without communication.
    bandwidth: float  # Bits a second, each way.
    latency: float = 0.0
    overlap: bool = True


def step_time(cost: Cost, setting: Setting) -> float:
    """Buckets become ready evenly over the backward pass, and the last one at its end."""
    wire = 8 * cost.sent / (setting.bandwidth * _PAYLOAD) + cost.hops * setting.latency
    hidden = min(wire * cost.early, setting.compute * _BACKWARD) * (1 - 1 / cost.buckets)
    return setting.compute + cost.work + wire - hidden * setting.overlap


def break_even(cost: Cost, peer: Cost, setting: Setting) -> float:
    """Return the bandwidth above which the peer is no slower: 0 if it never is slower."""
    for step in range(900):  # From 100 kbit/s up, by 2.3%.
        at = setting._replace(bandwidth=10 ** (5 + step / 100))
        if step_time(peer, at) <= step_time(cost, at):
            return at.bandwidth if step else 0.0
    return math.inf
