"""Drift: top-k with error feedback on the optimizer's steps, not on the gradients."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from slimgrad import kernels
from slimgrad.codecs.sparse import TopKCodec
from slimgrad.comm.transport import Pending, Transport
from slimgrad.config.settings import (
    OUTER_RATE,
    VALUES,
    Between,
    Cap,
    Flag,
    OrZero,
    Share,
    Spec,
    Whole,
    setting,
)
from slimgrad.errors import ConfigError
from slimgrad.kernels.operands import Operand, Vector, mean
from slimgrad.layout.buckets import Bucket, Parameter
from slimgrad.layout.state import OneWay, TwoWay
from slimgrad.methods.block_drift import BlockDrift
from slimgrad.methods.blockwise import DENSITY, RAMP, check_density
from slimgrad.methods.decaying import Decaying, DecayingScalars
from slimgrad.methods.leading import Leading
from slimgrad.methods.method import Method, UpdateMethod
from slimgrad.methods.scalars import Scalars, stored_as
from slimgrad.optimizer.ensemble import Optimizers
from slimgrad.optimizer.gain import measure_gains
from slimgrad.optimizer.outer_rate import Agreement, StepSample
from slimgrad.work.patterns import dense_mean, serve_at_once, share
from slimgrad.work.pipeline import Collectives
from slimgrad.work.update import UpdateWork

_NO_LEAD = {"density": 0.04, "decay": 0.95, "momentum": 0.0, "two_way": True}
_BY_BLOCK = {"density": DENSITY, "decay": 0.95, "momentum": 0.0, "ramp": RAMP}
_WITH_LEAD = {"density": 0.017, "decay": 1.0, "momentum": 0.5, "two_way": False}
_PERIOD = 10  # Steps from one measurement of the gains and the outer rate to the next.


@dataclass(frozen=True, kw_only=True)
class DriftSpec(Spec):
    method = "drift"
    density: float = setting(None, Share())
    lead: float = setting(0.15, OrZero(Between(0.05, 1)))
    decay: float = setting(None, Between(0, 1))
    two_way: bool = setting(None, Flag())
    values: str = setting("sign", VALUES)
    momentum: float | str = setting(None, Cap())
    outer_rate: float | str | None = setting(None, OUTER_RATE)
    blocks: bool | None = setting(None, Flag())
    ramp: int | None = setting(None, Whole(0))

    def __post_init__(self) -> None:
        defaults = _WITH_LEAD if self.lead else _BY_BLOCK if self.blocks else _NO_LEAD
        for key, value in defaults.items():
            self._default(key, value)
        if self.blocks and (self.lead or self.values != "sign"):
            raise ConfigError("drift: blocks=true needs lead=0, and sends signs as its 'values'")
        if self.blocks:
            check_density(self)
        elif self.ramp is not None:
            raise ConfigError("drift: 'ramp' needs lead=0 and blocks=true. Add those")
        if self.lead and self.outer_rate:
            raise ConfigError("drift: 'outer_rate' needs lead=0. Add that, or use local_steps")

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Scripts pickle their parsed flags, and those of release 0.1 lack `two_way`."""
        vars(self).update({"two_way": False} | state)


class _Drift(UpdateMethod[DriftSpec, OneWay]):
    """The two ways in which a message p_i becomes the shared update p::

    one-way:  p = mean(p_i)
    two-way:  v = mean(p_i) + s;   p = C(v);   s = v - p,   on the server of each shard
    """

    spec_type = DriftSpec

    def __init__(self, spec: DriftSpec, optimizers: Optimizers) -> None:
        super().__init__(spec, optimizers)
        self.state_type = TwoWay if spec.two_way else OneWay
        self._codec = TopKCodec(spec.density, spec.values)

    @classmethod
    def why_not_over_nodes(cls, spec: DriftSpec, whole_model: bool) -> str | None:
        return "drift runs between nodes only with lead=0" if spec.lead else None


@dataclass
class DriftScalars(DecayingScalars):
    gains: dict[str, float] = stored_as("gain", {})  # By parameter.
    gains_due: float = 0.0  # The step in which they are next measured.
    outer_rate: float | None = stored_as("outer.rate", None)  # As measured, from the next two.
    agreement: float | None = stored_as("outer.agreement", None)
    entries: float | None = stored_as("outer.entries", None)


