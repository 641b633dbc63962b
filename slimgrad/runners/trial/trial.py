"""Following a script through a trial, under any engine."""

import atexit
import socket
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch.optim import Optimizer

from slimgrad.comm.side_channel import StoreChannel
from slimgrad.drivers.selection import Selection
from slimgrad.errors import ConfigError
from slimgrad.logs import log, on_first
from slimgrad.optimizer.ensemble import held_by
from slimgrad.optimizer.hooks import before_any_step
from slimgrad.patching import Undo, append, intercept, replace, together
from slimgrad.plan.forecast import Forecast, Pace
from slimgrad.plan.link import Link, measure_link
from slimgrad.runners.trial.ending import Ending, Ranks
from slimgrad.runners.trial.guard import Guard
from slimgrad.runners.trial.report import Figures, report
from slimgrad.runners.trial.stopwatch import UNTIMED, Stopwatch, forget_peak
from slimgrad.synchronizer import Synchronizer

Stock = Callable[..., Any]

FEWEST = UNTIMED + 2  # Steps.
_DONE = "it has taken its steps"


def torch_ranks() -> Ranks:
    if not dist.is_initialized():
        return Ranks()
    if dist.get_backend() == "mpi":
        raise ConfigError("--trial cannot stop the ranks under MPI. Use the NCCL or Gloo backend.")
    return Ranks(dist.get_rank(), dist.get_world_size(), StoreChannel("trial"))


class Trial:
    """A step is one of the first optimizer that trains, with a backward pass since its last."""

    def __init__(self, steps: int, ranks: Callable[[], Ranks]) -> None:
        self._steps, self._ranks, self._rank = steps, ranks, 0
        self._stopwatch, self._ending = Stopwatch(), Ending(self._figures, self._conclude)
        self._guard = Guard(self._ending.stop)
        self._synchronizers: list[Synchronizer] = []
        self._optimizer: Optimizer | None = None
        self._passes = self._marked = self._trained = 0
        self._in_backward = False
        self._link: Link | None = None
        self._forecast: Forecast | None = None

    def switch_on(self) -> Undo:
        return together(
            [
                self._guard.install(),
                replace(Selection, "skips_ramp", True),
                append(Synchronizer.on_attach, self._on_attach),
                intercept(Optimizer, "__init__", self._on_optimizer),
                intercept(torch.autograd, "backward", self._on_backward),
                before_any_step(self._on_step),
                partial(atexit.unregister, atexit.register(self._on_exit)),  # It keeps it alive.
            ]
        )

    def _on_optimizer(self, stock: Stock, /, *args: Any, **kwargs: Any) -> None:
        stock(*args, **kwargs)
        if not self._passes:
            self._guard.watch_saves()

    def _on_attach(self, synchronizer: Synchronizer) -> None:
        if not self._synchronizers:
            synchronizer.meter.log.info("the trial measures the link")
            self._link = measure_link(synchronizer.context)
        self._synchronizers.append(synchronizer)

    @torch.compiler.disable
    def _on_backward(self, stock: Stock, /, *args: Any, **kwargs: Any) -> Any:
        if self._in_backward:  # Checkpointing runs passes inside a pass.
            return stock(*args, **kwargs)
        if not self._passes:
            self._ending.listen(ranks := self._ranks())
            self._rank = ranks.rank
            self._guard.watch_saves()
            self._guard.watch_files()
        self._passes, self._in_backward = self._passes + 1, True
        try:
            return stock(*args, **kwargs)
        finally:
            self._in_backward = False

    def _on_step(self, optimizer: Optimizer, _: bool) -> None:
        if self._passes == self._marked or self._optimizer not in (None, optimizer):
            return
        if self._optimizer is None:
            self._begin(optimizer)
        self._marked = self._passes
        self._stopwatch.mark(self._passes, self._synchronizers)
        if self._stopwatch.steps == self._steps:
            self._ending.stop(_DONE)

    def _begin(self, optimizer: Optimizer) -> None:
        """No activations are held now, so there is room to time the kernels."""
        self._trained = sum(p.numel() for p in held_by(optimizer) if p.requires_grad)
        self._optimizer, self._marked = optimizer, self._passes
        if self._link:
            on_first(self._rank).info("the trial times each spec's kernels")
            self._forecast = Forecast(self._synchronizers, self._link)
            self._trained = self._forecast.job.parameters
        forget_peak()

    def _on_exit(self) -> None:
        if not hasattr(sys, "last_value"):  # Otherwise the script has failed.
            self._ending.stop("the script ended")

    def _figures(self) -> list[Any]:
        watch = self._stopwatch
        return [socket.gethostname(), watch.steps, watch.pace(), watch.peak, watch.gauge]

    def _conclude(self, reason: str, told: list[Any]) -> int:
        if (steps := max(own[1] for own in told)) < FEWEST or not all(own[2] for own in told):
            log.error(
                f"the trial needs {FEWEST} steps, and stopped after {steps} because {reason}. Have "
                "the script train for longer, save later, or write to a new folder."
            )
            return 1
        ranks = [Figures(host, count, Pace(*pace), *rest) for host, count, pace, *rest in told]
        if reason != _DONE:
            log.info(f"the trial stopped early, because {reason}")
        print("", *report(ranks, self._forecast, self._trained), sep="\n", flush=True)
        return 0
