"""Reductions of many tensors, in few launches and with no wait."""

import math
from collections.abc import Sequence

import torch


def norms(tensors: Sequence[torch.Tensor], order: float, device: torch.device) -> torch.Tensor:
    """Return each tensor's norm of order 1, 2 or inf. For order 1, no entry may be negative."""
    found: dict[int, torch.Tensor] = {}
    groups: dict[tuple[torch.device, torch.dtype], list[int]] = {}
    for index, tensor in enumerate(tensors):
        if tensor.numel():
            groups.setdefault((tensor.device, tensor.dtype), []).append(index)
    for (place, dtype), indices in groups.items():
        wide, group = torch.promote_types(dtype, torch.float32), [tensors[i] for i in indices]
        if place.type == "cpu":
            results = [_on_the_cpu(tensor, order, wide) for tensor in group]
        else:
            results = list(torch._foreach_norm(group, order, dtype=wide))
        found.update(zip(indices, (result.to(device) for result in results), strict=True))
    if len(found) == len(tensors) > 0:
        return torch.stack([found[index] for index in range(len(tensors))])
    zero = torch.zeros((), device=device)
    return torch.stack([found.get(index, zero) for index in range(len(tensors) + 1)])[:-1]


def joint_norm(tensors: Sequence[torch.Tensor]) -> torch.Tensor:
    """Return the norm of all their entries, in fp64, on the first one's device."""
    device = tensors[0].device if tensors else torch.device("cpu")
    return torch.linalg.vector_norm(norms(tensors, 2, device), dtype=torch.double)


def _on_the_cpu(tensor: torch.Tensor, order: float, dtype: torch.dtype) -> torch.Tensor:
    """There, only the norm of order 2 is vectorized."""
    if order == 1:
        return tensor.sum(dtype=dtype)
    if order == math.inf:
        return torch.stack(tensor.aminmax()).abs().max().to(dtype)
    return torch.linalg.vector_norm(tensor, dtype=dtype)
