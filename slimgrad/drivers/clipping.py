"""Keeping what clipping by value cuts from momentum-delta's gradients, for the steps that follow.

An entry's gradient is the momentum of many steps at once, and the next one takes most of it back.
Clipping would cut both to the same size, and the weight would then never move.
"""

import torch

from slimgrad.drivers.driver import Context
from slimgrad.layout.buckets import parameters_in
from slimgrad.layout.gradients import Gradients
from slimgrad.layout.sample import Sample
from slimgrad.methods.momentum_delta import MomentumDelta

_ENTRIES = 1 << 13


class ValueClipping:
    """It watches a sample. Only a script that was seen to clip pays for a copy of the gradients."""

    def __init__(self, method: MomentumDelta, context: Context) -> None:
        self._parameters = parameters_in(bucket for bucket in context.buckets if not bucket.dense)
        self._method, self._context = method, context
        self._sample = Sample(self._parameters, _ENTRIES)
        self._given: list[torch.Tensor] = []

    def see(self, gradients: Gradients) -> None:
        """These are about to be handed to the script."""
        given = [gradients.tensors[parameter.name] for parameter in self._parameters]
        if self._context.replica:  # Then they are whole.
            given = [p.cut(g) for p, g in zip(self._parameters, given, strict=True)]  # type: ignore[attr-defined]
        if not self._method.scalars.clips_by_value:
            given = [self._sample.read(given.__getitem__, self._context.device)]
        self._given = [tensor.float() / gradients.scale for tensor in given]

    @torch.no_grad()
    def before_update(self) -> None:
        given, self._given = self._given, []
        if not given:
            return
        if not self._method.scalars.clips_by_value:
            now = self._sample.read(lambda i: self._parameters[i].gradient, self._context.device)
            cut = _cut(given[0], now) if len(now) else now
            if cut.any() & torch.isclose(given[0] - cut, now).all():  # Not just scaled.
                self._method.scalars.clips_by_value = True
            return
        for parameter, old in zip(self._parameters, given, strict=True):
            if (gradient := parameter.gradient) is not None and gradient.numel():
                carry = self._context.store.tensor("carry", parameter)
                carry.add_(_cut(old, gradient.float()), alpha=self._method.deferred(parameter))


def _cut(given: torch.Tensor, now: torch.Tensor) -> torch.Tensor:
    """Return what clipping at the present peak has taken."""
    clipped = (now.abs() == now.abs().max()) & (given.abs() > now.abs()) & (given * now > 0)
    return (given - now).where(clipped, 0)
