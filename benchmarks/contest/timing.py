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
from slimgrad.methods.blockwise import RAMP
from slimgrad.plan.timing import seconds

STOCK = "dense", "fp16"
IN_RAMP = "in the ramp of "
_TURN = 2.5  # Seconds, at least.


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


def steps(
    engine: Any, rank: int, turns: int, runs: list[list], links: list[list]
) -> dict[str, dict[str, list]]:
    """For each link and spec, return the seconds of a step in each turn."""
    torch.set_flush_denormal(True)

    def pace(step: Callable[[], None], count: int) -> float:
        """The slowest rank's, since ranks that share cores and seldom meet get ahead of others."""

        def take() -> None:
            for _ in range(count):
                step()

        engine.barrier()
        torch.distributed.all_reduce(
            own := torch.tensor(seconds(take)), torch.distributed.ReduceOp.MAX
        )
        return own.item() / count

    found: dict[str, dict[str, list]] = {}
    steppers = {run: _stepper(engine, rank, run) for run in map(Run._make, runs)}
    for run, step in steppers.items():  # Kernels are loaded at their first use.
        pace(step, period_of(run))
    for link, bits in links:
        network.shape(bits)
        own, counts = found.setdefault(link, {}), {}
        for run in steppers:
            if f"ramp={RAMP}" in run.spec:
                steppers[run] = _stepper(engine, rank, run)
                own[IN_RAMP + run.spec] = [round(pace(steppers[run], RAMP), 5)]
            periods = _TURN / pace(steppers[run], period_of(run)) / period_of(run)
            counts[run] = period_of(run) * math.ceil(periods)
        for _ in range(turns):
            for run, step in steppers.items():
                own.setdefault(run.spec, []).append(round(pace(step, counts[run]), 5))
    return found


def period_of(run: Run) -> int:
    return int(found[1]) if (found := re.search(r"period=(\d+)", run.spec)) else 1


if __name__ == "__main__":
    main(__name__)
