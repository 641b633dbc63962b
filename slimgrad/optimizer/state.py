"""Making an optimizer's state the same on every rank."""

import json

import torch

from slimgrad.comm.agreement import agree, gather_bytes
from slimgrad.comm.transport import Transport


@torch.no_grad()
def average_over_ranks(
    optimizer: torch.optim.Optimizer, transport: Transport, device: torch.device, gradients: bool
) -> None:
    """Give every rank the mean of the float tensors, and rank 0's other numbers. All call it."""
    tensors, numbers = {}, [n for group in optimizer.param_groups for n in _numbers(group)]
    for index, p in enumerate(p for group in optimizer.param_groups for p in group["params"]):
        held = optimizer.state.get(p, {}) | {"grad": p.grad if gradients else None}
        for key in sorted(held, key=str):
            if torch.is_tensor(held[key]) and held[key].numel():
                tensors[f"'{key}' of the optimizer's parameter {index}"] = held[key]
        numbers += _numbers(optimizer.state.get(p, {}))
    facts = [f"{name} {list(tensor.shape)}" for name, tensor in tensors.items()]
    agree(transport, [*facts, f"{len(numbers)} numbers in the optimizer"], False, device)
    own = json.dumps([holder[key] for holder, key in numbers] if transport.rank == 0 else [])
    first = json.loads(gather_bytes(transport, "numbers", own.encode(), device)[0])
    for (holder, key), value in zip(numbers, first, strict=True):
        holder[key] = value
    for tensor in tensors.values():
        flat = tensor.to_dense().to(device, torch.float32, copy=True).reshape(-1)
        if not tensor.is_floating_point() and transport.rank:
            flat.zero_()
        total = transport.all_reduce("optimizer", flat)().view(tensor.shape)
        total /= transport.size if tensor.is_floating_point() else 1
        tensor.copy_(total.to_sparse(tensor.sparse_dim()) if tensor.is_sparse else total)


def _numbers(holder: dict) -> list[tuple[dict, object]]:
    return [(holder, key) for key in sorted(holder, key=str) if type(holder[key]) in (int, float)]
