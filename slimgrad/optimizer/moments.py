"""Finding each parameter's part of an optimizer's state, wherever the engine keeps it."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from slimgrad.layout.buckets import Parameter
from slimgrad.layout.shards import ParameterShard
from slimgrad.optimizer.ensemble import Optimizers, held_by
from slimgrad.optimizer.families import Family, family_of

_SECOND_MOMENTS = "exp_avg_sq", "square_avg"  # Adam's name, and RMSprop's.


class Moments(NamedTuple):
    """Of Adam. The second is the one that it divides by."""

    first: torch.Tensor
    second: torch.Tensor
    step: torch.Tensor | int


def adam_moments(optimizers: Optimizers, parameters: Sequence[Parameter]) -> list[Moments | None]:
    """There are none for a parameter that has never been stepped."""
    states = _adam_states(optimizers)
    steps: dict[torch.Tensor, int] = {}
    for member in optimizers.members:
        # DeepSpeed's counts the steps of a group in the state of its last parameter alone.
        for group in member.param_groups if _is_fused(member) else ():
            own = [p for p in group["params"] if p in states]
            steps |= dict.fromkeys(own, max((states[p]["step"] for p in own), default=0))
    found: list[Moments | None] = []
    for parameter, held in zip(parameters, _holders(states, parameters), strict=True):
        if held is None:
            found.append(None)
            continue
        state = states[held]
        first = _part(parameter, held, state["exp_avg"])
        second = _part(parameter, held, state.get("max_exp_avg_sq", state["exp_avg_sq"]))
        found.append(Moments(first, second, steps.get(held, state["step"])))
    return found


def first_moments(
    optimizers: Optimizers, parameters: Sequence[Parameter]
) -> list[torch.Tensor | None]:
    """Those of `adam_moments`, for half the work."""
    states = _adam_states(optimizers)
    pairs = zip(parameters, _holders(states, parameters), strict=True)
    return [None if held is None else _part(p, held, states[held]["exp_avg"]) for p, held in pairs]


def _adam_states(optimizers: Optimizers) -> dict[torch.Tensor, Any]:
    return {
        held: state
        for member in optimizers.members
        for held, state in member.state.items()
        if "exp_avg" in state
    }


def squares(
    optimizers: Optimizers, parameters: Sequence[Parameter]
) -> Iterator[torch.Tensor | None]:
    """Give each parameter's squared gradient, as a running mean if there is one, or their sum."""
    moments = {
        held: state[key]
        for held, state in optimizers.state.items()
        for key in _SECOND_MOMENTS
        if isinstance(state, dict) and key in state and not _is_quantized(state[key])
    }
    gradients = {
        held: held.grad
        for member in optimizers.members
        if family_of(member) in (Family.ADAPTIVE, Family.SCALING)
        for held in held_by(member)
        if held not in moments and held.grad is not None and not held.grad.is_sparse
    }
    pairs = zip(_parts(moments, parameters), _parts(gradients, parameters), strict=True)
    for moment, gradient in pairs:
        yield moment if gradient is None else gradient.float().square().sum()


def _is_quantized(tensor: torch.Tensor) -> bool:
    """As torchao's are, which cannot be summed."""
    return hasattr(getattr(tensor, "_local_tensor", tensor), "codes")


def _is_fused(optimizer: object) -> bool:
    return any(kind.__name__ == "FusedAdam" for kind in type(optimizer).__mro__)


def _parts(
    tensors: Mapping[torch.Tensor, torch.Tensor], parameters: Sequence[Parameter]
) -> Iterator[torch.Tensor | None]:
    for parameter, held in zip(parameters, _holders(tensors, parameters), strict=True):
        yield None if held is None else _part(parameter, held, tensors[held])


def _holders(
    known: Mapping[torch.Tensor, Any], parameters: Sequence[Parameter]
) -> Iterator[torch.Tensor | None]:
    """Give the tensor that the optimizer holds for each parameter, if it is among those known."""
    masters = known if any(p.model is not None for p in parameters) else ()
    by_storage = {held.untyped_storage().data_ptr(): held for held in masters}
    for parameter in parameters:
        if parameter.model is None:
            yield parameter.held if parameter.held in known else None
        else:
            yield by_storage.get(parameter.held.untyped_storage().data_ptr())


def _part(parameter: Parameter, held: torch.Tensor, tensor: torch.Tensor) -> torch.Tensor:
    if parameter.model is not None:  # One flat master copy may hold many parameters.
        start = int(parameter.held.storage_offset() - held.storage_offset())
        tensor = tensor.reshape(-1)[start : start + parameter.held.numel()].view_as(parameter.held)
    return parameter.cut(tensor) if isinstance(parameter, ParameterShard) else tensor
