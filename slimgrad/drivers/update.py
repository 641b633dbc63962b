"""Driving a method that acts around the optimizer's step."""

from collections.abc import Collection, Iterable
from typing import Any, TypeVar

import torch

from slimgrad import kernels
from slimgrad.drivers.driver import Context, Driver
from slimgrad.layout.buckets import Bucket
from slimgrad.layout.gradients import Gradients
from slimgrad.methods.method import UpdateMethod
from slimgrad.work.pipeline import Pipeline
from slimgrad.work.update import UpdateWork

M = TypeVar("M", bound=UpdateMethod[Any, Any])


class UpdateDriver(Driver[M]):
    """Gradients stay where they are. Ranks only tell each other whether theirs are finite."""

    def __init__(self, method: M, context: Context) -> None:
        super().__init__(method, context)
        self._checks: list[torch.Tensor] = []  # Bounds of the gradients, or NaN.
        self._gradients: dict[str, torch.Tensor] = {}
        self._checked: set[str] = set()
        self._updating = False
        self._prepared: set[Bucket] = set()  # Those whose exchange has yet to start.
        self._updates = 0  # Since the state was loaded. There may be several reductions to one.

    def start(self, index: int, bucket: Bucket, gradients: Gradients) -> None:
        with self._context.health.timing("encode"):
            self._gradients = gradients.tensors
            self._checked.update(piece.parameter.name for piece in bucket.pieces)
            if view := bucket.view(gradients.tensors):
                self._checks.append(kernels.peak(view))
            else:
                self._check(piece.parameter.name for piece in bucket.pieces if piece.start == 0)

    def wait(self) -> bool:
        self._check(self._gradients.keys() - self._checked)
        if not self._checks:
            return True
        meter, device = self._context.meter, self._context.device
        own = torch.stack([check.to(device) for check in self._checks]).abs().max().view(1)
        with self._context.health.timing("wait"):
            told = meter.all_gather("finite", own.view(torch.uint8), [own.nbytes] * meter.size)()
            largest = self._context.engine.largest_gradient
            return all(peak < largest for peak in told.view(own.dtype).tolist())

    def commit(self) -> None:
        pass

    def abandon(self) -> None:
        self._checks, self._gradients, self._checked = [], {}, set()

    @torch.no_grad()
    def before_update(self, buckets: Collection[Bucket]) -> None:
        self._updating = True
        with self._context.health.timing("encode"):
            for bucket in buckets:
                if bucket not in self._prepared:
                    self.method.prepare(*self._work(bucket))
                    self._prepared.add(bucket)

    @torch.no_grad()
    def after_update(self) -> None:
        """The optimizer has stepped, so there is no way back: a NaN spreads, as it would have."""
        if self._updating:
            self._exchange()
            if replica := self._context.replica:
                with self._context.health.timing("wait"):
                    replica.join({p.name: p.weights.data for p in self._context.trained})
            self._updating, self._updates = False, self._updates + 1
            self._context.copy_masters()

    @torch.no_grad()
    def abort_update(self) -> None:
        if self._updating:
            self._revert()
            self._updating = False
            self._context.copy_masters()

    @property
    def entries_held(self) -> int:
        return sum(bucket.size for bucket in self._context.buckets)

    @property
    def in_update(self) -> bool:
        return self._updating

    def on_load(self) -> None:
        self._updating, self._prepared, self._updates = False, set(), 0

    def _check(self, names: Iterable[str]) -> None:
        for gradient in (self._gradients[name] for name in names):
            bounds = gradient.aminmax() if gradient.numel() else [gradient.sum()]
            self._checks += [bound.float() for bound in bounds]

    def _exchange(self) -> None:
        context, works = self._context, []
        pipeline: Pipeline[None] = Pipeline(context.health)
        calibrated = self.method.calibrate(context.meter, context.trained)
        for index, bucket in enumerate([b for b in context.buckets if b in self._prepared]):
            self._prepared.remove(bucket)
            work, state = self._work(bucket, f"update.{index}")
            pipeline.start(self.method.exchange(work, state))
            works += [] if work.bucket.dense else [work]
        pipeline.finish()
        with context.health.timing("wait"):
            calibrated()
        context.health.see_gradient(self._updates, (n for work in works for n in work.numbers()))
        sent, offered = sum(w.sent for w in works), sum(w.bucket.size for w in works)
        context.health.see_step(self._updates, sent, offered, self._residuals())
        context.health.forget_gradient()

    def _revert(self) -> None:
        """Bring back the shared weights. What the optimizer has done so far stays unsent."""
        while self._prepared:
            self.method.revert(*self._work(self._prepared.pop()))

    def _residuals(self) -> Iterable[torch.Tensor]:
        return self._context.store.residuals()

    def _work(self, bucket: Bucket, name: str = "") -> tuple[UpdateWork, Any]:
        work = UpdateWork(name, bucket, self._context.resources)
        return work, work.state(self.method.state_type)
