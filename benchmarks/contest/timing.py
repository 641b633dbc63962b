"""One rank of the race, which times each contender's step on shaped links."""

import math
import re
from collections.abc import Callable
from typing import Any

import torch

from benchmarks import peers
from benchmarks.convergence.catalog import TASKS
from benchmarks.convergence.training import Run, prepare
from benchmarks.link import network
from benchmarks.link.rank import main
from benchmarks.link.trials import Loss
from slimgrad.comm.transport import TorchTransport
from slimgrad.plan.timing import seconds

STOCK = "dense", "fp16"
_LEAD_IN = 4  # Untimed steps, so that messages are under way.
# The least timed steps in a turn, and those of stock, which are slow and even.
_TIMED = {"llama": (40, 10), "larger llama": (20, 2)}


def _stepper(engine: Any, rank: int, run: Run) -> Callable[[], None]:
    model, optimizer = prepare(run)
    loss, generator = Loss(model, TASKS[run.task].loss), torch.Generator().manual_seed(rank)
    if not peers.is_peer(run.spec):
        take = engine.wrap(run.spec, loss, optimizer)
        return lambda: take(generator)
    peer = peers.build(run.spec, TorchTransport(), optimizer)  # It has no DDP to pay for.

    def step() -> None:
        optimizer.zero_grad()
        loss(generator).backward()
        peer.step()

    return step


def _whole_periods(run: Run) -> int:
    period = int(found[1]) if (found := re.search(r"period=(\d+)", run.spec)) else 1
    return period * math.ceil(_TIMED[run.task][run.spec in STOCK] / period)


def steps(engine: Any, rank: int, turns: int, runs: list[list]) -> dict[str, dict[str, list]]:
    """For each link and spec, return the seconds of a step in each turn."""
    torch.set_flush_denormal(True)
    steppers = {run: _stepper(engine, rank, run) for run in map(Run._make, runs)}

    def turn(run: Run) -> float:
        step, count = steppers[run], _whole_periods(run)

        def take(count: int) -> None:
            for _ in range(count):
                step()
            engine.barrier()  # Ranks that share cores and seldom meet get ahead of each other.

        take(0 if run.spec in STOCK else _LEAD_IN)
        return seconds(lambda: take(count)) / count

    for run in steppers:  # Kernels are loaded at their first use.
        turn(run)
    found: dict[str, dict[str, list]] = {}
    for _ in range(turns):
        for link, bits in network.SLOW_LINKS["near"].items():
            network.shape(bits)
            for run in steppers:
                found.setdefault(link, {}).setdefault(run.spec, []).append(round(turn(run), 5))
    return found


if __name__ == "__main__":
    main(__name__)
