"""Noticing that the ranks' weights have parted, as when a script steps them by hand."""

from collections.abc import Callable

import torch

from slimgrad.drivers.driver import Context
from slimgrad.drivers.mean_service import mean_weights
from slimgrad.drivers.step import Observer, Step
from slimgrad.drivers.summary import Summary
from slimgrad.errors import ConfigError
from slimgrad.kernels.norms import norms
from slimgrad.layout.checksums import checksums

_EVERY, _SOON = 50, 2  # Reductions between checks of all entries: usually, and while in doubt.
_AT_REST = 4  # Reductions without a step, after which weights are not just perturbed for one.
_ROUNDING = 1e-4  # Of a tensor's norm. A script that perturbs and restores weights leaves less.


class Divergence(Observer):
    """A checksum of a sample goes with each summary. Weights that differ are averaged.

    The second time, `on_habit` is to give all ranks the same gradient. A third time is an error.
    """

    def __init__(self, context: Context, step: Step, on_habit: Callable[[str], None]) -> None:
        self._context, self._step, self._on_habit = context, step, on_habit
        self._began_equal: bool | None = None  # If not, they would differ in stock too.
        self._times = 0
        self.reset()

    def reset(self) -> None:
        self._wait = self._unstepped = 0
        self._doubt, self._asked = True, False
        self._summary: Summary | None = None

    def before_reduction(self) -> None:
        context, step = self._context, self._step
        self._unstepped = self._unstepped + 1 if step.is_unstepped else 0
        self._wait, self._asked = self._wait - 1, False
        # Other drivers expect the ranks' parameters to differ, or give all the same gradient.
        exposed = step.current.shares_weights and not context.engine.steps_in_parts
        if not exposed or step.driver.in_update or 0 < self._unstepped < _AT_REST:
            return
        summary, self._summary = self._summary, None
        if summary and self._began_equal is None:
            self._began_equal = not summary.weights_differ
        elif summary and summary.weights_differ:
            self._average()
            return
        if self._began_equal is False:
            return
        step.summarizer.checksum, self._asked = context.history.latest, True
        if self._wait <= 0:
            step.summarizer.checksum = checksums(context.trained).sum()
            self._wait, self._doubt = _SOON if self._doubt else _EVERY, False

    def after_summary(self, summary: Summary) -> None:
        self._summary = summary if self._asked else self._summary

    def before_update(self, last: bool) -> None:
        if self._times < 2 or not last:
            return
        context, transport = self._context, self._context.meter.transport
        own = norms([p.weights.data for p in context.trained], 2, context.device).float()
        told = transport.all_gather("norms", own.view(torch.uint8), [own.nbytes] * transport.size)
        low, high = told().view(own.dtype).view(transport.size, -1).aminmax(dim=0)
        parted = (high - low > _ROUNDING * high).float()
        if (context.inside.all_reduce("parted", parted)() if context.inside else parted).any():
            raise ConfigError(
                "the ranks' weights part even on common gradients, since the script has built "
                "something of its own, such as masks, from each rank's earlier ones. Start again "
                "with auto:common_gradients=true."
            )

    def _average(self) -> None:
        context, self._times = self._context, self._times + 1
        if context.replica:
            means = mean_weights(context.replica.buckets, context.holders, "parted")
        else:
            means = mean_weights(context.buckets + context.unoptimized, context.meter, "parted")
        for mean in means:
            mean.adopt()
        context.after_writing()
        self._wait = 0
        if self._times > 1:
            self._on_habit("the script changes the weights by its own gradients")
        else:
            context.everyone.log.warning(
                "the ranks' weights differed, and were averaged. Outside "
                "optimizer.step(), change them alike on all ranks. To change them by their "
                "gradients, use auto:common_gradients=true."
            )
