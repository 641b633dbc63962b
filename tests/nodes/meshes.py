"""Scripts that split a model in other ways beside FSDP2. Each gives a model, and who has its data.

`host` is the number of ranks on each host.
"""

import functools

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import fsdp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from tests.models import seeded


@functools.cache
def mesh(**sizes):
    """A size of -1 takes the ranks that are left."""
    shape = torch.empty(dist.get_world_size()).view(*sizes.values()).shape
    return init_device_mesh("cpu", tuple(shape), mesh_dim_names=tuple(sizes))


class Network(nn.Module):
    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.first, self.norm = nn.Linear(9, 13), nn.LayerNorm(13)
        self.up, self.down = nn.Linear(13, 36), nn.Linear(36, 9)

    def forward(self, step):
        x = torch.randn(16, 9, generator=seeded(step, self.reader))
        return (self.down(self.up(self.norm(self.first(x))).tanh()) - x).square().mean()


class Targets(nn.Module):
    """Each local tensor is drawn to a noisy target, so it can be split in any way."""

    def __init__(self, seed=0, **shapes):
        super().__init__()
        torch.manual_seed(seed)
        for name, shape in shapes.items():
            setattr(self, name, nn.Parameter(torch.randn(shape) / 4))

    def forward(self, step, reader=None):
        reader = self.reader if reader is None else reader
        own = (p.to_local() if isinstance(p, DTensor) else p for p in self._parameters.values())
        noise = functools.partial(seeded, step, reader)
        losses = [(p - torch.randn(p.shape, generator=noise()) / 8).square().mean() for p in own]
        return sum(losses) + sum(child(step, reader) for child in self.children())

    def spread(self, over, **placements):
        for name, where in placements.items():
            setattr(self, name, nn.Parameter(distribute_tensor(getattr(self, name), over, where)))
        return self


def _reading(model, reader):
    model.reader = reader
    return model


def split_in_two(over):
    plan = {"up": ColwiseParallel(), "down": RowwiseParallel()}
    return _reading(parallelize_module(Network(), over["tp"], plan), dist.get_rank() // 2)


def _tensor_parallel(over, data):
    model = split_in_two(over)
    for module in model.up, model:
        fsdp.fully_shard(module, mesh=over[data])
    return model


def tensor_and_replicas(host):
    from torch.distributed._composable.replicate_with_fsdp import replicate

    return replicate(split_in_two(over := mesh(copy=-1, tp=2)), mesh=over["copy"])


def tensor_and_hybrid(host):
    return _tensor_parallel(mesh(copy=-1, shard=host // 2, tp=2), ("copy", "shard"))


def tensor_and_sharded(host):
    return _tensor_parallel(mesh(shard=-1, tp=2), "shard")


def context_as_accelerate(host):
    from accelerate import ParallelismConfig

    sizes = {"dp_shard_size": dist.get_world_size() // host, "cp_size": 2, "tp_size": host // 2}
    over = (config := ParallelismConfig(**sizes)).build_device_mesh("cpu")
    if config.tp_enabled:
        return _tensor_parallel(over, tuple(config.fsdp_dim_names))
    model = fsdp.fully_shard(Network(), mesh=over[tuple(config.fsdp_dim_names)])
    return _reading(model, dist.get_rank())


def two_replicas_on_a_host(host):
    model = fsdp.fully_shard(Network(), mesh=mesh(copy=-1, shard=host // 2))
    model.set_gradient_divide_factor(3.0 if host > 2 else 1.0)  # On one shard, stock divides twice.
    model.set_force_sum_reduction_for_comms(True)  # Gloo cannot scale a sum.
    return _reading(model, dist.get_rank())


def a_factor_and_forced_sums(host):
    """As Transformers sets them for experts."""
    model = tensor_and_sharded(host)
    model.set_gradient_divide_factor(3.0)
    model.set_force_sum_reduction_for_comms(True)
    return model


def loaded_after_sharding(host):
    """As `from_pretrained` does, it puts new parameters in the place of FSDP's."""
    with torch.device("meta"):
        model = fsdp.fully_shard(Network())
    for name, value in Network().state_dict().items():
        module, _, key = name.rpartition(".")
        old = model.get_parameter(name)
        loaded = distribute_tensor(value, old.device_mesh, old.placements, src_data_rank=None)
        setattr(model.get_submodule(module), key, nn.Parameter(loaded))
    return _reading(model, dist.get_rank())


def an_idle_expert(host):
    """Every other rank's expert gets no tokens."""
    model = experts_by_hand(host)
    if dist.get_rank() % 2:
        model.expert.forward = lambda *_: 0
    return model


def replicas_alone(host):
    from torch.distributed._composable.replicate_with_fsdp import replicate

    return _reading(replicate(Network(), mesh=mesh(copy=-1)), dist.get_rank())


def named_dimensions(host):
    """As torchtitan writes it, with parameters that no number of ranks divides."""
    over = mesh(dp_shard=-1, cp=host // 2, tp=2)
    whole = [Replicate(), Replicate()]
    model = Targets(rows=(16, 7), columns=(9, 7), norm=(11,)).spread(
        over, rows=[*whole, Shard(0)], columns=[*whole, Shard(1)], norm=[*whole, Replicate()]
    )
    dims = fsdp.DataParallelMeshDims(shard=("dp_shard", "cp") if host > 2 else "dp_shard")
    return _reading(fsdp.fully_shard(model, mesh=over, dp_mesh_dims=dims), dist.get_rank() // 2)


def experts_by_placement(host):
    """As torchtitan writes them: in one module with the rest, on a mesh of their own."""
    from torch.distributed.fsdp._fully_shard._fsdp_common import ShardPlacementResult
    from torch.distributed.fsdp._fully_shard._fsdp_init import _get_mesh_info

    sparse = mesh(efsdp=-1, ep=2)
    model = Targets(router=(7, 9), experts=(4, 12, 5)).spread(sparse["ep"], experts=[Shard(0)])
    own = ShardPlacementResult(Shard(1), _get_mesh_info(sparse["efsdp"]))
    fsdp.fully_shard(model, shard_placement_fn=lambda p: own if p.dim() == 3 else None)
    return _reading(model, dist.get_rank())


def experts_by_hand(host):
    """Plain tensors of one name, which start alike and are different experts."""
    model = Targets(router=(7, 9))
    model.expert = fsdp.fully_shard(Targets(weight=(12, 5)), mesh=mesh(efsdp=-1, ep=2)["efsdp"])
    return _reading(fsdp.fully_shard(model), dist.get_rank())


def stages(host):
    """Two models that share no rank, as a pipeline's stages do."""
    stage = (over := mesh(pp=2, shard=-1))["pp"].get_local_rank()
    model = Targets(**{f"layer{stage}": (9 + stage, 7)})
    return _reading(fsdp.fully_shard(model, mesh=over["shard"]), dist.get_rank())
