"""Short checks under DeepSpeed."""

from functools import cache, partial
from typing import Any

import torch

from benchmarks.gpu import gpt
from benchmarks.gpu.ddp import bucketed, falling, size_of
from benchmarks.gpu.ranks import Job, assert_identical


@cache
def _engine(device: torch.device) -> tuple[Any, Any]:
    import deepspeed

    import ds_plugins

    deepspeed.utils.logger.setLevel("ERROR")
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # It takes a minute to compile.
    if device.type == "cpu":
        deepspeed.get_accelerator().is_fp16_supported = lambda: True
    return deepspeed, ds_plugins


def _train(spec: str, stage: int, dtype: str, job: Job, **zero: Any) -> tuple[Any, Any]:
    """Return the losses and the weights."""
    size, (deepspeed, ds_plugins) = size_of(job), _engine(job.device)
    dtype = dtype if gpt.has_bf16(job.device) else "fp16"
    model = gpt.build(size, job.device)
    config = {
        "train_micro_batch_size_per_gpu": size.batch,
        "zero_force_ds_cpu_optimizer": False,
        "zero_optimization": {"stage": stage, "reduce_bucket_size": 500_000, **zero},
        "compressed_communication": bucketed(spec.format(node_size=job.ranks // 2)),
        dtype: {"enabled": True} | ({"initial_scale_power": 10} if dtype == "fp16" else {}),
    }
    optimizer = gpt.adamw(model, size, fused=False)
    engine, losses = ds_plugins.initialize(model=model, optimizer=optimizer, config=config)[0], []
    for step in range(8):
        engine.backward(loss := engine(gpt.batch(size, job.device, job.rank, step)))
        engine.step()
        losses.append(loss.detach())
    with deepspeed.zero.GatheredParameters(list(model.parameters())):
        weights = torch.cat([p.detach().flatten() for p in model.parameters()])
    engine.destroy()
    assert_identical([weights])
    return losses, weights


def trains(spec: str, stage: int, dtype: str, job: Job, **zero: Any) -> str:
    return falling(_train(spec, stage, dtype, job, **zero)[0])


def overlaps(spec: str, stage: int, dtype: str, job: Job) -> str:
    """A race between the streams would change the result."""
    with gpt.repeatable():
        plain, overlapped = (_train(spec, stage, dtype, job, overlap_comm=x) for x in (False, True))
    differences = (plain[1] != overlapped[1]).sum()
    assert not differences, f"overlap_comm changes {differences} weights"
    return f"{falling(plain[0])}, the same with overlap_comm"


_NODES, _OFFLOAD = "auto:node_size={node_size}", {"offload_optimizer": {"device": "cpu"}}
CASES = {
    "stage 2, auto in bf16": partial(overlaps, "auto", 2, "bf16"),
    "stage 3, nodes": partial(trains, _NODES, 3, "bf16"),
    "stage 0, auto": partial(trains, "auto", 0, "bf16"),
    "stage 2, offload": partial(trains, "auto", 2, "bf16", **_OFFLOAD),
    **{
        f"stage {stage}, auto in {dtype}": partial(overlaps, "auto", stage, dtype)
        for stage, dtype in [(3, "fp16"), (1, "bf16"), (3, "bf16"), (2, "fp16")]
    },
    **{f"stage {stage}, nodes": partial(trains, _NODES, stage, "bf16") for stage in range(3)},
    "stage 3, offload": partial(trains, "auto", 3, "bf16", **_OFFLOAD),
    "stage 0, topk in fp16": partial(trains, "topk", 0, "fp16"),
    "stage 2, weights=sign": partial(trains, "auto:weights=sign", 2, "bf16"),
}
