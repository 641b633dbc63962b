"""Passing picks on inside a node, so that each rank applies them to its whole model.

They are a small share of the weights, which the ranks would otherwise have to join.
"""

from collections.abc import Mapping, Sequence
from itertools import accumulate

import torch

from slimgrad.comm.transport import Transport
from slimgrad.kernels.picks import Part, Picks
from slimgrad.layout.buckets import Bucket, Parameter, Piece
from slimgrad.layout.shards import ParameterShard

_FACTORS = 8  # Bytes for each slot.


class Relay:
    """It serves one bucket.

    Args:
        buckets: as each rank of the node has it.
        slots: each rank's, by name, for all of its parameters.
        whole: the parameters of which the buckets have shards, by name.
    """

    def __init__(
        self,
        inside: Transport,
        buckets: Sequence[Bucket],
        slots: Sequence[Mapping[str, int]],
        whole: Mapping[str, Parameter],
    ) -> None:
        self._inside, self._buckets = inside, buckets
        self._factors = [_FACTORS * len(own) for own in slots]
        pieces, self._parts, first = [], [], 0
        for bucket, own in zip(buckets, slots, strict=True):
            for piece in bucket.pieces:
                shard = piece.parameter
                assert isinstance(shard, ParameterShard)
                start, stop = (shard.range[0] + at for at in (piece.start, piece.stop))
                pieces.append(Piece(whole[shard.name], start, stop))
                self._parts.append(Part(stop - start, first + own[shard.name]))
            first += len(own)
        self.whole = Bucket(dense=False, pieces=pieces, size=sum(b.size for b in buckets))
        self._picks: Picks | None = None

    def share(
        self, name: str, messages: torch.Tensor, picks: Picks, factors: torch.Tensor
    ) -> tuple[torch.Tensor, Picks, torch.Tensor]:
        """Turn this rank's arguments for `add_picks` into those for `whole`.

        It waits at once, so that only one bucket's messages are held for the whole node.
        """
        senders, servers, ranks = picks.senders(messages), len(picks.sizes), self._inside.size
        joint = self._layout(servers, picks.group)
        sizes = [sum(joint.sizes[rank * servers :][:servers]) for rank in range(ranks)]
        told = [
            [table, *[size] * senders] for table, size in zip(self._factors, sizes, strict=True)
        ]
        most = max(map(sum, told))  # A gather of unequal sizes would be an all-to-all.
        padding = messages.new_zeros(most - sum(told[self._inside.rank]))
        own = torch.cat([factors.view(-1).view(torch.uint8), messages, padding])
        arrived = self._inside.all_gather(f"{name}.relay", own, [most] * ranks)()
        parts = arrived.split([size for each in told for size in (*each, most - sum(each))])
        by_kind = torch.cat([p for kind in range(1 + senders) for p in parts[kind :: senders + 2]])
        tables, joined = by_kind.split([sum(self._factors), senders * joint.nbytes])
        return joined, joint, tables.view(torch.float32).view(-1, 2)

    def _layout(self, servers: int, group: int) -> Picks:
        """Each rank's shards follow those of the rank before."""
        if not (self._picks and self._picks.group == group):
            starts = accumulate((bucket.size for bucket in self._buckets), initial=0)
            pairs = zip(self._buckets, starts, strict=False)
            cuts = [start + cut for bucket, start in pairs for cut in bucket.cuts(servers)[1:]]
            self._picks = Picks(self._parts, [0, *cuts], group)
        return self._picks
