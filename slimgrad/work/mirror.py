"""The shared weights, where a rank's tensors hold more than the shard that it works on.

A script may evaluate or save on one rank alone, which can then ask no other for the rest.
"""

from collections.abc import Callable, Mapping, Sequence

import torch

from slimgrad.comm.agreement import gather_json
from slimgrad.comm.transport import Transport
from slimgrad.kernels.copies import copy_each
from slimgrad.layout.buckets import Parameter, Tensors
from slimgrad.layout.overlaps import Overlaps
from slimgrad.layout.shards import ParameterShard
from slimgrad.work.copies import Copies
from slimgrad.work.replica import Replica


class Mirror:
    """It takes its memory at the first use.

    Args:
        likes: tensors with the shape and the type of each.
        tensors: gives those that the rank has at the moment, by name.
        node: knows which rank works on which of their entries.
    """

    def __init__(
        self, likes: Tensors, tensors: Callable[[], Tensors], node: Replica | Copies
    ) -> None:
        self._likes = {n: like.new_empty(()).expand(like.shape) for n, like in likes.items()}
        self._tensors, self._node = tensors, node
        self.nbytes = sum(like.nbytes for like in likes.values())
        self.kept: dict[str, torch.Tensor] = {}

    def keep(self) -> None:
        """The tensors hold the shared weights, and are about to leave them."""
        tensors = self._tensors()
        copy_each([*map(self._memory, tensors)], [*tensors.values()])

    def show(self) -> None:
        tensors = {name: t for name, t in self._tensors().items() if name in self.kept}
        copy_each([*tensors.values()], [self.kept[name] for name in tensors])

    def refresh(self, shards: Tensors) -> None:
        """The shared weights have moved. All ranks of the node call it, with the same names."""
        kept = {name: self._memory(name) for name in shards if name in self._likes}
        if kept:
            own = self._node.own(kept)
            copy_each([*own.values()], [shards[name].view(t.shape) for name, t in own.items()])
            self._node.join(kept)

    def _memory(self, name: str) -> torch.Tensor:
        if name not in self.kept:
            self.kept[name] = self._likes[name].new_empty(self._likes[name].shape)
        return self.kept[name]


def of_gathered(
    inside: Transport,
    shards: Sequence[ParameterShard],
    held: Mapping[str, range],
    like: Callable[[str], torch.Tensor],
    tensors: Callable[[], Tensors],
) -> Mirror:
    """For flat tensors that an engine gathers from the shards. All ranks of the node call it.

    `held` has their ranges by name, and `like` gives a tensor of each one's type.
    """
    ranges = {s.name: [*s.range, *_ends(held.get(s.name, range(0)))] for s in shards}
    told = gather_json(inside, "gathered", ranges, like(shards[0].name).device)
    names = [name for name in ranges if any(each[name][2] < each[name][3] for each in told)]
    own, whole = (
        {name: [range(*each[name][at : at + 2]) for each in told] for name in names}
        for at in (0, 2)
    )
    likes = {n: like(n).new_empty(()).expand(len(whole[n][inside.rank])) for n in names}
    parameters = [Parameter(name, tensor) for name, tensor in likes.items()]
    overlaps = Overlaps.between(whole, own, inside.rank)
    return Mirror(likes, tensors, Copies(inside, parameters, 1 << 30, overlaps))


def _ends(entries: range) -> tuple[int, int]:
    return entries.start, entries.stop
