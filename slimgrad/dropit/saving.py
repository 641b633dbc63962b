"""Catching the tensors that autograd saves, and every use of torch's private names."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from types import FrameType, FunctionType
from typing import Any

import torch

from slimgrad.dropit.forms import Stored
from slimgrad.errors import ConfigError

Hooks = tuple[Callable[[torch.Tensor], Any], Callable[[Any], torch.Tensor]]


def check_torch() -> None:
    if not hasattr(torch._C._autograd, "_top_saved_tensors_default_hooks"):
        raise ConfigError(f"DropIT needs a newer torch than {torch.__version__}. Install 2.13.")


def outer_hooks() -> Hooks | None:
    """Return the saved-tensor hooks in force, such as those of checkpointing or offloading."""
    return torch._C._autograd._top_saved_tensors_default_hooks(False)


def is_entered(mode: torch.overrides.TorchFunctionMode) -> bool:
    return mode in torch.overrides._get_current_function_mode_stack()


def stepping_aside(mode: torch.overrides.TorchFunctionMode) -> AbstractContextManager[Any]:
    """Any mode turns off the fused inference paths of torch's transformer layers."""
    on_top = torch.overrides._get_current_function_mode() is mode
    return torch.overrides._pop_mode_temporarily() if on_top else nullcontext()


def look_inside(function: Any, types: Any, args: Any, kwargs: Any) -> Any:
    """Run one of torch's Python functions, so that a mode sees its calls in place of itself."""
    if hasattr(torch.overrides, "redispatch_function"):
        return torch.overrides.redispatch_function(function, types, args, kwargs)
    # torch 2.11 lacks that. A copy of the function that finds no override does the same.
    names = function.__globals__ | {"has_torch_function": lambda _: False}
    return FunctionType(function.__code__, names, argdefs=function.__defaults__)(*args, **kwargs)


def is_transformed() -> bool:
    """Say whether tensors are not what they seem: under torch.func, forward AD or tracing."""
    dual = torch.autograd.forward_ad._current_level >= 0
    return dual or torch._C._are_functorch_transforms_active() or torch.jit.is_tracing()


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
        tensor, form = self.tensor, self.form
        del self.tensor, self.form
        if form is None:
            # An output would hold its own graph. A parameter stays itself, for ZeRO to refill.
            form = Stored([tensor.detach() if tensor.grad_fn else tensor], lambda same: same)
        else:
            shape, dtype = tensor.shape, tensor.dtype
            form = form.then(lambda restored: restored.to(dtype).reshape(shape))
        hooks: Hooks = outer or (_note_version, _check_version)
        pack, self._unpack = hooks
        self._packed, self._restore = [pack(part) for part in form.payload], form.restore

    @torch.compiler.disable
    def open(self) -> torch.Tensor:
        return self._restore(*map(self._unpack, self._packed))


@contextmanager
def saving(outer: bool = True) -> Iterator[list[Slot]]:
    """List the tensors that are saved inside. They are sealed at the end.

    Without `outer`, the hooks in force do not see them.
    """
    hooks, slots = outer_hooks() if outer else None, []

    def pack(tensor: torch.Tensor) -> Slot:
        slots.append(Slot(tensor))
        return slots[-1]

    try:
        with torch.autograd.graph.saved_tensors_hooks(pack, Slot.open):
            yield slots
        for slot in slots:
            slot.seal(hooks)
    finally:  # Each saved tensor holds `pack`, and would keep its siblings alive.
        slots.clear()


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
