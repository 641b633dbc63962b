"""Every entry of the gradient in two bits, for optimizers that need one gradient on all ranks."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

import torch

from slimgrad import kernels
from slimgrad.codecs import two_levels
from slimgrad.codecs.codec import Cuts
from slimgrad.codecs.sign import SignCodec
from slimgrad.comm.transport import Pending
from slimgrad.config.settings import Between, Choice, Spec, Whole, setting
from slimgrad.kernels import reports
from slimgrad.kernels.norms import norms
from slimgrad.kernels.operands import Operand, Sum, Vector, mean
from slimgrad.layout.state import Common, TwoWay
from slimgrad.methods.method import GradientMethod, Traits
from slimgrad.optimizer.ensemble import Optimizers
from slimgrad.work.gradient import GradientWork
from slimgrad.work.pipeline import Collectives
from slimgrad.work.work import Commit

_MEMORY = 0.95  # Of an entry's mean square, for each step.
_FLOOR = 0.01  # Of its tensor's. Or an entry that wakes up would drown the others in its block.
_UNITS = 1e-15, 1e15  # At least and at most, so that nothing overflows.


@dataclass(frozen=True, kw_only=True)
class TwoBitSpec(Spec):
    method = "two_bit"
    decay: float = setting(0.7, Between(0, 1))
    block: int = setting(512, Whole(64, 1 << 28, multiple=64))
    values: str = setting("bf16", Choice("fp32", "bf16"))


@dataclass(frozen=True)
class TwoBitState(TwoWay):
    unit: Common


class TwoBit(GradientMethod[TwoBitSpec, TwoBitState]):
    """Q rounds x/unit to a sign and one of two magnitudes, which a block shares::

        worker:  a = g + decay*e;   p_i = Q(a);   e = a - p_i
        server:  x = mean(p_i) + decay*s;   gradient = Q(x);   s = x - gradient

    An entry's unit is the running size of its gradient. An adaptive optimizer divides by that, so
    each entry needs the same precision relative to it.
    """

    spec_type, state_type = TwoBitSpec, TwoBitState
    traits = Traits(over_nodes=True)

    def __init__(self, spec: TwoBitSpec, optimizers: Optimizers) -> None:
        super().__init__(spec, optimizers)
        self._codec = SignCodec(spec.block, spec.values)

    @classmethod
    def why_not_sharded(cls, spec: TwoBitSpec) -> str | None:
        return "two_bit compresses the mean on its way back, and there is none"

    def shrink(self) -> Collection[str]:
        return "residual", "server_residual"

    def reduce(self, work: GradientWork, state: TwoBitState) -> Collectives[Commit]:
        transport, cuts, decay = work.transport, work.cuts, self.spec.decay
        e, s, unit = state.residual, state.server_residual, state.unit
        own_unit, sizes = work.served(unit), self._codec.layout(unit, cuts).sizes
        # The peaks in this report are in units, and the guard needs those of the gradient.
        report = reports.blank(unit.device)

        def receive(
            start: Callable[[str, torch.Tensor], Pending[torch.Tensor]],
            messages: Sequence[torch.Tensor],
            shape: Vector,
            cuts: Cuts,
            senders: int,
        ) -> Collectives[Operand]:
            total = Sum(())
            for wait in [start(f"{work.name}.{i}", each) for i, each in enumerate(messages)]:
                total += mean([self._codec.receive((yield wait), shape, report, cuts, senders)])
            return total

        def up(name: str, messages: torch.Tensor) -> Pending[torch.Tensor]:
            own = [sizes[transport.rank]] * transport.size
            return transport.all_to_all(f"{name}.up", messages, sizes, own)

        def down(name: str, reply: torch.Tensor) -> Pending[torch.Tensor]:
            return transport.all_gather(f"{name}.down", reply, sizes)

        messages, sent = self._encode(work.gradient + e * decay, unit, cuts)
        received = yield from receive(up, messages, own_unit, None, transport.size)
        messages, replied = self._encode(_expand(received, own_unit) + s * decay, own_unit, None)
        replies = yield from receive(down, messages, unit, cuts, 1)
        reports.note(work.report, _times_unit(replies, unit))
        work.report[reports.DAMAGED].clamp_(min=report[reports.DAMAGED])

        def commit(gradient: Vector) -> None:
            kernels.assign(e, gradient + e * decay - _expand(sent, unit))
            kernels.assign(s, s * decay + _expand(received - replied, own_unit))
            kernels.assign(gradient, _expand(replies, unit))
            _follow(unit, gradient)

        return commit

    def _encode(self, x: Operand, unit: Vector, cuts: Cuts) -> tuple[list[torch.Tensor], Operand]:
        """Return both messages, and what they hold in units."""
        flat = _evaluate(x, unit).div_(unit.joined().clamp_(*_UNITS))
        first, second = two_levels.encode(flat, unit.sizes, cuts, self.spec.block, self.spec.values)
        return [first.message, second.message], first.decoded + second.decoded


def _evaluate(x: Operand, shape: Vector) -> torch.Tensor:
    flat = torch.empty(shape.size, dtype=torch.float32, device=shape.device)
    kernels.assign(Vector(flat.split(shape.sizes)), x)
    return flat


def _times_unit(x: Operand, unit: Vector) -> torch.Tensor:
    return _evaluate(x, unit).mul_(unit.joined().clamp_(*_UNITS))


def _expand(x: Operand, unit: Vector) -> Vector:
    return Vector(_times_unit(x, unit).split(unit.sizes))


def _follow(unit: Vector, gradient: Vector) -> None:
    """``unit**2 = memory*unit**2 + (1 - memory)*(gradient**2 + floor*its tensor's mean)``."""
    sizes = torch.tensor(unit.sizes, device="cpu").to(unit.device, non_blocking=True)
    floors = norms(gradient.parts, 2, unit.device).square() * _FLOOR / sizes.clamp(min=1)
    new = gradient.joined().square_().add_(floors.repeat_interleave(sizes, output_size=unit.size))
    square = unit.joined().square_().lerp_(new.clamp_(max=_UNITS[1] ** 2), 1 - _MEMORY)
    kernels.assign(unit, Vector(square.sqrt_().split(unit.sizes)))
