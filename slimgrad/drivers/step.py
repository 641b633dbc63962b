"""One step after another, under any method: what adapters hand their gradients to."""

from collections.abc import Callable, Collection
from typing import Any

import torch

from slimgrad.comm.agreement import agree
from slimgrad.comm.streams import StreamOrder
from slimgrad.diagnostics.meter import ring_bytes
from slimgrad.drivers.averaging import AveragingDriver
from slimgrad.drivers.driver import Context, Driver
from slimgrad.drivers.gradient import GradientDriver
from slimgrad.drivers.lead import LeadDriver
from slimgrad.drivers.update import UpdateDriver
from slimgrad.layout.gradients import Gradients
from slimgrad.methods.dense import Dense
from slimgrad.methods.leading import Leading
from slimgrad.methods.method import Averaging, ErrorFeedback, GradientMethod, Method, UpdateMethod
from slimgrad.optimizer.momentum import MomentumCap

# The first that fits a method drives it.
_DRIVERS: list[tuple[type, type[Driver[Any]]]] = [
    (Leading, LeadDriver),
    (UpdateMethod, UpdateDriver),
    (Averaging, AveragingDriver),
    (GradientMethod, GradientDriver),
]


class Step:
    """In each step an adapter calls `submit` for every parameter, in any order, then `finish`.

    The policy that all methods share is here: the warm-up, agreement between the ranks, what
    follows an inf or NaN, and the cap on momentum.
    """

    def __init__(
        self, method: Method[Any, Any], context: Context, replan: Callable[[], None]
    ) -> None:
        self._context, self._counts, self._replan = context, context.meter.counts, replan
        self._gradients, self._streams = Gradients(), StreamOrder()
        self.cap = MomentumCap(method.optimizer, warns=context.everyone.rank == 0)
        self.reduced = False  # Finite gradients are waiting for the optimizer.
        self._warm_up = GradientDriver(Dense(method.spec, method.optimizer), context)
        self._drive(method)
        self.reset()

    def use(self, method: Method[Any, Any], attach: bool) -> None:
        self.driver.detach()
        self._drive(method)
        if attach:
            self.driver.attach()

    def reset(self) -> None:
        """The buckets, the state or the ranks have changed."""
        self._context.store.forget_buckets()
        pieces = (p for bucket in self._context.buckets if not bucket.dense for p in bucket.pieces)
        self._compressed = {piece.parameter.name: piece.parameter for piece in pieces}
        self._agreed = False

    def close(self) -> None:
        self.abort_update()
        self.driver.detach()

    @property
    def in_flight(self) -> bool:
        return bool(self._gradients.tensors)

    @property
    def rewrites_gradients(self) -> bool:
        """Whether the coming reduction does, as all do in the warm-up. Otherwise weights travel."""
        return isinstance(self._current, GradientDriver)

    def scale_by(self, loss_scale: float) -> None:
        """Say that this step's gradients carry a loss scale, before the first is handed over."""
        self._gradients.scale = loss_scale

    def absorb(self, name: str, gradient: torch.Tensor) -> bool:
        """Add a finite gradient to the residual for good, so that the caller can free it.

        Return False, having done nothing, if the gradient will not meet a residual in this step.
        """
        if not (isinstance(self._current.method, ErrorFeedback) and name in self._compressed):
            return False
        scale = self._gradients.scale
        self._context.health.see_gradient(self._age, [gradient], scale)
        residual = self._context.store.tensor("residual", self._compressed[name])
        residual.add_(gradient, alpha=1 / scale)
        return True

    def submit(self, name: str, gradient: torch.Tensor, out: torch.Tensor | None = None) -> None:
        """Hand over a dense gradient. Its values are undefined until the step is finished.

        For a parameter with owners, this rank's range of the result goes to the flat `out`. It
        never waits for another rank.
        """
        if not self.in_flight:
            if self.reduced:
                self.driver.method.check_second_reduction()
            if not self.driver.in_update and self.driver.method.update_sections():
                self._replan()
            self._current.begin(self._age)
        self._gradients.tensors[name] = gradient.detach() if gradient.requires_grad else gradient
        self._streams.follow(gradient.device)
        if out is not None:
            self._gradients.outputs[name] = out
        if self._agreed and not self._context.replica:
            self._start_full_buckets(self._gradients)

    def start_inside(self, flat: torch.Tensor, names: Collection[str]) -> None:
        """Say that these gradients fill a flat buffer, which a node can average during backward."""
        if self._context.replica:
            self._context.replica.start_mean(flat, names)

    def finish(self) -> bool:
        """Wait for the other ranks. A gradient method overwrites each gradient with its reduction.

        If any rank had inf or NaN, all gradients become NaN on every rank, the state and the
        step count stay as they were, and the result is False.
        """
        finite = self.wait()
        self.conclude(finite)
        return finite

    def wait(self) -> bool:
        """The first half of `finish`: say whether all that this rank received was finite.

        With owners, or with several synchronizers, the ranks must then agree on one answer.
        """
        context, gradients, tensors = self._context, self._gradients, self._gradients.tensors
        try:
            self._streams.catch_up()
            if not self._agreed:
                self._agree()
            if missing := [p.name for p in context.trained if p.name not in tensors]:
                raise RuntimeError(f"no gradient was submitted for {', '.join(missing)}")
            if context.replica:
                with context.health.timing("wait"):
                    gradients = Gradients(context.replica.mean(tensors), gradients.scale)
            self._start_full_buckets(gradients)
            finite = self._throughout_the_node(self._current.wait())
        except BaseException:
            self.abandon()
            raise
        if not context.engine.nodes:
            size = sum(gradient.nbytes for gradient in tensors.values())
            context.everyone.count_stock(ring_bytes(size, context.everyone.size))
        return finite

    def conclude(self, finite: bool) -> None:
        """The second half of `finish`: commit the step, or undo it."""
        gradients, self.reduced = self._gradients, finite
        if finite and self.in_flight:
            self._current.commit()
            if self._context.replica and self.rewrites_gradients:
                with self._context.health.timing("wait"):
                    self._context.replica.join(gradients.tensors)
        self.abandon()
        if finite:
            self._counts["steps"] += 1
        else:
            self._context.health.skipped += 1
            gradients.fill_with_nan()

    def abandon(self) -> None:
        """Forget the gradients under way, and restore the state that they found."""
        self._current.abandon()
        self._context.health.forget_gradient()
        if self._context.replica:
            self._context.replica.abandon()
        self._gradients = Gradients()

    def before_update(self) -> None:
        """The optimizer is about to change the weights."""
        self.driver.before_update()
        if self._age > 0:
            self.cap.lower()

    def after_update(self) -> None:
        self.reduced = False
        self.cap.put_back()
        self.driver.after_update()
        self._context.engine.after_update()

    def abort_update(self) -> None:
        """The optimizer's step has raised."""
        self.cap.put_back()
        self.driver.abort_update()

    def end(self) -> None:
        """The reduced gradients are used up, or were dropped without an update."""
        self.reduced = False
        self.driver.end_step()

    def roll_back(self) -> None:
        """The step has failed, and the weights and the state are about to be replaced."""
        self.abandon()
        self.reduced = False
        self.driver.forget()

    @property
    def _age(self) -> int:
        """Steps reduced since the warm-up."""
        return self._counts["steps"] - self.driver.method.spec.warmup_steps

    @property
    def _current(self) -> Driver[Any]:
        return self._warm_up if self._age < 0 else self.driver

    def _drive(self, method: Method[Any, Any]) -> None:
        driver_type = next(driver for kind, driver in _DRIVERS if isinstance(method, kind))
        self.driver: Driver[Method[Any, Any]] = driver_type(method, self._context)
        self.cap.follow(method.spec)

    def _start_full_buckets(self, gradients: Gradients) -> None:
        for index, bucket in gradients.full(self._context.buckets):
            self._current.start(index, bucket, gradients)

    def _throughout_the_node(self, finite: bool) -> bool:
        """A rank has heard only of its own shards."""
        if not (inside := self._context.inside):
            return finite
        own = torch.tensor([finite], dtype=torch.uint8, device=self._context.device)
        with self._context.health.timing("wait"):
            return bool(inside.all_gather("finite", own, [1] * inside.size)().all())

    def _agree(self) -> None:
        context = self._context
        facts = [f"spec {self.driver.method.spec}", f"step {self._counts['steps']}"]
        facts += [f"parameter '{p.name}' {p.shape} {p.weights.dtype}" for p in context.trained]
        compressed = [bucket for bucket in context.buckets if not bucket.dense]
        if agree(context.everyone, facts, context.store.is_misplaced(compressed), context.device):
            context.store.reshard(compressed, lambda x: context.meter.all_reduce("reshard", x)())
        self._agreed = True
