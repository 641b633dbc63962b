"""A bucket's weights, around the optimizer's step."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property

import numpy as np
import torch

from slimgrad import kernels
from slimgrad.codecs.codec import Codec, Cuts
from slimgrad.kernels import reports
from slimgrad.kernels.norms import joint_norm
from slimgrad.kernels.operands import Exchange, Operand, Vector
from slimgrad.layout.buckets import Bucket, Tensors
from slimgrad.work.relay import Relay
from slimgrad.work.work import Commit, Resources, Work


class UpdateWork(Work):
    """The optimizer's step cannot be taken back, so there is no guard."""

    def __init__(
        self, name: str, bucket: Bucket, resources: Resources, relay: Relay | None = None
    ) -> None:
        super().__init__(name, bucket, resources)
        self.relay = relay  # If the ranks of a node apply each other's messages.
        self._message: tuple[Codec, torch.Tensor, Cuts] | None = None
        self.is_watched = False  # Whether this step's norms are wanted.
        self.norms: list[torch.Tensor] = []  # From `watching`: of what was sent, and what is left.

    @cached_property
    def _tensors(self) -> Tensors:  # type: ignore[override]
        return self.bucket.weights()

    @contextmanager
    def watching(self, residual: Vector) -> Iterator[None]:
        """Enclose the taking of a message, which is about at right angles to what it leaves."""
        before = joint_norm(residual.parts) if self.is_watched else None
        yield
        if before is not None:
            left = joint_norm(residual.parts)
            self.norms = [(before.square() - left.square()).clamp(min=0).sqrt(), left]

    @contextmanager
    def staged(
        self, tensors: Tensors, use: str, write: bool = False, bucket: Bucket | None = None
    ) -> Iterator[Vector]:
        """Give a bucket's range of tensors for the kernels for picks, in scratch if need be.

        A dense bucket's is always in fp32.
        """
        bucket = bucket or self.bucket
        if view := bucket.view(tensors, or_bf16=not bucket.dense):
            yield view
            return
        yield (copy := bucket.read(tensors, self.scratch.take(bucket.size, bucket.device, use)))
        if write:
            bucket.write(tensors, copy)

    def count_sent(self, codec: Codec, message: torch.Tensor, cuts: Cuts = None) -> None:
        super().count_sent(codec, message, cuts)
        self._message = codec, message, cuts

    def norm_sent(self) -> torch.Tensor:
        """It is seldom asked, so it decodes this rank's message again."""
        if self._message is None:
            return self.norms[0]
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
        for weights, places in self._by_type():
            held, scale = residual.pick(places), factor[places]
            if isinstance(weights, Vector):
                kernels.assign(weights, Exchange(held, weights, 1.0, weight=-scale))
            else:
                kernels.displace(weights, held, scale)

    def take_back(self, residual: Vector, factor: np.ndarray) -> Operand:
        """Put w back, and set ``residual = factor*(w - weights)``, by the time that it is read.

        Return an operand for the residual, which a kernel must read just once.
        """
        if self._view:
            return Exchange(self._view, residual, factor, weight=-factor)
        for weights, places in self._by_type():
            held, scale = residual.pick(places), factor[places]
            if isinstance(weights, Vector):
                kernels.assign(held, Exchange(weights, held, scale, weight=-scale))
            else:
                kernels.take_back(weights, held, scale)
        return residual

    def write_carrying(self, action: Commit, residual: Vector) -> None:
        """Like `write`, but what 16-bit weights round away is added to the residual."""
        action(exact := self.read())
        for weights, places in () if self._view else self._by_type():
            if isinstance(weights, Vector):
                kernels.assign(weights, exact.pick(places))
            else:
                kernels.round_into(weights, residual.pick(places), exact.pick(places))

    def _by_type(self) -> Iterator[tuple[Vector | list[torch.Tensor], list[int]]]:
        """Give the flat pieces of the weights, and their places: in fp32, and in each 16-bit type.

        Those that kernels cannot work on are copied, and copied back at the end.
        """
        pieces = self.bucket.pieces
        if self._view:
            yield self._view, list(range(len(pieces)))
            return
        given = [self._tensors[piece.parameter.name] for piece in pieces]
        ordered = [(t.float() if t.itemsize > 4 else t).contiguous() for t in given]
        for dtype in dict.fromkeys(tensor.dtype for tensor in ordered):
            places = [i for i, tensor in enumerate(ordered) if tensor.dtype is dtype]
            parts = [pieces[i].of(ordered[i]) for i in places]
            yield Vector(parts) if dtype is torch.float32 else parts, places
        for tensor, copy in zip(given, ordered, strict=True):
            if copy is not tensor:
                tensor.copy_(copy)