class Drift(_Drift, Decaying[DriftSpec, OneWay]):
    """With the shared weights w, and the step u that this rank's optimizer takes::

        a = decay*e + outer_rate*gain*u;   p_i = C(a);   e = a - p_i;   w = w - p

    The optimizer starts from ``w - decay*e/(outer_rate*gain)`` while e's memory holds w, so one
    copy is enough.
    """

    scalars_type = DriftScalars
    scalars: DriftScalars
    _sample: StepSample | None = None  # Of the step under way.

    @property
    def amplification(self) -> float:
        if self.spec.outer_rate == "measured":
            return self.scalars.outer_rate or 1.0
        return float(self.spec.outer_rate or 1)

    @classmethod
    def variant(cls, spec: DriftSpec) -> type[Method[Any, Any]]:
        return LeadingDrift if spec.lead else BlockDrift if spec.blocks else Drift

    def begin_step(self, step: int) -> None:
        self._step = step

    def watch_step(self, prepared: Collection[Bucket], buckets: Sequence[Bucket]) -> None:
        if self.spec.outer_rate == "measured" and self._step % _PERIOD == 0:
            self._sample = self._sample or StepSample(buckets, self._step)
            self._sample.before_step(prepared)

    def prepare(self, work: UpdateWork, state: OneWay) -> None:
        work.displace(state.residual, self.spec.decay / self._gains(work))

    def exchange(self, work: UpdateWork, state: OneWay) -> Collectives[None]:
        e = state.residual
        a = work.take_back(e, self._gains(work))
        codec = self._codec
        if work.bucket.dense:
            p = yield from self._densely(work, a, e)
        elif isinstance(state, TwoWay):
            sent = codec.extract(a, e, work.cuts)
            p = yield from serve_at_once(work, codec, sent, state.server_residual)
        else:
            p = mean((yield from share(work, codec, codec.extract(a, e))))
        work.write_carrying(lambda w: kernels.assign(w, w - p), e)

    def revert(self, work: UpdateWork, state: OneWay) -> None:
        self._sample = None
        kernels.assign(state.residual, work.take_back(state.residual, self._gains(work)))

    def calibrate(
        self, transport: Transport, trained: Sequence[Parameter]
    ) -> Pending[Pending[None]]:
        sample, self._sample = self._sample, None
        due = self._step >= self.scalars.gains_due
        gains = measure_gains(self.optimizers, transport, trained) if due else None
        agreement = sample.measure(transport) if sample else None

        def wait() -> Pending[None]:
            read_gains, read_agreement = gains and gains(), agreement and agreement()

            def update() -> None:
                # What was queued last is read first, so that the host waits only once.
                if read_agreement and (found := read_agreement()):
                    self._take_agreement(found, transport.size)
                if read_gains:
                    self._take_gains(read_gains())

            return update

        return wait

    def pool_scalars(self, first: DriftScalars) -> Scalars:
        return replace(first, gains={}, gains_due=0, outer_rate=None, agreement=None, entries=None)

    def _take_gains(self, gains: dict[str, float]) -> None:
        self.scalars.gains, self.scalars.gains_due = gains, self._step + _PERIOD

    def _take_agreement(self, found: Agreement, ranks: int) -> None:
        usual = Agreement(self.scalars.agreement or 0, self.scalars.entries or 0).then(found)
        self.scalars.agreement, self.scalars.entries = usual
        self.scalars.outer_rate = usual.outer_rate(ranks)

    def _densely(self, work: UpdateWork, a: Operand, e: Vector) -> Collectives[Operand]:
        kernels.assign(e, a)
        sent = e.joined()
        kernels.assign(e, mean([]))
        return dense_mean(work, sent)

    def _gains(self, work: UpdateWork) -> np.ndarray:
        names = (piece.parameter.name for piece in work.bucket.pieces)
        gains = np.array([self.scalars.gains.get(name, 1.0) for name in names])
        return gains * self.amplification


class LeadingDrift(_Drift, Leading[DriftSpec, OneWay]):
    """With the shared weights w, and the step u that this rank's optimizer takes::

    g = gradient at w - lead*e
    a = e + u;   p_i = C(a);   e = decay*(a - p_i);   w = w - p
    """

    def __init__(self, spec: DriftSpec, optimizers: Optimizers) -> None:
        super().__init__(spec, optimizers)
        self.lead, self.decay = spec.lead, spec.decay

    def send(self, work: UpdateWork, state: OneWay) -> Collectives[None]:
        w, codec = state.residual, self._codec
        if isinstance(state, TwoWay):
            sent = codec.encode(w - work.read(), work.cuts)
            p: Operand = yield from serve_at_once(work, codec, sent.message, state.server_residual)
        else:
            sent = codec.encode(w - work.read())
            p = mean((yield from share(work, codec, sent.message)))
        self.advance(work, w, sent.decoded, p)
