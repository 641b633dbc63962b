"""What DropIT needs of torch that has no public name."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from types import FrameType, FunctionType
from typing import Any

import torch
from torch._C import _are_functorch_transforms_active, _is_tracing
from torch._C._dynamo import eval_frame
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.autograd import forward_ad

Hooks = tuple[Callable[[torch.Tensor], Any], Callable[[Any], torch.Tensor]]
TRACED = FakeTensor, FunctionalTensor  # What a compiler runs a graph on.

without_autocast = torch._C._DisableAutocast
_autograd = torch._C._autograd
_engine = torch.autograd.Variable._execution_engine


# The saved-tensor hooks in force, such as those of checkpointing or offloading. Its argument says
# whether those count that a compiler has suspended while it traces.
top_hooks: Callable[[bool], Hooks | None] = _autograd._top_saved_tensors_default_hooks
push_hooks = _autograd._push_saved_tensors_default_hooks
pop_hooks = _autograd._pop_saved_tensors_default_hooks
suspend_hooks = _autograd._saved_tensors_hooks_set_tracing  # Returns whether they were.
outer_hooks = partial(top_hooks, False)
backward_pass = torch._C._current_graph_task_id
attention_choice = torch._fused_sdp_choice  # The kernel that attention would take for these.


def only_inlined(function: Callable[..., Any]) -> Any:
    """Dynamo may trace this as part of its caller. Otherwise it leaves it and its callees alone."""
    skip = eval_frame._FrameAction.SKIP
    eval_frame.set_code_exec_strategy(function.__code__, eval_frame._FrameExecStrategy(skip, skip))
    return function


def running_node() -> Any:
    """Return the node that a backward pass is at, or None outside one."""
    return torch._C._current_autograd_node()


def fills_every_gradient() -> bool:
    """Say whether this is a plain ``backward()``, which was given no list of inputs."""
    return bool(_engine.is_checkpoint_valid())


def will_run(node: Any) -> bool:
    try:
        return torch._C._will_engine_execute_node(node)
    except RuntimeError:  # Torch refuses to say it of a leaf whose gradient is asked for.
        return True


def after_backward(function: Callable[[], None]) -> None:
    _engine.queue_callback(function)


def is_entered(mode: torch.overrides.TorchFunctionMode) -> bool:
    depth = torch._C._len_torch_function_stack()
    return mode in map(torch._C._get_function_stack_at, range(depth))


def stepping_aside(kind: type) -> AbstractContextManager[Any]:
    """Any mode turns off the fused inference paths of torch's transformer layers."""
    on_top = isinstance(torch.overrides._get_current_function_mode(), kind)
    return torch.overrides._pop_mode_temporarily() if on_top else nullcontext()


@contextmanager
def below_autograd() -> Iterator[None]:
    """Compute plainly: with no graph, no autocast, and no subclass's or mode's function."""
    with torch.no_grad(), without_autocast(), torch._C.DisableTorchFunction():
        yield


def is_composite(operator: Any) -> bool:
    key = torch._C.DispatchKey.CompositeImplicitAutograd
    return torch._C._dispatch_has_kernel_for_dispatch_key(operator.name(), key)


def is_batched(x: torch.Tensor) -> bool:
    """Say whether it is several, as under vmap or with ``is_grads_batched=True``."""
    return torch._C._functorch.is_legacy_batchedtensor(x) or is_transformed()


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
    return forward_ad._current_level >= 0 or _are_functorch_transforms_active() or _is_tracing()


def calling_frame() -> FrameType | None:
    """Return the Python frame in which the current module was called."""
    frame = inspect.currentframe()
    while frame and frame.f_code is not torch.nn.Module._call_impl.__code__:
        frame = frame.f_back
    return frame


def linear_is_replaced() -> bool:
    return torch.nn.functional.linear is not torch._C._nn.linear
