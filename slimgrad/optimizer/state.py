"""An optimizer's state: this rank's own, and making it the same on every rank."""

import json
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from slimgrad.comm.agreement import agree, gather_bytes
from slimgrad.comm.transport import Transport
from slimgrad.errors import ConfigError


def local_state(optimizer: torch.optim.Optimizer) -> dict[str, Any]:
    """Return its `state_dict`, with this rank's shard in place of each DTensor."""
    saved = optimizer.state_dict()
    return saved | {"state": {i: _each(held, _local) for i, held in saved["state"].items()}}


def load_local(optimizer: torch.optim.Optimizer, saved: dict[str, Any]) -> None:
    parameters = [p for group in optimizer.param_groups for p in group["params"]]
    state = dict(saved["state"])
    for index, p in enumerate(parameters):
        if hasattr(p, "to_local") and index in state:
            state[index] = _each(state[index], partial(_sharded_like, p))
    optimizer.load_state_dict(saved | {"state": state})


@torch.no_grad()
def average_over_ranks(
    optimizer: torch.optim.Optimizer, transport: Transport, device: torch.device, gradients: bool
) -> None:
    """Give every rank the mean of the float tensors, and rank 0's other numbers. All call it."""
    tensors, numbers = {}, [n for group in optimizer.param_groups for n in _numbers(group)]
    for index, p in enumerate(p for group in optimizer.param_groups for p in group["params"]):
        held = optimizer.state.get(p, {}) | {"grad": p.grad if gradients else None}
        for key in sorted(held, key=str):
            if torch.is_tensor(held[key]) and _local(held[key]).numel():
                tensors[f"'{key}' of the optimizer's parameter {index}"] = _local(held[key])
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


def _each(held: Any, change: Callable[[Any], Any]) -> Any:
    return {key: change(value) for key, value in held.items()} if isinstance(held, dict) else held


def _local(value: Any) -> Any:
    return value.detach().to_local() if hasattr(value, "to_local") else value


def _sharded_like(parameter: Any, value: Any) -> Any:
    if not (torch.is_tensor(value) and value.dim()):
        return value
    if value.shape != _local(parameter).shape:
        raise ConfigError(
            "the optimizer keeps state that is not laid out like its sharded parameters. Save each "
            "rank's state_dict() and its optimizer's yourself, in place of save() and load()."
        )
    whole = torch.empty_like(parameter, dtype=value.dtype)
    _local(whole).copy_(value)
    return whole


def _numbers(holder: dict) -> list[tuple[dict, object]]:
    return [(holder, key) for key in sorted(holder, key=str) if type(holder[key]) in (int, float)]
