"""Giving FSDP2 a mesh of nodes, where a script shards over all ranks."""

from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from slimgrad.comm.nodes import Hosts, check_node_size, launched_host
from slimgrad.comm.transport import TorchTransport
from slimgrad.config.settings import Spec
from slimgrad.logs import on_first
from slimgrad.methods.auto import AutoSpec


class Meshes:
    def __init__(self, spec: Spec) -> None:
        is_default = spec.node_size == 1 and not isinstance(spec, AutoSpec)
        self._node_size = None if is_default else spec.node_size
        self._made: dict[tuple[object, str], DeviceMesh | None] = {}
        self.stays_stock = False  # There is one node.

    def in_place_of(self, mesh: Any) -> Any:
        """All ranks call it."""
        if mesh is None:
            device = "cuda" if torch.cuda.is_available() else "cpu"
            if not dist.is_initialized():
                dist.init_process_group()
            mesh = init_device_mesh(device, (dist.get_world_size(),))
        if mesh.ndim != 1 or mesh.size() != dist.get_world_size():
            self.stays_stock = False
            return mesh
        if (key := (dist.group.WORLD, mesh.device_type)) not in self._made:
            self._made[key] = self._make(mesh.device_type)
        self.stays_stock = self._made[key] is None
        return self._made[key] or mesh

    def _make(self, device: str) -> DeviceMesh | None:
        ranks, log = dist.get_world_size(), on_first(dist.get_rank())
        hosts = Hosts.gather(TorchTransport(), launched_host(), torch.device(device))
        size = self._node_size or (hosts.node_size if len(hosts.sizes) > 1 else ranks)
        check_node_size(size, ranks)
        if size == ranks:
            log.warning(
                "FSDP shards over one node, so nothing is compressed. To form nodes "
                "on one host, add node_size=N to the spec."
            )
            return None
        log.info(
            f"FSDP shards over each node's {size} rank(s), so its share on a rank is "
            f"{ranks // size}x stock's"
        )
        names = "replicate", "shard"
        return init_device_mesh(device, (ranks // size, size), mesh_dim_names=names)
