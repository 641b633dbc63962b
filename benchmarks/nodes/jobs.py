"""Each engine as stock, as nodes that do not talk, and under `auto`."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

import slimgrad
from slimgrad.comm.nodes import job_groups

NODE_SIZE = 2
STOCK, APART, AUTO = "stock", "apart", f"auto:node_size={NODE_SIZE}"
OURS = f"{AUTO},ramp=0"  # As it runs after its first steps.
LOCAL = f"local_steps:node_size={NODE_SIZE},ramp=0"
# Stock's own savings, where it has most: gradients in bf16, and under ZeRO 3 a second copy of the
# weights inside each node.
THRIFTY, CAN_BE_THRIFTY = "thrifty", ("ZeRO 3", "FSDP2")
_STOCKS = STOCK, APART, THRIFTY  # Any other way is a spec.
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}


class Job(NamedTuple):
    model: Callable[..., torch.Tensor]
    backward: Callable[[torch.Tensor], Any]
    step: Callable[[], Any]
    stats: Callable[[], dict[str, float]] | None = None


def plain(front: Any, optimizer: Any, hook: Any) -> Job:
    def step() -> None:
        optimizer.step()
        optimizer.zero_grad()

    return Job(front, torch.Tensor.backward, step, hook and hook.stats)


def ddp(model: Any, make_optimizer: Any, way: str, dtype: str) -> Job:
    group = job_groups(NODE_SIZE)[0] if way == APART else None
    front = torch.nn.parallel.DistributedDataParallel(
        model.to(DTYPES[dtype]), process_group=group, gradient_as_bucket_view=True
    )
    optimizer = make_optimizer(model)
    return plain(
        front, optimizer, way not in _STOCKS and slimgrad.register_ddp_hook(front, optimizer, way)
    )


def horovod(model: Any, make_optimizer: Any, way: str, dtype: str) -> Job:
    import horovod.torch as hvd

    import hvd_compress

    optimizer = make_optimizer(model)
    hook = way not in _STOCKS and hvd_compress.from_spec(way, optimizer)
    optimizer = hvd.DistributedOptimizer(
        optimizer, model.named_parameters(), hook or hvd.Compression.none
    )
    return plain(model, optimizer, hook)


@functools.cache
def _mesh() -> Any:
    from torch.distributed.device_mesh import init_device_mesh

    return init_device_mesh("cpu", (2, NODE_SIZE), mesh_dim_names=("replicate", "shard"))


def fsdp(model: Any, make_optimizer: Any, way: str, dtype: str) -> Job:
    """Stock is hybrid sharding, on the same mesh."""
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    mesh = _mesh()["shard"] if way == APART else _mesh()
    policy = MixedPrecisionPolicy(DTYPES[dtype], torch.bfloat16 if way == THRIFTY else None)
    for module in (*(model.blocks if hasattr(model, "blocks") else model.layers), model):
        fully_shard(module, mesh=mesh, mp_policy=policy)
    optimizer = make_optimizer(model)
    return plain(
        model, optimizer, way not in _STOCKS and slimgrad.register_fsdp_hook(model, optimizer, way)
    )


def zero(stage: int, model: Any, make_optimizer: Any, way: str, dtype: str, clip: float = 0) -> Job:
    import deepspeed

    import ds_plugins

    # Otherwise ranks on one machine may reduce through shared memory, which no interface counts.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    deepspeed.utils.logger.setLevel("ERROR")
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "gradient_clipping": clip,
        "bf16": {"enabled": dtype == "bf16"},
        "zero_optimization": {"stage": stage, "reduce_bucket_size": 2**22},
        "compressed_communication": way if way not in _STOCKS else None,
    }
    if way == THRIFTY:
        config["communication_data_type"] = "bf16"
        config["zero_optimization"]["zero_hpz_partition_size"] = NODE_SIZE
    mpu = _one_node() if way == APART else None

    @contextlib.contextmanager
    def own_groups() -> Iterator[None]:  # DeepSpeed keeps one mpu for the process.
        deepspeed.utils.groups.mpu = mpu
        yield
        deepspeed.utils.groups.mpu = None

    with own_groups():
        engine, *_ = ds_plugins.initialize(
            model=model, optimizer=make_optimizer(model), config=config, mpu=mpu
        )
    stats = functools.partial(ds_plugins.stats, engine) if way not in _STOCKS else None
    return Job(engine, own_groups()(engine.backward), own_groups()(engine.step), stats)


@functools.cache
def _one_node() -> Any:
    node, alone = job_groups(NODE_SIZE)[0], job_groups(1)[0]
    return SimpleNamespace(
        get_data_parallel_group=lambda: node,
        get_data_parallel_world_size=node.size,
        get_data_parallel_rank=node.rank,
        get_data_parallel_group_ranks=lambda: dist.get_process_group_ranks(node),
        get_model_parallel_group=lambda: alone,
        get_model_parallel_world_size=lambda: 1,
        get_model_parallel_rank=lambda: 0,
    )


KINDS: dict[str, Callable[..., Job]] = {
    **{f"ZeRO {stage}": functools.partial(zero, stage) for stage in range(4)},
    "FSDP2": fsdp,
    "DDP": ddp,
    "Horovod": horovod,
}
