"""Taking a huge gradient out of a method's state, when the script takes it out of its own training.

It enters the residual before the script can clip it, skip it, or go back to earlier weights. So
after a message far larger than usual, the script is watched, and the state shrinks if it does so.
"""

import math
from collections.abc import Iterable
from typing import Any

import torch

from slimgrad.drivers.clipping import ValueClipping
from slimgrad.drivers.divergence import checksums
from slimgrad.drivers.driver import Context
from slimgrad.kernels.norms import joint_norm
from slimgrad.layout.gradients import Gradients
from slimgrad.methods.method import GradientMethod
from slimgrad.methods.momentum_delta import MomentumDelta

USUAL = "usual_peak"  # Among the method's scalars.
_FAR = 4.0
_SLOWEST = 0.035  # The usual peak then rises by at most 5% a step.


class Outliers:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._method: GradientMethod[Any, Any] | None = None  # While there is one to watch.
        self._excess = self._scale = 1.0
        self._norm: float | None = None  # Of the gradients, until an optimizer has looked at them.
        self._clipping: ValueClipping | None = None
        self._weights: torch.Tensor | None = None  # Checksums, as the optimizer left them.

    def see(
        self, method: GradientMethod[Any, Any], peak: float, age: int, gradients: Gradients
    ) -> None:
        """Take note of the largest number that has arrived in a reduction."""
        if isinstance(method, MomentumDelta) and method.defers_clipping:
            self._see_clipping(method, gradients)
        if not peak:
            return
        usual = method.scalars.get(USUAL)
        self._excess = peak / usual if usual else math.inf
        rate = max(1 / (age + 1), _SLOWEST)
        method.scalars[USUAL] = usual * min(self._excess, _FAR) ** rate if usual else peak
        if self._excess > _FAR:
            self._method, self._scale = method, gradients.scale
            own = self._context.engine.clipping is None
            self._norm = _norm(gradients.tensors.values()) / self._scale if own else None

    def reset(self) -> None:
        """The buckets or the method have changed."""
        self._clipping = None

    def before_update(self) -> None:
        if self._clipping:
            self._clipping.before_update()
        if self._method and self._norm:
            now = _norm(parameter.gradient for parameter in self._context.trained)
            self._shrink(now / self._norm)
        self._norm = None

    def after_update(self) -> None:
        if self._method and self._excess < math.inf and not self._context.engine.sharded:
            self._weights = checksums(self._context.trained)

    def end(self, dropped: bool) -> bool:
        """Say whether an outlier was taken out."""
        if not self._method:
            return False
        if dropped:
            return self._excess < math.inf and self._shrink(0.0)
        clipping = self._context.engine.clipping
        return clipping is not None and self._shrink(clipping())

    def before_reduction(self) -> None:
        if self._method and self._weights is not None:
            now = checksums(self._context.trained)
            if now.shape == self._weights.shape and (now != self._weights).float().mean() > 0.5:
                self._shrink(0.0)
        self.forget()

    def forget(self) -> None:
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
        repeated = self._method.has_momentum and self._excess < math.inf
        factor = 0.0 if repeated else max(kept, 1 / self._excess)
        self._context.store.scale(self._method.shrink(), factor)
        self.forget()
        return True


def _norm(gradients: Iterable[torch.Tensor | None]) -> float:
    return float(joint_norm([gradient for gradient in gradients if gradient is not None]))
