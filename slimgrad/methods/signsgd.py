"""signSGD with majority vote."""

from collections.abc import Collection
from dataclasses import dataclass

import torch

from slimgrad import kernels
from slimgrad.codecs.sign import SignCodec
from slimgrad.config.settings import Choice, Fraction, Spec, setting
from slimgrad.kernels.operands import Operand, Vector
from slimgrad.kernels.shards import Messages
from slimgrad.layout.state import (
    Averaged,
    NoState,
)
from slimgrad.methods.method import (
    GradientMethod,
)
from slimgrad.optimizer.ensemble import Optimizers
from slimgrad.work.gradient import GradientWork
from slimgrad.work.patterns import recode, serve, share
from slimgrad.work.pipeline import Collectives
from slimgrad.work.work import Commit


@dataclass(frozen=True, kw_only=True)
class SignSGDSpec(Spec):
    method = "signsgd"
    beta: float = setting(0.9, Fraction())
    values: str = setting("bf16", Choice("bf16"))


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
        self._codec = SignCodec(4096, spec.values, unit=True)

    def shrink(self) -> Collection[str]:
        """Votes show nothing of a gradient's size."""
        return ()

    def begin_step(self, step: int) -> None:
        self._flip = -1.0 if step % 2 else 1.0

    def reduce(self, work: GradientWork, state: Momentum | NoState) -> Collectives[Commit]:
        momentum = state.momentum if isinstance(state, Momentum) else None
        codec, rank, g, m = (
            self._codec,
            work.transport.rank,
            work.gradient,
            momentum or work.gradient,
        )
        # The last term clears the sign bit of a zero.
        votes = (g + m * self.spec.beta + m * -0.0) * self._flip

        def count(received: Messages, shape: Vector) -> tuple[torch.Tensor, Operand]:
            return recode(work, codec, received + received.between(rank, rank + 1) * 0.5, shape)

        results: list[Operand]
        if work.bucket.owner is None:
            sent, own = codec.encode(votes, work.cuts).message, work.served(g)
            results = [(yield from serve(work, codec, sent, lambda each: count(each, own)[0]))]
        else:
            received = yield from share(work, codec, codec.encode(votes).message)
            results = [count(each, g)[1] for each in received]

        def commit(gradient: Vector) -> None:
            if momentum:
                kernels.assign(momentum, gradient + momentum * self.spec.beta)
            for result in results:
                kernels.assign(gradient, result * self._flip)

        return commit
