"""Counts of a synchronizer's steps, once its first steps have made its state and tables."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from benchmarks.launches.device import Device, Operation
from benchmarks.launches.rank import Rank, Wire
from slimgrad.kernels import caches

_FIRST_STEPS = 4
_CYCLE = 20  # Steps, in which the norms are read once.
_LONG = 60  # Steps, in which the ranks' weights are compared too.
_BUCKETS = 4
IN_BF16 = ", bf16 weights"  # It may follow a spec.

Counts = dict[Operation, float]


@contextmanager
def _running(spec: str, ranks: int, buckets: int, stage: int = 0) -> Iterator[tuple[Device, Rank]]:
    dtype = torch.bfloat16 if spec.endswith(IN_BF16) else torch.float32
    caches.clear()  # Another run's tables would spare this one its uploads.
    with Device() as device:
        rank = Rank(spec.removesuffix(IN_BF16), Wire(device, ranks), buckets, stage, dtype=dtype)
        rank.steps(_FIRST_STEPS)
        yield device, rank


def _in_a_step(spec: str, ranks: int, buckets: int, stage: int, steps: int) -> Counts:
    with _running(spec, ranks, buckets, stage) as (device, rank):
        start = len(device.operations)
        rank.steps(steps)
    return {each: count / steps for each, count in Counter(device.operations[start:]).items()}


def operations(spec: str, ranks: int, stage: int = 0) -> tuple[Counts, Counts]:
    """Return the mean operations that one more bucket adds to a step, and those that are left."""
    one, two = (_in_a_step(spec, ranks, buckets, stage, _CYCLE) for buckets in (1, 2))
    added = {each: two.get(each, 0) - one.get(each, 0) for each in one | two}
    return added, {each: one.get(each, 0) - count for each, count in added.items()}


def operations_by_owner(spec: str, ranks: int, stage: int) -> float:
    """Under ZeRO a bucket has one owner, so a small model has a bucket for each rank."""
    with _running(spec, ranks, _BUCKETS, stage) as (device, rank):
        start = len(device.operations)
        rank.steps(1)
        return (len(device.operations) - start) / rank.buckets


def collectives(spec: str, ranks: int, stage: int) -> float:
    """Return a step's collectives, divided by its gradients' size in buckets."""
    counts = _in_a_step(spec, ranks, _BUCKETS, stage, steps=1)
    return sum(count for each, count in counts.items() if each.kind == "collective") / _BUCKETS


def waits(spec: str, ranks: int) -> tuple[list[str], list[str]]:
    """Return the most waits of a step before the optimizer is queued, and the most in all."""
    before, whole = [], []
    with _running(spec, ranks, buckets=2) as (device, rank):
        for _ in range(_LONG):
            device.waits.clear()
            rank.backward()
            rank.update(lambda: before.append(list(device.waits)))
            whole.append(list(device.waits))
    return max(before, key=len), max(whole, key=len)


def held(spec: str, ranks: int, stage: int, scratch: bool) -> int:
    """Return the peak of the selection's scratch, or else of all other bytes but messages."""
    with _running(spec, ranks, _BUCKETS, stage) as (device, rank):
        device.memory.reset_peak()
        rank.steps(1)
        return device.memory.peak(scratch)
