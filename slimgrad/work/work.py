"""What both kinds of work share: the bucket's tensors, its state and the transport."""

from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple, TypeVar

import torch

from slimgrad.codecs.codec import Codec, Cuts
from slimgrad.comm.owners import ToOwners
from slimgrad.comm.transport import Transport
from slimgrad.kernels.operands import Vector
from slimgrad.kernels.reports import Reports
from slimgrad.layout.buckets import Bucket, Tensors
from slimgrad.layout.scratch import Scratch
from slimgrad.layout.state import Store, roles_of

T = TypeVar("T")

Commit = Callable[[Vector], None]  # Updates the state, and writes the result to its argument.


class Resources(NamedTuple):
    transport: Transport
    store: Store
    scratch: Scratch
    owners: ToOwners
    reports: Reports


class Work:
    """Kernels work in the tensors' own memory. Strided and narrow ones are staged in scratch."""

    _tensors: Tensors

    def __init__(self, name: str, bucket: Bucket, resources: Resources) -> None:
        self.name, self.bucket = name, bucket
        self.transport, self._store, self.scratch, self.owners, self._reports = resources
        self.sent = bucket.size  # Entries.

    @cached_property
    def _view(self) -> Vector | None:
        return self.bucket.view(self._tensors)

    @property
    def report(self) -> torch.Tensor:
        """Of what this rank's result is made of."""
        return self._reports.named(self.name, self.bucket.device)

    @property
    def server_report(self) -> torch.Tensor:
        """Of what this rank receives as a server."""
        return self._reports.named(f"{self.name}.server", self.bucket.device)

    @cached_property
    def shape(self) -> Vector:
        """A Vector with the bucket's parts, whose values mean nothing."""
        return self._view or self.bucket.cut(self._buffer())

    @property
    def cuts(self) -> tuple[int, ...]:
        return self.bucket.cuts(self.transport.size)

    @property
    def recent_sizes(self) -> list[list[int]]:
        """Of the ranks' last few messages for this bucket, if those vary."""
        return self._store.recent_sizes.setdefault(self.bucket, [])

    def state(self, state_type: type[T]) -> T:
        return state_type(**{field: self._field(field) for field in roles_of(state_type)})

    def read(self) -> Vector:
        """Return the tensors in fp32. The values are valid until the method next yields."""
        return self._view or self.bucket.read(self._tensors, self._buffer())

    def watch(self, result: torch.Tensor) -> None:
        """Show the guard a result that may hold inf or NaN, if there is a guard."""

    def count_sent(self, codec: Codec, message: torch.Tensor, cuts: Cuts = None) -> None:
        self.sent = codec.layout(self.shape, cuts).entries

    def served(self, vector: Vector) -> Vector:
        """Return the range of a bucket's Vector that this rank serves."""
        return vector.slice(*self.bucket.shard(self.transport.rank, self.transport.size))

    def _field(self, field: str) -> Vector:
        return self._store.vector(field, self.bucket)

    def _buffer(self, use: str = "staging") -> torch.Tensor:
        return self.scratch.take(self.bucket.size, self.bucket.device, use)
