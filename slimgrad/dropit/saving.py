"""Catching the tensors that autograd saves, and the private names of torch that this takes."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from types import FrameType, FunctionType
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor

from slimgrad.dropit.stored import Stored, stored

Hooks = tuple[Callable[[torch.Tensor], Any], Callable[[Any], torch.Tensor]]
TRACED = FakeTensor, FunctionalTensor  # What a compiler runs a graph on.


def outer_hooks(suspended: bool = False) -> Hooks | None:
    """Return the saved-tensor hooks in force, such as those of checkpointing or offloading.

    While it traces, a compiler has them `suspended`.
    """
    return torch._C._autograd._top_saved_tensors_default_hooks(suspended)


def is_entered(mode: torch.overrides.TorchFunctionMode) -> bool:
    return mode in torch.overrides._get_current_function_mode_stack()


def stepping_aside(kind: type) -> AbstractContextManager[Any]:
    """Any mode turns off the fused inference paths of torch's transformer layers."""
    on_top = isinstance(torch.overrides._get_current_function_mode(), kind)
    return torch.overrides._pop_mode_temporarily() if on_top else nullcontext()


def untraced() -> AbstractContextManager[Any]:
    return torch.utils._python_dispatch._disable_current_modes()


def look_inside(function: Any, types: Any, args: Any, kwargs: Any) -> Any:
    """Run one of torch's Python functions, so that a mode sees its calls in place of itself."""
    if hasattr(torch.overrides, "redispatch_function"):
        return torch.overrides.redispatch_function(function, types, args, kwargs)
    # torch 2.8 lacks that. A copy of the function that finds no override does the same.
    names = function.__globals__ | {"has_torch_function": lambda _: False}
    return FunctionType(function.__code__, names, argdefs=function.__defaults__)(*args, **kwargs)


def is_transformed() -> bool:
    """Say whether tensors are not what they seem: under torch.func, forward AD or tracing."""
    dual = torch.autograd.forward_ad._current_level >= 0
    return dual or torch._C._are_functorch_transforms_active() or torch.jit.is_tracing()


def is_batched(gradient: torch.Tensor) -> bool:
    """Say whether it is several, as under vmap or with ``is_grads_batched=True``."""
    return torch._C._functorch.is_legacy_batchedtensor(gradient) or is_transformed()


def calling_frame() -> FrameType | None:
    """Return the Python frame in which the current module was called."""
    frame = inspect.currentframe()
    while frame and frame.f_code is not torch.nn.Module._call_impl.__code__:
        frame = frame.f_back
    return frame


def linear_is_replaced() -> bool:
    return torch.nn.functional.linear is not torch._C._nn.linear


class Slot:
    """One saved tensor. A rule may give it a `form`; otherwise it is kept as it is."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self.tensor = tensor
        self.form: Stored | None = None

    def aliases(self, other: torch.Tensor) -> bool:
        return self.tensor.untyped_storage() is other.untyped_storage()

    def seal(self, outer: Hooks | None) -> None:
        """Let go of the tensor, and hand what is kept to the hooks that ours have covered."""
        tensor, form, exact = self.tensor, self.form, self.form is None
        del self.tensor, self.form
        if form is None:
            # An output would hold its own graph. A parameter stays itself, for ZeRO to refill.
            form = stored(_same, tensor.detach() if tensor.grad_fn else tensor)
        hooks: Hooks = outer or (_note_version, _check_version)
        pack, self._unpack = hooks
        self._packed = {key: [*map(pack, parts)] for key, parts in form.payload.items()}
        self._recipe, self._shared = form.recipe, form.shared
        self._shape, self._dtype = None if exact else tensor.shape, tensor.dtype
        self._shared.waiting += 1

    @torch.compiler.disable
    def open(self) -> torch.Tensor:
        self._shared.waiting -= 1
        payload = {key: [*map(self._unpack, parts)] for key, parts in self._packed.items()}
        x = self._recipe.run(payload)
        if self._shape is None or (x.dtype is self._dtype and x.shape == self._shape):
            return x
        return x.to(self._dtype).reshape(self._shape)


def _same(x: torch.Tensor) -> torch.Tensor:
    return x


@contextmanager
def saving(outer: bool = True) -> Iterator[list[Slot]]:
    """List the tensors that are saved inside. They are sealed at the end.

    Without `outer`, the hooks in force do not see them.
    """
    hooks, slots = outer_hooks() if outer else None, []

    def pack(tensor: torch.Tensor) -> Slot:
        slots.append(Slot(tensor))
        return slots[-1]

    suspended = torch._C._autograd._saved_tensors_hooks_set_tracing(False)
    try:
        with torch.autograd.graph.saved_tensors_hooks(pack, Slot.open):
            yield slots
        for slot in slots:
            slot.seal(hooks)
    finally:
        torch._C._autograd._saved_tensors_hooks_set_tracing(suspended)
        slots.clear()  # Each saved tensor holds `pack`, and would keep its siblings alive.


def _note_version(tensor: torch.Tensor) -> tuple[torch.Tensor, int]:
    return tensor, tensor._version


def _check_version(packed: tuple[torch.Tensor, int]) -> torch.Tensor:
    # Autograd leaves this check to whoever sets hooks.
    tensor, version = packed
    if tensor._version != version:
        raise RuntimeError(
            "one of the variables needed for gradient computation has been modified by an inplace "
            f"operation: a tensor of shape {list(tensor.shape)}. Change it after backward()."
        )
    return tensor
