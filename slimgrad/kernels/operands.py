"""What kernels work on.

Arithmetic on operands is lazy: ``gradient + residual - sent`` is a `Sum`, which a kernel
evaluates in one pass over memory with no temporary. So a method reads like its equations.
"""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch

WORD = 64  # Bits are packed into little-endian words of this size.
NAN_BITS = 0x7FC00000
MAX_VECTORS = 3  # In one Sum. Their addresses then stay in registers.
WHOLE = slice(None)
_TAGS = {torch.float32: 0, torch.bfloat16: 1}

# One number, or one for each part of a Vector.
Weight = float | np.ndarray


def ceil_div(a: int, b: int) -> int:
    return (a + b - 1) // b


class Operand:
    """A vector of fp32 numbers, in some form."""

    senders = 1  # How many ranks' messages it adds up.

    @property
    def terms(self) -> tuple[tuple[Weight, Operand], ...]:
        return ((1.0, self),)

    def __add__(self, other: Operand) -> Sum:
        return Sum(self.terms + other.terms)

    def __sub__(self, other: Operand) -> Sum:
        return self + other * -1.0

    def __mul__(self, factor: Weight) -> Sum:
        return Sum(tuple((weight * factor, operand) for weight, operand in self.terms))


class Sum(Operand):
    """Weighted operands, added in fp32: the Vectors in order, then the others in order.

    The Vectors of one Sum are cut into parts at the same places.
    """

    def __init__(self, terms: tuple[tuple[Weight, Operand], ...]) -> None:
        self._terms = terms

    @property
    def terms(self) -> tuple[tuple[Weight, Operand], ...]:
        return self._terms


class Vector(Operand):
    """Flat, contiguous fp32 tensors, read and written in place as if they were joined.

    For the kernels for picks, `sketch` and `scale`, any part may be in bf16. They compute in fp32.
    """

    def __init__(self, parts: Sequence[torch.Tensor]) -> None:
        self.parts = self._tensors = list(parts)
        self.sizes = [part.numel() for part in self.parts]
        self.offsets = list(accumulate(self.sizes, initial=0))
        self.size = self.offsets[-1]
        self.device = self.parts[0].device

    @cached_property
    def addresses(self) -> tuple[int, ...]:
        # Raw addresses reach compiled code, so this is the last place to catch a wrong layout.
        if not all(map(is_plain, self._tensors)):
            raise TypeError("the parts of a Vector must be contiguous fp32 tensors")
        return self._starts()

    @cached_property
    def tagged(self) -> tuple[int, ...]:
        """The addresses, with 1 added for a part in bf16."""
        if not all(map(is_addressable, self._tensors)):
            raise TypeError("the parts of a Vector must be contiguous fp32 or bf16 tensors")
        return self._starts()

    def _starts(self) -> tuple[int, ...]:
        return tuple([tensor.data_ptr() + _TAGS[tensor.dtype] for tensor in self._tensors])

    def slice(self, start: int, stop: int) -> Vector:
        if start == stop:
            return Vector([self.parts[0][:0]])
        first, last = bisect_right(self.offsets, start) - 1, bisect_left(self.offsets, stop) - 1
        parts = self.parts[first : last + 1]
        parts[-1] = parts[-1][: stop - self.offsets[last]]
        parts[0] = parts[0][start - self.offsets[first] :]
        return Vector(parts)

    def pick(self, places: Sequence[int]) -> Vector:
        """Return the parts at these rising places."""
        return self if len(places) == len(self.sizes) else Vector([self.parts[i] for i in places])

    def split(self, sizes: Sequence[Sequence[int]]) -> Vector:
        """Cut each part into pieces of these sizes."""
        pairs = zip(self.parts, sizes, strict=True)
        return Vector([piece for part, of in pairs for piece in part.split_with_sizes(of)])

    def joined(self) -> torch.Tensor:
        """Return a copy as one tensor."""
        return torch.cat(self.parts)

    def copy_(self, flat: torch.Tensor) -> None:
        for part, source in zip(self.parts, flat.split(self.sizes), strict=True):
            part.copy_(source)


class Spans(NamedTuple):
    """Where the parts of `Ranges` lie. It can be kept for as long as the tensors' sizes stay."""

    starts: list[tuple[int, int]]  # Each one's tensor, by its index, and its first entry there.
    sizes: list[int]
    offsets: list[int]

    @classmethod
    def within(cls, lengths: Sequence[int], spans: Iterable[tuple[int, slice]]) -> Spans:
        ranges = [(index, range(lengths[index])[span]) for index, span in spans]
        sizes = [len(span) for _, span in ranges]
        return cls([(i, span.start) for i, span in ranges], sizes, [*accumulate(sizes, initial=0)])


class Ranges(Vector):
    """Ranges of contiguous tensors of any shape, or with no `spans` all of each.

    Most kernels need only their addresses, and a view of each would cost more Python than the rest
    of the call. So the parts are made when they are first asked for. Whoever keeps it while the
    script runs must give it aliases, since a script may give its own tensors other memory.
    """

    def __init__(self, tensors: Iterable[torch.Tensor], spans: Spans | None = None) -> None:
        self._tensors = list(tensors)
        self._places = spans and spans.starts
        self.sizes = spans.sizes if spans else [tensor.numel() for tensor in self._tensors]
        self.offsets = spans.offsets if spans else list(accumulate(self.sizes, initial=0))
        self.size, self.device = self.offsets[-1], self._tensors[0].device

    @cached_property
    def parts(self) -> list[torch.Tensor]:  # type: ignore[override]
        flat = [tensor.view(-1) for tensor in self._tensors]
        if not self._places:
            return flat
        pairs = zip(self._places, self.sizes, strict=True)
        return [flat[index][start : start + size] for (index, start), size in pairs]

    def _starts(self) -> tuple[int, ...]:
        bases = super()._starts()
        if not self._places:
            return bases
        return tuple([bases[i] + start * (2 if bases[i] & 1 else 4) for i, start in self._places])


