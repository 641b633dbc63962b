"""Where a sharded model's tensors lie, whatever splits it: which ranks form a node, and which
range of a parameter each holds.
"""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from slimgrad.errors import ConfigError
from slimgrad.kernels.operands import ceil_div
from slimgrad.layout.shards import ParameterShard


class Placed(NamedTuple):
    """A parameter under FSDP. Tensor or expert parallelism may have cut it into blocks first."""

    name: str
    tensor: Any
    ranks: frozenset[int]  # Of its whole mesh.
    replicas: list[int]  # The ranks that hold this rank's shard.
    row: list[int]  # Those among which FSDP shards this rank's block,
    dim: int  # along this dimension.
    block: torch.Size
    splits: Sequence[tuple[int | None, int, int]]  # Each: the dimension, the parts, and this one.


def team_of(parameters: Sequence[Placed]) -> list[int]:
    """Return the ranks that train the model. Each replica of it must be on consecutive ones."""
    team, rank = sorted(frozenset.union(*(p.ranks for p in parameters))), dist.get_rank()
    size = len(team) // len(parameters[0].replicas)
    first, place = divmod(team.index(rank), size)
    own = set(team[first * size :][:size])
    for p in parameters:
        if p.replicas != team[place::size] or not own.issuperset(p.row):
            raise ConfigError(
                f"'{p.name}' is sharded over ranks {p.row} and replicated on {p.replicas}, which "
                f"does not fit whole replicas on consecutive ranks of {team}. Give every mesh the "
                "same replicate dimension, as its first, and keep tensor, context and expert "
                "parallelism inside a host."
            )
    return team


def shard_of(p: Placed, group: int | None, data_parallel: Sequence[int]) -> ParameterShard:
    """Its blocks count as one tensor, end to end. `data_parallel` is the widest row."""
    room, (index, count) = list(p.tensor.shape), _instance(p, data_parallel)
    for dim, parts, part in p.splits:
        index, count = index * parts + part, count * parts
        if dim is not None:
            room[dim] = ceil_div(room[dim], parts)
    rows = p.block[p.dim]
    before = min(ceil_div(rows, len(p.row)) * p.row.index(dist.get_rank()), rows)
    start = index * math.prod(room) + before * (p.block.numel() // max(rows, 1))
    shape = [room.pop(p.dim) * count, *room]
    cut = partial(_rows_first, p.dim) if p.dim else _local
    return ParameterShard(p.name, p.tensor, group, cut, shape, start)


def _instance(p: Placed, data_parallel: Sequence[int]) -> tuple[int, int]:
    """Return which of how many tensors of this name it is.

    Ranks that see other data, and do not reduce it with this one, have their own: as of experts.
    """
    own = [place for place, rank in enumerate(data_parallel) if rank in p.ranks]
    left, index = set(range(len(data_parallel))), 0
    while (first := min(left)) < own[0]:
        left -= {first + place - own[0] for place in own}
        index += 1
    return index, len(data_parallel) // len(own)


def _local(tensor: Any) -> torch.Tensor:
    return tensor._local_tensor.data


def _rows_first(dim: int, tensor: Any) -> torch.Tensor:
    """With the sharded dimension first, a shard is one range of the row-major order."""
    return _local(tensor).movedim(dim, 0)
