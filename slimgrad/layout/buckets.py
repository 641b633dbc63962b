"""Grouping parameters into buckets.

A bucket is one flat range of indices over its parameters. Kernels read and write the gradients
where autograd put them, so it has no buffer of its own.
"""

import copy
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property

import torch

from slimgrad.errors import ConfigError
from slimgrad.kernels.copies import copy_each
from slimgrad.kernels.operands import (
    WHOLE,
    Ranges,
    Spans,
    Vector,
    ceil_div,
    is_addressable,
    is_plain,
)

MOST_BUCKETS = 1 << 16

Tensors = Mapping[str, torch.Tensor]  # By parameter name.


@dataclass(frozen=True, eq=False)
class Parameter:
    name: str
    weights: torch.Tensor  # What the optimizer updates.
    group: int | None = 0  # Its place in the optimizer's param_groups, or None if it has none.
    # If each rank needs only a part of the reduced gradient: that range, rank by rank.
    owned: tuple[tuple[int, int], ...] | None = None
    model: torch.Tensor | None = None  # The model's own tensor, if `weights` is a master copy.

    @property
    def shape(self) -> list[int]:
        return list(self.weights.shape)

    @property
    def room(self) -> int:
        """The entries that it counts for when buckets are planned."""
        return self.weights.numel()

    @property
    def held(self) -> torch.Tensor:
        """The tensor that an optimizer is given."""
        return self.weights

    @property
    def gradient(self) -> torch.Tensor | None:
        """What the script finds in `.grad`."""
        gradient = (self.weights if self.model is None else self.model).grad
        return gradient.to_dense() if gradient is not None and gradient.is_sparse else gradient

    def in_group(self, group: int | None) -> "Parameter":
        if group == self.group:
            return self
        vars(other := copy.copy(self)).update(group=group)
        return other


@dataclass(frozen=True)
class Piece:
    """A range of a parameter's entries, in row-major order."""

    parameter: Parameter
    start: int
    stop: int

    @cached_property
    def span(self) -> slice:
        whole = self.stop - self.start == self.parameter.weights.numel()
        return WHOLE if whole else slice(self.start, self.stop)

    def of(self, tensor: torch.Tensor) -> torch.Tensor:
        """Return the range, flat. It is a view if the tensor is contiguous."""
        flat = tensor.reshape(-1)
        return flat if self.span is WHOLE else flat[self.span]


@dataclass(eq=False)
class Bucket:
    dense: bool  # Excluded from compression.
    owner: int | None = None  # The one rank that needs the result, or None for all.
    pieces: list[Piece] = field(default_factory=list)
    size: int = 0
    # What the pieces count for. Unlike them, it is the same for every shard of the parameters.
    rooms: list[Piece] = field(default_factory=list)
    _spans: tuple[list[int], Spans] | None = field(default=None, init=False, repr=False)

    @cached_property
    def parameters(self) -> list[Parameter]:
        return parameters_in([self])

    def fill(self, parameters: Mapping[str, Parameter]) -> "Bucket":
        """Take the pieces from these shards, which may not fill their room."""
        for room in self.rooms:
            size = (parameter := parameters[room.parameter.name]).weights.numel()
            self.pieces.append(Piece(parameter, min(room.start, size), min(room.stop, size)))
        # It keeps a piece, for its device.
        self.pieces = [p for p in self.pieces if p.start < p.stop] or self.pieces[:1]
        self.size = sum(piece.stop - piece.start for piece in self.pieces)
        return self

    @property
    def device(self) -> torch.device:
        return self.pieces[0].parameter.weights.device

    def cuts(self, ranks: int) -> tuple[int, ...]:
        return shard_cuts(self.size, ranks)

    def shard(self, rank: int, ranks: int) -> tuple[int, int]:
        """Return the range that a rank serves."""
        cuts = self.cuts(ranks)
        return cuts[rank], cuts[rank + 1]

    def weights(self) -> dict[str, torch.Tensor]:
        return {parameter.name: parameter.weights.data for parameter in self.parameters}

    def pieces_within(self, start: int, stop: int) -> list[Piece]:
        pieces, offset = [], 0
        for piece in self.pieces:
            shift = piece.start - offset
            first, last = max(piece.start, start + shift), min(piece.stop, stop + shift)
            if first < last:
                pieces.append(Piece(piece.parameter, first, last))
            offset += piece.stop - piece.start
        return pieces

    def view(self, tensors: Tensors, or_bf16: bool = False) -> Vector | None:
        """Return the tensors' own memory, or None if kernels cannot work on it."""
        given = [tensors[parameter.name] for parameter in self.parameters]
        if not all(map(is_addressable if or_bf16 else is_plain, given)):
            return None
        lengths = [tensor.numel() for tensor in given]
        if self._spans is None or self._spans[0] != lengths:
            index = {parameter: i for i, parameter in enumerate(self.parameters)}
            spans = ((index[piece.parameter], piece.span) for piece in self.pieces)
            self._spans = lengths, Spans.within(lengths, spans)
        # An alias keeps the memory, even if the script gives its tensor other data.
        return Ranges([tensor.data for tensor in given], self._spans[1])

    def cut(self, flat: torch.Tensor) -> Vector:
        return Vector(flat[: self.size].split([piece.stop - piece.start for piece in self.pieces]))

    def read(self, tensors: Tensors, into: torch.Tensor) -> Vector:
        """Copy tensors of any type and stride into a flat buffer."""
        vector = self.cut(into)
        copy_each(vector.parts, [p.of(tensors[p.parameter.name]) for p in self.pieces])
        return vector

    def write(self, tensors: Tensors, vector: Vector) -> None:
        write_all([(self, tensors, vector)])


