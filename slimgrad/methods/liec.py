"""LIEC-SGD: local immediate error compensation, compressed in both directions."""

from dataclasses import dataclass

from slimgrad import kernels
from slimgrad.config.settings import Whole, setting
from slimgrad.kernels.operands import Vector, mean
from slimgrad.layout.state import (
    ServerResidual,
)
from slimgrad.methods.codec_choice import CodecSpec
from slimgrad.methods.method import (
    Averaging,
)
from slimgrad.optimizer.ensemble import Optimizers
from slimgrad.work.gradient import GradientWork
from slimgrad.work.patterns import dense_mean, serve_with_feedback
from slimgrad.work.pipeline import Collectives
from slimgrad.work.work import Commit


@dataclass(frozen=True, kw_only=True)
class LIECSpec(CodecSpec):
    method = "liec"
    default_codec = "sign"
    period: int = setting(32, Whole(1))


@dataclass(frozen=True)
class LIECState:
    server_residual: ServerResidual


class LIEC(Averaging[LIECSpec, LIECState]):
    """Cheng et al., on Local Immediate Error Compensated SGD::

        worker:  p_i = C(g)
        server:  v = mean(p_i) + e;   p = C(v);   e = v - p
        worker:  gradient = p + (g - p_i)

    Every `period` steps, in place of that: ``gradient = mean(g) + e;  e = 0``, and the weights
    are averaged once the optimizer has stepped.
    """

    spec_type = LIECSpec
    state_type = LIECState

    def __init__(self, spec: LIECSpec, optimizers: Optimizers) -> None:
        super().__init__(spec, optimizers)
        self._codec = spec.make_codec()
        self._dense_round = False

    def begin_step(self, step: int) -> None:
        self._dense_round = (step + 1) % self.spec.period == 0

    def reduce(self, work: GradientWork, state: LIECState) -> Collectives[Commit]:
        return (self._dense if self._dense_round else self._compressed)(work, state.server_residual)

    def wants_average(self) -> bool:
        return self._dense_round

    def _compressed(self, work: GradientWork, error: Vector) -> Collectives[Commit]:
        sent, own = self._codec.encode(work.gradient, work.cuts)
        replies, commit_server = yield from serve_with_feedback(work, self._codec, sent, error)

        def commit(gradient: Vector) -> None:
            commit_server()
            kernels.assign(gradient, gradient - own + replies)

        return commit

    def _dense(self, work: GradientWork, error: Vector) -> Collectives[Commit]:
        flat = work.gradient.joined()
        served = work.served(work.bucket.cut(flat))
        kernels.assign(served, served + error * work.transport.size)
        total = yield from dense_mean(work, flat)

        def commit(gradient: Vector) -> None:
            kernels.assign(gradient, total)
            kernels.assign(error, mean([]))

        return commit
