"""The private names of FSDP2 while it shards a model: turning a part of its shard dimension into
replicas. Every way to write a mesh ends in these calls.
"""

import dataclasses
import inspect
from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp._fully_shard._fsdp_common import HSDPMeshInfo
from torch.distributed.fsdp._fully_shard._fsdp_param import FSDPParam
from torch.distributed.fsdp._fully_shard._fsdp_param_group import FSDPParamGroup
from torch.distributed.fsdp._fully_shard._fsdp_state import FSDPState

from slimgrad.comm.nodes import group_of
from slimgrad.errors import ConfigError
from slimgrad.integrations.fsdp_seam import grid_of, groups_in
from slimgrad.patching import Undo, intercept, together

Stock = Callable[..., Any]

_NAMES = "replicate", "shard"
_SIGNATURE = inspect.signature(FSDPParamGroup.__init__)


class _Split(HSDPMeshInfo):
    """One that the script did not write."""


def was_split(group: Any) -> bool:
    return isinstance(group.mesh_info, _Split)


def unsplit_traffic(model: torch.nn.Module) -> tuple[int, int]:
    """Return a rank's bytes and a ring's passes for one batch, had no mesh been split."""
    total, passes = 0.0, 0
    for group in filter(was_split, groups_in(model)):
        policy, ranks = group.mp_policy, group.mesh_info.mesh.size()
        gathers = 1 + (group.post_forward_mesh_info is not None)
        # Gloo scatters a sum by an all-reduce.
        scatters = 1 + (group.device.type == "cpu")
        passes += gathers + scatters
        for p in group.fsdp_params:
            dtype = policy.param_dtype or p.sharded_param.dtype
            reduced = (policy.reduce_dtype or dtype).itemsize * p.sharded_param.requires_grad
            width = gathers * dtype.itemsize + scatters * reduced
            total += p._orig_size.numel() * width * (ranks - 1) / ranks
    return round(total), passes


class Splitting:
    """`shards` is given a `mesh_info`, and returns over how many ranks to shard."""

    def __init__(
        self, shards: Callable[[Any], int], on_module: Callable[[torch.nn.Module], None]
    ) -> None:
        self._shards, self._on_module = shards, on_module
        self._meshes: dict[object, DeviceMesh | None] = {}

    def install(self) -> Undo:
        undos = [intercept(FSDPParamGroup, "__init__", self._on_group)]
        undos += [intercept(FSDPState, "init", self._on_state)]
        if hasattr(FSDPParam, "_build_spmd_sharding_spec"):  # For `dp_mesh_dims`.
            undos += [intercept(FSDPParam, "_build_spmd_sharding_spec", _on_spec)]
        return together(undos)

    def _on_state(self, stock: Stock, state: Any, modules: Any, *args: Any, **keys: Any) -> None:
        stock(state, modules, *args, **keys)
        for module in modules:
            self._on_module(module)

    def _on_group(self, stock: Stock, *args: Any, **keys: Any) -> None:
        given = _SIGNATURE.bind(*args, **keys).arguments
        if (split := self._split(given["mesh_info"])) is None:
            return stock(*args, **keys)
        given["mesh_info"], later = split, given["post_forward_mesh_info"]
        # A number for `reshard_after_forward` stands only if it still cuts a row into parts.
        rows, parts = split.shard_mesh_size, later and later.shard_mesh_size
        if later and (parts == rows or rows % parts):
            given["post_forward_mesh_info"] = split
        if place := given["shard_placement_fn"]:  # It may name the group's mesh again.
            given["shard_placement_fn"] = partial(_place, place, split)
        return stock(*given.values())

    def _split(self, info: Any) -> _Split | None:
        if (key := (dist.group.WORLD, info.mesh, info.shard_mesh_dim)) not in self._meshes:
            grid = grid_of(info)
            size = self._shards(info)
            self._meshes[key] = _mesh(info.mesh, grid, size) if size < grid.size(1) else None
        if (mesh := self._meshes[key]) is None:
            return None
        kept = {f.name: getattr(info, f.name) for f in dataclasses.fields(info) if f.init}
        kept.update(mesh=mesh, shard_mesh_dim=1, replicate_mesh_dim=0)
        return _Split(**kept)


def _place(place: Callable[[Any], Any], split: _Split, parameter: Any) -> Any:
    result = place(parameter)
    return dataclasses.replace(result, mesh_info=split) if hasattr(result, "mesh_info") else result


def _on_spec(stock: Stock, p: Any, names: Any, indices: list[int], placement: Any) -> Any:
    """Only for several shard dimensions does FSDP put its own mesh in the place of the script's."""
    return stock(p, names, indices * 2 if was_split(p) else indices, placement)


def _mesh(old: Any, grid: torch.Tensor, size: int) -> DeviceMesh:
    """Return a mesh of the same ranks in rows of this size, which tensor parallelism can join."""
    grid = grid.reshape(-1, size)
    row, column = (grid == dist.get_rank()).nonzero()[0]
    groups = [group_of(ranks.tolist()) for ranks in (grid[:, column], grid[row])]
    if grid.numel() == dist.get_world_size():
        return DeviceMesh.from_group(groups, old.device_type, grid, mesh_dim_names=_NAMES)
    # FSDP joins meshes only if they are slices of one list of ranks.
    ranks = old._rank_map.tolist() if hasattr(old, "_rank_map") else []
    places = [ranks.index(rank) for rank in grid.flatten().tolist()] if ranks else []
    steps = {b - a for a, b in pairwise(places)}
    if len(steps) != 1 or len(ranks) % (grid.numel() * min(steps)):
        raise ConfigError(
            f"FSDP shards over ranks {grid.flatten().tolist()}, which span hosts, and slimgrad "
            f"cannot split this mesh in torch {torch.__version__}. Make the mesh's first dimension "
            f"one of {len(grid)} replicas, and its second one of {size} shards."
        )
    layout, names = old._rank_map.view(-1, *grid.shape, *steps), ("outer", *_NAMES, "inner")
    whole: Any = DeviceMesh(old.device_type, layout, mesh_dim_names=names, _init_backend=False)
    whole._dim_group_names = ["", *(group.group_name for group in groups), ""]
    mesh = whole[_NAMES]
    mesh._root_mesh = root = old._get_root_mesh()
    getattr(root, "_pg_registry", {}).update({group.group_name: group for group in groups})
    return mesh
