"""The part of a parameter that one rank of a node works on."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from slimgrad.kernels.operands import WHOLE, ceil_div
from slimgrad.layout.buckets import Parameter

Cut = Callable[[torch.Tensor], torch.Tensor]


Ranges = dict[str, list[int]]  # By parameter: where its shard starts and stops, in row-major order.


class Place(NamedTuple):
    """Whose state it is."""

    rank: int
    ranks: int
    node_size: int
    ranges: Ranges  # Empty if the rank has state for whole parameters.


class ParameterShard(Parameter):
    """A range of a parameter's entries in row-major order. Methods take it for a parameter.

    Args:
        held: the tensor that the optimizer knows.
        cut: gives a view of the range, in `held` or in any tensor that is laid out like it.
        shape: of the whole parameter.
        room: the entries that it counts for when buckets are planned, if not its own.
        model: the model's own tensor, if `held` is a view of a master copy.
    """

    def __init__(
        self,
        name: str,
        held: torch.Tensor,
        group: int | None,
        cut: Cut,
        shape: Sequence[int],
        start: int,
        room: int | None = None,
        model: torch.Tensor | None = None,
    ) -> None:
        vars(self).update(name=name, group=group, owned=None, model=model)
        self._held, self.cut, self._shape = held, cut, list(shape)
        self.range = [start, start + self.weights.numel()]
        self._room = self.weights.numel() if room is None else room

    @property
    def weights(self) -> torch.Tensor:
        """A new view each time, since scripts and engines may replace a parameter's memory."""
        return self.cut(self._held).data

    @property
    def held(self) -> torch.Tensor:
        return self._held

    @property
    def gradient(self) -> torch.Tensor | None:
        return None if (whole := self._held.grad) is None else self.cut(whole)

    @property
    def shape(self) -> list[int]:
        return self._shape

    @property
    def room(self) -> int:
        return self._room


def by_rows(parameter: Parameter, place: int, node_size: int) -> ParameterShard:
    """Return one of `node_size` blocks of rows. All have equal room, and so get like buckets."""
    shape, size = parameter.shape, parameter.weights.numel()
    dim = next((dim for dim, length in enumerate(shape) if length != 1), None)
    rows = 1 if dim is None else shape[dim]
    first, last = (rows * at // node_size for at in (place, place + 1))
    width = size // max(rows, 1)
    index = (*[WHOLE] * dim, slice(first, last)) if dim else slice(first, last)

    def cut(tensor: torch.Tensor) -> torch.Tensor:
        whole = tensor.data if tensor.requires_grad else tensor
        return (whole.view(1) if dim is None else whole)[index]

    room = ceil_div(rows, node_size) * width
    name, group, model = parameter.name, parameter.group, parameter.model
    return ParameterShard(name, parameter.weights, group, cut, shape, first * width, room, model)
