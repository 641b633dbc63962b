"""signSGD with majority vote."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from slimgrad import kernels
from slimgrad.codecs.message import Packet
from slimgrad.codecs.sign import SignCodec
from slimgrad.config.settings import Choice, Fraction, Spec, setting
from slimgrad.kernels.operands import Operand, Signs, Vector, mean
from slimgrad.layout.state import (
    Averaged,
    NoState,
)
from slimgrad.methods.method import (
    GradientMethod,
)
from slimgrad.optimizer.ensemble import Optimizers
from slimgrad.work.gradient import GradientWork
from slimgrad.work.patterns import recode, serve, shards, share
from slimgrad.work.pipeline import Collectives
from slimgrad.work.work import Commit


@dataclass(frozen=True, kw_only=True)
class SignSGDSpec(Spec):
    method = "signsgd"
    beta: float = setting(0.9, Fraction())
    values: str = setting("bf16", Choice("bf16"))


class _Votes(SignCodec):
    """A block's scale is 1, and serves only to carry NaN."""

    def pack(self, exact: Signs, shape: Vector) -> Packet:
        return super().pack(replace(exact, scales=(exact.scales * 0).add_(1)), shape)


@dataclass(frozen=True)
class Momentum:
    momentum: Averaged


class SignSGD(GradientMethod[SignSGDSpec, Momentum | NoState]):
    """Bernstein et al., "signSGD with Majority Vote is Communication Efficient and Fault
    Tolerant" (2019)::

        m = beta*m + g;   gradient = sign(sum(sign(m)))

    One bit has no zero. A tie goes to the rank that counts the votes, and a zero votes plus on even
    steps and minus on odd ones, so that a weight without gradients stays where it is.
    """

    spec_type = SignSGDSpec

    def __init__(self, spec: SignSGDSpec, optimizers: Optimizers) -> None:
        super().__init__(spec, optimizers)
        self.state_type = Momentum if spec.beta else NoState
        self._codec = _Votes(4096, spec.values)

    def shrink(self) -> Collection[str]:
        """Votes show nothing of a gradient's size."""
        return ()

    def begin_step(self, step: int) -> None:
        self._flip = -1.0 if step % 2 else 1.0

    def reduce(self, work: GradientWork, state: Momentum | NoState) -> Collectives[Commit]:
        momentum, owner = state.momentum if isinstance(state, Momentum) else None, work.bucket.owner

        def cut(vector: Vector) -> list[Vector]:
            return shards(work, vector) if owner is None else [vector]

        def vote(g: Vector, m: Vector) -> Packet:
            # The last term clears the sign bit of a zero.
            return self._codec.encode((g + m * self.spec.beta + m * -0.0) * self._flip)

        def count(received: Sequence[Operand]) -> Operand:
            return mean(received) * len(received) + received[work.transport.rank] * 0.5

        votes = list(map(vote, cut(work.gradient), cut(momentum or work.gradient)))
        if owner is None:
            _, results = yield from serve(work, self._codec, votes, count)
        else:
            received = yield from share(work, self._codec, votes[0])
            results = []
            if received:
                results.append(recode(work, self._codec, count(received), work.gradient).decoded)

        def commit(gradient: Vector) -> None:
            if momentum:
                kernels.assign(momentum, gradient + momentum * self.spec.beta)
            for part, result in zip(cut(gradient), results, strict=False):
                kernels.assign(part, result * self._flip)

        return commit
