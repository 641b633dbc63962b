"""Collectives among some ranks of a transport, for engines that cannot form groups at will."""

from collections.abc import Sequence

import torch

from slimgrad.comm.transport import Pending, Transport, gather_ragged
from slimgrad.layout.buckets import shard_cuts


class Subset:
    """Each call is an all-to-all of the whole transport, in which only members exchange bytes.

    So the other ranks must make the same calls on their own subsets.
    """

    def __init__(self, whole: Transport, members: Sequence[int], label: str) -> None:
        self._whole, self._members, self._label = whole, members, label
        self.rank, self.size = members.index(whole.rank), len(members)

    def all_reduce(self, name: str, tensor: torch.Tensor) -> Pending[torch.Tensor]:
        cuts, data = shard_cuts(tensor.numel(), self.size), tensor.view(-1).view(torch.uint8)
        sizes = [(cuts[r + 1] - cuts[r]) * tensor.element_size() for r in range(self.size)]
        scattered = self.all_to_all(name, data, sizes, [sizes[self.rank]] * self.size)

        def wait() -> torch.Tensor:
            terms = tensor.new_empty(0) if not len(got := scattered()) else got.view(tensor.dtype)
            total = terms.view(self.size, len(terms) // self.size).sum(0).view(torch.uint8)
            del terms, got
            data.copy_(self.all_gather(f"{name}.total", total, sizes)())
            return tensor

        return wait

    def all_gather(
        self, name: str, message: torch.Tensor, sizes: Sequence[int]
    ) -> Pending[torch.Tensor]:
        return self.all_to_all(name, message.repeat(self.size), [len(message)] * self.size, sizes)

    def all_gather_ragged(self, name: str, message: torch.Tensor) -> Pending[list[torch.Tensor]]:
        return gather_ragged(self, name, message)

    def all_to_all(
        self, name: str, messages: torch.Tensor, sent: Sequence[int], received: Sequence[int]
    ) -> Pending[torch.Tensor]:
        name = f"{self._label}.{name}"
        return self._whole.all_to_all(name, messages, self._spread(sent), self._spread(received))

    def _spread(self, sizes: Sequence[int]) -> list[int]:
        by_rank = dict(zip(self._members, sizes, strict=True))
        return [by_rank.get(rank, 0) for rank in range(self._whole.size)]
