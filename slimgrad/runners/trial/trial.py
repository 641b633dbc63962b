"""Following a script through a trial, under any engine."""

import atexit
import socket
import sys
import traceback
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
from slimgrad.optimizer.hooks import before_any_step
from slimgrad.patching import Undo, append, intercept, replace, together
from slimgrad.plan.forecast import Forecast, Pace, job_alone
from slimgrad.plan.job import Job
from slimgrad.plan.link import Link, measure_link
from slimgrad.runners.trial.ending import Ending, Ranks, end_with_spawned_ranks, leave
from slimgrad.runners.trial.guard import Guard
from slimgrad.runners.trial.report import Figures, report
from slimgrad.runners.trial.stopwatch import UNTIMED, Stopwatch, forget_peak
from slimgrad.synchronizer import Synchronizer

Stock = Callable[..., Any]

FEWEST = UNTIMED + 2  # Steps.
_DONE, _ENDED = "it has taken its steps", "the script ended"


def has_failed(error: BaseException | None) -> bool:
    return bool(error.code) if isinstance(error, SystemExit) else error is not None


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
        self._guard = Guard(self._stop_saving)
        self._synchronizers: list[Synchronizer] = []
        self._optimizer: Optimizer | None = None
        self._passes = self._marked = self._priced = 0
        self._in_backward = False
        self._link: Link | None = None
        self._forecast: Forecast | None = None
        self._job: Job | None = None

    def switch_on(self) -> Undo:
        return together(
            [
                self._guard.install(),
                end_with_spawned_ranks(),
                replace(Selection, "skips_ramp", True),
                append(Synchronizer.on_attach, self._on_attach),
                intercept(Optimizer, "__init__", self._on_optimizer),
                *(intercept(torch.autograd, n, self._on_backward) for n in ("backward", "grad")),
                before_any_step(self._on_step),
                partial(atexit.unregister, atexit.register(self._on_exit)),  # It keeps it alive.
            ]
        )

    def _on_optimizer(self, stock: Stock, /, *args: Any, **kwargs: Any) -> None:
        stock(*args, **kwargs)
        if not self._passes:
            self._guard.arm(training=False)

    def _on_attach(self, synchronizer: Synchronizer) -> None:
        if not self._synchronizers:
            synchronizer.meter.log.info("the trial measures the link")
            self._link = measure_link(synchronizer.context)
        self._synchronizers.append(synchronizer)

    @torch.compiler.disable
    def _on_backward(self, stock: Stock, /, *args: Any, **kwargs: Any) -> Any:
        # Checkpointing runs passes inside a pass.
        if self._in_backward or not self._guard.is_armed:
            return stock(*args, **kwargs)
        if not self._passes:
            self._ending.listen(ranks := self._ranks())
            self._rank = ranks.rank
            self._guard.arm(training=True)
        self._passes, self._in_backward = self._passes + 1, True
        try:
            return stock(*args, **kwargs)
        finally:
            self._in_backward = False

    def _on_step(self, optimizer: Optimizer, _: bool) -> None:
        if self._passes == self._marked or self._optimizer not in (None, optimizer):
            return
        self._optimizer, self._marked = optimizer, self._passes
        if self._priced != len(self._synchronizers):  # A second model may come later.
            self._price()
        self._job = self._job or job_alone(optimizer)
        self._guard.see_step()
        self._stopwatch.mark(self._passes, self._synchronizers)
        if self._stopwatch.steps == self._steps:
            self._ending.stop(_DONE)

    def _price(self) -> None:
        """No activations are held now, so there is room to time the kernels."""
        assert self._link
        on_first(self._rank).info("the trial times each spec's kernels")
        self._forecast = Forecast(self._synchronizers, self._link)
        self._priced, self._job = len(self._synchronizers), self._forecast.job
        forget_peak()

    def _stop_saving(self, reason: str) -> None:
        """A script that has failed may save on its way out."""
        error = sys.exc_info()[1]
        if has_failed(error) or hasattr(sys, "last_value"):
            self._guard.remove_unfinished()
            if error:
                traceback.print_exception(error)
            leave(1)
        self._ending.stop(reason)

    def _on_exit(self) -> None:
        # Without an optimizer, it was no process that trains.
        if self._guard.is_armed and not hasattr(sys, "last_value"):
            self._ending.stop(_ENDED)

    def _figures(self, reason: str) -> list[Any]:
        if reason not in (_DONE, _ENDED):
            self._guard.remove_unfinished()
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
        assert self._job
        print("", *report(ranks, self._forecast, self._job), sep="\n", flush=True)
        return 0
