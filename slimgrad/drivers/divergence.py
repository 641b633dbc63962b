"""Noticing that the ranks' weights have parted, as when a script steps them by hand."""

from collections.abc import Sequence

import torch

from slimgrad.drivers.driver import Context
from slimgrad.drivers.listener import mean_weights
from slimgrad.kernels import readback
from slimgrad.layout.buckets import Parameter

_EVERY, _SOON = 50, 2  # Reductions between two checks: usually, and while there is a doubt.
_AT_REST = 4  # Reductions without a step, after which weights are not just perturbed for one.
_BITS = {2: torch.int16, 4: torch.int32, 8: torch.int64}


class Divergence:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._began_equal: bool | None = None  # If not, they would differ in stock too.
        self.times = 0
        self.reset()

    def reset(self) -> None:
        self._wait = self._unstepped = 0
        self._doubt = True
        self._comparison: readback.Readback | None = None

    def check(self, stepped: bool) -> bool:
        """Call it in each reduction. If the weights differed, average them and return True."""
        self._unstepped = 0 if stepped else self._unstepped + 1
        self._wait -= 1
        if self._wait > 0 or 0 < self._unstepped < _AT_REST or self._began_equal is False:
            return False
        if not self._comparison:
            self._comparison = self._compare()
            if readback.runs_ahead(self._context.device):  # It has arrived by the next reduction.
                return False
        differ, self._comparison = self._comparison.get(), None
        self._wait, self._doubt = _SOON if differ or self._doubt else _EVERY, False
        if self._began_equal is None:
            self._began_equal = not differ
        elif differ:
            self.times += 1
            self.average()
            return True
        return False

    def average(self) -> None:
        context = self._context
        if context.replica:
            means = mean_weights(context.replica.buckets, context.everyone, "parted")
        else:
            means = mean_weights(context.buckets + context.orphans, context.meter, "parted")
        for mean in means:
            mean.adopt()
        context.after_writing()

    def _compare(self) -> readback.Readback:
        context, transport = self._context, self._context.everyone.transport
        own = checksums(context.trained).sum().view(1).to(context.device)
        told = transport.all_gather("weights", own.view(torch.uint8), [8] * transport.size)()
        shards = context.engine.nodes.inside.size if context.engine.nodes else 1
        sums = told.view(torch.int64).view(-1, shards)
        return readback.Readback((sums != sums[0]).any())


def checksums(parameters: Sequence[Parameter]) -> torch.Tensor:
    weights = [parameter.weights.data for parameter in parameters]
    sums = [w.view(_BITS[w.itemsize]).sum(dtype=_BITS[max(w.itemsize, 4)]) for w in weights]
    return torch.stack([each.to(sums[0].device) for each in sums]).long()
