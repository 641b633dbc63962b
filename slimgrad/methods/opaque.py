"""Error feedback around a codec whose messages decode to a whole vector."""

from dataclasses import dataclass

import torch

from slimgrad import kernels
from slimgrad.codecs import message as framing
from slimgrad.codecs.message import Packet, all_finite
from slimgrad.kernels.operands import Operand, Vector
from slimgrad.layout.state import (
    OneWay,
)
from slimgrad.methods.method import (
    GradientMethod,
    S,
)
from slimgrad.work.gradient import GradientWork
from slimgrad.work.patterns import share
from slimgrad.work.pipeline import Collectives
from slimgrad.work.work import Commit


@dataclass(frozen=True, eq=False)
class Sealed(Operand):
    """A message that stays as bytes until it is added, so that n of them take no n vectors."""

    peak: torch.Tensor  # Its largest magnitude, or NaN.
    data: torch.Tensor

    @property
    def numbers(self) -> list[torch.Tensor]:
        return [self.peak]


class Opaque(GradientMethod[S, OneWay]):
    """``a = g + decay*e;  p = C(a);  e = a - p;  gradient = mean(p)``."""

    state_type = OneWay
    decay = 1.0

    def compress(self, a: Vector) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the bytes for a finite vector, and what they decode to."""
        raise NotImplementedError

    def expand(self, data: torch.Tensor, shape: Vector) -> torch.Tensor:
        raise NotImplementedError

    def reduce(self, work: GradientWork, state: OneWay) -> Collectives[Commit]:
        residual, shape = state.residual, work.gradient
        flat = work.scratch.take(shape.size, shape.device, "sum")
        kernels.assign(a := work.bucket.cut(flat), work.accumulate(residual, self.decay))
        data, peak = flat.new_empty(0, dtype=torch.uint8), flat.new_full((1,), torch.nan)
        if all_finite(flat):
            data, p = self.compress(a)
            peak = torch.stack(p.aminmax()).abs().max().view(1)
            work.amend(residual, work.bucket.cut(p))
        packet = Packet(framing.frame(len(data), [peak, data]), Sealed(peak, data))
        received = yield from share(work, _Envelope(), packet)

        def commit(gradient: Vector) -> None:
            for rank, sealed in enumerate(received):
                assert isinstance(sealed, Sealed)
                term = work.bucket.cut(self.expand(sealed.data, shape)) * (1 / len(received))
                kernels.assign(gradient, gradient + term if rank else term)

        return commit


class _Envelope:
    def size(self, shape: Vector) -> None:
        return None

    def decode(self, message: torch.Tensor, shape: Vector) -> Sealed:
        peak, data = framing.unframe(message, [4, framing.read_count(message, len(message))])
        return Sealed(peak.view(torch.float32), data)
