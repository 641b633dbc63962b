"""The time and memory of a GPT's step, for one rank of four with the network taken out."""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from unittest import mock

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import slimgrad
from benchmarks.gpu import gpt
from slimgrad.comm.ballot import StoreBallot
from slimgrad.comm.transport import TorchTransport
from slimgrad.plan.timing import Echo, seconds

# The spec, and how activations are saved.
VARIANTS = {
    "stock": ("", ""),
    "`auto`": ("auto", ""),
    "`auto:bucket_size=33554432`": ("auto:bucket_size=33554432", ""),
    "`topk`": ("topk", ""),
    "`topk:bucket_size=33554432`": ("topk:bucket_size=33554432", ""),
    "checkpointing": ("", "checkpointing"),
    "DropIT, `0.9`": ("", "0.9"),
    "DropIT, `auto`": ("", "auto"),
    "stock, again": ("", ""),  # Shows the noise.
}
_CYCLE = 20  # Steps, within which every periodic cost falls due.


@contextmanager
def alone(device: torch.device) -> Iterator[None]:
    backend = "nccl" if device.type == "cuda" else "gloo"
    dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    try:
        yield
    finally:
        dist.destroy_process_group()


def _ballot(echo: Echo, device: torch.device, name: str) -> StoreBallot:
    return StoreBallot(TorchTransport(), device, name)


@contextmanager
def stepping(
    device: torch.device, size: gpt.Size, spec: str, saving: str
) -> Iterator[Callable[[int], object]]:
    """Give a function that takes so many steps."""
    model = DistributedDataParallel(gpt.build(size, device, saving), gradient_as_bucket_view=True)
    optimizer, texts = gpt.adamw(model, size), [gpt.batch(size, device, 0, i) for i in range(20)]
    with mock.patch.multiple(
        "slimgrad.integrations.ddp", TorchTransport=lambda _: Echo(4), ballots_of=lambda _: _ballot
    ):
        hook = slimgrad.register_ddp_hook(model, optimizer, spec) if spec else None
    yield lambda count: [gpt.train_step(model, optimizer, text) for text in texts[:count]]
    if hook:
        assert hook.stats()["steps"], "the hook has not run"
        hook.remove()


def measure(device: torch.device, size: gpt.Size, spec: str, saving: str) -> tuple[float, int]:
    """Return the seconds of a step, and the peak of allocated bytes on a GPU."""
    gc.collect()
    with stepping(device, size, spec, saving) as take:
        take(5)
        if device.type == "cuda":
            torch.cuda.reset_peak_memory_stats()
        taken = min(seconds(lambda: take(_CYCLE)) for _ in range(2)) / _CYCLE
        return taken, torch.cuda.max_memory_allocated() if device.type == "cuda" else 0


def report(device: torch.device, size: gpt.Size) -> None:
    count = sum(p.numel() for p in gpt.build(size, torch.device("meta")).parameters())
    title = f"{count / 1e6:.1f}M parameters, {size.batch * size.context:,} tokens"
    print(f"\n| {title} | ms a step | over stock | peak, GB |\n|---|---|---|---|")
    stock = 0.0
    with alone(device):
        for name, variant in VARIANTS.items():
            taken, peak = measure(device, size, *variant)
            stock = stock or taken
            cells = f"{1e3 * taken:.1f} | {taken / stock:.2f} | {peak / 1e9:.2f}"
            print(f"| {name} | {cells} |", flush=True)
