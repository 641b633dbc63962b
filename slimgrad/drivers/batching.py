"""Which buckets an update exchanges as one, and whose messages a node passes on.

Neither changes a result. All ranks decide alike, since they look only at the buckets' rooms.
"""

from collections.abc import Collection, Hashable, Iterator, Sequence
from itertools import groupby
from typing import Any, NamedTuple

from slimgrad.drivers.driver import Context
from slimgrad.kernels import readback
from slimgrad.kernels.operands import is_addressable
from slimgrad.layout.buckets import Bucket, parameters_in
from slimgrad.layout.merging import merge
from slimgrad.layout.state import Role, roles_of
from slimgrad.methods.method import UpdateMethod
from slimgrad.work.relay import Relay
from slimgrad.work.replica import Replica

_BUCKETS = 64  # Full ones in a batch, at most. So a small `bucket_size` still makes small messages.
_ENTRIES = 1 << 28  # That a batch writes, at most.


class Batch(NamedTuple):
    bucket: Bucket
    first: Bucket  # Of those that it is made of.
    relay: Relay | None = None


class Batching:
    """Where the host only queues work, a bucket costs it as much time as a large batch does."""

    def __init__(self, method: UpdateMethod[Any, Any], context: Context) -> None:
        self.buckets, self._method, self._context = context.buckets, method, context
        self._sections = method.sections
        roles = roles_of(method.state_for(context.meter.size)).values()
        self._servers = context.meter.size if Role.SERVER_RESIDUAL in roles else 1
        replica = context.replica
        relays = isinstance(replica, Replica) and method.traits.only_picks
        # The buckets as each rank of the node has them, if it holds the whole model.
        self._by_rank = [
            [Bucket(bucket.dense, rooms=bucket.rooms).fill(shards) for bucket in self.buckets]
            for shards in (replica.shards if isinstance(replica, Replica) and relays else ())
        ]
        self._slots = [
            {p.name: slot for slot, p in enumerate(parameters_in(own))} for own in self._by_rank
        ]
        self._all = list(self._batches())
        rest = (batch.first for batch in self._all if not batch.relay)
        names = {room.parameter.name for bucket in rest for room in bucket.rooms}
        # The parameters whose shards the node must join after an update.
        self.unshared = [p for p in context.trained if p.name in names or not relays]

    def of(self, buckets: Collection[Bucket]) -> list[Bucket]:
        """Return those that take the place of these."""
        wanted = set(buckets)
        return [batch.bucket for batch in self._all if batch.first in wanted]

    def among(self, merged: Collection[Bucket]) -> list[Batch]:
        return [batch for batch in self._all if batch.bucket in merged]

    def _batches(self) -> Iterator[Batch]:
        buckets = self.buckets
        for kind, alike in groupby(range(len(buckets)), lambda i: self._kind(buckets[i])):
            if kind is None:
                yield from (Batch(buckets[index], buckets[index]) for index in alike)
                continue
            for run in self._runs(list(alike)):
                bucket = merge([buckets[index] for index in run], self._servers)
                yield Batch(bucket, buckets[run[0]], self._relay(run))

    def _kind(self, bucket: Bucket) -> Hashable:
        """Return None for one that needs scratch memory of its own size."""
        parameters = [room.parameter for room in bucket.rooms]
        in_place = all(is_addressable(p.weights) and p.held.is_contiguous() for p in parameters)
        if bucket.dense or not (in_place and self._method.traits.only_picks):
            return None
        return bucket.device, self._sections.get(parameters[0].group, 0)

    def _runs(self, indices: Sequence[int]) -> Iterator[Sequence[int]]:
        """A CPU takes one bucket at a time, so that its messages travel while it computes."""
        ranks, most = max(len(self._by_rank), 1), 0
        if readback.runs_ahead(self.buckets[indices[0]].device):
            most = min(_BUCKETS * self._method.spec.bucket_size, _ENTRIES // ranks)
        run: list[int] = []
        taken = 0
        for index in indices:
            room = sum(each.stop - each.start for each in self.buckets[index].rooms)
            if run and taken + room > most:
                yield run
                run, taken = [], 0
            run.append(index)
            taken += room
        yield run

    def _relay(self, run: Sequence[int]) -> Relay | None:
        if not (self._by_rank and (inside := self._context.inside)):
            return None
        buckets = [merge([own[index] for index in run], self._servers) for own in self._by_rank]
        return Relay(inside, buckets, self._slots, {p.name: p for p in self._context.trained})
