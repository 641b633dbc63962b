"""Having FSDP2 shard inside each node, where a script shards across them."""

import math
import weakref
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from slimgrad.comm.agreement import gather_json
from slimgrad.comm.nodes import Hosts, check_node_size, launched_host
from slimgrad.comm.transport import TorchTransport
from slimgrad.config.settings import Spec
from slimgrad.drivers.step import Observer
from slimgrad.integrations.fsdp import given_node_size
from slimgrad.integrations.fsdp_seam import grid_of, groups_in, reshard
from slimgrad.integrations.fsdp_splitting import was_split
from slimgrad.integrations.fsdp_weights import take_from_first
from slimgrad.layout.checksums import checksums
from slimgrad.logs import on_first
from slimgrad.synchronizer import Synchronizer

_EVERY = 50  # Steps between two comparisons of the nodes' weights.


def shards_in_a_node(spec: Spec, mesh_info: Any) -> int:
    """Return how many ranks of a row of the mesh share a node. All of its ranks call it."""
    mesh, (replicas, shards) = mesh_info.mesh, grid_of(mesh_info).shape
    if shards == 1:
        return 1
    if size := given_node_size(spec):
        check_node_size(size, dist.get_world_size())
    node, device = (
        dist.get_rank() // size if size else launched_host(),
        torch.device(mesh.device_type),
    )
    inside = math.gcd(
        *Hosts.gather(TorchTransport(mesh.get_group(mesh.ndim - 1)), node, device).sizes
    )
    if replicas > 1:
        inside = math.gcd(*gather_json(TorchTransport(mesh.get_group(0)), "shards", inside, device))
    if inside < shards:
        on_first(dist.get_rank()).info(
            f"FSDP shards over {inside} rank(s) inside each node, so its share on a rank is "
            f"{shards // inside}x stock's"
        )
    return inside


def make_one_model(model: torch.nn.Module) -> None:
    """Give all nodes the first one's weights, if the script does not know that they are replicas.

    It may well have drawn other weights on each rank. All ranks call it.
    """
    if not (groups := list(filter(was_split, groups_in(model)))):
        return
    reshard(model)
    by_replicas: dict[Any, list[torch.Tensor]] = {}
    for group in groups:
        tensors = by_replicas.setdefault(group.mesh_info.mesh.get_group(0), [])
        tensors += (p.sharded_param for p in group.fsdp_params)
    device = groups[0].device
    if moved := sum(take_from_first(ts, replicas, device) for replicas, ts in by_replicas.items()):
        on_first(dist.get_rank()).info(
            f"the nodes held different weights, so the first gave the others {moved / 1e6:,.1f} MB "
            "from each rank. One seed on all ranks spares that."
        )


class OneModel(Observer):
    """A script may draw weights anew. Where gradients are local, `Divergence` notices that."""

    def __init__(self, synchronizer: Synchronizer, model: torch.nn.Module) -> None:
        self._synchronizer: Synchronizer = weakref.proxy(synchronizer)
        self._model: Callable[[], Any] = weakref.ref(model)
        self._reductions = 0

    def before_reduction(self) -> None:
        self._reductions += 1
        if self._reductions % _EVERY or self._synchronizer.method.traits.local:
            return
        context = self._synchronizer.context
        own = int(checksums(context.trained).sum())
        differ = len(set(gather_json(context.meter.transport, "sums", own, context.device))) > 1
        if any(gather_json(context.everyone.transport, "differ", differ, context.device)):
            make_one_model(self._model())
