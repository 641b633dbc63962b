"""The line that rank 0 logs while training runs.

Ranks meet for it at a step that all work out from rank 0's pace, so none needs a clock to agree.
"""

import socket
import statistics
from collections.abc import Sequence
from typing import NamedTuple

from slimgrad.comm.agreement import gather_json
from slimgrad.diagnostics.window import Figures, Window
from slimgrad.drivers.driver import Context
from slimgrad.drivers.step import Observer, Step
from slimgrad.layout.gradients import Gradients

PERIOD = 180.0  # Seconds.
_SETTLED, FIRST = 3, 20  # Steps. The earliest ones compile kernels and connect ranks.
_GROWTH = 10  # Of the steps from one line to the next, in case the pace was misjudged.
_LAG = 0.15  # The share of the time for which the others must wait longer than a slow rank does.


class Told(NamedTuple):
    """What each rank tells the others."""

    host: str
    seconds: float
    wait_share: float


class HealthLine(Observer):
    def __init__(self, context: Context, step: Step) -> None:
        self._context, self._step = context, step
        self.on_load()

    def on_load(self) -> None:
        """Ranks may have joined, and all must count alike."""
        self._counted, self._steps = self._context.meter.counts["steps"], 0
        self._since, self._due = _SETTLED, FIRST

    def after_reduction(self, gradients: Gradients | None) -> None:
        if (counted := self._context.meter.counts["steps"]) <= self._counted:
            return
        self._counted, self._steps = counted, self._steps + 1
        if self._steps == self._due:
            self._meet()
        if self._steps == self._since:
            self._window = Window(self._step.stats())

    def _meet(self) -> None:
        context, figures = self._context, self._window.figures(self._step.stats())
        own = Told(socket.gethostname(), self._window.seconds, figures["wait_share"])
        # It is not counted as traffic.
        ranks = gather_json(context.everyone.transport, "health", own, context.device)
        told, steps = [Told(*each) for each in ranks], self._steps - self._since
        pace = told[0].seconds / steps
        self._since = self._steps
        self._due += min(max(round(PERIOD / pace), 1), _GROWTH * self._steps)
        line = f"step {self._counted:,}: {pace:.3g} s a step, {self._describe(figures, steps)}"
        if (slow := slowest(told)) is not None:
            line += f"; rank {slow} on {told[slow].host} keeps the others waiting"
        context.everyone.log.info(line)

    def _describe(self, figures: Figures, steps: int) -> str:
        spec, parts = self._step.driver.method.spec, []
        if saving := figures.get("saving"):
            early = spec.warmup_steps + (getattr(spec, "ramp", None) or 0)
            note = f" (the first {early} steps send more)" * (self._counted - steps < early)
            parts.append(f"{saving:,.{int(saving < 10)}f}x less traffic{note}")
        parts.append(f"{figures['wait_share']:.0%} waiting")
        parts += (
            f"{key} {figures[key]:.2f}" for key in ("progress", "alignment") if key in figures
        )
        return ", ".join(parts)


def slowest(told: Sequence[Told]) -> int | None:
    """Return the rank that waits far less than those of other hosts do, since they wait for it."""
    rank = min(range(len(told)), key=lambda each: told[each].wait_share)
    others = [each for each in told if each.host != told[rank].host]
    others = others or [*told[:rank], *told[rank + 1 :]]
    usual = statistics.median(each.wait_share for each in others) if others else 0.0
    return rank if usual - told[rank].wait_share > _LAG else None
