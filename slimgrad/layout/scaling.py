"""Scaling tensors if a flag says so, without the host waiting for a device to tell."""

from collections.abc import Callable, Iterable

import torch

from slimgrad import kernels
from slimgrad.kernels import halting, readback
from slimgrad.kernels.operands import WHOLE, Ranges, Vector, is_plain, mean


def scale_if(
    flag: torch.Tensor, tensors: Callable[[], Iterable[torch.Tensor]], factor: float
) -> None:
    """The flag is one int32. A factor of 0 also clears inf and NaN."""
    if not readback.may_be_set(flag):
        return
    vector, others = plain_and_others(tensors(), flag.device)
    if vector:
        with halting.unless(1 - flag):
            kernels.assign(vector, vector * factor if factor else mean([]))
    # A factor of another type would cost a launch for each tensor.
    for kind in {(other.device, other.dtype) for other in others}:
        alike = [tensor for tensor in others if (tensor.device, tensor.dtype) == kind]
        for tensor in alike if factor == 0 else ():
            tensor.masked_fill_(flag.view(()).to(tensor.device) > 0, 0)
        if factor:
            torch._foreach_mul_(alike, torch.where(flag.view(()) > 0, factor, 1.0).to(*kind))


def plain_and_others(
    tensors: Iterable[torch.Tensor], device: torch.device
) -> tuple[Vector | None, list[torch.Tensor]]:
    """Return those that kernels can work on, and the others."""
    plain: list[torch.Tensor] = []
    others: list[torch.Tensor] = []
    for tensor in tensors:
        (plain if is_plain(tensor) and tensor.device == device else others).append(tensor)
    return Ranges(plain, [WHOLE] * len(plain)) if plain else None, others
