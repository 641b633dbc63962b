"""Starting Triton kernels."""

import inspect
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl

from slimgrad.kernels import halting
from slimgrad.kernels.caches import on_device


class Queue(NamedTuple):
    """What is kept on a device is kept for each stream, so that its uses are in order."""

    device: torch.device
    stream: int


def queue_of(device: torch.device) -> Queue:
    stream = torch.cuda.current_stream(device).cuda_stream if device.type == "cuda" else 0
    return Queue(device, stream)


def kernel(function: Callable[..., None]) -> Any:
    """`triton.jit`, with one compilation for all values of the whole numbers."""
    parameters = inspect.signature(function).parameters.values()
    counts = [p.name for p in parameters if p.annotation in (tl.int32, tl.int64)]
    return triton.jit(function, do_not_specialize=counts)


def run(
    function: Any, programs: int, *args: Any, warps: int = 4, registers: int | None = None
) -> None:
    """Unless it is given `registers`, ptxas may spill a few so that more programs fit."""
    device = args[0].device
    if programs:
        with torch.cuda.device(device) if device.type == "cuda" else nullcontext():
            # A fused multiply-add would round differently from the reference.
            function[(programs,)](*args, num_warps=warps, maxnreg=registers, enable_fp_fusion=False)


def upload(table: np.ndarray, device: torch.device) -> torch.Tensor:
    """From pinned memory, the copy is queued like a kernel."""
    host = torch.from_numpy(table)
    return (host.pin_memory() if device.type == "cuda" else host).to(device, non_blocking=True)


def zeros(device: torch.device) -> torch.Tensor:
    """Return int32 that stand for a flag or a report that is never set."""
    return _zeros(queue_of(device))


def halt(device: torch.device) -> torch.Tensor:
    flag = halting.flag()
    return flag if flag is not None and flag.device == device else zeros(device)


@on_device(None)
def _zeros(queue: Queue) -> torch.Tensor:
    return torch.zeros(2, dtype=torch.int32, device=queue.device)


@triton.jit
def as_word(flags: tl.tensor) -> tl.tensor:
    """Pack each row of 64 flags."""
    return tl.sum(flags.to(tl.int64) << tl.arange(0, 64).to(tl.int64)[None, :], axis=1)


@triton.jit
def as_flags(words: tl.tensor) -> tl.tensor:
    return ((words[:, None] >> tl.arange(0, 64).to(tl.int64)[None, :]) & 1).to(tl.int32)