def write_all(writes: Iterable[tuple[Bucket, Tensors, Vector]]) -> None:
    """Copy each Vector to its bucket's range of the tensors, in few launches."""
    targets, sources, strided = [], [], []
    for bucket, tensors, vector in writes:
        ordered = {p.name: tensors[p.name].contiguous() for p in bucket.parameters}
        targets += [piece.of(ordered[piece.parameter.name]) for piece in bucket.pieces]
        sources += vector.parts
        strided += [(tensors[n], t) for n, t in ordered.items() if t is not tensors[n]]
    copy_each(targets, sources)
    for tensor, row_major in strided:
        tensor.copy_(row_major)


def parameters_in(buckets: Iterable[Bucket]) -> list[Parameter]:
    """Return them in order, and each once, though it may span several buckets."""
    return list({piece.parameter: None for bucket in buckets for piece in bucket.pieces})


@cache
def shard_cuts(size: int, ranks: int) -> tuple[int, ...]:
    """Return where each rank's shard of a bucket starts, and where the last one ends."""
    return tuple(size * rank // ranks for rank in range(ranks + 1))


def plan(
    parameters: Sequence[Parameter],
    capacity: int,
    dense: Collection[str],
    sections: Mapping[int | None, int] | None = None,
    dense_below: int = 0,
) -> list[Bucket]:
    """Fill buckets from the last parameter to the first, roughly as backward produces them.

    A parameter is split only between owners, or if it is larger than a bucket. Buckets are listed
    as they fill. `sections` labels the optimizer's groups: a bucket has only one label.
    """
    entries = sum(parameter.room for parameter in parameters)
    if entries > capacity * MOST_BUCKETS:
        raise ConfigError(
            f"bucket_size={capacity} would cut {entries:,} entries into more than "
            f"{MOST_BUCKETS:,} buckets. Raise it to at least {ceil_div(entries, MOST_BUCKETS):,}."
        )
    filling: dict[tuple[bool, int | None, torch.device, int], Bucket] = {}
    taken: dict[Bucket, int] = {}  # Room, in the order of the last addition.
    for parameter in reversed(parameters):
        for rank, (first, last) in enumerate(parameter.owned or [(0, parameter.room)]):
            owner = rank if parameter.owned else None
            section = (sections or {}).get(parameter.group, 0)
            kind = parameter.name in dense, owner, parameter.weights.device, section
            for start in range(first, last, capacity):
                stop = min(start + capacity, last)
                if kind not in filling or taken[filling[kind]] + stop - start > capacity:
                    filling[kind] = Bucket(*kind[:2])
                bucket = filling[kind]
                bucket.rooms.append(Piece(parameter, start, stop))
                taken[bucket] = taken.pop(bucket, 0) + stop - start
    for bucket in taken:
        bucket.dense |= taken[bucket] < dense_below
    by_name = {parameter.name: parameter for parameter in parameters}
    return [bucket.fill(by_name) for bucket in taken]
