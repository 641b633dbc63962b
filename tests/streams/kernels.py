"""slimgrad's kernels as a GPU runs them: one launch each, ahead of the host.

numba and Triton take raw addresses, which torch does not see. So a kernel's accesses are taken
from its operands, and it is checked that it changes no others.
"""

import dataclasses
import functools
import inspect
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from unittest import mock

import torch

from slimgrad import kernels
from slimgrad.kernels import halting, readback, reference
from slimgrad.kernels.operands import Exchange, Operand, Sum, Vector
from slimgrad.methods.co3 import CO3
from slimgrad.methods.opaque import Opaque

_WRITTEN = "out", "residual", "report", "weights"  # The names of arguments.


@contextmanager
def kernels_on(device, backend=reference, runs_ahead=True):
    """The reference is the default only because it loads fastest."""
    launches = {
        name: _launched(device, kernel)
        for name, kernel in vars(kernels).items()
        if inspect.isfunction(kernel) and not name.startswith("_") and hasattr(reference, name)
        if kernel.__module__ == kernels.__name__
    }
    with ExitStack() as stack:
        stack.enter_context(mock.patch.multiple(kernels, _backend=lambda _: backend, **launches))
        stack.enter_context(mock.patch.multiple(CO3, extract=Opaque.extract, add=Opaque.add))
        if runs_ahead:
            stack.enter_context(mock.patch.multiple(readback, runs_ahead=lambda _: True))
            stack.enter_context(_reading_back(device))
        yield


def _launched(device, kernel):
    names = list(inspect.signature(kernel).parameters)

    @functools.wraps(kernel)
    def launch(*args, **kwargs):
        if device.is_blind:  # One kernel calls another.
            return kernel(*args, **kwargs)
        given = dict(zip(names, args, strict=False)) | kwargs
        changed = [given.get(name) for name in _WRITTEN]
        if isinstance(source := given.get("source"), Exchange):
            changed += source.gradient, source.state
        reads, writes = _tensors([*given.values(), halting.flag()]), _tensors(changed)
        with device.blind():
            written = {tensor.data_ptr() for tensor in writes}
            kept = [(t, _bytes(t)) for t in reads if t.data_ptr() not in written]
            result = kernel(*args, **kwargs)
            assert all(_bytes(t) == old for t, old in kept), f"{kernel.__name__} wrote unseen"
        device.run(reads, writes, _tensors(result))
        return result

    return launch


def _reading_back(device):
    """Let Readback take its path for CUDA."""
    stock = readback.Readback.__init__

    def start(self, tensor):
        def to(_, non_blocking):
            device.offload(pinned := torch.empty_like(tensor))
            return pinned.copy_(tensor, non_blocking)

        with mock.patch.object(torch.cuda, "current_stream", torch.cpu.current_stream):
            stock(self, SimpleNamespace(is_cuda=True, device=tensor.device, to=to))

    return mock.patch.object(readback.Readback, "__init__", start)


def _tensors(value):
    if isinstance(value, torch.Tensor):
        return [value]
    if isinstance(value, Vector):
        return list(value.parts)
    if isinstance(value, Sum):
        return _tensors([term for _, term in value.terms])
    if isinstance(value, Operand):
        return _tensors([getattr(value, field.name) for field in dataclasses.fields(value)])
    return [t for each in value for t in _tensors(each)] if isinstance(value, list | tuple) else []


def _bytes(tensor):
    return tensor.detach().contiguous().view(-1).view(torch.uint8).numpy().tobytes()