def is_plain(tensor: torch.Tensor) -> bool:
    """Say whether all kernels can work in its memory."""
    return tensor.dtype is torch.float32 and tensor.is_contiguous()


def is_addressable(tensor: torch.Tensor) -> bool:
    """Say whether those can that take bf16 too."""
    return tensor.dtype in _TAGS and tensor.is_contiguous()


class Exchange(Sum):
    """``weight * gradient + decay * state + rest``, for a kernel that also updates the state.

    Afterwards the state holds the first two terms' sum, and the gradient's memory holds the old
    state. One pass thus does the addition and keeps a way back, with no further memory.
    """

    def __init__(
        self,
        gradient: Vector,
        state: Vector,
        decay: Weight,
        rest: Operand | None = None,
        weight: Weight = 1.0,
    ) -> None:
        super().__init__(((weight, gradient), (decay, state), *(rest.terms if rest else ())))
        self.gradient, self.state = gradient, state
        self.afterwards = state + rest if rest else state


@dataclass(frozen=True, eq=False)
class Sparse(Operand):
    """fp32 values at strictly rising int32 indices, and zero elsewhere."""

    indices: torch.Tensor
    values: torch.Tensor


@dataclass(frozen=True, eq=False)
class SparseRows(Operand):
    """The sum of Sparse operands of one length, which are the rows, and are added in order."""

    indices: torch.Tensor
    values: torch.Tensor

    def __post_init__(self) -> None:
        if self.indices.dim() != 2 or self.indices.shape != self.values.shape:
            raise ValueError("SparseRows needs two matrices of one shape")


@dataclass(frozen=True, eq=False)
class Signs(Operand):
    """One bit an entry, set if it is negative, and one fp32 scale a block.

    Each part of the Vector that it stands for starts a new word and a new block.
    """

    words: torch.Tensor
    scales: torch.Tensor
    block: int


@dataclass(frozen=True)
class IndexCode:
    """How `count` rising indices below `size` are packed; both ends can derive it.

    Elias-Fano stores the `low` bits of each index as they are, then sets bit ``high + i`` for
    the i-th index. A bitmap is the same with no low bits and without the ``+ i``.
    """

    size: int
    count: int
    low: int
    bitmap: bool

    @classmethod
    def smallest(cls, size: int, count: int) -> IndexCode:
        low = (size // max(count, 1)).bit_length() - 1
        elias_fano = cls(size, count, max(low, 0), bitmap=False)
        bitmap = cls(size, count, 0, bitmap=True)
        return elias_fano if elias_fano.words <= bitmap.words else bitmap

    @property
    def low_words(self) -> int:
        return ceil_div(self.count * self.low, WORD)

    @property
    def words(self) -> int:
        if self.count in (0, self.size):
            return 0
        high_bits = self.size if self.bitmap else ((self.size - 1) >> self.low) + self.count
        return self.low_words + ceil_div(high_bits, WORD)


def mean(operands: Sequence[Operand]) -> Sum:
    """Return the mean over all their senders, which is zero if there are none."""
    terms = tuple(term for operand in operands for term in operand.terms)
    return Sum(terms) * (1 / max(sum(operand.senders for operand in operands), 1))


def shape_of(source: Operand) -> Vector:
    """Return the first Vector of a Sum, which gives its size, parts and device."""
    for _, term in _terms_of(source):
        if isinstance(term, Vector):
            return term
    raise TypeError(f"{type(source).__name__} has no Vector to give it a shape")


def check_terms(source: Operand, *coded: type[Operand]) -> None:
    """Raise TypeError unless the source is a Sum of a few Vectors, and of these `coded` kinds."""
    vectors = 0
    for _, term in _terms_of(source):
        if isinstance(term, Vector):
            vectors += 1
        elif not isinstance(term, coded):
            known = ", ".join(["Vector", *(kind.__name__ for kind in coded)])
            raise TypeError(f"this kernel cannot add a {type(term).__name__}, only: {known}")
    if vectors > MAX_VECTORS:
        raise TypeError(f"a kernel adds at most {MAX_VECTORS} Vectors, not {vectors}")


def check_vector(vector: Vector) -> None:
    if not isinstance(vector, Vector):
        raise TypeError(f"this kernel needs a Vector, not a {type(vector).__name__}")


def check_factor(factor: torch.Tensor, vector: Vector) -> None:
    check_vector(vector)
    if (factor.numel(), factor.dtype, factor.device) != (1, torch.float32, vector.device):
        raise ValueError(f"a factor must be one fp32 number on {vector.device}")


def check_halves(weights: Sequence[torch.Tensor], *vectors: Vector) -> None:
    """Raise unless the weights are flat, of one 16-bit type, and cut like the Vectors."""
    types = {part.dtype for part in weights}
    if types not in ({torch.bfloat16}, {torch.half}) or not all(p.is_contiguous() for p in weights):
        raise TypeError("this kernel needs contiguous weights, all in bf16 or all in fp16")
    if any(vector.sizes != [len(part) for part in weights] for vector in vectors):
        raise ValueError("the weights must have the same parts as the Vectors")


def _terms_of(source: Operand) -> tuple[tuple[Weight, Operand], ...]:
    if not isinstance(source, Operand):
        raise TypeError(f"a kernel needs an Operand, not a {type(source).__name__}")
    return source.terms
