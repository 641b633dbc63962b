"""A bucket's gradient, and the guard that lets a step be taken back."""

import math

import torch

from slimgrad import kernels
from slimgrad.codecs.codec import Codec, Cuts
from slimgrad.kernels import reports
from slimgrad.kernels.copies import copy_each
from slimgrad.kernels.operands import Exchange, Operand, Vector, Weight
from slimgrad.layout.buckets import Bucket, Tensors
from slimgrad.layout.gradients import Gradients
from slimgrad.work.work import Commit, Resources, Work


class GradientWork(Work):
    """Until the commit, a method changes its state only through `accumulate` and `amend`.

    Buckets are sent while backward goes on, so a later one, on any rank, may still hold inf or NaN.
    `scale` is divided out of the gradient, and put back on the result.
    """

    def __init__(
        self, name: str, bucket: Bucket, gradients: Gradients, scale: float, resources: Resources
    ) -> None:
        super().__init__(name, bucket, resources)
        self._tensors, self._outputs, self._scale = gradients.tensors, gradients.outputs, scale
        if self._view and scale != 1:
            kernels.assign(self._view, self._view * (1 / scale))
        self._in_place = self._view is not None and not self._store.narrow
        self._exchanged: Vector | None = None
        self._deferred: list[Commit] = []
        self._widened: list[tuple[Tensors, torch.Tensor]] = []
        self._compressed = True
        # Like the state's, its values may be read until the method first yields, and in the commit.
        self.gradient = self.read()

    def read(self) -> Vector:
        gradient = super().read()
        if self._view is None and self._scale != 1:
            self._buffer().div_(self._scale)
        return gradient

    def accumulate(
        self, state: Vector, decay: Weight = 1.0, rest: Operand | None = None
    ) -> Operand:
        """Do ``state = gradient + decay * state``, and return ``state + rest``, to encode once.

        This uses the gradient up, so it can be done only once.
        """
        if self._in_place:
            self._exchanged = state
            return Exchange(self.gradient, state, decay, rest)
        # A staged gradient has no fp32 memory to hold the old state, so the write must wait.
        self._deferred.append(lambda gradient: kernels.assign(state, gradient + state * decay))
        total = self.gradient + state * decay
        return total + rest if rest else total

    def amend(self, state: Vector, sent: Operand) -> None:
        """Subtract from the state that was accumulated, while it is still in the cache."""
        if self._in_place:
            kernels.assign(state, state - sent)
        else:
            self._deferred.append(lambda _: kernels.assign(state, state - sent))

    def extract(
        self, codec: Codec, residual: Vector, decay: Weight = 1.0, cuts: Cuts = None
    ) -> torch.Tensor:
        """`accumulate`, encode and `amend`. Return the message."""
        source = self.accumulate(residual, decay)
        if self._in_place:
            return codec.extract(source, residual, cuts)
        message, sent = codec.encode(source, cuts)
        self.amend(residual, sent)
        return message

    def watch(self, result: torch.Tensor) -> None:
        self._compressed = False
        reports.note(self.report, result)

    @property
    def limit(self) -> float:
        """What arrives must stay below it. A residual may overflow fp16 where no gradient does."""
        names = (piece.parameter.name for piece in self.bucket.pieces)
        narrow = self._view is None and any(self._tensors[n].dtype is torch.half for n in names)
        # Some methods add a second term of this size.
        return (
            torch.finfo(torch.half).max / 2 / self._scale
            if narrow and self._compressed
            else math.inf
        )

    def commit(self, action: Commit) -> None:
        gradient = self.read()
        for tensors, buffer in self._widened:
            self.bucket.read(tensors, buffer)
        for write in (*self._deferred, action):
            write(gradient)
        for tensors, buffer in self._widened:
            self.bucket.write(tensors, self.bucket.cut(buffer))
        self._exchanged = None
        if self.bucket.owner in (None, self.transport.rank):
            self._deliver(gradient)

    def undo(self) -> None:
        if self._exchanged is not None:
            kernels.assign(self._exchanged, self.gradient)
            self._exchanged = None

    def _field(self, field: str) -> Vector:
        if field not in self._store.narrow:
            return super()._field(field)
        parameters = [piece.parameter for piece in self.bucket.pieces]
        tensors = {p.name: self._store.tensor(field, p) for p in parameters}
        self._widened.append((tensors, buffer := self._buffer(field)))
        return self.bucket.read(tensors, buffer)

    def _deliver(self, gradient: Vector) -> None:
        if self._scale != 1:
            kernels.assign(gradient, gradient * self._scale)
        if self.bucket.owner is not None:
            owned = []
            for piece, part in zip(self.bucket.pieces, gradient.parts, strict=True):
                assert piece.parameter.owned is not None
                start = piece.start - piece.parameter.owned[self.bucket.owner][0]
                owned.append(self._outputs[piece.parameter.name][start : start + len(part)])
            copy_each(owned, gradient.parts)
        elif self._view is None:
            self.bucket.write(self._tensors, gradient)
