"""Dense traffic inside a node whose ranks each hold the whole model."""

import functools
from collections import deque
from collections.abc import Callable, Collection, Iterable, Sequence

import torch

from slimgrad.comm.transport import Pending, Transport
from slimgrad.layout.buckets import Bucket, Parameter, Tensors, plan, write_all
from slimgrad.layout.shards import by_rows

# Buckets grow with the model, for few collectives. Two are in flight, which is then 6% of it.
_BUCKETS, _LARGEST = 32, 1 << 26

Landing = Callable[[], None]  # Waits for a bucket, and writes it to its tensors.


class Replica:
    """Ranks average their gradients, run the method each on its shards, and join the results."""

    def __init__(self, inside: Transport, trained: Sequence[Parameter], capacity: int) -> None:
        self._inside, self._trained = inside, trained
        entries = sum(parameter.room for parameter in trained)
        self._capacity = max(capacity // 2, min(entries // _BUCKETS, _LARGEST), inside.size)
        self.buckets = plan(trained, self._capacity, ())
        self.shards = [  # By rank.
            {p.name: by_rows(p, rank, inside.size) for p in trained} for rank in range(inside.size)
        ]
        self._joins: dict[frozenset[str], list[tuple[Bucket, ...]]] = {}
        self._started: list[Pending[torch.Tensor]] = []
        self._covered: set[str] = set()

    def start_mean(self, flat: torch.Tensor, names: Collection[str]) -> None:
        """Start to average, in place, an engine's own buffer that holds these gradients."""
        flat.div_(self._inside.size)
        self._started.append(self._inside.all_reduce(f"early.{len(self._started)}", flat))
        self._covered.update(names)

    def mean(self, gradients: Tensors) -> dict[str, torch.Tensor]:
        """Average the gradients in place, and return this rank's shards of them."""

        def start(index: int, bucket: Bucket) -> Landing:
            flat = _read(bucket, gradients, _type_of([bucket], gradients)).div_(self._inside.size)
            wait = self._inside.all_reduce(f"mean.{index}", flat)
            return lambda: bucket.write(gradients, bucket.cut(wait()))

        for wait in self._started:
            wait()
        rest = [parameter for parameter in self._trained if parameter.name not in self._covered]
        buckets = plan(rest, self._capacity, ()) if self._covered else self.buckets
        _two_at_a_time(start(*each) for each in enumerate(buckets))
        self.abandon()
        return self.own(gradients)

    def own(self, tensors: Tensors) -> dict[str, torch.Tensor]:
        shards = self.shards[self._inside.rank]
        return {name: shards[name].cut(tensor) for name, tensor in tensors.items()}

    def abandon(self) -> None:
        self._started, self._covered = [], set()

    def join(self, tensors: Tensors) -> None:
        """Give every rank the others' shards of these tensors."""
        own, ranks = self._inside.rank, self._inside.size
        parts = [{name: of[name].cut(t) for name, t in tensors.items()} for of in self.shards]

        def start(index: int, buckets: Sequence[Bucket]) -> Landing:
            # Padded, since a gather of unequal sizes would be an all-to-all.
            dtype, size = _type_of(buckets, tensors), max(bucket.size for bucket in buckets)
            flat = torch.empty(size, dtype=dtype, device=buckets[own].device)
            buckets[own].read(parts[own], flat)
            flat[buckets[own].size :] = 0
            message = flat.view(torch.uint8)
            wait = self._inside.all_gather(f"join.{index}", message, [len(message)] * ranks)

            def land() -> None:
                flats = wait().view(dtype).view(ranks, size)
                others = (rank for rank in range(ranks) if rank != own)
                write_all((buckets[r], parts[r], buckets[r].cut(flats[r])) for r in others)

            return land

        _two_at_a_time(start(*each) for each in enumerate(self._join_of(frozenset(tensors))))

    def _join_of(self, names: frozenset[str]) -> list[tuple[Bucket, ...]]:
        """Return each gather's buckets, by rank."""
        if names not in self._joins:
            capacity = self._capacity // self._inside.size
            by_rank = ([s for s in of.values() if s.name in names] for of in self.shards)
            self._joins[names] = [*zip(*(plan(s, capacity, ()) for s in by_rank), strict=True)]
        return self._joins[names]


def _type_of(buckets: Sequence[Bucket], tensors: Tensors) -> torch.dtype:
    """Tensors travel in their own type, as in stock, unless a bucket has several."""
    types = (tensors[piece.parameter.name].dtype for bucket in buckets for piece in bucket.pieces)
    return functools.reduce(torch.promote_types, set(types))


def _read(bucket: Bucket, tensors: Tensors, dtype: torch.dtype) -> torch.Tensor:
    flat = torch.empty(bucket.size, dtype=dtype, device=bucket.device)
    bucket.read(tensors, flat)
    return flat


@torch.no_grad()
def _two_at_a_time(landings: Iterable[Landing]) -> None:
    """One bucket travels while the next is copied, and no more take memory."""
    flying: deque[Landing] = deque()
    for landing in landings:
        flying.append(landing)
        if len(flying) == 2:
            flying.popleft()()
    while flying:
        flying.popleft()()
