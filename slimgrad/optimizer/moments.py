"""Finding each parameter's part of an optimizer's state, wherever the engine keeps it."""

from collections.abc import Collection, Iterator, Mapping, Sequence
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
    steps: dict[torch.Tensor, int] = {}
    for member in optimizers.members:
        # DeepSpeed's counts the steps of a group in the state of its last parameter alone.
        for group in member.param_groups if _is_fused(member) else ():
            own = [p for p in group["params"] if "exp_avg" in member.state.get(p, ())]
            steps |= dict.fromkeys(own, max((member.state[p]["step"] for p in own), default=0))

    def moments(parameter: Parameter, held: torch.Tensor, state: Any) -> Moments:
        first = _part(parameter, held, state["exp_avg"])
        second = _part(parameter, held, state.get("max_exp_avg_sq", state["exp_avg_sq"]))
        return Moments(first, second, steps.get(held, state["step"]) if steps else state["step"])

    pairs = zip(parameters, _matched(_holding(optimizers, "exp_avg"), parameters), strict=True)
    return [found and moments(parameter, *found) for parameter, found in pairs]


def states(
    optimizers: Optimizers, parameters: Sequence[Parameter], key: str
) -> list[torch.Tensor | None]:
    """Return each parameter's tensor of that name, if it has one yet."""
    pairs = zip(parameters, _matched(_holding(optimizers, key), parameters), strict=True)
    return [found and _part(p, found[0], found[1][key]) for p, found in pairs]


def second_moments(
    optimizers: Optimizers, parameters: Sequence[Parameter]
) -> list[torch.Tensor | None]:
    """Return those that can be changed in place: a float for each entry, in row-major order."""
    known = [
        (held, state[key])
        for key in _SECOND_MOMENTS
        for held, state in _holding(optimizers, key)
        if state[key].shape == held.shape and not _is_quantized(state[key])
    ]
    pairs = zip(parameters, _matched(known, parameters), strict=True)
    parts = (found and _part(parameter, *found) for parameter, found in pairs)
    return [
        p if p is not None and p.is_floating_point() and p.is_contiguous() else None for p in parts
    ]


def _holding(optimizers: Optimizers, key: str) -> list[tuple[torch.Tensor, Any]]:
    pairs = (pair for member in optimizers.members for pair in member.state.items())
    return [pair for pair in pairs if pair[1].get(key) is not None]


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
        if family_of(member) in (Family.ADAPTIVE, Family.SCALING, Family.SIGN)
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
    for parameter, found in zip(parameters, _matched(tensors.items(), parameters), strict=True):
        yield found and _part(parameter, *found)


def _matched(
    known: Collection[tuple[torch.Tensor, Any]], parameters: Sequence[Parameter]
) -> list[tuple[torch.Tensor, Any] | None]:
    """Return each parameter's pair: that of the tensor which the optimizer holds for it."""
    by_identity = {id(pair[0]): pair for pair in known}  # A tensor's own hash is slow.
    masters = known if any(p.model is not None for p in parameters) else ()
    by_storage = {pair[0].untyped_storage().data_ptr(): pair for pair in masters}
    return [
        by_identity.get(id(p.held))
        if p.model is None
        else by_storage.get(p.held.untyped_storage().data_ptr())
        for p in parameters
    ]


def _part(parameter: Parameter, held: torch.Tensor, tensor: torch.Tensor) -> torch.Tensor:
    if parameter.model is not None:  # One flat master copy may hold many parameters.
        start = int(parameter.held.storage_offset() - held.storage_offset())
        tensor = tensor.reshape(-1)[start : start + parameter.held.numel()].view_as(parameter.held)
    return parameter.cut(tensor) if isinstance(parameter, ParameterShard) else tensor
