"""Update methods whose ranks take their gradients ahead of the shared weights.

There are shared weights w, the same on every rank, and a rank's unsent movement e. The field
`residual` holds whichever of the two the parameters do not.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from enum import Enum
from typing import TypeVar

import numpy as np
import torch

from slimgrad import kernels
from slimgrad.kernels.operands import Operand, Vector
from slimgrad.layout.buckets import Parameter
from slimgrad.layout.state import OneWay
from slimgrad.methods.method import S, Traits, UpdateMethod
from slimgrad.methods.scalars import Scalars, stored_as
from slimgrad.work.patterns import dense_mean
from slimgrad.work.pipeline import Collectives
from slimgrad.work.update import UpdateWork

State = TypeVar("State", bound=OneWay)


class Position(Enum):
    """What the parameters hold. In the first two, w is stored, and in the last, e."""

    AHEAD = "w - lead*e, for forward and backward"
    OWN = "w - e, for the optimizer's step"
    SHARED = "w, for evaluation and saving"


@dataclass
class LeadingScalars(Scalars):
    leads: dict[str, float] = stored_as("lead", {})  # It is 1 for parameters that the script edits.
    edited: bool = False  # Whether it has done so since the last exchange.


class Leading(UpdateMethod[S, State]):
    lead = decay = 1.0
    position = Position.SHARED  # Its driver sets it, once every bucket has moved.

    traits = Traits(local=True, own_weights=True)
    scalars_type = LeadingScalars
    scalars: LeadingScalars

    def send(self, work: UpdateWork, state: State) -> Collectives[None]:
        """Exchange a compressed bucket, and `advance`."""
        raise NotImplementedError

    def prepare(self, work: UpdateWork, state: State) -> None:
        stored, leads = state.residual, self.leads(work)
        if self.position is Position.SHARED:
            work.write(lambda x: kernels.assign(x, x - _swap(work, x, stored)))
        elif (leads != 1).any():
            work.write(lambda x: kernels.assign(x, (x - stored) * (1 / leads) + stored))

    def exchange(self, work: UpdateWork, state: State) -> Collectives[None]:
        if not work.bucket.dense:
            return (yield from self.send(work, state))
        yield from self._average(work, state.residual, work.read())
        work.write(lambda x: kernels.assign(x, state.residual))

    def revert(self, work: UpdateWork, state: State) -> None:
        stored = state.residual
        scale = 1 / self.leads(work) if self.position is Position.AHEAD else 1.0

        def move(x: Vector) -> None:
            kernels.assign(x, (stored - x) * scale)
            kernels.assign(x, _swap(work, x, stored))

        work.write(move)

    def advance(self, work: UpdateWork, w: Vector, sent: Operand, update: Operand) -> None:
        """Do ``w -= update`` and ``e = decay*(e - sent)``, and go ahead."""
        leads = self.leads(work) * self.decay

        def move(x: Vector) -> None:
            if (leads == leads[0]).all():
                kernels.assign(x, _toward(x, w, leads) + sent * float(leads[0]) - update)
            else:
                kernels.assign(x, x + sent)
                kernels.assign(x, _toward(x, w, leads) - update)

        work.write(move)
        kernels.assign(w, w - update)
        round_like_the_parameters(work, w)

    def reconcile(self, work: UpdateWork, state: State) -> Collectives[bool]:
        """Average w if the script has left the ranks with different ones, and say so."""
        w, transport = state.residual, work.transport
        own = checksum(w).view(1)
        sizes = [own.nbytes] * transport.size
        sums = yield transport.all_gather(f"{work.name}.same", own.view(torch.uint8), sizes)
        if differed := bool((sums.view(own.dtype) != own).any()):
            yield from self._average(work, w, w)
        return differed

    def unsent(self, work: UpdateWork, state: State) -> torch.Tensor:
        """Return e, between steps and in scratch memory."""
        flat = work.scratch.take(work.bucket.size, work.bucket.device, "swap")
        e = (state.residual - work.read()) * (1 / self.leads(work))
        kernels.assign(work.bucket.cut(flat), e)
        return flat

    def stop_leading(self, names: Iterable[str]) -> None:
        """An edit to ``w - lead*e`` would count 1/lead times, and a clamp would then explode."""
        self.scalars.leads.update({name: 1.0 for name in names if self.lead != 1})

    def leads(self, work: UpdateWork) -> np.ndarray:
        return np.array([self.lead_of(piece.parameter) for piece in work.bucket.pieces])

    def lead_of(self, parameter: Parameter) -> float:
        """A narrow parameter has no lead, since it would round small steps away."""
        narrow = parameter.weights.element_size() < 4
        return 1.0 if narrow or parameter.name in self.scalars.leads else self.lead

    def _average(self, work: UpdateWork, w: Vector, source: Vector) -> Collectives[None]:
        kernels.assign(w, (yield from dense_mean(work, source.joined())))
        round_like_the_parameters(work, w)


def checksum(vector: Vector) -> torch.Tensor:
    sums = [part.view(torch.int32).sum(dtype=torch.int32) for part in vector.parts]
    return torch.stack(sums).sum()


def _swap(work: UpdateWork, source: Vector, target: Vector) -> Vector:
    """Copy source to target, and return what target held. That is valid until the next swap."""
    old = work.bucket.cut(work.scratch.take(work.bucket.size, work.bucket.device, "swap"))
    kernels.assign(old, target)
    kernels.assign(target, source)
    return old


def _toward(x: Vector, w: Vector, leads: np.ndarray) -> Operand:
    """``w + leads*(x - w)``, in an order that is exact where x equals w."""
    return x if (leads == 1).all() else (x - w) * leads + w


def round_like_the_parameters(work: UpdateWork, w: Vector) -> None:
    """Then w is the same after a rank has shown it. The rounding goes into e."""
    for piece, part in zip(work.bucket.pieces, w.parts, strict=True):
        if piece.parameter.weights.element_size() < 4:
            part.copy_(part.to(piece.parameter.weights.dtype))
