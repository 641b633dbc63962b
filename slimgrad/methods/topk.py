"""Error-feedback top-k."""

from dataclasses import dataclass

from slimgrad import kernels
from slimgrad.codecs.codec import Codec
from slimgrad.codecs.sparse import TopKCodec
from slimgrad.config.settings import Flag, Share, Spec, setting
from slimgrad.kernels.operands import Vector
from slimgrad.layout.state import (
    OneWay,
    TwoWay,
)
from slimgrad.methods.method import (
    GradientMethod,
    Traits,
)
from slimgrad.optimizer.ensemble import Optimizers
from slimgrad.work.gradient import GradientWork
from slimgrad.work.patterns import error_feedback, serve_with_feedback
from slimgrad.work.pipeline import Collectives
from slimgrad.work.work import Commit


@dataclass(frozen=True, kw_only=True)
class TopKSpec(Spec):
    method = "topk"
    density: float = setting(0.01, Share())
    two_way: bool = setting(False, Flag())


class TopK(GradientMethod[TopKSpec, OneWay]):
    """Stich, Cordonnier and Jaggi, "Sparsified SGD with Memory" (2018)::

        a = g + e;   p = C(a);   e = a - p;   gradient = mean(p)

    The two-way form is DoubleSqueeze (Tang et al., 2019): the sharded server compresses the
    mean in the same way, with a residual of its own.
    """

    spec_type = TopKSpec
    traits = Traits(over_nodes=True, absorbs=True)

    def __init__(self, spec: TopKSpec, optimizers: Optimizers) -> None:
        super().__init__(spec, optimizers)
        self.state_type = TwoWay if spec.two_way else OneWay
        self._codec = TopKCodec(spec.density, spec.values)

    @classmethod
    def why_not_sharded(cls, spec: TopKSpec) -> str | None:
        if spec.two_way:
            return "two_way compresses the mean on its way back, and there is none"
        return None

    def reduce(self, work: GradientWork, state: OneWay) -> Collectives[Commit]:
        if isinstance(state, TwoWay):
            return _two_way(work, self._codec, state)
        return error_feedback(work, self._codec, state.residual)


def _two_way(work: GradientWork, codec: Codec, state: TwoWay) -> Collectives[Commit]:
    sent = work.extract(codec, state.residual, cuts=work.cuts)
    replies, commit_server = yield from serve_with_feedback(
        work, codec, sent, state.server_residual
    )

    def commit(gradient: Vector) -> None:
        commit_server()
        kernels.assign(gradient, replies)

    return commit
