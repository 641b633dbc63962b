"""Driving a method that acts before the optimizer: overlap, the loss scale and the guard."""

from typing import Any, TypeVar

import torch

from slimgrad.drivers.driver import Context, Driver
from slimgrad.drivers.verdict import Verdict
from slimgrad.kernels.reports import Reports
from slimgrad.layout.buckets import Bucket
from slimgrad.layout.gradients import Gradients
from slimgrad.methods.dense import Dense
from slimgrad.methods.method import GradientMethod
from slimgrad.work.gradient import GradientWork
from slimgrad.work.pipeline import Pipeline
from slimgrad.work.work import Commit, Resources

M = TypeVar("M", bound=GradientMethod[Any, Any])


class GradientDriver(Driver[M]):
    def __init__(self, method: M, context: Context) -> None:
        super().__init__(method, context)
        self._dense = Dense(method.spec, method.optimizers)
        self.peak = 0.0  # The largest number that arrived compressed, in the last reduction.
        self._works: list[GradientWork] = []
        self._commits: list[Commit] = []
        self._pipeline: Pipeline[Commit] = Pipeline(context.health)
        self._resources: Resources | None = None

    def start(self, index: int, bucket: Bucket, gradients: Gradients) -> None:
        method: GradientMethod[Any, Any] = self._dense if bucket.dense else self.method
        scale = 1.0 if method.traits.linear else gradients.scale
        self._resources = self._resources or self._context.resources(Reports())
        work = GradientWork(str(index), bucket, gradients, scale, self._resources)
        self._works.append(work)
        if method.roles:
            self._context.health.see_gradient(self.age, work.gradient.parts)
        self._pipeline.start(method.reduce(work, work.state(method.state_type)))

    def wait(self) -> torch.Tensor:
        """This is where the host waits for a GPU, once all of a step's messages are queued."""
        self._commits = self._pipeline.finish()
        found = self._resources.reports.read() if self._resources else {}
        peaks = {work: found[work.name].peak for work in self._works if work.name in found}
        self.peak = max(
            (peak for work, peak in peaks.items() if not work.bucket.dense), default=0.0
        )
        if any(finding.damaged for finding in found.values()):
            return Verdict.DAMAGED.as_tensor()
        finite = all(peak < work.limit for work, peak in peaks.items())
        return (Verdict.FINE if finite else Verdict.NOT_FINITE).as_tensor()

    @torch.no_grad()
    def commit(self) -> None:
        health = self._context.health
        with health.timing("decode"):
            for work, commit in zip(self._works, self._commits, strict=True):
                work.commit(commit)
        if self.age >= 0:
            works = [work for work in self._works if not work.bucket.dense]
            sent, offered = sum(w.sent for w in works), sum(w.bucket.size for w in works)
            health.see_step(self.age, sent, offered, self._context.store.residuals())
        self.method.after_commit()

    def abandon(self) -> None:
        for work in self._works:
            work.undo()
        self._works, self._commits, self._pipeline = [], [], Pipeline(self._context.health)
        self._resources = None
