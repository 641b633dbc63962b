"""Keeping entries equal that several ranks of a node hold, where the engine shards the rest."""

import functools
from collections.abc import Sequence

import torch

from slimgrad.comm.agreement import gather_json
from slimgrad.comm.transport import Transport
from slimgrad.kernels.copies import copy_each
from slimgrad.layout.buckets import Parameter, Tensors, plan
from slimgrad.layout.overlaps import Overlaps, held_by_name
from slimgrad.layout.shards import ParameterShard

Pieces = list[list[tuple[str, range]]]  # For each rank of the node.


def find_overlaps(inside: Transport, shards: Sequence[ParameterShard]) -> Overlaps:
    """All ranks of the node call it."""
    told = gather_json(inside, "overlaps", held_by_name(shards), shards[0].weights.device)
    return Overlaps(told, inside.rank)


class Copies:
    """It has the calls of a `Replica`. But here the engine has averaged the node's gradients."""

    def __init__(
        self, inside: Transport, trained: Sequence[Parameter], capacity: int, overlaps: Overlaps
    ) -> None:
        self._inside, self._overlaps = inside, overlaps
        self.buckets = plan(trained, capacity, ())
        self._names = [p.name for p in trained if p.name in overlaps.own]
        ranks = range(inside.size)
        self._sent: Pieces = [self._between(inside.rank, other) for other in ranks]
        self._received: Pieces = [self._between(other, inside.rank) for other in ranks]

    def mean(self, gradients: Tensors) -> dict[str, torch.Tensor]:
        return self.own(gradients)

    def own(self, tensors: Tensors) -> dict[str, torch.Tensor]:
        """Return the parts that this rank works on."""
        overlaps, own = self._overlaps, dict(tensors)
        for name in own.keys() & self._names:
            own[name] = overlaps.part(name, own[name], overlaps.own[name][overlaps.rank])
        return own

    def abandon(self) -> None:
        pass

    @torch.no_grad()
    def join(self, tensors: Tensors) -> None:
        """Give every rank the others' parts of what it holds of these tensors."""
        if not (names := [name for name in self._names if name in tensors]):
            return
        like = tensors[names[0]]
        dtype = functools.reduce(torch.promote_types, {tensors[name].dtype for name in names})
        both = [
            [[piece for piece in each if piece[0] in tensors] for each in pieces]
            for pieces in (self._sent, self._received)
        ]
        sources, targets = (
            [self._overlaps.part(name, tensors[name], at) for each in pieces for name, at in each]
            for pieces in both
        )
        sent, received = (
            [dtype.itemsize * sum(len(at) for _, at in each) for each in pieces] for pieces in both
        )
        message = like.new_empty(sum(sent), dtype=torch.uint8)
        copy_each(_cut_like(message, dtype, sources), sources)
        arrived = self._inside.all_to_all("copies", message, sent, received)()
        copy_each(targets, _cut_like(arrived, dtype, targets))

    def _between(self, source: int, target: int) -> list[tuple[str, range]]:
        pieces = []
        for name in self._names if source != target else ():
            own, held = self._overlaps.own[name][source], self._overlaps.held[name][target]
            if common := range(max(own.start, held.start), min(own.stop, held.stop)):
                pieces.append((name, common))
        return pieces


def _cut_like(
    message: torch.Tensor, dtype: torch.dtype, tensors: Sequence[torch.Tensor]
) -> list[torch.Tensor]:
    parts = message.view(dtype).split([tensor.numel() for tensor in tensors]) if tensors else ()
    return [part.view(tensor.shape) for part, tensor in zip(parts, tensors, strict=True)]
