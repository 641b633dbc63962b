"""The error-feedback hard threshold."""

import math
from collections.abc import Collection
from dataclasses import dataclass

import torch

from slimgrad import kernels
from slimgrad.codecs.codec import Packet
from slimgrad.codecs.message import all_finite
from slimgrad.codecs.sparse import SparseCodec, share_of
from slimgrad.config.settings import Positive, Share, Spec, setting
from slimgrad.errors import ConfigError
from slimgrad.kernels.operands import Operand, Sparse, mean, shape_of
from slimgrad.layout.state import (
    OneWay,
)
from slimgrad.methods.method import (
    GradientMethod,
    Traits,
)
from slimgrad.methods.scalars import Scalars
from slimgrad.work.gradient import GradientWork
from slimgrad.work.pipeline import Collectives
from slimgrad.work.ragged import share_ragged
from slimgrad.work.work import Commit

_GAIN = 0.02  # Of log(threshold), for one step's budget overspent.
_PAYBACK = 200  # Steps over which an earlier excess is made up.
_BURST = 8  # Budgets in one step. Beyond that the scale has changed, so calibrate afresh.
_LEAST = 1e-37


@dataclass(frozen=True, kw_only=True)
class ThresholdSpec(Spec):
    method = "threshold"
    threshold: float = setting(None, Positive())
    density: float = setting(None, Share())

    def __post_init__(self) -> None:
        if self.threshold and self.density:
            raise ConfigError(
                "threshold: give either 'threshold' or the 'density' to calibrate it to, not both"
            )
        if not self.threshold:
            self._default("density", 0.01)


class _StepCodec(SparseCodec):
    """Encodes one step's buckets, and notes what it picked. With no threshold it takes top-k."""

    def __init__(self, spec: ThresholdSpec, threshold: float | None) -> None:
        super().__init__(spec.values)
        self._density, self.threshold = spec.density, threshold
        self.picked: list[torch.Tensor] = []
        self.budget = 0

    def encode(self, source: Operand) -> Packet:
        shape = shape_of(source)
        k = share_of(shape.size, self._density or 0)
        if self.threshold:
            picked = kernels.at_least(source, self.threshold)
        else:
            picked = kernels.top_k(source, k)
        if not all_finite(picked.values):  # One entry tells the others as well as all would.
            picked = Sparse(picked.indices[:1], picked.values[:1] * torch.nan)
        self.picked.append(picked.values)
        self.budget += k
        return self.pack(picked, shape)


@dataclass
class ThresholdScalars(Scalars):
    threshold: float | None = None
    debt: float | None = None  # What was sent beyond the density, in steps' worth.
    density: float | None = None  # To which the threshold was calibrated.


class Threshold(GradientMethod[ThresholdSpec, OneWay]):
    """Sahu et al., "Rethinking gradient sparsification as total error minimization" (2021)::

        a = g + e;   p = a where |a| >= threshold;   e = a - p;   gradient = mean(p)

    Given a density, each rank starts from the k-th magnitude of a top-k step. It then moves its
    threshold slowly, so that single steps vary freely and the run's average meets the density.
    """

    spec_type = ThresholdSpec
    traits = Traits(over_nodes=True, absorbs=True)
    scalars_type = ThresholdScalars
    scalars: ThresholdScalars
    state_type = OneWay

    def begin_step(self, step: int) -> None:
        if self.scalars.density not in (None, self.spec.density):
            self.scalars = ThresholdScalars()  # They were saved by a run with another density.
        self._codec = _StepCodec(self.spec, self.spec.threshold or self.scalars.threshold)

    def reduce(self, work: GradientWork, state: OneWay) -> Collectives[Commit]:
        message, sent = self._codec.encode(work.accumulate(state.residual))
        assert isinstance(sent, Sparse)
        work.amend(state.residual, sent)
        work.sent = len(sent.indices)
        received = yield from share_ragged(work, self._codec, message)
        return lambda gradient: kernels.assign(gradient, mean(received))

    def shrink(self) -> Collection[str]:
        self.scalars.threshold = None  # It was calibrated to the outlier.
        return super().shrink()

    def after_commit(self) -> None:
        codec = self._codec
        picked, codec.picked = codec.picked, []
        if not self.spec.density or not codec.budget:
            return
        spent = sum(map(len, picked)) / codec.budget
        debt = min(max((self.scalars.debt or 0) + spent - 1, -_PAYBACK / 2), _PAYBACK / 2)
        if codec.threshold is None or spent > _BURST:
            magnitudes = torch.cat([values.cpu() for values in picked]).abs()
            threshold = magnitudes.kthvalue(len(magnitudes) - codec.budget + 1).values.item()
        else:
            threshold = codec.threshold * math.exp(_GAIN * (spent - 1 + debt / _PAYBACK))
        if threshold > 0:  # While most gradients are zero there is nothing to calibrate to.
            self.scalars.threshold, self.scalars.debt = max(threshold, _LEAST), debt
            self.scalars.density = self.spec.density
