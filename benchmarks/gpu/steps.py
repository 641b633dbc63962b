"""The time and memory of a GPT's step, for one rank of four with the network taken out."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from unittest import mock

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import slimgrad
from benchmarks.gpu import gpt
from benchmarks.gpu.ranks import Finding, Job, assert_identical
from slimgrad.comm.side_channel import StoreChannel
from slimgrad.plan.timing import Echo, seconds

STOCK, AUTO, DROPIT, CHECKPOINTING = "stock", "`auto`", "DropIT, `auto`", "checkpointing"
SETTLED = "auto:ramp=0"  # As it runs after its first 100 steps.
_CYCLE = 20  # Steps, within which every periodic cost falls due.
_FIXED, _A_TOKEN = 4e9, 1.2e6  # Bytes that the full model may take: for good, and in activations.


def measure(spec: str, saving: str, job: Job) -> Finding:
    """Time a step under DDP, over the ranks that there are."""
    size, on_gpu = gpt.SMALL if job.small else gpt.FULL, job.device.type == "cuda"
    model = gpt.build(size, job.device, saving)
    model = DistributedDataParallel(model, gradient_as_bucket_view=True)
    optimizer, passes = gpt.adamw(model, size), _passes(size, job.device)
    texts = [gpt.batch(size, job.device, job.rank, step) for step in range(_CYCLE)]
    hook = slimgrad.register_ddp_hook(model, optimizer, spec) if spec else None

    def take(steps: int) -> list[torch.Tensor]:
        return [gpt.train_step(model, optimizer, text, passes=passes) for text in texts[:steps]]

    take(5)
    if on_gpu:
        torch.cuda.reset_peak_memory_stats()
    taken = seconds(partial(take, _CYCLE))
    before = hook and hook.stats()
    taken = min(taken, seconds(partial(take, _CYCLE)))
    facts = [f"peak {torch.cuda.max_memory_allocated() / 1e9:.2f} GB"] if on_gpu else []
    if hook:
        stats = {key: (value - before[key]) / _CYCLE for key, value in hook.stats().items()}
        assert 0 < stats["bytes_sent"] < stats["dense_bytes"], "nothing was compressed"
        phases = "encode", "wait", "decode"
        facts += [f"{phase} {1e3 * stats[f'{phase}_seconds']:.1f} ms" for phase in phases]
    elif not saving:
        count = sum(p.numel() for p in model.parameters())
        facts += [f"{count / 1e6:.1f}M parameters", f"{size.batch * size.context:,} tokens"]
        facts += [f"in {passes} passes"] * (passes > 1)
    assert take(1)[0].isfinite(), "the loss is not finite"
    assert_identical(list(model.parameters()))
    if hook:
        hook.remove()
    return Finding(", ".join(facts), taken / _CYCLE)


def _passes(size: gpt.Size, device: torch.device) -> int:
    """Into how many the batch must be cut to fit the GPU."""
    if device.type != "cuda":
        return 1
    room = torch.cuda.get_device_properties(device).total_memory - _FIXED
    needed = size.batch * size.context * _A_TOKEN
    return next((count for count in (1, 2, 4, 8) if needed / count < room), 16)


@contextmanager
def alone(device: torch.device) -> Iterator[None]:
    backend = "nccl" if device.type == "cuda" else "gloo"
    dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    try:
        yield
    finally:
        dist.destroy_process_group()


def with_echoes(spec: str, saving: str, job: Job) -> Finding:
    others = {"TorchTransport": lambda _: Echo(4), "over_store": lambda *_: StoreChannel("echo")}
    with alone(job.device), mock.patch.multiple("slimgrad.integrations.ddp", **others):
        return measure(spec, saving, job)


# The spec, and how activations are saved.
_VARIANTS = {
    STOCK: ("", ""),
    AUTO: (SETTLED, ""),
    CHECKPOINTING: ("", "checkpointing"),
    DROPIT: ("", "auto"),
    "stock, again": ("", ""),  # Shows the noise.
    "`topk`": ("topk", ""),
    "`auto:bucket_size=33554432`": (f"{SETTLED},bucket_size=33554432", ""),
    "DropIT, `0.9`": ("", "0.9"),
}
CASES = {name: partial(with_echoes, *variant) for name, variant in _VARIANTS.items()}
