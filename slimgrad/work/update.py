"""A bucket's weights, around the optimizer's step."""

from collections.abc import Iterator

import numpy as np
import torch

from slimgrad import kernels
from slimgrad.codecs.codec import Codec, Cuts
from slimgrad.kernels import halting, reports
from slimgrad.kernels.operands import Exchange, Operand, Vector
from slimgrad.layout.buckets import Bucket
from slimgrad.work.work import Commit, Resources, Work


class UpdateWork(Work):
    """The optimizer's step cannot be taken back, so there is no guard."""

    def __init__(self, name: str, bucket: Bucket, resources: Resources) -> None:
        super().__init__(name, bucket, bucket.weights(), resources)
        self._message: tuple[Codec, torch.Tensor, Cuts] | None = None

    def count_sent(self, codec: Codec, message: torch.Tensor, cuts: Cuts = None) -> None:
        super().count_sent(codec, message, cuts)
        self._message = codec, message, cuts

    def norm_sent(self) -> torch.Tensor:
        """It is seldom asked, so it decodes this rank's message again."""
        assert self._message is not None
        (codec, message, cuts), device = self._message, self.bucket.device
        sent = torch.zeros(self.bucket.size, device=device)
        kernels.assign(
            out := Vector([sent]), out + codec.receive(message, out, reports.blank(device), cuts)
        )
        return torch.linalg.vector_norm(sent)

    def write(self, action: Commit) -> None:
        """Let an action change the weights."""
        action(weights := self.read())
        if self._view is None:
            self.bucket.write(self._tensors, weights)

    def displace(self, residual: Vector, factor: np.ndarray) -> None:
        """Move the weights w to ``w - factor*residual``, and keep w in the residual's memory."""
        if self._view:
            kernels.assign(self._view, Exchange(residual, self._view, 1.0, weight=-factor))
            return
        if halting.is_halted():
            return
        for (weights, held), scale in zip(self._parts(residual), factor.tolist(), strict=True):
            exact = held.mul(-scale).add_(weights)
            if weights.element_size() > 2:
                held.copy_(weights)
                weights.copy_(exact)
            else:  # w takes half of the memory, and the other half holds what rounding loses.
                w, lost = _halves(held, weights.dtype)
                w.copy_(weights)
                lost.copy_(exact.sub_(weights.copy_(exact)))

    def take_back(self, residual: Vector, factor: np.ndarray) -> Operand:
        """Put w back, and set ``residual = factor*(w - weights)``, by the time that it is read.

        Return an operand for the residual, which a kernel must read just once.
        """
        if self._view:
            return Exchange(self._view, residual, factor, weight=-factor)
        if halting.is_halted():
            return residual
        for (weights, held), scale in zip(self._parts(residual), factor.tolist(), strict=True):
            if weights.element_size() > 2:
                w, moved = held, weights.float().mul(-scale).add_(held.mul(scale))
            else:
                w, lost = _halves(held, weights.dtype)
                moved = w.float().sub_(weights).sub_(lost).mul_(scale)
            weights.copy_(w)
            held.copy_(moved)
        return residual

    def write_carrying(self, action: Commit, residual: Vector) -> None:
        """Like `write`, but what 16-bit weights round away is added to the residual."""
        action(exact := self.read())
        if self._view is None and not halting.is_halted():
            for (weights, held), wanted in zip(self._parts(residual), exact.parts, strict=True):
                weights.copy_(wanted)
                if weights.element_size() <= 2:
                    held.sub_(wanted.sub_(weights))

    def _parts(self, vector: Vector) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        """Pair each piece of the weights, flat and in its own type, with the Vector's part."""
        for piece, part in zip(self.bucket.pieces, vector.parts, strict=True):
            tensor = self._tensors[piece.parameter.name]
            ordered = tensor.contiguous()
            yield piece.of(ordered), part
            if ordered is not tensor:
                tensor.copy_(ordered)


def _halves(flat: torch.Tensor, dtype: torch.dtype) -> tuple[torch.Tensor, torch.Tensor]:
    """See an fp32 tensor's memory as one tensor of a 16-bit type, and one in bf16."""
    halves = flat.view(torch.int16)
    return halves[: len(flat)].view(dtype), halves[len(flat) :].view(torch.bfloat16)
