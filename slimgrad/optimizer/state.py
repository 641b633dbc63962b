"""An optimizer's state: this rank's own, and making it the same on every rank."""

import json
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from slimgrad.comm.agreement import agree, gather_bytes, gather_json
from slimgrad.comm.transport import Transport
from slimgrad.errors import ConfigError
from slimgrad.optimizer.ensemble import Optimizers, held_by

_WRAPPER = "slimgrad.wrapper"  # The key under which a tensor that was taken apart has its class.


def local_state(optimizers: Optimizers) -> dict[str, Any]:
    """Return their `state_dict` as one optimizer's, with this rank's shard for each DTensor."""
    joint: dict[str, Any] = {"state": {}, "param_groups": []}
    for member in optimizers.members:
        saved, first = member.state_dict(), sum(len(g["params"]) for g in joint["param_groups"])
        state = {_shift(i, first): _each(held, _local) for i, held in saved["state"].items()}
        groups = [g | {"params": [i + first for i in g["params"]]} for g in saved["param_groups"]]
        joint = saved | {
            "state": joint["state"] | state,
            "param_groups": joint["param_groups"] + groups,
        }
    return joint


def taken_apart(saved: dict[str, Any]) -> dict[str, Any]:
    """Replace each tensor that wraps others, as torchao's do, so that a file opens without it."""
    return saved | {"state": {i: _each(held, _unwrapped) for i, held in saved["state"].items()}}


def load_local(optimizers: Optimizers, saved: dict[str, Any], settings: bool = True) -> None:
    """`settings` says whether the groups' rates and the like are loaded too."""
    saved = saved | {"state": {i: _each(held, _wrapped) for i, held in saved["state"].items()}}
    groups = list(saved["param_groups"])
    for added in () if settings else optimizers.param_groups[len(groups) :]:  # Since the restart.
        first = sum(len(group["params"]) for group in groups)
        groups.append({"params": list(range(first, first + len(added["params"])))})
    sizes = [[len(g["params"]) for g in each] for each in (groups, optimizers.param_groups)]
    if sizes[0] != sizes[1]:
        raise ConfigError(
            f"the saved optimizers have groups of {sizes[0]} parameters, and this run's have "
            f"{sizes[1]}. Give slimgrad the same optimizers as before, in the same order."
        )
    for member in optimizers.members:
        own, groups = groups[: len(member.param_groups)], groups[len(member.param_groups) :]
        places = dict(zip((i for g in own for i in g["params"]), held_by(member), strict=True))
        state = {i: held for i, held in saved["state"].items() if i in places or type(i) is not int}
        for index, p in places.items():
            if hasattr(p, "to_local") and index in state:
                state[index] = _each(state[index], partial(_sharded_like, p))
        if not settings:
            pairs = zip(member.param_groups, own, strict=True)
            own = [now | {"params": old["params"]} for now, old in pairs]
        member.load_state_dict(saved | {"state": state, "param_groups": own})


def has_history(optimizers: Optimizers) -> bool:
    """Say whether they have seen a gradient, in this process or before a checkpoint."""
    held = (state for state in optimizers.state.values() if isinstance(state, dict))
    tensors = (_local(value) for state in held for value in state.values())
    return any(torch.is_tensor(t) and t.dim() and (_values(t) != 0).any() for t in tensors)


@torch.no_grad()
def drop_foreign_momentum(optimizers: Optimizers) -> None:
    """Zero Adam's first moment where its second shows that they are of different ranks.

    torch.distributed.checkpoint takes each tensor from any rank, and their ratio is the step.
    """
    for adam in optimizers.members:
        if not isinstance(adam, torch.optim.Adam | torch.optim.AdamW):
            continue
        for group in adam.param_groups:
            most = 2 / (1 - float(group["betas"][1])) ** 0.5  # Twice what one rank can reach.
            for state in filter(None, map(adam.state.get, group["params"])):
                first, second = _local(state["exp_avg"]), _local(state["exp_avg_sq"])
                if first.is_floating_point():
                    first.masked_fill_(first.abs() > most * (second.sqrt() + group["eps"]), 0)


