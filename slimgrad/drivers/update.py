"""Driving a method that acts around the optimizer's step."""

import atexit
from collections.abc import Collection, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from copy import copy
from functools import partial
from typing import Any, NamedTuple, TypeVar

import torch

from slimgrad.comm.transport import Pending
from slimgrad.drivers.batching import Batching
from slimgrad.drivers.driver import Context, Driver
from slimgrad.drivers.verdict import Verdict, raise_if_any_damaged
from slimgrad.kernels import halting
from slimgrad.kernels.reports import Reports
from slimgrad.layout.buckets import Bucket
from slimgrad.layout.gradients import Gradients, LocalGradients
from slimgrad.layout.state import roles_of
from slimgrad.logs import log
from slimgrad.methods.method import UpdateMethod
from slimgrad.optimizer.stepper import Stepper
from slimgrad.work.pipeline import Pipeline
from slimgrad.work.relay import Relay
from slimgrad.work.update import UpdateWork

M = TypeVar("M", bound=UpdateMethod[Any, Any])


class _Sent(NamedTuple):
    """An exchange whose first messages are under way."""

    pipeline: Pipeline[None]
    works: list[UpdateWork]
    calibrating: Pending[Pending[None]]


class UpdateDriver(Driver[M]):
    """Gradients stay where they are, and the verdict is that of their summary."""

    shares_weights = True

    def __init__(self, method: M, context: Context) -> None:
        super().__init__(method, context)
        self._sent: _Sent | None = None
        self._reports = Reports()  # Of the exchanges. Others hear of damage in the next reduction.
        self._updating = False
        self._prepared: set[Bucket] = set()  # Those whose exchange has yet to start.
        self._planned: Batching | None = None
        self._updates = 0  # Since the state was loaded. There may be several reductions to one.
        self._frozen: set[str] = set()  # As their optimizer's last step found them.
        self._held = ExitStack()  # It gives them back what they have not sent.

    def attach(self) -> None:
        # Not in a finalizer: that may run anywhere, as while torch traces or captures a graph.
        tell = atexit.register(partial(_tell_of_damage, self._reports))
        self._installed.callback(tell)
        self._installed.callback(atexit.unregister, tell)

    def start(self, index: int, bucket: Bucket, gradients: Gradients) -> None:
        pass

    @torch.no_grad()
    def see_gradients(self, local: LocalGradients) -> None:
        with self._context.health.timing("encode"):
            self.method.see_gradients(self._context.buckets, self._context.meter.size, local)

    def take_damage(self) -> torch.Tensor:
        damaged = self._reports.damaged(self._context.device)
        self._reports.clear()
        return damaged

    def check_messages(self) -> None:
        raise_if_any_damaged(self._context.everyone.transport, "damage", self.take_damage())

    def commit(self) -> None:
        pass

    def abandon(self) -> None:
        pass

    def see_optimizer(self, stepper: Stepper) -> None:
        self._frozen = self._frozen - stepper.groups.keys() | self.method.frozen(stepper)
        self.method.see_optimizer(stepper)

    @torch.no_grad()
    def before_update(self, buckets: Collection[Bucket]) -> None:
        if self.shares_weights and not self._updating:
            self._held.enter_context(self._holding(served=False))
        self._updating = True
        with self._context.health.timing("encode"), self._halting():
            self.method.before_prepare(self._context.buckets, self._context.meter.size)
            fresh = [b for b in self._batching.of(buckets) if b not in self._prepared]
            for bucket in fresh:
                self._prepare(bucket)
                self._prepared.add(bucket)
            self.method.watch_step(set(fresh), self._context.buckets)

    @torch.no_grad()
    def after_update(self) -> None:
        """The optimizer has stepped, so there is no way back: a NaN spreads, as it would have."""
        if self._updating:
            self._exchange()
            self._held.close()
            if (replica := self._context.replica) and (unshared := self._batching.unshared):
                with self._context.health.timing("wait"):
                    replica.join({p.name: p.weights.data for p in unshared})
            self._updating, self._updates = False, self._updates + 1
            self._context.after_writing()

    @torch.no_grad()
    def abort_update(self) -> None:
        if self._updating:
            self._sent = None
            self._revert()
            self._held.close()
            self.method.end_update(kept=False)
            self._updating = False
            self._context.after_writing()

    @property
    def entries_held(self) -> int:
        return sum(bucket.size for bucket in self._context.buckets)

    @property
    def in_update(self) -> bool:
        return self._updating

    def on_load(self) -> None:
        self._updating, self._prepared, self._updates = False, set(), 0
        self._held = ExitStack()

    @property
    def _batching(self) -> Batching:
        if not (self._planned and self._planned.buckets is self._context.buckets):
            self._planned = Batching(self.method, self._context)
        return self._planned

    @contextmanager
    def _holding(self, served: bool) -> Iterator[None]:
        """Hide what frozen parameters have left unsent, so that it waits until they train again."""
        store = self._context.store
        tensors = [tensor for name in self._frozen for tensor in store.tensors(name, served)]
        held = [tensor.clone() for tensor in tensors]
        if tensors:
            torch._foreach_zero_(tensors)
        try:
            yield
        finally:
            if tensors:
                torch._foreach_add_(tensors, held)

    def _halting(self) -> AbstractContextManager[None]:
        outstanding = self._context.outstanding
        return halting.unless(outstanding.halt if outstanding else None)

    def _prepare(self, bucket: Bucket) -> None:
        self.method.prepare(*self._work(bucket))

    @torch.no_grad()
    def start_exchange(self) -> None:
        context, works = self._context, []
        pipeline: Pipeline[None] = Pipeline(context.health)
        context.store.serve_only(roles_of(self.method.state_for(context.meter.size)))
        with context.health.timing("encode"):
            calibrating = self.method.calibrate(context.meter, context.trained)
        with self._halting():
            for index, batch in enumerate(self._batching.among(self._prepared)):
                self._prepared.remove(batch.bucket)
                work, state = self._work(batch.bucket, f"update.{index}", batch.relay)
                work.is_watched = context.health.is_due(self._updates)
                pipeline.start(self.method.exchange(work, state))
                works += [] if work.bucket.dense else [work]
        self._sent = _Sent(pipeline, works, calibrating)

    def _exchange(self) -> None:
        if not self._sent:
            self.start_exchange()
        assert self._sent
        context, (pipeline, works, calibrating), self._sent = self._context, self._sent, None
        with self._halting(), self._holding(served=True):
            pipeline.finish()
        with context.health.timing("wait"):
            calibrate = calibrating()
        # The host reads what was queued last first, so that it waits for the device only once.
        context.health.see_gradient(self._updates, (work.norm_sent() for work in works))
        sent, offered = sum(w.sent for w in works), sum(w.bucket.size for w in works)
        context.health.see_step(self._updates, sent, offered, self._residuals(works))
        context.health.forget_gradient()
        scalars = copy(self.method.scalars)
        calibrate()
        halted = bool(context.outstanding and context.outstanding.verdict is Verdict.NOT_FINITE)
        if halted:
            self.method.scalars = scalars
        self.method.end_update(kept=not halted)

    def _revert(self) -> None:
        """Bring back the shared weights. What the optimizer has done so far stays unsent."""
        with self._halting():
            while self._prepared:
                self.method.revert(*self._work(self._prepared.pop()))

    def _residuals(self, works: list[UpdateWork]) -> Iterable[torch.Tensor]:
        return [work.norms[1] for work in works if work.norms] or self._context.store.residuals()

    def _work(
        self, bucket: Bucket, name: str = "", relay: Relay | None = None
    ) -> tuple[UpdateWork, Any]:
        work = UpdateWork(name, bucket, self._context.resources(self._reports), relay)
        return work, work.state(self.method.state_for(self._context.meter.size))


def _tell_of_damage(reports: Reports) -> None:
    """After the last step, there is no reduction in which to raise."""
    if any(finding.damaged for finding in reports.read().values()):
        log.error(
            "this rank left out a damaged message in the last step, so its weights "
            "may differ from the others'."
        )
