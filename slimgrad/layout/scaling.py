"""Scaling tensors if a flag says so, without the host waiting for a device to tell."""

from collections.abc import Callable, Iterable

import torch

from slimgrad import kernels
from slimgrad.kernels import halting, readback
from slimgrad.kernels.operands import Ranges, Vector, is_addressable, is_plain, mean


def scale(tensors: Iterable[torch.Tensor], factor: torch.Tensor, divide: bool = False) -> None:
    """Multiply or divide them by one number, in place."""
    vector, others = _sorted_out(tensors, is_addressable, factor.device)
    if vector:
        kernels.scale(vector, factor.float(), divide)
    operation = torch._foreach_div_ if divide else torch._foreach_mul_
    # A factor of another type would cost a launch for each tensor.
    for kind in {(other.device, other.dtype) for other in others}:
        operation([t for t in others if (t.device, t.dtype) == kind], factor.to(*kind))


def scale_if(
    flag: torch.Tensor, tensors: Callable[[], Iterable[torch.Tensor]], factor: float
) -> None:
    """The flag is one int32. A factor of 0 also clears inf and NaN."""
    if not readback.may_be_set(flag):
        return
    if factor:
        scale(tensors(), torch.where(flag.view(()) > 0, factor, 1.0))
        return
    vector, others = _sorted_out(tensors(), is_plain, flag.device)
    if vector:
        with halting.unless(1 - flag):
            kernels.assign(vector, mean([]))
    for tensor in others:
        tensor.masked_fill_(flag.view(()).to(tensor.device) > 0, 0)


def _sorted_out(
    tensors: Iterable[torch.Tensor], fits: Callable[[torch.Tensor], bool], device: torch.device
) -> tuple[Vector | None, list[torch.Tensor]]:
    """Return those that a kernel can work on, and the others. A subclass may have no memory."""
    own: list[torch.Tensor] = []
    others: list[torch.Tensor] = []
    for tensor in tensors:
        is_own = type(tensor) is torch.Tensor and fits(tensor) and tensor.device == device
        (own if is_own else others).append(tensor)
    return Ranges(own) if own else None, others