@torch.no_grad()
def clear_not_finite(optimizers: Optimizers) -> None:
    """A second moment becomes 1, since a zero would make the next step far too long."""
    for state in (state for state in optimizers.state.values() if isinstance(state, dict)):
        for key, tensor in ((key, _local(value)) for key, value in state.items()):
            if type(tensor) is torch.Tensor and tensor.is_floating_point() and not tensor.is_sparse:
                tensor.nan_to_num_(*[float("sq" in str(key))] * 3)


@torch.no_grad()
def average_over_ranks(
    optimizer: torch.optim.Optimizer, transport: Transport, device: torch.device, gradients: bool
) -> None:
    """Give every rank the mean of the float tensors, and rank 0's other numbers. All call it.

    A parameter that some rank has never stepped starts afresh on all.
    """
    held_here = list(held_by(optimizer))
    unstepped = [index for index, p in enumerate(held_here) if not optimizer.state.get(p)]
    for index in {
        i for told in gather_json(transport, "unstepped", unstepped, device) for i in told
    }:
        if index < len(held_here):
            optimizer.state.pop(held_here[index], None)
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
        flat = _values(tensor).to_dense().to(device, torch.float32, copy=True).reshape(-1)
        if not tensor.is_floating_point() and transport.rank:
            flat.zero_()
        total = transport.all_reduce("optimizer", flat)().view(tensor.shape)
        total /= transport.size if tensor.is_floating_point() else 1
        tensor.copy_(total.to_sparse(tensor.sparse_dim()) if tensor.is_sparse else total)


def _shift(key: Any, by: int) -> Any:
    """Some optimizers keep state under names of their own."""
    return key + by if type(key) is int else key


def _each(held: Any, change: Callable[[Any], Any]) -> Any:
    return {key: change(value) for key, value in held.items()} if isinstance(held, dict) else held


def _local(value: Any) -> Any:
    return value.detach().to_local() if hasattr(value, "to_local") else value


def _values(tensor: torch.Tensor) -> torch.Tensor:
    """torchao's quantized tensors take hardly any operation."""
    return tensor.dequantize() if hasattr(tensor, "codes") else tensor


def _unwrapped(value: Any) -> Any:
    if not is_traceable_wrapper_subclass(value):
        return value
    names, context = value.__tensor_flatten__()
    inner = {name: _unwrapped(getattr(value, name)) for name in names}
    layout = {"shape": list(value.shape), "stride": value.stride()}
    return {_WRAPPER: _name(type(value)), "tensors": inner, "context": context, **layout}


def _wrapped(value: Any) -> Any:
    """A file can name no class that `torch.load` would refuse."""
    if not (isinstance(value, dict) and _WRAPPER in value):
        return value
    safe = (k for k in torch.serialization.get_safe_globals() if hasattr(k, "__tensor_unflatten__"))
    kind: Any = next((kind for kind in safe if _name(kind) == value[_WRAPPER]), None)
    if kind is None:
        raise ConfigError(
            f"the saved optimizer keeps its state in {value[_WRAPPER]}, which torch does not know "
            "as safe. Resume with the same optimizer, or give that class to "
            "torch.serialization.add_safe_globals."
        )
    layout = torch.Size(value["shape"]), value["stride"]
    return kind.__tensor_unflatten__(_each(value["tensors"], _wrapped), value["context"], *layout)


def _name(kind: Any) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"


def _sharded_like(parameter: Any, value: Any) -> Any:
    if not (torch.is_tensor(value) and value.dim()):
        return value
    if value.shape != _local(parameter).shape:
        raise ConfigError(
            "the optimizer keeps state that is not laid out like its sharded parameters. Save each "
            "rank's state_dict() and its optimizer's yourself, in place of save() and load()."
        )
    if is_traceable_wrapper_subclass(value):  # To copy it would be to lose its own form.
        layout = {"shape": parameter.shape, "stride": parameter.stride()}
        mesh, placements = parameter.device_mesh, parameter.placements
        return parameter.from_local(value, mesh, placements, **layout).to(parameter.device)
    whole = torch.empty_like(parameter, dtype=value.dtype)
    _local(whole).copy_(value)
    return whole


def _numbers(holder: dict) -> list[tuple[dict, object]]:
    return [(holder, key) for key in sorted(holder, key=str) if type(holder[key]) in (int, float)]
