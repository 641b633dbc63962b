"""The tensors that a method keeps from step to step. They belong to parameters, not buckets."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, fields
from enum import Enum
from typing import Annotated, Any, get_args

import torch

from slimgrad.kernels.operands import Vector
from slimgrad.layout.buckets import Bucket, Parameter, Piece

Whole = dict[str, dict[str, torch.Tensor]]  # Field, parameter name: a tensor of its shape.
Served = dict[str, dict[str, dict[int, torch.Tensor]]]  # Field, parameter name, start: a range.


class Role(Enum):
    """What a field of a method's state is, and so what becomes of it on other ranks."""

    RESIDUAL = "what this rank has yet to send; ranks pool their mean"
    SERVER_RESIDUAL = "the same, for the shard that this rank serves; it goes to the new server"
    AVERAGED = "any other field of which ranks pool their mean"
    COMMON = "the same on every rank"
    PRIVATE = "it starts afresh on other ranks"
    TRANSIENT = "it means nothing between steps, and is not saved"


# A method's state is a dataclass whose fields have these types.
Residual = Annotated[Vector, Role.RESIDUAL]
ServerResidual = Annotated[Vector, Role.SERVER_RESIDUAL]
Averaged = Annotated[Vector, Role.AVERAGED]
Common = Annotated[Vector, Role.COMMON]
Private = Annotated[Vector, Role.PRIVATE]
Transient = Annotated[Vector, Role.TRANSIENT]

Roles = Mapping[str, Role]  # By field.


@dataclass(frozen=True)
class NoState:
    pass


@dataclass(frozen=True)
class OneWay:
    residual: Residual


@dataclass(frozen=True)
class TwoWay(OneWay):
    server_residual: ServerResidual


def roles_of(state_type: Any) -> Roles:
    return {field.name: get_args(field.type)[1] for field in fields(state_type)}


