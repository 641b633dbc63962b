"""A GPT that learns Python's standard library byte by byte, and its training loop."""

from contextlib import AbstractContextManager, nullcontext
from functools import cache, partial
from typing import NamedTuple

import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

import slimgrad
from benchmarks.convergence.tasks import ByteGPT, _text


class Size(NamedTuple):
    width: int
    layers: int
    context: int
    batch: int  # Of one rank.
    steps: int
    rate: float
    vocabulary: int = 256


FULL = Size(768, 12, 1024, 16, 20, 1e-4, 50_304)  # GPT-2's shape, and 16,384 tokens a step.
MEDIUM = Size(256, 4, 64, 8, 10, 1e-3)
SMALL = Size(64, 1, 16, 4, 20, 3e-3)


def build(size: Size, device: torch.device, saving: str = "") -> ByteGPT:
    """`saving` is "checkpointing", or a setting of DropIT."""
    torch.manual_seed(0)  # On the CPU, since unlike GPUs draw unlike numbers.
    model = ByteGPT(size.width, size.layers, size.width // 64, size.context)
    model.tokens = nn.Parameter(torch.randn(size.vocabulary, size.width) * 0.02)
    model.to(device)
    if saving == "checkpointing":
        for block in model.blocks:
            block.forward = partial(checkpoint, block.forward, use_reentrant=False)
    elif saving:
        slimgrad.apply_dropit(model, saving)
    return model


def adamw(model: nn.Module, size: Size, fused: bool = True) -> torch.optim.Optimizer:
    return torch.optim.AdamW(model.parameters(), size.rate, (0.9, 0.95), fused=fused or None)


@cache
def _windows(context: int, device: torch.device) -> torch.Tensor:
    return _text("train").to(device).unfold(0, context + 1, 1)


def batch(size: Size, device: torch.device, rank: int, step: int) -> torch.Tensor:
    windows = _windows(size.context, device)
    generator = torch.Generator(device).manual_seed(step * 64 + rank)
    return windows[
        torch.randint(len(windows), (size.batch,), generator=generator, device=device)
    ].long()


def has_bf16(device: torch.device) -> bool:
    return device.type != "cuda" or torch.cuda.get_device_capability(device) >= (8, 0)


def train_step(
    model: nn.Module,
    optimizer: torch.optim.Optimizer,
    text: torch.Tensor,
    autocast: bool = True,
    passes: int = 1,
) -> torch.Tensor:
    """Return the last pass's loss. Several passes need a model under DDP."""
    dtype, parts = torch.bfloat16 if has_bf16(text.device) else torch.half, text.chunk(passes)
    for part in parts:
        with nullcontext() if part is parts[-1] else model.no_sync():
            with torch.autocast(text.device.type, dtype, enabled=autocast):
                loss = model(part)
            (loss / len(parts)).backward()
    optimizer.step()
    optimizer.zero_grad()
    return loss.detach()


def repeatable() -> AbstractContextManager[None]:
    """The GPU's fused attention adds up gradients in no fixed order."""
    return sdpa_kernel(SDPBackend.MATH)
