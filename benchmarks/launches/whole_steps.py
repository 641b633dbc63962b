"""The host's work in one step of a large model, as a mean over a cycle of the periodic work."""

from collections import Counter
from statistics import mean
from typing import NamedTuple

import torch

from benchmarks.launches.device import Device
from benchmarks.launches.llamas import JOBS, Job, futures_on_meta
from benchmarks.launches.steps import Counts
from benchmarks.launches.stopwatch import Stopwatch

CYCLE = 100  # Steps. Rows' means fall due every 10, norms every 20, and checksums every 50.
_EARLY = 8  # Steps, in which they fall due sooner.
_ROUNDS = 3


class Counted(NamedTuple):
    ours: Counts
    dense: Counts  # The node's all-reduces and their divisions, which take the place of DDP's own.


def totals(counts: Counts) -> tuple[float, float]:
    """Return the launches and the collectives."""
    collectives = sum(count for each, count in counts.items() if each.kind == "collective")
    return sum(counts.values()) - collectives, collectives


def counted(name: str, dtype: torch.dtype, steps: int = CYCLE) -> Counted:
    with futures_on_meta(), Device() as device:
        job = JOBS[name](device, dtype)
        _train(job, _EARLY)
        first = len(device.operations)
        _train(job, steps)
    found = Counted({}, {})
    for each, count in Counter(device.operations[first:]).items():
        found[each.caller == "work/replica.py:start_mean"][each] = count / steps
    return found


def seconds(name: str, dtype: torch.dtype, steps: int = CYCLE) -> float:
    """Each step of the cycle counts with its least time in a few rounds."""
    with futures_on_meta():
        with Device() as device:
            job = JOBS[name](device, dtype)
            _train(job, 2)
        with Stopwatch() as watch:
            _train(job, _EARLY)
            rounds = [[_timed(job, watch) for _ in range(steps)] for _ in range(_ROUNDS)]
    return mean(map(min, *rounds))


def _train(job: Job, steps: int) -> None:
    for _ in range(steps):
        job.prepare()
        job.step()


def _timed(job: Job, watch: Stopwatch) -> float:
    job.prepare()
    return watch.seconds(job.step)