class Store:
    """One rank's state. It is made as zeros on first use, and is fp32 unless `narrow` names it.

    `whole` fields have an entry for each entry of a parameter. `served` fields cover only the
    shard of each compressed bucket that this rank serves.
    """

    def __init__(
        self,
        rank: int,
        ranks: int,
        roles: Roles,
        whole: Whole,
        served: Served,
        narrow: Collection[str],
    ) -> None:
        self._rank, self._ranks, self._roles, self.narrow = rank, ranks, roles, narrow
        self.served = {f: served.get(f, {}) for f in roles if roles[f] is Role.SERVER_RESIDUAL}
        self.whole = {f: whole.get(f, {}) for f in roles if f not in self.served}
        self._vectors: dict[tuple[str, Bucket], Vector] = {}
        self.recent_sizes: dict[Bucket, list[list[int]]] = {}  # They change no result.

    def vector(self, field: str, bucket: Bucket) -> Vector:
        if (field, bucket) not in self._vectors:
            if field in self.whole:
                parts = [piece.of(self.tensor(field, piece.parameter)) for piece in bucket.pieces]
            else:
                parts = [self._served_part(field, piece) for piece in self._shard(bucket)]
            self._vectors[field, bucket] = Vector(parts or [torch.empty(0, device=bucket.device)])
        return self._vectors[field, bucket]

    def tensor(self, field: str, parameter: Parameter) -> torch.Tensor:
        weights, dtype = (
            parameter.weights,
            torch.bfloat16 if field in self.narrow else torch.float32,
        )
        return _fetch(self.whole[field], parameter.name, weights.shape, weights.device, dtype)

    def residuals(self) -> Iterator[torch.Tensor]:
        """Give all that this rank has yet to send, as a worker and as a server."""
        for field, by_name in self.whole.items():
            if self._roles[field] is Role.RESIDUAL:
                yield from by_name.values()
        for ranges_by_name in self.served.values():
            for ranges in ranges_by_name.values():
                yield from ranges.values()

    def scale(self, fields: Collection[str], factor: float) -> None:
        for field in fields:
            served = (t for ranges in self.served.get(field, {}).values() for t in ranges.values())
            for tensor in (*self.whole.get(field, {}).values(), *served):
                tensor.mul_(factor)

    def size(self, entries: int, fields: Collection[str]) -> int:
        """Return the bytes that these fields come to take for so many entries."""
        whole = sum(2 if field in self.narrow else 4 for field in self.whole if field in fields)
        return int((whole + 4 * len(self.served.keys() & fields) / self._ranks) * entries)

    def serve_only(self, fields: Collection[str]) -> None:
        """Let go of what a server has left over from a run on more nodes."""
        for field in self.served.keys() - fields:
            self.served[field].clear()

    def tensors(self, name: str | None = None, served: bool = False) -> Iterator[torch.Tensor]:
        """Give the `whole` tensors or else the `served` ones, of one parameter or of all."""
        fields: Mapping[str, dict[str, Any]] = self.served if served else self.whole
        for by_name in fields.values():
            for key in by_name.keys() if name is None else by_name.keys() & {name}:
                yield from by_name[key].values() if served else [by_name[key]]

    def saved(self) -> tuple[Whole, Served]:
        kept = (field for field in self.whole if self._roles[field] is not Role.TRANSIENT)
        return (
            {field: self.whole[field] for field in kept if self.whole[field]},
            {field: held for field, held in self.served.items() if held},
        )

    def is_misplaced(self, buckets: Iterable[Bucket]) -> bool:
        """Say whether this rank holds a served range that these buckets give to another."""
        own = {(p.parameter.name, p.start, p.stop) for b in buckets for p in self._shard(b)}
        return any(
            (name, start, start + len(tensor)) not in own
            for by_name in self.served.values()
            for name, ranges in by_name.items()
            for start, tensor in ranges.items()
        )

    def forget_buckets(self) -> None:
        self._vectors.clear()
        self.recent_sizes.clear()

    def reshard(
        self, buckets: list[Bucket], all_reduce: Callable[[torch.Tensor], torch.Tensor]
    ) -> None:
        """Hand served ranges to the ranks that now serve them. All ranks call it."""
        self.forget_buckets()
        served: Served = {field: {} for field in self.served}
        for field, old in self.served.items():
            for bucket in buckets:
                flat = torch.zeros(bucket.size, dtype=torch.float32, device=bucket.device)
                for piece, part in zip(bucket.pieces, bucket.cut(flat).parts, strict=True):
                    for start, tensor in old.get(piece.parameter.name, {}).items():
                        first, last = max(start, piece.start), min(start + len(tensor), piece.stop)
                        if first < last:
                            overlap = tensor[first - start : last - start]
                            part[first - piece.start : last - piece.start] = overlap
                total = bucket.cut(all_reduce(flat))
                shard = total.slice(*bucket.shard(self._rank, self._ranks))
                for piece, part in zip(self._shard(bucket), shard.parts, strict=False):
                    served[field].setdefault(piece.parameter.name, {})[piece.start] = part.clone()
        self.served = served

    def _shard(self, bucket: Bucket) -> list[Piece]:
        return [] if bucket.dense else bucket.pieces_within(*bucket.shard(self._rank, self._ranks))

    def _served_part(self, field: str, piece: Piece) -> torch.Tensor:
        ranges = self.served[field].setdefault(piece.parameter.name, {})
        device = piece.parameter.weights.device
        return _fetch(ranges, piece.start, (piece.stop - piece.start,), device, torch.float32)


def _fetch(
    store: dict, key: str | int, shape: tuple[int, ...], device: torch.device, dtype: torch.dtype
) -> torch.Tensor:
    if key not in store:
        store[key] = torch.zeros(shape, dtype=dtype, device=device)
    store[key] = store[key].to(device, dtype).view(shape)  # It may have just been loaded.
    return store[key]
