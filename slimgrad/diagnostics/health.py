"""What stats() tells beyond bytes, and the warning about a residual that keeps growing."""

import math
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager

import torch

from slimgrad.diagnostics.meter import COUNTERS
from slimgrad.diagnostics.timing import PhaseTimer
from slimgrad.kernels.norms import joint_norm, norms
from slimgrad.logs import log

_EVERY = 20  # Steps between two readings of the norms, each of which is a pass over memory.
_TURNS = 5  # A residual should level off before each entry could be sent this many times,
_SOONEST, _LATEST = 200, 5000  # within these numbers of steps.
_HIGH = 10  # Times the gradient's norm.


class Health:
    def __init__(
        self, warns: bool = False, device: Callable[[], torch.device] = lambda: torch.device("cpu")
    ) -> None:
        self._warns = warns
        self.skipped = 0
        self._timer = PhaseTimer(device)
        self._sent = self._offered = 0
        self._gradient: list[torch.Tensor] = []
        self._residual = self._ratio = 0.0
        self._rise = 0, 0.0, 0, 0  # When it began: the step, the norm and the entries so far.

    def stats(self) -> dict[str, float]:
        spent = self._timer.seconds()
        spent["wait"] += spent.pop("inside")
        return {
            "skipped_steps": self.skipped,
            "density": self._sent / max(self._offered, 1),
            "residual_ratio": self._ratio,
            "progress": math.nan,  # Unless the method measures them.
            "alignment": math.nan,
            **{f"{phase}_seconds": seconds for phase, seconds in spent.items()},
        }

    @property
    def inside_seconds(self) -> float:
        """The part of the wait that is for the node's mean gradient, which all methods need."""
        return self._timer.seconds()["inside"]

    def timing(self, phase: str) -> AbstractContextManager[None]:
        return self._timer.timing(phase)

    def is_due(self, step: int) -> bool:
        return step % _EVERY == 0

    def see_gradient(self, step: int, parts: Iterable[torch.Tensor], scale: float = 1.0) -> None:
        if self.is_due(step):
            self._gradient.append(joint_norm(list(parts)) / scale)

    def forget_gradient(self) -> None:
        self._gradient = []

    def see_entries(self, sent: int, offered: int) -> None:
        self._sent, self._offered = self._sent + sent, self._offered + offered

    def see_step(
        self, step: int, sent: int, offered: int, residuals: Iterable[torch.Tensor]
    ) -> None:
        """Take note of a compressed step that was committed."""
        self.see_entries(sent, offered)
        if not self.is_due(step):
            return
        both = [joint_norm(list(residuals)), joint_norm(self._gradient)]
        residual, gradient = norms(both, 2, both[0].device).tolist()  # In one wait for the device.
        if not math.isfinite(residual + gradient):
            return
        before, self._residual = self._residual, residual
        self._ratio = self._residual / gradient if gradient else self._ratio
        if not 0 < before < self._residual:
            self._rise = step, self._residual, self._sent, self._offered
        elif self._warns and self._ratio > _HIGH:
            self._judge(step)

    def _judge(self, step: int) -> None:
        since, norm, sent, offered = self._rise
        density = (self._sent - sent) / (self._offered - offered)
        patience = min(max(_TURNS / density, _SOONEST), _LATEST) if density else _SOONEST
        if step - since >= patience and self._residual > 2 * norm:
            self._warns = False
            log.warning(
                f"the residual has grown for {step - since:,} steps, to "
                f"{self._ratio:,.0f} times the gradient, at a density of {density:.2g}. Updates "
                "arrive late or never: raise the density, lower the threshold, or lower the rate."
            )


def idle_stats() -> dict[str, float]:
    """Return the figures of a rank that has sent nothing."""
    return dict.fromkeys(COUNTERS, 0) | Health().stats()
