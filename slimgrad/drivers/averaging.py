"""Driving a gradient method whose replicas drift apart, such as LIEC."""

from collections.abc import Collection
from typing import Any

import torch

from slimgrad import termination
from slimgrad.diagnostics.meter import Meter
from slimgrad.drivers.driver import Context
from slimgrad.drivers.gradient import GradientDriver
from slimgrad.drivers.mean_service import Mean, MeanService, Progress, mean_weights
from slimgrad.drivers.watcher import ScriptWatcher
from slimgrad.layout.buckets import Bucket
from slimgrad.logs import log
from slimgrad.methods.method import Averaging


class AveragingDriver(GradientDriver[Averaging[Any, Any]]):
    def __init__(self, method: Averaging[Any, Any], context: Context) -> None:
        super().__init__(method, context)
        self._watcher = ScriptWatcher(self, context, "costs dense traffic")
        self._background: Meter | None = None
        self._service: MeanService | None = None
        self._buckets: list[Bucket] = []  # Those of the last reduction, on which all ranks agree.
        self._differ = self._due = False
        self._reduced: int | None = None  # The step whose gradients the optimizer has yet to use.
        self._progress = Progress.now(0, [])

    def attach(self) -> None:
        if background := self._context.engine.background:
            self._background = self._context.everyone.over(
                self._installed.enter_context(background())
            )
            self._watcher.install(self._installed)

    def detach(self) -> None:
        self._stop_service()
        self._background = None  # A process group keeps its threads and sockets while it is held.
        super().detach()

    def commit(self) -> None:
        super().commit()
        replica = self._context.replica  # The mean is of whole weights, over all ranks.
        self._buckets = replica.buckets if replica else self._context.buckets
        self._reduced = self.age + 1
        self._due |= self.method.wants_average()

    def before_update(self, buckets: Collection[Bucket]) -> None:
        """Take up a mean that another rank asked for, now that backward has used the weights."""
        if self._service and self._service.contributing:
            self._collect()

    def roll_back(self, flag: torch.Tensor) -> None:
        """A mean that another rank asked for is of the weights from before."""
        super().roll_back(flag)
        if self._service and self._service.contributing and flag:
            self._service.collect()
            self._service = None

    def after_update(self) -> None:
        if self._due:
            self._adopt(mean_weights(self._buckets, self._context.everyone, "average"))
        self._move_on(differ=not self._due)
        self._due = False

    def defer_update(self) -> None:
        self._move_on(differ=True)

    def end_step(self) -> None:
        if self._reduced is not None:  # The optimizer did not step.
            self.before_update(())
            self.defer_update()

    @property
    def is_stale(self) -> bool:
        return self._differ and self._reduced is None

    @termination.held_off()
    def average(self, keep_edits: bool = False) -> None:
        """With a background transport, no other rank need call it. Edits go into the mean."""
        if not self._differ:
            return
        if self._background:
            self._collect()
        else:
            self._adopt(mean_weights(self._buckets, self._context.everyone, "average"))
        self._watcher.see_average()

    def leave(self) -> None:
        """Leave the other ranks with the mean, and end the thread."""
        try:
            if self.is_stale and self._service:
                self.average()
        except RuntimeError as error:
            log.warning(f"this rank keeps its own replica ({error})")
        self._stop_service()

    def forget(self) -> None:
        self._differ = self._due = False
        self._progress, self._reduced = Progress.now(0, []), None
        self._stop_service()

    def _move_on(self, differ: bool) -> None:
        self._differ = differ
        step = self._progress.step if self._reduced is None else self._reduced
        self._progress = Progress.now(step, self._buckets)
        if self._reduced is not None:
            self._reduced = None
            self._watcher.see_step()
        if differ and self._background and not self._service:
            self._service = MeanService(self._background, lambda: self._progress)

    def _collect(self) -> None:
        service, self._service = self._service, None
        if service is None:
            raise RuntimeError("the replicas could not be averaged: the ranks have parted")
        self._adopt(service.collect())

    def _stop_service(self) -> None:
        if self._service:
            self._service.stop()
            self._service = None

    def _adopt(self, means: list[Mean]) -> None:
        for mean in means:
            mean.adopt()
        self._differ = False
        self._context.after_writing()
