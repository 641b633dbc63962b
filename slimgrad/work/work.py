"""What both kinds of work share: the bucket's tensors, its state and the transport."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import NamedTuple, TypeVar

import torch

from slimgrad.comm.transport import Transport
from slimgrad.kernels.operands import Operand, Sparse, Vector
from slimgrad.layout.buckets import Bucket, Tensors, shard_cuts
from slimgrad.layout.scratch import Scratch
from slimgrad.layout.state import Store, roles_of

T = TypeVar("T")

Commit = Callable[[Vector], None]  # Updates the state, and writes the result to its argument.


class Resources(NamedTuple):
    transport: Transport
    store: Store
    scratch: Scratch


class Work:
    """Kernels work in the tensors' own memory. Strided and narrow ones are staged in scratch."""

    def __init__(self, name: str, bucket: Bucket, tensors: Tensors, resources: Resources) -> None:
        self.name, self.bucket, self._tensors = name, bucket, tensors
        self.transport, self._store, self.scratch = resources
        self._view = bucket.view(tensors)
        self.sent = bucket.size  # Entries.
        # Gives the numbers in this rank's message. It is seldom asked, so it may decode that.
        self.numbers: Callable[[], list[torch.Tensor]] = list

    @cached_property
    def shape(self) -> Vector:
        """A Vector with the bucket's parts, whose values mean nothing."""
        return self._view or self.bucket.cut(self._buffer())

    @property
    def cuts(self) -> tuple[int, ...]:
        return shard_cuts(self.bucket.size, self.transport.size)

    def state(self, state_type: type[T]) -> T:
        return state_type(**{field: self._field(field) for field in roles_of(state_type)})

    def read(self) -> Vector:
        """Return the tensors in fp32. The values are valid until the method next yields."""
        return self._view or self.bucket.read(self._tensors, self._buffer())

    def watch(self, result: torch.Tensor) -> None:
        """Show the guard a result that may hold inf or NaN, if there is a guard."""

    def watch_messages(self, received: Sequence[Operand]) -> None:
        """The same, for decoded messages."""

    def count_sent(self, sent: Sequence[Operand], shapes: Sequence[Vector]) -> None:
        self.numbers = lambda: [numbers for operand in sent for numbers in operand.numbers]
        pairs = zip(sent, shapes, strict=True)
        self.sent = sum(len(p.indices) if isinstance(p, Sparse) else of.size for p, of in pairs)

    def _field(self, field: str) -> Vector:
        return self._store.vector(field, self.bucket)

    def _buffer(self, use: str = "staging") -> torch.Tensor:
        return self.scratch.take(self.bucket.size, self.bucket.device, use)
