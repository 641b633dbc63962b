"""A GPT that learns Python's standard library byte by byte, and its training loop."""

from functools import cache, partial
from typing import NamedTuple

import torch
from torch import nn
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


FULL = Size(896, 13, 1024, 16, 100, 6e-4)  # 126M parameters, and 16,384 tokens a step.
MEDIUM = Size(256, 4, 64, 8, 10, 1e-3)
SMALL = Size(64, 1, 16, 4, 20, 3e-3)


def build(size: Size, device: torch.device, saving: str = "") -> ByteGPT:
    """`saving` is "checkpointing", or a setting of DropIT."""
    torch.manual_seed(0)
    with device:
        model = ByteGPT(size.width, size.layers, size.width // 64, size.context)
    if saving == "checkpointing":
        for block in model.blocks:
            block.forward = partial(checkpoint, block.forward, use_reentrant=False)
    elif saving:
        slimgrad.apply_dropit(model, saving)
    return model


def adamw(model: nn.Module, size: Size, fused: bool = True) -> torch.optim.Optimizer:
    return torch.optim.AdamW(model.parameters(), size.rate, (0.9, 0.95), fused=fused or None)


@cache
def _windows(split: str, context: int, device: torch.device) -> torch.Tensor:
    return _text(split).to(device).unfold(0, context + 1, 1)


def batch(
    size: Size, device: torch.device, rank: int, step: int, split: str = "train"
) -> torch.Tensor:
    windows = _windows(split, size.context, device)
    generator = torch.Generator(device).manual_seed(step * 64 + rank)
    return windows[
        torch.randint(len(windows), (size.batch,), generator=generator, device=device)
    ].long()


def train_step(
    model: nn.Module,
    optimizer: torch.optim.Optimizer,
    text: torch.Tensor,
    dtype: torch.dtype | None = torch.bfloat16,
) -> torch.Tensor:
    with torch.autocast(text.device.type, dtype, enabled=dtype is not None):
        loss = model(text)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return loss.detach()


@torch.no_grad()
def held_out_loss(model: nn.Module, size: Size, device: torch.device) -> float:
    with torch.autocast(device.type, torch.bfloat16):
        return sum(model(batch(size, device, 0, i, "test")).item() for i in range(4)) / 4
