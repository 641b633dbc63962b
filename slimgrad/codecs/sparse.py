"""Sparse messages: the count, the indices, then the values."""

import torch

from slimgrad import kernels
from slimgrad.codecs import message as framing
from slimgrad.codecs.message import Packet
from slimgrad.codecs.values import FORMATS, ScaledSigns
from slimgrad.kernels.operands import IndexCode, Operand, Sparse, Vector, shape_of


def share_of(size: int, density: float) -> int:
    """Return k: the share `density` of the entries, and at least one."""
    return min(max(round(density * size), 1), size)


class SparseCodec:
    """Carries entries that were picked already. A message is never larger than the entries."""

    def __init__(self, values: str) -> None:
        self.values = FORMATS[values]

    def size(self, shape: Vector) -> int | None:
        return None

    def pack(self, picked: Sparse, shape: Vector) -> Packet:
        count = self._count_sent(shape.size, len(picked.indices))
        if count > len(picked.indices):
            dense = picked.values.new_zeros(count).index_add_(0, picked.indices, picked.values)
            picked = Sparse(torch.arange(count, dtype=torch.int32, device=shape.device), dense)
        words = kernels.pack_indices(picked.indices, IndexCode.smallest(shape.size, count))
        data = self.values.encode(picked.values)
        rounded = Sparse(picked.indices, self.values.decode(data, count))
        return Packet(framing.frame(count, [words, data]), rounded)

    def decode(self, message: torch.Tensor, shape: Vector) -> Sparse:
        count = self._count_in(message, shape.size)
        words, data = framing.unframe(message, self._sections(shape.size, count))
        code = IndexCode.smallest(shape.size, count)
        indices = kernels.unpack_indices(words.view(torch.int64), code)
        return Sparse(indices, self.values.decode(data, count))

    def _count_in(self, message: torch.Tensor, size: int) -> int:
        return framing.read_count(message, size)

    def _sections(self, size: int, count: int) -> list[int]:
        return [8 * IndexCode.smallest(size, count).words, self.values.size(count)]

    def _count_sent(self, size: int, count: int) -> int:
        # Near a density of 1, zeros cost less than indices.
        sparse, full = (framing.framed_size(self._sections(size, n)) for n in (count, size))
        return count if sparse <= full or isinstance(self.values, ScaledSigns) else size


class TopKCodec(SparseCodec):
    """Keeps the k largest entries, so its messages have a known size."""

    def __init__(self, density: float, values: str) -> None:
        super().__init__(values)
        self.density = density

    def size(self, shape: Vector) -> int:
        return framing.framed_size(self._sections(shape.size, self.count(shape.size)))

    def encode(self, source: Operand) -> Packet:
        shape = shape_of(source)
        return self.pack(kernels.top_k(source, share_of(shape.size, self.density)), shape)

    def count(self, size: int) -> int:
        """Return the entries in a message."""
        return self._count_sent(size, share_of(size, self.density))

    def _count_in(self, message: torch.Tensor, size: int) -> int:
        return self.count(size)
