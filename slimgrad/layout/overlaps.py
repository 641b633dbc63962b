"""Entries that several ranks of a node hold, such as a norm's weights under tensor parallelism.

Each of them gets one rank that works on it. Two that compressed it apart would let it drift apart.
"""

from collections.abc import Mapping, Sequence
from itertools import groupby

import torch

from slimgrad.layout.buckets import Parameter
from slimgrad.layout.shards import ParameterShard

# Where a rank's shard starts and stops, and the entries in each of its rows.
Held = Sequence[int]


def held_by_name(shards: Sequence[ParameterShard]) -> dict[str, Held]:
    return {s.name: [*s.range, s.weights.numel() // max(len(s.weights), 1) or 1] for s in shards}


class Overlaps:
    """It is made of each rank's `held_by_name`. A name and a range mean the same on all ranks."""

    def __init__(self, by_rank: Sequence[Mapping[str, Held]] = (), rank: int = 0) -> None:
        self.rank = rank
        # By name and then by rank, for the parameters that have such entries.
        self.held: dict[str, list[range]] = {}
        self.own: dict[str, list[range]] = {}
        for name in {name for each in by_rank for name in each}:
            told = [each.get(name, [0, 0, 1]) for each in by_rank]
            held, own = [range(start, stop) for start, stop, _ in told], _share_out(told)
            if held != own:
                self.held[name], self.own[name] = held, own

    @classmethod
    def between(
        cls, held: Mapping[str, list[range]], own: Mapping[str, list[range]], rank: int
    ) -> "Overlaps":
        """For ranks whose own entries are settled already."""
        made = cls(rank=rank)
        made.held, made.own = dict(held), dict(own)
        return made

    def narrow(self, parameter: Parameter) -> Parameter:
        """Return the part of this rank's shard that it works on."""
        if (name := parameter.name) not in self.own:
            return parameter
        assert isinstance(parameter, ParameterShard)
        own = self.own[name][self.rank]

        def cut(tensor: torch.Tensor) -> torch.Tensor:
            return self.part(name, parameter.cut(tensor), own)

        held, group, shape = parameter.held, parameter.group, parameter.shape
        return ParameterShard(name, held, group, cut, shape, own.start, model=parameter.model)

    def part(self, name: str, shard: torch.Tensor, entries: range) -> torch.Tensor:
        """Return a view of these entries, in a tensor that is laid out like this rank's shard."""
        if not entries:
            return shard[:0]
        width, first = shard.numel() // len(shard), entries.start - self.held[name][self.rank].start
        return shard.narrow(0, first // width, len(entries) // width)


def _share_out(held: Sequence[Held]) -> list[range]:
    """Ranks with one range split its rows. Where ranges differ, the one that starts first wins."""
    own, covered = [range(0)] * len(held), 0
    order = sorted(range(len(held)), key=lambda rank: list(held[rank]))
    for (start, stop, width), alike in groupby(order, held.__getitem__):
        ranks, first = list(alike), min(max(start, covered), stop)
        rows = (stop - first) // width
        for place, rank in enumerate(ranks):
            own[rank] = range(
                *(first + rows * at // len(ranks) * width for at in (place, place + 1))
            )
        covered = max(covered, stop)
    return own
