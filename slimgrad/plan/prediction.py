"""A step's time, from what a method costs and what the link carries."""

import math
from typing import NamedTuple

PAYLOAD = 1448 / 1514  # Of an Ethernet frame, under TCP.
_BACKWARD = 2 / 3  # Of a step's computing.


class Cost(NamedTuple):
    work: float  # Seconds of computing in a step.
    sent: float  # Bytes over one link.
    early: float  # The share of them that can leave while the rank computes.
    buckets: int
    hops: float  # In a step's collectives, one after another.
    cover: float = _BACKWARD  # The share of the computing that they can hide behind.
    state: float = 0.0  # Bytes that the method keeps on a rank.
    streams: bool = False  # Whether its messages hide behind later steps, under any engine.


class Setting(NamedTuple):
    compute: float  # Seconds of a step without the slow link.
    bandwidth: float  # Bits a second, each way.
    latency: float = 0.0
    overlap: bool = True


def step_time(cost: Cost, setting: Setting) -> float:
    """Buckets become ready evenly over the backward pass, and the last one at its end."""
    wire = 8 * cost.sent / (setting.bandwidth * PAYLOAD) + cost.hops * setting.latency
    hidden = min(wire * cost.early, setting.compute * cost.cover)
    if not cost.streams:
        hidden *= (1 - 1 / cost.buckets) * setting.overlap
    return setting.compute + cost.work + wire - hidden


def break_even(cost: Cost, peer: Cost, setting: Setting) -> float:
    """Return the bandwidth above which the peer is no slower: 0 if it never is slower."""
    for step in range(900):  # From 100 kbit/s up, by 2.3%.
        at = setting._replace(bandwidth=10 ** (5 + step / 100))
        if step_time(peer, at) <= step_time(cost, at):
            return at.bandwidth if step else 0.0
    return math.inf
