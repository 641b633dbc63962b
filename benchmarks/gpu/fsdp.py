"""Short checks under FSDP2, on 2 nodes."""

from functools import cache, partial
from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, fully_shard

import slimgrad
from benchmarks.gpu import gpt
from benchmarks.gpu.ddp import bucketed, falling, size_of
from benchmarks.gpu.ranks import Job, assert_identical

BF16 = MixedPrecisionPolicy(torch.bfloat16, torch.float32)


@cache
def _mesh(job: Job) -> DeviceMesh:
    return init_device_mesh(
        job.device.type, (2, job.ranks // 2), mesh_dim_names=("replicate", "shard")
    )


def _train(spec: str, job: Job, **options: Any) -> list[torch.Tensor]:
    size, mesh = size_of(job), _mesh(job)
    model = gpt.build(size, job.device)
    for module in (*model.blocks, model):
        fully_shard(module, mesh=mesh, **options)
    optimizer = gpt.adamw(model, size)
    hook = slimgrad.register_fsdp_hook(model, optimizer, bucketed(spec)) if spec else None
    texts = (gpt.batch(size, job.device, job.rank, step) for step in range(size.steps))
    losses = [gpt.train_step(model, optimizer, text, autocast=False) for text in texts]
    shards = [p.to_local().to(job.device) for p in model.parameters()]
    assert_identical(shards, mesh.get_group("replicate"))
    if hook:
        hook.remove()
    return losses


def trains(spec: str, job: Job, **options: Any) -> str:
    return falling(_train(spec, job, **options))


def dense_equals_stock(job: Job) -> str:
    with gpt.repeatable():
        torch.testing.assert_close(_train("none", job), _train("", job), rtol=0, atol=1e-4)
    return "within 0.0001 of each loss"


def with_offload(spec: str, job: Job) -> str:
    return trains(spec, job, offload_policy=CPUOffloadPolicy(pin_memory=job.device.type == "cuda"))


CASES = {
    "auto in bf16": partial(trains, "auto", mp_policy=BF16),
    "none equals stock": dense_equals_stock,
    "auto with offload": partial(with_offload, "auto"),
    "auto in fp32": partial(trains, "auto"),
    "topk in bf16": partial(trains, "topk", mp_policy=BF16),
    "topk in fp32": partial(trains, "topk"),
}
