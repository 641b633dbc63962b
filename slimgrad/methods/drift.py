"""Drift: top-k with error feedback on the optimizer's steps, not on the gradients."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from slimgrad import kernels
from slimgrad.codecs.message import Packet
from slimgrad.codecs.sharded import ShardedTopKCodec
from slimgrad.codecs.sparse import TopKCodec
from slimgrad.comm.transport import Pending, Transport
from slimgrad.config.settings import VALUES, Between, Cap, Flag, OrZero, Share, Spec, setting
from slimgrad.kernels.operands import Operand, mean
from slimgrad.layout.buckets import Parameter, shard_cuts
from slimgrad.layout.state import OneWay, TwoWay
from slimgrad.methods.leading import Leading
from slimgrad.methods.method import Method, UpdateMethod
from slimgrad.optimizer.state import second_moments
from slimgrad.work.patterns import dense_mean, serve_at_once, share
from slimgrad.work.pipeline import Collectives
from slimgrad.work.update import UpdateWork

_NO_LEAD = {"density": 0.04, "decay": 0.95, "momentum": 0.0, "two_way": True}
_WITH_LEAD = {"density": 0.017, "decay": 1.0, "momentum": 0.5, "two_way": False}
_GAIN_PERIOD = 10  # Steps.
_LEAST_GAIN = 1e-3  # The residual is divided by it.


@dataclass(frozen=True, kw_only=True)
class DriftSpec(Spec):
    method = "drift"
    density: float = setting(None, Share())
    lead: float = setting(0.15, OrZero(Between(0.05, 1)))
    decay: float = setting(None, Between(0, 1))
    two_way: bool = setting(None, Flag())
    values: str = setting("sign", VALUES)
    momentum: float | str = setting(None, Cap())

    def __post_init__(self) -> None:
        for key, value in (_WITH_LEAD if self.lead else _NO_LEAD).items():
            self._default(key, value)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Scripts pickle their parsed flags, and those of release 0.1 lack `two_way`."""
        vars(self).update({"two_way": False} | state)


class _Drift(UpdateMethod[DriftSpec, OneWay]):
    """The two ways in which a message p_i becomes the shared update p::

    one-way:  p = mean(p_i)
    two-way:  v = mean(p_i) + s;   p = C(v);   s = v - p,   on the server of each shard
    """

    spec_type = DriftSpec

    def __init__(self, spec: DriftSpec, optimizer: torch.optim.Optimizer) -> None:
        super().__init__(spec, optimizer)
        self.state_type = TwoWay if spec.two_way else OneWay
        self._whole = TopKCodec(spec.density, spec.values)
        self._by_shard = ShardedTopKCodec(spec.density, spec.values)

    def _encode(self, work: UpdateWork, source: Operand) -> Packet:
        if self.spec.two_way:
            return self._by_shard.encode(source, shard_cuts(work.bucket.size, work.transport.size))
        return self._whole.encode(source)

    def _combine(self, work: UpdateWork, state: OneWay, sent: Packet) -> Collectives[Operand]:
        if isinstance(state, TwoWay):
            return (yield from serve_at_once(work, self._by_shard, sent, state.server_residual))
        return mean((yield from share(work, self._whole, sent)))


class Drift(_Drift):
    """With the shared weights w, and the step u that this rank's optimizer takes::

        a = decay*e + gain*u;   p_i = C(a);   e = a - p_i;   w = w - p

    The optimizer starts from ``w - decay*e/gain`` while e's memory holds w, so one copy is enough.

    Adam divides a gradient by its own rank's history, so ranks with unlike data would vote instead
    of averaging. A tensor's gain undoes that: ``sqrt(second moment / its mean over the ranks)``.
    """

    @classmethod
    def variant(cls, spec: DriftSpec) -> type[Method[Any, Any]]:
        return LeadingDrift if spec.lead else Drift

    def begin_step(self, step: int) -> None:
        self._step = step

    def prepare(self, work: UpdateWork, state: OneWay) -> None:
        work.displace(state.residual, self.spec.decay / self._gains(work))

    def exchange(self, work: UpdateWork, state: OneWay) -> Collectives[None]:
        e = state.residual
        a = work.take_back(e, self._gains(work))
        if work.bucket.dense:
            kernels.assign(e, a)
            p = yield from dense_mean(work, e.joined())
            kernels.assign(e, mean([]))
        else:
            sent = self._encode(work, a)
            kernels.assign(e, e - sent.decoded)
            p = yield from self._combine(work, state, sent)
        work.subtract(p, e)

    def revert(self, work: UpdateWork, state: OneWay) -> None:
        kernels.assign(state.residual, work.take_back(state.residual, self._gains(work)))

    def calibrate(self, transport: Transport, trained: Sequence[Parameter]) -> Pending[None]:
        if self._step % _GAIN_PERIOD:
            return lambda: None
        zero = trained[0].weights.new_zeros((), dtype=torch.float32)
        moments = second_moments(self.optimizer, trained)
        sums = (zero if v is None else v.sum(dtype=zero.dtype) for v in moments)
        own = torch.stack([each.to(zero.device) for each in sums])
        total = transport.all_reduce("gain", own.clone())

        def update() -> None:
            gains = (own / total() * transport.size).sqrt()
            # With no second moment, or one that is not finite, there is nothing to correct.
            gains = gains.clamp(min=_LEAST_GAIN).where(gains > 0, 1.0)
            pairs = zip(trained, gains.tolist(), strict=True)
            self.scalars = {f"gain.{p.name}": gain for p, gain in pairs if gain != 1}

        return update

    def pool_scalars(self, first: dict[str, float]) -> dict[str, float]:
        return {}

    def _gains(self, work: UpdateWork) -> np.ndarray:
        names = (piece.parameter.name for piece in work.bucket.pieces)
        return np.array([self.scalars.get(f"gain.{name}", 1.0) for name in names])


class LeadingDrift(_Drift, Leading[DriftSpec, OneWay]):
    """With the shared weights w, and the step u that this rank's optimizer takes::

    g = gradient at w - lead*e
    a = e + u;   p_i = C(a);   e = decay*(a - p_i);   w = w - p
    """

    def __init__(self, spec: DriftSpec, optimizer: torch.optim.Optimizer) -> None:
        super().__init__(spec, optimizer)
        self.lead, self.decay = spec.lead, spec.decay

    def send(self, work: UpdateWork, state: OneWay) -> Collectives[None]:
        w = state.residual
        sent = self._encode(work, w - work.read())
        p = yield from self._combine(work, state, sent)
        self.advance(work, w, sent.decoded, p)
