"""CSER: error reset with partial synchronisation."""

from dataclasses import dataclass

from slimgrad import kernels
from slimgrad.codecs.sparse import TopKCodec
from slimgrad.config.settings import Share, Spec, Whole, setting
from slimgrad.kernels.operands import mean
from slimgrad.layout.state import (
    OneWay,
    Transient,
)
from slimgrad.methods.leading import Leading
from slimgrad.optimizer.ensemble import Optimizers
from slimgrad.work.patterns import share
from slimgrad.work.pipeline import Collectives
from slimgrad.work.update import UpdateWork


@dataclass(frozen=True, kw_only=True)
class CSERSpec(Spec):
    method = "cser"
    density: float = setting(0.002, Share())
    reset_density: float = setting(0.064, Share())
    period: int = setting(8, Whole(1))


@dataclass(frozen=True)
class CSERState(OneWay):
    before: Transient  # The weights from which the optimizer stepped.


class CSER(Leading[CSERSpec, CSERState]):
    """Xie et al., "CSER: Communication-efficient SGD with Error Reset" (2020).

    A rank's weights are ``w - e``, and its optimizer takes the step u::

        p = C1(u);   w = w - mean(p);   e = e + u - p
        every `period` steps, also:   p = C2(e);   w = w - mean(p);   e = e - p
    """

    spec_type = CSERSpec
    state_type = CSERState

    def __init__(self, spec: CSERSpec, optimizers: Optimizers) -> None:
        super().__init__(spec, optimizers)
        self._usual = TopKCodec(spec.density, spec.values)
        self._reset = TopKCodec(spec.reset_density, spec.values)

    def begin_step(self, step: int) -> None:
        self._resets = (step + 1) % self.spec.period == 0

    def prepare(self, work: UpdateWork, state: CSERState) -> None:
        super().prepare(work, state)
        kernels.assign(state.before, work.read())

    def send(self, work: UpdateWork, state: CSERState) -> Collectives[None]:
        w = state.residual
        rounds = [(self._usual, state.before), (self._reset, w)]
        for codec, origin in rounds if self._resets else rounds[:1]:
            sent = codec.encode(origin - work.read())
            received = yield from share(work, codec, sent.message)
            self.advance(work, w, sent.decoded, mean(received))
