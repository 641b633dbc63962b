"""Keeping the collectives of a Muon's step off the slow link.

Muon works on whole matrices. To spare that work, many classes deal the matrices out to the ranks
and gather the weights, and DTensor may spread one product over all of them. Either takes the ranks'
gradients for equal, which they are only inside a node.
"""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d
from torch.optim import Optimizer

from slimgrad.comm.nodes import group_of
from slimgrad.optimizer.ensemble import held_by
from slimgrad.optimizer.reading import names_in

_ASKS = {"get_rank", "get_world_size"}  # In each step, of torch's default group.
_REMEMBERS = re.compile(
    r"(^|_)(rank|world|environ|getenv|mesh|pg)($|_)|(process|dp|comm)_?group", re.I
)


def can_confine(optimizer: Optimizer) -> bool:
    """It cannot be, if its code has a rank or a group from anywhere but torch's default group."""
    names = names_in(optimizer)
    if names & _ASKS and any(map(_is_split, held_by(optimizer))):
        return False
    held = (value for each in (vars(optimizer), *optimizer.param_groups) for value in each.values())
    if names_in(optimizer, "__init__") & _ASKS or dist.ProcessGroup in map(type, held):
        return False
    return not any(map(_REMEMBERS.search, names - _ASKS))


@contextmanager
def confined(optimizer: Optimizer, local: bool) -> Iterator[None]:
    """Enclose its step. With common gradients, ranks may hold only their share of its state."""
    alone = local and names_in(optimizer) & _ASKS and dist.is_initialized()
    with _alone() if alone else _in_one_replica(optimizer):
        yield


@contextmanager
def _alone() -> Iterator[None]:
    everyone, c10d._world.default_pg = c10d._world.default_pg, group_of([dist.get_rank()])
    try:
        yield
    finally:
        c10d._world.default_pg = everyone


@contextmanager
def _in_one_replica(optimizer: Optimizer) -> Iterator[None]:
    """Its DTensors lose the dimensions of their mesh along which they are replicated."""
    meshes: dict[Any, tuple[Any, Any, list[int]]] = {}
    for p in filter(_is_split, held_by(optimizer)):
        mesh, placements = p.device_mesh, p.placements  # type: ignore[attr-defined]
        if dims := [i for i, at in enumerate(placements) if not at.is_replicate()]:
            meshes[p] = mesh, _inner(mesh, tuple(dims)), dims
    for p, (mesh, inner, dims) in meshes.items():
        for tensor in _on(mesh, p, optimizer):
            _place(tensor, inner, [tensor.placements[dim] for dim in dims])
    try:
        yield
    finally:
        for p, (mesh, inner, dims) in meshes.items():
            for tensor in _on(inner, p, optimizer):  # The step may have added some.
                own = dict(zip(dims, tensor.placements, strict=True))
                whole = torch.distributed.tensor.Replicate()
                _place(tensor, mesh, [own.get(dim, whole) for dim in range(mesh.ndim)])


@cache
def _inner(mesh: Any, dims: tuple[int, ...]) -> Any:
    return mesh if len(dims) == mesh.ndim else mesh[tuple(mesh.mesh_dim_names[i] for i in dims)]


def _on(mesh: Any, p: torch.Tensor, optimizer: Optimizer) -> Iterator[Any]:
    tensors: list[Any] = [p, p.grad, *optimizer.state.get(p, {}).values()]
    return (tensor for tensor in tensors if _is_split(tensor) and tensor.device_mesh == mesh)


def _place(tensor: Any, mesh: Any, placements: list[Any]) -> None:
    tensor._spec = type(tensor._spec)(mesh, tuple(placements), tensor._spec.tensor_meta)


def _is_split(tensor: Any) -> bool:
    return hasattr(tensor, "device_mesh")
