"""Timing the host's work on meta tensors, with no dispatch mode in the way."""

import time
import warnings
from collections.abc import Callable
from contextlib import ExitStack
from functools import cache, partial
from typing import Any
from unittest.mock import patch

import torch

from benchmarks.launches.device import Grid, wrapped, zeros_on_host
from slimgrad import kernels
from slimgrad.kernels import cuda
from slimgrad.kernels.cuda import launch
from slimgrad.kernels.readback import Readback


class Stopwatch:
    """It reads this thread's CPU time, and stands still inside torch's slow meta kernels.

    Parsing an operator's arguments and dispatching it is timed, as are views and allocations.
    A Triton launch ends where Triton would take it over.
    """

    def __init__(self) -> None:
        self._left_out, self._is_stopped = 0.0, False

    def __enter__(self) -> "Stopwatch":
        with ExitStack() as stack, warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Of kernels that are overridden.
            library = stack.enter_context(torch.library._scoped_library("aten", "IMPL"))
            for operator, (kernel, boxed) in _slow_kernels().items():
                untimed = partial(self._untimed, kernel)
                library.impl(operator, untimed, "Meta", with_keyset=boxed, allow_override=True)
            for each in (
                patch.object(kernels, "_backend", lambda device: cuda),
                wrapped(launch, "run", _run),
                wrapped(Readback, "__init__", lambda stock, own, x: stock(own, _on_host(x))),
                wrapped(torch.Tensor, "tolist", lambda stock, x: stock(_on_host(x))),
            ):
                stack.enter_context(each)
            self._patches = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._patches.close()

    def seconds(self, action: Callable[[], object]) -> float:
        self._left_out, start = 0.0, time.thread_time()
        action()
        return time.thread_time() - start - self._left_out

    def _untimed(self, kernel: Any, *args: Any, **kwargs: Any) -> Any:
        if self._is_stopped:
            return kernel(*args, **kwargs)
        self._is_stopped, start = True, time.thread_time()
        try:
            return kernel(*args, **kwargs)
        finally:
            self._is_stopped = False
            self._left_out += time.thread_time() - start


@cache  # The end of a library takes its operators off torch's list.
def _slow_kernels() -> dict[Any, tuple[Callable[..., Any], bool]]:
    """Those in Python, and the `_foreach` ones, which on meta call an operator for each tensor."""
    found = {}
    for key in torch._C._dispatch_get_all_op_names():
        space, _, name = key.partition("::")
        if space != "aten":
            continue
        packet, _, overload = name.partition(".")
        if f"aten/{name}/Meta" in torch.library._impls:
            operator = getattr(getattr(torch.ops.aten, packet), overload or "default")
            found[operator] = operator.py_kernels[torch._C.DispatchKey.Meta], False
        elif packet.startswith("_foreach_"):
            found[name] = torch.library.get_kernel(key, "Meta").call_boxed, True
    return found


def _run(stock: Any, function: Any, *args: Any, **options: Any) -> None:
    stock(Grid(lambda *args, **options: None), *args, **options)


def _on_host(tensor: torch.Tensor) -> torch.Tensor:
    return zeros_on_host(tensor) if tensor.is_meta else tensor
