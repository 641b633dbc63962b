"""Several buckets as one, in which every entry keeps its block and its server."""

from collections.abc import Sequence
from itertools import accumulate

from slimgrad.layout.buckets import Bucket


class Merged(Bucket):
    """Its pieces are ordered by server, so that each one's shard is still one range."""

    def __init__(self, members: Sequence[Bucket], servers: int) -> None:
        shards = [
            [piece for each in members for piece in each.pieces_within(*each.shard(rank, servers))]
            for rank in range(servers)
        ]
        sizes = (sum(piece.stop - piece.start for piece in shard) for shard in shards)
        self._cuts = {servers: (cuts := tuple(accumulate(sizes, initial=0)))}
        pieces = [piece for shard in shards for piece in shard] or members[0].pieces
        super().__init__(dense=False, pieces=pieces, size=cuts[-1])

    def cuts(self, ranks: int) -> tuple[int, ...]:
        return self._cuts[ranks]


def merge(members: Sequence[Bucket], servers: int) -> Bucket:
    return Merged(members, servers) if members[1:] else members[0]
