"""Drift: top-k with error feedback on the optimizer's steps, not on the gradients."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from slimgrad import kernels
from slimgrad.codecs.sparse import TopKCodec
from slimgrad.comm.transport import Pending, Transport
from slimgrad.config.settings import VALUES, Between, Cap, Flag, OrZero, Share, Spec, setting
from slimgrad.kernels.operands import Operand, Vector, mean
from slimgrad.layout.buckets import Parameter
from slimgrad.layout.state import OneWay, TwoWay
from slimgrad.methods.leading import Leading
from slimgrad.methods.method import Method, UpdateMethod
from slimgrad.optimizer.ensemble import Optimizers
from slimgrad.optimizer.gain import measure_gains
from slimgrad.work.patterns import dense_mean, serve_at_once, share
from slimgrad.work.pipeline import Collectives
from slimgrad.work.update import UpdateWork

_NO_LEAD = {"density": 0.04, "decay": 0.95, "momentum": 0.0, "two_way": True}
_WITH_LEAD = {"density": 0.017, "decay": 1.0, "momentum": 0.5, "two_way": False}
_GAIN_PERIOD = 10  # Steps.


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

    def __init__(self, spec: DriftSpec, optimizers: Optimizers) -> None:
        super().__init__(spec, optimizers)
        self.state_type = TwoWay if spec.two_way else OneWay
        self._codec = TopKCodec(spec.density, spec.values)

    @classmethod
    def why_not_over_nodes(cls, spec: DriftSpec, whole_model: bool) -> str | None:
        return "drift runs between nodes only with lead=0" if spec.lead else None


class Drift(_Drift):
    """With the shared weights w, and the step u that this rank's optimizer takes::

        a = decay*e + gain*u;   p_i = C(a);   e = a - p_i;   w = w - p

    The optimizer starts from ``w - decay*e/gain`` while e's memory holds w, so one copy is enough.
    """

    @classmethod
    def variant(cls, spec: DriftSpec) -> type[Method[Any, Any]]:
        return LeadingDrift if spec.lead else Drift

    def bucketed(self, trained: Sequence[Parameter]) -> Sequence[Parameter]:
        """Parameters that are one tensor under two names move as one."""
        by_memory = {(p.weights.data_ptr() or p.name, p.weights.numel()): p for p in trained}
        return list(by_memory.values())

    @property
    def sections(self) -> dict[int | None, int]:
        groups = range(len(self.optimizers.param_groups))
        return {group: int(self.scalars.get(f"section.{group}", 0)) for group in groups}

    def update_sections(self) -> bool:
        """Beside steps at a higher rate, a decaying residual would never be large enough to send.

        So groups part for good once their rates have differed. Those of several optimizers are
        exchanged after several steps.
        """
        before, owners = self.sections, self.optimizers.owners()
        first: dict[tuple[float, ...], int] = {}
        for index, group in enumerate(groups := self.optimizers.param_groups):
            rates = (float(group.get(key) or 0) for key in ("lr", "initial_lr") if len(groups) > 1)
            if label := first.setdefault((before[index], owners[index], *rates), index):
                self.scalars[f"section.{index}"] = float(label)
        return self.sections != before

    def begin_step(self, step: int) -> None:
        self._step = step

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
        kernels.assign(state.residual, work.take_back(state.residual, self._gains(work)))

    def calibrate(
        self, transport: Transport, trained: Sequence[Parameter]
    ) -> Pending[Pending[None]]:
        if self._step < self.scalars.get("gains_due", 0):
            return super().calibrate(transport, trained)
        arrival = measure_gains(self.optimizers, transport, trained)

        def update(gains: Pending[dict[str, float]]) -> None:
            measured = {f"gain.{name}": gain for name, gain in gains().items()}
            due = float(self._step + _GAIN_PERIOD)
            self.scalars = self.pool_scalars(self.scalars) | measured | {"gains_due": due}

        return lambda: partial(update, arrival())

    def pool_scalars(self, first: dict[str, float]) -> dict[str, float]:
        return {key: value for key, value in first.items() if not key.startswith("gain")}

    def _densely(self, work: UpdateWork, a: Operand, e: Vector) -> Collectives[Operand]:
        kernels.assign(e, a)
        sent = e.joined()
        kernels.assign(e, mean([]))
        return dense_mean(work, sent)

    def _gains(self, work: UpdateWork) -> np.ndarray:
        names = (piece.parameter.name for piece in work.bucket.pieces)
        return np.array([self.scalars.get(f"gain.{name}", 1.0) for name in names])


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
