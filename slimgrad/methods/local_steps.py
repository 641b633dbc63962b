"""Local steps: ranks train on their own, while the largest entries of their movement travel."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from slimgrad import kernels
from slimgrad.codecs.sparse import TopKCodec
from slimgrad.comm.transport import Pending
from slimgrad.config.settings import VALUES, Between, Cap, Share, Spec, Whole, setting
from slimgrad.errors import ConfigError
from slimgrad.kernels.operands import Exchange, Operand, Vector, mean
from slimgrad.layout.state import TwoWay
from slimgrad.methods.decaying import Decaying, DecayingScalars
from slimgrad.methods.leading import Leading, LeadingScalars, Position
from slimgrad.optimizer.ensemble import Optimizers
from slimgrad.work.update import UpdateWork


@dataclass(frozen=True, kw_only=True)
class LocalStepsSpec(Spec):
    method = "local_steps"
    period: int = setting(4, Whole(1))
    delay: int = setting(None, Whole(0))
    density: float = setting(0.04, Share())
    decay: float = setting(0.95, Between(0, 1))
    outer_rate: float = setting(None, Between(1, 20))
    values: str = setting("sign", VALUES)
    momentum: float | str = setting(0.5, Cap())

    def __post_init__(self) -> None:
        # The more of its movement a rank gets through, the sooner a multiple of it overshoots.
        self._default("outer_rate", round(min(max(0.5 / self.density**0.5, 1.0), 2.5), 1))
        self._default("delay", int(self.period > 2))
        if 2 * self.delay >= self.period:
            raise ConfigError(
                f"local_steps: a message and its reply take twice delay={self.delay} steps, and "
                f"must be back before the next leaves. Raise period to {2 * self.delay + 1}, or "
                "lower delay."
            )


class Upload(NamedTuple):
    """What a rank has sent of a bucket, and what it will receive in return."""

    message: torch.Tensor
    arrival: Pending[torch.Tensor]


@dataclass
class LocalStepsScalars(DecayingScalars, LeadingScalars):
    pass


class LocalSteps(Decaying[LocalStepsSpec, TwoWay], Leading[LocalStepsSpec, TwoWay]):
    """A rank's optimizer trains ``x = w - e/outer_rate``. Once in each period::

    send:   p_i = C(e)
    reply:  v = mean(p_i) + s;   p = C(v);   s = v - p,   on the server of each shard
    land:   e = decay*(e - p_i);   w = w - p
    """

    spec_type = LocalStepsSpec
    scalars_type = LocalStepsScalars
    scalars: LocalStepsScalars
    state_type = TwoWay

    def __init__(self, spec: LocalStepsSpec, optimizers: Optimizers) -> None:
        super().__init__(spec, optimizers)
        self.lead, self.decay = 1 / spec.outer_rate, spec.decay
        self._codec = TopKCodec(spec.density, spec.values)

    def prepare(self, work: UpdateWork, state: TwoWay) -> None:
        """It is called only while the parameters hold the shared weights."""
        e, leads = state.residual, self.leads(work)
        work.write(lambda x: kernels.assign(x, Exchange(e, x, 1.0, weight=-leads)))

    def revert(self, work: UpdateWork, state: TwoWay) -> None:
        w, rates = state.residual, 1 / self.leads(work)
        work.write(lambda x: kernels.assign(w, Exchange(x, w, rates, weight=-rates)))

    def leads(self, work: UpdateWork) -> np.ndarray:
        """With no selection to hold most of it back, a multiple of the movement would overshoot."""
        names = (piece.parameter.name for piece in work.bucket.pieces)
        plain = (work.bucket.dense or name in self.scalars.leads for name in names)
        return np.array([1.0 if each else self.lead for each in plain])

    def shared(self, work: UpdateWork, state: TwoWay) -> Vector:
        return work.read() if self.position is Position.SHARED else state.residual

    def upload(self, work: UpdateWork, state: TwoWay) -> Upload:
        """It only reads the weights, which a backward pass may still need."""
        e: Operand = state.residual
        if self.position is not Position.SHARED:
            e = (state.residual - work.read()) * (1 / self.leads(work))
        transport, name = work.transport, work.name
        if work.bucket.dense:
            own = torch.empty(work.bucket.size, device=work.bucket.device)
            kernels.assign(work.bucket.cut(own), e)
            return Upload(own, transport.all_reduce(f"{name}.sum", own.clone()))
        message, sizes = self._codec.encode(e, work.cuts).message, self._sizes(work)
        work.count_sent(self._codec, message, work.cuts)
        served = [sizes[transport.rank]] * transport.size
        return Upload(message, transport.all_to_all(f"{name}.up", message, sizes, served))

    def collect(self, work: UpdateWork, state: TwoWay, messages: torch.Tensor) -> None:
        """Take the ranks' messages into the server's residual."""
        s, ranks = state.server_residual, work.transport.size
        received = self._codec.receive(messages, s, work.server_report, senders=ranks)
        kernels.assign(s, s + mean([received]))

    def reply(self, work: UpdateWork, state: TwoWay) -> Pending[torch.Tensor]:
        message = self._codec.extract(state.server_residual, state.server_residual)
        return work.transport.all_gather(f"{work.name}.down", message, self._sizes(work))

    def land(
        self, work: UpdateWork, state: TwoWay, own: torch.Tensor | None, common: torch.Tensor | None
    ) -> None:
        """Take this rank's message out of e, and the replies out of w. Either may come alone."""

        def decoded(message: torch.Tensor | None, share: float = 1.0) -> Operand:
            if message is None:
                return mean([])
            if work.bucket.dense:
                return work.bucket.cut(message) * share
            return self._codec.receive(message, work.shape, work.report, work.cuts)

        w, sent, update = state.residual, decoded(own), decoded(common, 1 / work.transport.size)
        leads = self.leads(work)
        decay = 1.0 if own is None or work.bucket.dense else self.decay

        def move(x: Vector) -> None:
            if work.bucket.dense:  # Two more Vectors are one too many for a kernel.
                kernels.assign(x, x + sent - update)
            elif (leads == leads[0]).all():
                kernels.assign(x, (x - w) * decay + w + sent * float(decay * leads[0]) - update)
            else:
                kernels.assign(x, (x - w) * (1 / leads) + sent)
                kernels.assign(x, x * (decay * leads) + w - update)

        work.write(move)
        self.step_shared(work, w, update)

    def _sizes(self, work: UpdateWork) -> list[int]:
        return list(self._codec.layout(work.shape, work.cuts).sizes)
