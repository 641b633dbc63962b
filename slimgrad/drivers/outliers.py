"""Taking a huge gradient out of a method's state, when the script takes it out of its own training.

It enters the residual before the script can clip it, skip it, or go back to earlier weights. So
after a message far larger than usual, the script is watched, and the state shrinks if it does so.
"""

import math
import warnings
from collections.abc import Iterable
from typing import Any

import torch

from slimgrad.drivers.clipping import ValueClipping
from slimgrad.drivers.driver import Context
from slimgrad.drivers.gradient import GradientDriver
from slimgrad.drivers.step import Observer, Step
from slimgrad.kernels.norms import joint_norm
from slimgrad.layout.checksums import checksums
from slimgrad.layout.gradients import Gradients
from slimgrad.methods.method import GradientMethod
from slimgrad.methods.momentum_delta import MomentumDelta

_FAR = 4.0
_SLOWEST = 0.035  # The usual peak then rises by at most 5% a step.
_DISCARDED = (
    "gradients were synchronized and then dropped without optimizer.step(). What was not sent of "
    "them stays in the compression's state, and later steps will apply it. Decide to skip a batch "
    "before backward(), and freeze a model with requires_grad_(False) while another one trains."
)


class Outliers(Observer):
    def __init__(self, context: Context, step: Step) -> None:
        self._context, self._step = context, step
        self._updates = self._drops = 0
        self._method: GradientMethod[Any, Any] | None = None  # While there is one to watch.
        self._excess = self._scale = 1.0
        self._norm: float | None = None  # Of the gradients, until an optimizer has looked at them.
        self._clipping: ValueClipping | None = None
        self._weights: torch.Tensor | None = None  # Checksums, as the optimizer left them.

    @property
    def drops_often(self) -> bool:
        """Whether common gradients are dropped as a habit, and so stay in the residual."""
        return self._drops >= max(3, self._updates / 4)

    def after_reduction(self, gradients: Gradients | None) -> None:
        """Take note of the largest number that has arrived."""
        driver = self._step.reducer
        if not (gradients and gradients.tensors and isinstance(driver, GradientDriver)):
            return
        method, peak, age = driver.method, driver.peak, driver.age
        if not method.roles:
            return
        if isinstance(method, MomentumDelta) and method.defers_clipping:
            self._see_clipping(method, gradients)
        if not peak:
            return
        usual = method.scalars.usual_peak
        self._excess = peak / usual if usual else math.inf
        rate = max(1 / (age + 1), _SLOWEST)
        method.scalars.usual_peak = usual * min(self._excess, _FAR) ** rate if usual else peak
        if self._excess > _FAR:
            self._method, self._scale = method, gradients.scale
            own = self._context.engine.clipping is None
            self._norm = _norm(gradients.tensors.values()) / self._scale if own else None

    def reset(self) -> None:
        self._clipping = None

    def before_update(self, last: bool) -> None:
        if not last:
            return
        if self._clipping:
            self._clipping.before_update()
        if self._method and self._norm:
            now = _norm(parameter.gradient for parameter in self._context.trained)
            self._shrink(now / self._norm)
        self._norm = None

    def after_update(self, exchanged: bool) -> None:
        self._updates += 1
        if self._method and self._excess < math.inf and not self._context.engine.sharded:
            self._weights = checksums(self._context.trained)

    def end_step(self, dropped: bool) -> None:
        driver, clipping = self._step.reducer, self._context.engine.clipping
        if not dropped:
            if self._method and clipping:
                self._shrink(clipping())
            return
        is_gone = self._excess < math.inf and self._shrink(0.0)
        if isinstance(driver.method, GradientMethod) and driver.method.roles and not is_gone:
            warnings.warn(_DISCARDED, stacklevel=1)
            self._drops += not driver.method.traits.local

    def before_reduction(self) -> None:
        if self._method and self._weights is not None:
            now = checksums(self._context.trained)
            if now.shape == self._weights.shape and (now != self._weights).float().mean() > 0.5:
                self._shrink(0.0)
        self._forget()

    def on_load(self) -> None:
        self._forget()

    def _forget(self) -> None:
        self._method = self._norm = self._weights = None

    def _see_clipping(self, method: MomentumDelta, gradients: Gradients) -> None:
        context = self._context
        if not (context.engine.sharded or context.has_masters):  # Or no script can clip them.
            self._clipping = self._clipping or ValueClipping(method, context)
            self._clipping.see(gradients)

    def _shrink(self, kept: float) -> bool:
        """Apart from a momentum, the state never ends up smaller than usual."""
        if not (self._method and kept * _FAR < 1):
            return False
        # The optimizer's own momentum goes on with what was kept, and ours would add to it.
        repeated = self._method.traits.has_momentum and self._excess < math.inf
        factor = 0.0 if repeated else max(kept, 1 / self._excess)
        self._context.store.scale(self._method.shrink(), factor)
        self._forget()
        return True


def _norm(gradients: Iterable[torch.Tensor | None]) -> float:
    return float(joint_norm([gradient for gradient in gradients if gradient is not None]))
