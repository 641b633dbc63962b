"""The meta device, standing in for a GPU: it notes what is queued, and when the host waits."""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
from torch.utils._python_dispatch import TorchDispatchMode

import slimgrad
from benchmarks.launches import aten
from benchmarks.launches.memory import Allocator
from slimgrad import kernels
from slimgrad.kernels import cuda
from slimgrad.kernels.cuda import launch, sharded
from slimgrad.kernels.readback import Readback

_PACKAGE = f"{Path(slimgrad.__file__).parent}/"
_SIZED_BY_VALUES = "nonzero", "masked_select"


class Operation(NamedTuple):
    kind: str  # kernel, aten, copy or collective.
    name: str
    caller: str


class Launch(NamedTuple):
    function: Any
    args: tuple[Any, ...]
    options: dict[str, Any]


class Device(TorchDispatchMode):
    """Inside it, meta tensors take the Triton kernels' path, and the host reads zeros from them.

    `on_launch` sees each launch as Triton would.
    """

    def __init__(self, on_launch: Callable[[Launch], None] = lambda _: None) -> None:
        super().__init__()
        self.operations: list[Operation] = []
        self.waits: list[str] = []
        self.memory = Allocator()
        self._on_launch, self._counting = on_launch, False
        self._done = 0  # The operations that are known to have ended.

    def __enter__(self) -> "Device":
        self._patches, self._counting = ExitStack(), True
        self._patches.enter_context(patch.object(kernels, "_backend", lambda device: cuda))
        wrappers = [
            (launch, "run", self._run),
            (launch, "upload", self._upload),
            (torch.Tensor, "data_ptr", self._data_ptr),
            (sharded, "select", self._select),
            (Readback, "__init__", self._read_back),
            (Readback, "get", self._get),
            # These reach the meta device without the dispatcher.
            (torch, "tensor", self._from_host),
            (torch, "as_tensor", self._from_host),
            (torch.Tensor, "new_tensor", self._from_host),
        ]
        for owner, name, wrapper in wrappers:
            self._patches.enter_context(wrapped(owner, name, wrapper))
        return super().__enter__()

    def __exit__(self, *error: Any) -> None:
        super().__exit__(*error)
        self._patches.close()
        self._counting = False

    @contextmanager
    def uncounted(self) -> Iterator[None]:
        counting, self._counting = self._counting, False
        try:
            yield
        finally:
            self._counting = counting

    def queue(self, kind: str, name: str, times: int = 1) -> None:
        if self._counting and times:
            self.operations += [Operation(kind, name, _caller())] * times

    def send(self, name: str, *messages: torch.Tensor) -> None:
        self.queue("collective", name)
        for message in messages if self._counting else ():
            self.memory.block(message).is_message = True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, aten.name_of(func)
        given = aten.tensors_in(args, kwargs)
        on_device = any(x.is_meta for x in given)
        if name in ("_to_copy", "copy_"):
            source = args[name == "copy_"]
            target = args[0].device if name == "copy_" else kwargs.get("device", source.device)
            if source.device != target:
                return self._copy(func, args, kwargs, source)
        if on_device and name in ("_local_scalar_dense", "equal"):
            self._block("item")
            return name == "equal" or torch.zeros((), dtype=args[0].dtype).item()
        masked = name == "index" and any(x.dtype is torch.bool for x in given[1:])
        if on_device and (masked or name in _SIZED_BY_VALUES):
            self.queue("aten", name)
            self._block(name)
            zeros = torch.utils._pytree.tree_map_only(torch.Tensor, zeros_on_host, args)
            result = func(*zeros, **kwargs).to("meta")
        else:
            result = func(*args, **kwargs)
            if on_device or any(x.is_meta for x in aten.tensors_in(result)):
                self.queue("aten", name, aten.launches(func, args, result))
        for made in aten.tensors_in(result):
            if made.is_meta:
                self.memory.block(made)
        return result

    def _copy(self, func: Any, args: Any, kwargs: dict[str, Any], source: torch.Tensor) -> Any:
        name = "to the host" if source.is_meta else "to the device"
        if kwargs.get("non_blocking") or any(args[2:]):
            self.queue("copy", name)
        else:
            self._block(name)
        if source.is_meta:
            args = [zeros_on_host(x) if x is source else x for x in args]
        return func(*args, **kwargs)

    def _block(self, name: str) -> None:
        self.queue("copy", name)
        self._wait(name, len(self.operations))

    def _wait(self, name: str, position: int) -> None:
        if self._counting and position > self._done:
            self.waits.append(f"{name} in {_caller()}")
            self._done = position

    def _run(self, stock: Any, function: Any, *args: Any, **options: Any) -> None:
        def record(*args: Any, **options: Any) -> None:
            self.queue("kernel", kernel_name(function))
            self._on_launch(Launch(function, args, options))

        stock(Grid(record), *args, **options)

    def _upload(self, stock: Any, *args: Any) -> torch.Tensor:
        self.queue("copy", "upload")
        with self.uncounted():
            return stock(*args)

    def _select(self, stock: Any, *args: Any) -> Any:
        with self.memory.scratch():
            return stock(*args)

    def _data_ptr(self, stock: Any, tensor: torch.Tensor) -> int:
        return self.memory.address(tensor) if tensor.is_meta else stock(tensor)

    def _from_host(self, stock: Any, *args: Any, **kwargs: Any) -> torch.Tensor:
        result = stock(*args, **kwargs)
        if result.is_meta and not isinstance(args[-1], torch.Tensor):
            self._block("to the device")
        return result

    def _read_back(self, stock: Any, readback: Any, tensor: torch.Tensor) -> None:
        self.queue("copy", "Readback", int(tensor.is_meta))
        stock(readback, zeros_on_host(tensor) if tensor.is_meta else tensor)
        readback.position = len(self.operations) * tensor.is_meta

    def _get(self, stock: Any, readback: Any) -> Any:
        self._wait("Readback.get", readback.position)
        return stock(readback)


class Grid:
    """Takes a kernel's place in ``kernel[grid](...)``."""

    def __init__(self, call: Callable[..., None]) -> None:
        self._call = call

    def __getitem__(self, grid: object) -> Callable[..., None]:
        return self._call


def wrapped(owner: object, name: str, wrapper: Callable[..., Any]) -> Any:
    """Patch a function or a method. `wrapper` gets the stock one before the arguments."""
    call = partial(wrapper, getattr(owner, name))
    return patch.object(owner, name, lambda *args, **kwargs: call(*args, **kwargs))


def kernel_name(function: Any) -> str:
    return f"{function.fn.__module__.rpartition('.')[2]}.{function.fn.__name__}"


def zeros_on_host(like: torch.Tensor) -> torch.Tensor:
    return torch.zeros(like.shape, dtype=like.dtype)


def _caller() -> str:
    """Name the innermost function of the package that is running, but for its plumbing."""
    frame: Any = sys._getframe()
    while frame := frame.f_back:
        path = frame.f_code.co_filename
        if path.startswith(_PACKAGE) and not path.endswith(("launch.py", "meter.py")):
            return f"{path.removeprefix(_PACKAGE)}:{frame.f_code.co_name}"
    return "the script"
