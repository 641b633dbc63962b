"""Driving a method that acts around the optimizer's step."""

import math
from collections.abc import Iterable
from typing import Any, TypeVar

import torch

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
        self._sums: list[torch.Tensor] = []
        self._local = False  # The gradients differ by rank, so a step on them must be exchanged.
        self._prepared: list[Bucket] = []  # Those whose exchange has yet to start.
        self._updating = False

    def begin(self, age: int) -> None:
        super().begin(age)
        self._local = False

    def start(self, index: int, bucket: Bucket, gradients: Gradients) -> None:
        with self._context.health.timing("encode"):
            names = (piece.parameter.name for piece in bucket.pieces if piece.start == 0)
            self._sums += [gradients.tensors[name].sum(dtype=torch.float32) for name in names]

    def wait(self) -> bool:
        if not self._sums:
            return True
        meter, device = self._context.meter, self._context.device
        own = torch.stack([total.to(device) for total in self._sums]).sum().view(1)
        with self._context.health.timing("wait"):
            sums = meter.all_gather("finite", own.view(torch.uint8), [own.nbytes] * meter.size)()
            return all(map(math.isfinite, sums.view(own.dtype).tolist()))

    def commit(self) -> None:
        self._local = bool(self._sums)

    def abandon(self) -> None:
        self._sums = []

    @torch.no_grad()
    def before_step(self) -> None:
        if self._local and not self._updating:
            self._updating = True
            self._prepare()

    @torch.no_grad()
    def after_step(self) -> None:
        """The optimizer has stepped, so there is no way back: a NaN spreads, as it would have."""
        if self._updating:
            try:
                self._exchange()
            except BaseException:
                self._revert()
                raise
            finally:
                self._updating = False
            self._context.copy_masters()

    def end_step(self) -> None:
        self._local = False

    @property
    def entries_held(self) -> int:
        return sum(bucket.size for bucket in self._context.buckets)

    @property
    def in_update(self) -> bool:
        return self._updating

    def detach(self) -> None:
        if self._updating:  # The optimizer has raised.
            self._revert()
            self._updating = False
        super().detach()

    def on_load(self) -> None:
        self._local, self._updating, self._prepared = False, False, []

    def _prepare(self) -> None:
        with self._context.health.timing("encode"):
            for bucket in self._context.buckets:
                self.method.prepare(*self._work(bucket))
                self._prepared.append(bucket)

    def _exchange(self) -> None:
        context, works = self._context, []
        pipeline: Pipeline[None] = Pipeline(context.health)
        calibrated = self.method.calibrate(context.meter, context.trained)
        for index in range(len(self._prepared)):
            work, state = self._work(self._prepared.pop(0), f"update.{index}")
            pipeline.start(self.method.exchange(work, state))
            works += [] if work.bucket.dense else [work]
        pipeline.finish()
        with context.health.timing("wait"):
            calibrated()
        context.health.see_gradient(self._age, (n for work in works for n in work.sent_numbers))
        sent, offered = sum(w.sent for w in works), sum(w.bucket.size for w in works)
        context.health.see_step(self._age, sent, offered, self._residuals())
        context.health.forget_gradient()

    def _revert(self) -> None:
        """Bring back the shared weights of a step that was cut short."""
        while self._prepared:
            self.method.revert(*self._work(self._prepared.pop()))

    def _residuals(self) -> Iterable[torch.Tensor]:
        return self._context.store.residuals()

    def _work(self, bucket: Bucket, name: str = "") -> tuple[UpdateWork, Any]:
        work = UpdateWork(name, bucket, self._context.resources)
        return work, work.state(self.method.state_type)
