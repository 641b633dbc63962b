"""One step after another, under any method: what adapters hand their gradients to."""

from collections.abc import Collection
from typing import Any, Protocol

import torch

from slimgrad.comm.agreement import agree
from slimgrad.diagnostics.meter import ring_bytes
from slimgrad.drivers.averaging import AveragingDriver
from slimgrad.drivers.divergence import Divergence
from slimgrad.drivers.driver import Context, Driver
from slimgrad.drivers.gradient import GradientDriver
from slimgrad.drivers.lead import LeadDriver
from slimgrad.drivers.stepping import Stepping
from slimgrad.drivers.streaming import StreamingDriver
from slimgrad.drivers.update import UpdateDriver
from slimgrad.drivers.verdict import Outstanding, Verdict, worst
from slimgrad.kernels import readback
from slimgrad.layout.buckets import parameters_in
from slimgrad.layout.gradients import Gradients
from slimgrad.methods.dense import Dense
from slimgrad.methods.leading import Leading
from slimgrad.methods.local_steps import LocalSteps
from slimgrad.methods.method import (
    Averaging,
    ErrorFeedback,
    GradientMethod,
    Linear,
    Method,
    UpdateMethod,
)

# The first that fits a method drives it.
_DRIVERS: list[tuple[type, type[Driver[Any]]]] = [
    (LocalSteps, StreamingDriver),
    (Leading, LeadDriver),
    (UpdateMethod, UpdateDriver),
    (Averaging, AveragingDriver),
    (GradientMethod, GradientDriver),
]


class Owner(Protocol):
    """What a step tells of the script. All ranks make the same calls."""

    def before_reduction(self) -> None: ...
    def replan(self) -> None: ...
    def adopt(self, optimizer: torch.optim.Optimizer, now: bool) -> None: ...
    def on_divergence(self, times: int) -> None: ...


