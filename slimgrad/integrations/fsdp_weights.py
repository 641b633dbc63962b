"""Comparing a sharded model's weights between ranks, and making its replicas one model."""

import zlib
from typing import Any

import torch
import torch.distributed as dist
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from slimgrad.comm.agreement import gather_json
from slimgrad.comm.transport import TorchTransport


def digest(tensor: torch.Tensor) -> list[int]:
    """Of the entries that this rank holds."""
    return [zlib.crc32(_bytes(part).cpu().numpy().data) for part in _memory(tensor)]


@torch.no_grad()
def take_from_first(tensors: list[Any], replicas: dist.ProcessGroup, device: torch.device) -> int:
    """Only those that differ travel. Return their bytes. All ranks of the group call it."""
    told = gather_json(TorchTransport(replicas), "digests", list(map(digest, tensors)), device)
    moved = 0
    for tensor, first, *others in zip(tensors, *told, strict=True):
        for part in _memory(tensor) if any(other != first for other in others) else ():
            dist.broadcast(data := _bytes(part).to(device), group=replicas, group_src=0)
            part.copy_(data.view(part.dtype).view(part.shape))
            moved += part.nbytes
    return moved


def _memory(tensor: Any) -> list[torch.Tensor]:
    """A DTensor wraps its shard, and a quantized tensor its codes and scales."""
    if not is_traceable_wrapper_subclass(tensor):
        return [tensor.data] if torch.is_tensor(tensor) and tensor.numel() else []
    names, _ = tensor.__tensor_flatten__()
    return [part for name in names for part in _memory(getattr(tensor, name))]


def _bytes(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.contiguous().view(-1).view(torch.uint8)
