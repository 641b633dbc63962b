"""Dense traffic inside a node whose ranks each hold the whole model."""

from collections import deque
from collections.abc import Callable, Collection, Mapping, Sequence

import torch

from slimgrad.comm.transport import Pending, Transport
from slimgrad.layout.buckets import Bucket, Parameter, Tensors, plan
from slimgrad.layout.shards import Shard


class Replica:
    """Ranks average their gradients, run the method each on its shards, and join the results."""

    def __init__(
        self,
        inside: Transport,
        trained: Sequence[Parameter],
        shards: Mapping[str, Shard],
        capacity: int,
    ) -> None:
        self._inside, self._trained, self._shards = inside, trained, shards
        self._capacity = max(capacity // 2, 1)  # Two are in flight.
        self.buckets = self._plan(trained)
        self._started: list[Pending[torch.Tensor]] = []
        self._covered: set[str] = set()

    def start_mean(self, flat: torch.Tensor, names: Collection[str]) -> None:
        """Start to average, in place, an engine's own buffer that holds these gradients."""
        flat.div_(self._inside.size)
        self._started.append(self._inside.all_reduce(f"early.{len(self._started)}", flat))
        self._covered.update(names)

    def mean(self, gradients: Tensors) -> dict[str, torch.Tensor]:
        """Average the gradients in place, and return this rank's shards of them."""
        for wait in self._started:
            wait()
        rest = [parameter for parameter in self._trained if parameter.name not in self._covered]
        buckets = self._plan(rest) if self._covered else self.buckets
        self._sum("mean", buckets, gradients, lambda _, flat: flat.div_(self._inside.size))
        self.abandon()
        return {name: self._shards[name].cut(gradient) for name, gradient in gradients.items()}

    def abandon(self) -> None:
        self._started, self._covered = [], set()

    def join(self, tensors: Tensors) -> None:
        """Give every rank the others' shards of these tensors."""
        self._sum("join", self.buckets, tensors, self._clear_others)

    def _plan(self, parameters: Sequence[Parameter]) -> list[Bucket]:
        entries = sum(parameter.room for parameter in parameters)
        return plan(parameters, max(self._capacity, entries >> 10), ())

    def _clear_others(self, bucket: Bucket, flat: torch.Tensor) -> None:
        """A sum then joins the shards, with no work for each of the other ranks."""
        offset = cleared = 0
        for piece in bucket.pieces:
            start, stop = self._shards[piece.parameter.name].range
            first, last = max(start, piece.start), min(stop, piece.stop)
            if first < last:
                flat[cleared : offset + first - piece.start] = 0
                cleared = offset + last - piece.start
            offset += piece.stop - piece.start
        flat[cleared:] = 0

    @torch.no_grad()
    def _sum(
        self,
        name: str,
        buckets: list[Bucket],
        tensors: Tensors,
        prepare: Callable[[Bucket, torch.Tensor], object],
    ) -> None:
        flying: deque[tuple[Bucket, Pending[torch.Tensor]]] = deque()

        def land() -> None:
            bucket, wait = flying.popleft()
            bucket.write(tensors, bucket.cut(wait()))

        for index, bucket in enumerate(buckets):
            if len(flying) == 2:
                land()
            flat = torch.empty(bucket.size, dtype=torch.float32, device=bucket.device)
            bucket.read(tensors, flat)
            prepare(bucket, flat)
            flying.append((bucket, self._inside.all_reduce(f"{name}.{index}", flat)))
        while flying:
            land()
