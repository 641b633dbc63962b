"""The warning that training falls behind dense training."""

from operator import itemgetter

from slimgrad.diagnostics.alarm import EVERY, Alarm
from slimgrad.drivers.step import Observer, Step
from slimgrad.logs import log
from slimgrad.methods.adam_residual import AdamResidual, AdamResidualSpec
from slimgrad.methods.blockwise import DENSITY

_ON_THE_PATH = 0.8  # With such an alignment, only the steps' length is wrong.


class FallingBehind(Observer):
    """It is for rank 0 alone, and warns once."""

    def __init__(self, step: Step) -> None:
        self._step, self._alarm, self._updates, self._has_warned = step, Alarm(), 0, False

    def after_update(self, exchanged: bool) -> None:
        self._updates, method = self._updates + exchanged, self._step.driver.method
        is_due = exchanged and self._updates % EVERY == 0 and not self._has_warned
        if not (is_due and isinstance(method, AdamResidual)):
            return
        progress, alignment = itemgetter("progress", "alignment")(method.stats())
        if self._alarm.see(progress, alignment, method.scalars.likeness or 1.0):
            self._has_warned = True
            log.warning(
                f"training is falling behind dense training: progress is {progress:.2f} and "
                f"alignment {alignment:.2f}, where dense has 1. {_fix(method.spec, alignment)}"
            )


def _fix(spec: AdamResidualSpec, alignment: float) -> str:
    if alignment > _ON_THE_PATH and spec.outer_rate != "measured":
        return f"Write outer_rate=measured in the spec, in place of {spec.outer_rate:g}."
    if spec.density == 1:
        return "Use the spec fp16, which sends the whole gradient."
    density = DENSITY if spec.density < DENSITY else min(3 * spec.density, 1)
    return f"Write density={density:.3g} in the spec, in place of {spec.density:g}, to send more."