class Step:
    """In each step an adapter calls `submit` for every parameter, in any order, then `finish`.

    The policy that all methods share is here: the warm-up, agreement between the ranks, and what
    follows an inf or NaN. Several reductions before one update count as one step.
    """

    def __init__(self, method: Method[Any, Any], context: Context, owner: Owner) -> None:
        self._context, self._counts, self._owner = context, context.meter.counts, owner
        self._gradients, self._begun = Gradients(), False
        self._dense = GradientDriver(Dense(method.spec, context.optimizers), context)
        self.driver = _driver_for(method, context)
        self.stepping = Stepping(context, self.driver, owner.adopt)
        self.divergence = Divergence(context)
        self.reset()

    def use(self, method: Method[Any, Any], attach: bool) -> None:
        self.driver.detach()
        self.driver = _driver_for(method, self._context)
        self.stepping.drive(self.driver)
        if attach:
            self.driver.attach()

    def reset(self) -> None:
        """The buckets, the state or the ranks have changed."""
        self._context.store.forget_buckets()
        compressed = (bucket for bucket in self._context.buckets if not bucket.dense)
        self._compressed = {p.name: p for p in parameters_in(compressed)}
        self._buckets = self._context.buckets + self._context.orphans
        self._agreed = False
        if not self._context.engine.sharded:  # Or it has no weights, and rolls back by checkpoint.
            self._context.history.follow(self._context.trained)
        self.stepping.reset()
        self.divergence.reset()

    def close(self) -> None:
        self.stepping.abort_update()
        self.stepping.part()
        self.driver.detach()

    @property
    def reduced(self) -> bool:
        """Whether finite gradients are waiting for an optimizer."""
        return self.stepping.reduced

    @property
    def in_flight(self) -> bool:
        return bool(self._gradients.tensors)

    @property
    def rewrites_gradients(self) -> bool:
        """Whether the coming reduction does, as all do in the warm-up. Otherwise weights travel."""
        return isinstance(self._current, GradientDriver)

    @property
    def verdict_is_common(self) -> bool:
        """Whether `wait` gives all ranks the same one, even if they do not `tell`."""
        return isinstance(self._current, UpdateDriver)

    def scale_by(self, loss_scale: float) -> None:
        """Say that this step's gradients carry a loss scale, before the first is handed over."""
        self._gradients.scale = loss_scale

    def begin(self) -> None:
        """Settle the last step, and what the script has changed since. `submit` calls it."""
        if not self._begun:
            self.stepping.before_reduction()
            self._owner.before_reduction()
            self._heed_rollback()
            for observer in self._context.observers:
                observer.before_reduction()
            self._begun = True

    def absorb(self, name: str, gradient: torch.Tensor) -> bool:
        """Add a finite gradient to the residual for good, so that the caller can free it.

        Return False, having done nothing, if the gradient will not meet a residual in this step.
        """
        self.begin()
        if not (isinstance(self._current.method, ErrorFeedback) and name in self._compressed):
            return False
        scale = self._gradients.scale
        self._context.health.see_gradient(self._age, [gradient], scale)
        residual = self._context.store.tensor("residual", self._compressed[name])
        residual.add_(gradient, alpha=1 / scale)
        return True

    def submit(self, name: str, gradient: torch.Tensor, out: torch.Tensor | None = None) -> None:
        """Hand over a dense gradient. Its values are undefined until the step is finished.

        For a parameter with owners, this rank's range of the result goes to the flat `out`. Only
        the first of a step may wait for another rank.
        """
        if not self.in_flight:
            self.begin()
            if self.reduced:
                self.driver.method.check_second_reduction()
            if not self.driver.in_update and self.driver.method.update_sections():
                self._owner.replan()
            self._dense.begin(-1)
            self._current.begin(self._age)
        self._gradients.tensors[name] = gradient.detach() if gradient.requires_grad else gradient
        if out is not None:
            self._gradients.outputs[name] = out
        if self._agreed and not self._context.replica:
            self._start_full_buckets(self._gradients)

    def start_inside(self, flat: torch.Tensor, names: Collection[str]) -> None:
        """Say that these gradients fill a flat buffer, which a node can average during backward."""
        if self._context.replica:
            self._context.replica.start_mean(flat, names)

    def finish(self) -> None:
        """Wait for the other ranks. A gradient method overwrites each gradient with its reduction.

        If any rank had inf or NaN, all gradients become NaN on every rank, the state and the
        step count stay as they were. If any has received a damaged message, all raise.
        """
        alone = self._current.shares_weights and not self._context.orphans
        # An update that a closure has opened must be closed, whatever this verdict says.
        if self.driver.in_update or not (alone and readback.runs_ahead(self._context.device)):
            return self.conclude(self.wait())
        # The optimizer and the exchange can then be queued while backward is still running.
        outstanding = Outstanding(self._receive(tell=True).to(self._context.device))
        self._gradients.fill_with_nan_if(outstanding.halt)
        self.conclude(Verdict.FINE)
        return self.stepping.await_verdict(outstanding)

    def wait(self, tell: bool = True) -> Verdict:
        """The first half of `finish`. With owners, or with several synchronizers, the ranks must
        then agree on one verdict. So they need not `tell` each other of damage here.
        """
        return Verdict(*self._receive(tell).tolist())

    def _receive(self, tell: bool) -> torch.Tensor:
        context, gradients, tensors = self._context, self._gradients, self._gradients.tensors
        try:
            self.agree()
            self._compare_weights()
            if missing := [p.name for p in context.trained if p.name not in tensors]:
                raise RuntimeError(f"no gradient was submitted for {', '.join(missing)}")
            if context.replica:
                with context.health.timing("wait"):
                    gradients = Gradients(context.replica.mean(tensors), gradients.scale)
            self._start_full_buckets(gradients)
            first, *others = (driver.wait() for driver in self._drivers)
            verdict = self._spread(
                first.maximum(others[0].to(first.device)) if others else first, tell
            )
        except BaseException:
            self.abandon()
            raise
        if not context.engine.nodes:
            size = sum(gradient.nbytes for gradient in tensors.values())
            context.everyone.count_stock(ring_bytes(size, context.everyone.size))
        return verdict

    def conclude(self, verdict: Verdict) -> None:
        """The second half of `finish`: commit the step, or undo it."""
        gradients, driver, age = self._gradients, self._current, self._age
        finite = verdict is Verdict.FINE
        if finite and self.in_flight:
            for each in self._drivers:
                each.commit()
            if self._context.replica and (self.rewrites_gradients or self._context.orphans):
                with self._context.health.timing("wait"):
                    self._context.replica.join(gradients.tensors)
            if isinstance(driver, GradientDriver) and driver.method.roles:
                self.stepping.outliers.see(driver.method, driver.peak, age, gradients)
        self.abandon()
        verdict.raise_if_damaged()
        self._counts["steps"] += finite - self.stepping.is_unstepped
        if not finite:
            self._context.health.skipped += 1
            gradients.fill_with_nan()
        self.stepping.after_reduction(finite, compressed=age >= 0)

    def abandon(self) -> None:
        """Forget the gradients under way, and restore the state that they found."""
        self._dense.abandon()
        self.driver.abandon()
        self._context.health.forget_gradient()
        if self._context.replica:
            self._context.replica.abandon()
        self._gradients, self._begun = Gradients(), False

    def check_messages(self) -> None:
        """Between steps, raise on all ranks if any has received a damaged message. All call it."""
        self.stepping.raise_if_damaged()
        self.driver.check_messages()

    def before_update(self) -> None:
        """For an engine that steps its one optimizer in parts, where hooks would not do."""
        self.stepping.before_update(self._context.optimizers.members[0])

    def after_update(self) -> None:
        self.stepping.after_update(self._context.optimizers.members[0])

    def abort_update(self) -> None:
        self.stepping.abort_update()

    def roll_back(self) -> None:
        """The step has failed, and the weights and the state are about to be replaced."""
        self.abandon()
        self.stepping.part()
        self.driver.forget()

    @property
    def _age(self) -> int:
        """Steps taken since the warm-up."""
        taken = self._counts["steps"] - self.stepping.is_unstepped
        return taken - self.driver.method.spec.warmup_steps

    @property
    def _current(self) -> Driver[Any]:
        return self._dense if self._age < 0 else self.driver

    @property
    def _drivers(self) -> list[Driver[Any]]:
        both = self._context.orphans and self._age >= 0
        return [self.driver, self._dense] if both else [self._current]

    def _heed_rollback(self) -> None:
        if self.driver.in_update or not self.driver.method.roles:
            return
        if (flag := self._context.history.begin_step()) is not None and readback.may_be_set(flag):
            self.driver.roll_back(flag)

    def _start_full_buckets(self, gradients: Gradients) -> None:
        for index, bucket in gradients.full(self._buckets):
            driver = self._current if index < len(self._context.buckets) else self._dense
            driver.start(index, bucket, gradients)

    def _compare_weights(self) -> None:
        # Other drivers expect the ranks' parameters to differ, or give all the same gradient.
        shared = self._current.shares_weights and not self.driver.in_update
        exposed = shared and not self._context.engine.steps_in_parts
        if exposed and self.divergence.check(stepped=not self.stepping.is_unstepped):
            self._owner.on_divergence(self.divergence.times)

    def _spread(self, verdict: torch.Tensor, tell: bool) -> torch.Tensor:
        """A NaN reaches all who share a bucket. But only a message's receiver sees damage."""
        context = self._context
        checked = self.rewrites_gradients and not isinstance(self._current.method, Linear)
        # Like any vote, this one is not counted as traffic.
        transport = context.everyone.transport if checked and tell else context.inside
        if not transport:
            return verdict
        with context.health.timing("wait"):
            return worst(transport, "verdict", verdict, context.device)

    def agree(self) -> None:
        """After a change, make sure that all ranks have made it."""
        if self._agreed:
            return
        context = self._context
        facts = [f"spec {self.driver.method.spec}", f"step {self._counts['steps']}"]
        facts += [f"{len(context.optimizers.members)} optimizer(s)"]
        facts += [f"parameter '{p.name}' {p.shape} {p.weights.dtype}" for p in context.trained]
        compressed = [bucket for bucket in context.buckets if not bucket.dense]
        if agree(context.everyone, facts, context.store.is_misplaced(compressed), context.device):
            context.store.reshard(compressed, lambda x: context.meter.all_reduce("reshard", x)())
        self._agreed = True


def _driver_for(method: Method[Any, Any], context: Context) -> Driver[Method[Any, Any]]:
    return next(driver for kind, driver in _DRIVERS if isinstance(method, kind))(method, context)
