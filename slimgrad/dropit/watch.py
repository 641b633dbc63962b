"""Following a forward pass: which module is running, and which torch calls it makes.

Modules get hooks and nothing else, so their classes, `forward` and `state_dict` stay as they are.
"""

import threading
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import dropwhile
from types import FrameType
from typing import Any

import torch
from torch import nn
from torch._dynamo import OptimizedModule
from torch.compiler import is_compiling, is_dynamo_compiling

from slimgrad.dropit import ancestry, graphs, layers
from slimgrad.dropit.call import Call, Frame, is_plain
from slimgrad.dropit.internals import (
    calling_frame,
    is_entered,
    is_transformed,
    only_inlined,
    outer_hooks,
    running_node,
    stepping_aside,
    top_hooks,
)
from slimgrad.dropit.ledger import Ledger
from slimgrad.dropit.options import Options
from slimgrad.dropit.replay import Recorder, Replay
from slimgrad.dropit.roles import key_of, role_of
from slimgrad.dropit.rules import RULED, Rules
from slimgrad.kernels.capture import refuse_capture

# Whoever gets a tensor's memory in these ways can change it without a trace.
_BACK_DOORS = {torch.Tensor.data.__get__, torch.Tensor.data_ptr, torch.Tensor.numpy}  # type: ignore[attr-defined]
_WATCHED = RULED | _BACK_DOORS
# A second forward pass must not go through these.
_WRAPPERS = nn.parallel.DistributedDataParallel, nn.DataParallel, OptimizedModule


@dataclass
class Policy:
    """What one call of `apply_dropit` asked for. Without options, its hooks do nothing."""

    options: Options | None


class _Pass(Rules):
    """The forward pass that a thread is in."""

    def __init__(self, recorder: Recorder | None = None) -> None:
        super().__init__()
        self.recorder = recorder  # If this pass repeats another.
        self.caller: FrameType | None = None
        self.key = ""  # Of the innermost frame, for torch.compile to guard its code with.

    @only_inlined
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if is_dynamo_compiling():
            _trace_inside(self.key)
            return func(*args, **kwargs)
        if func not in _WATCHED:
            return func(*args, **kwargs)
        frame = self.frames[-1]
        if func in _BACK_DOORS and ancestry.has_storage(args[0]):
            frame.ledger.forget(args[0])
        if is_transformed() or is_compiling() or self.was_interrupted():
            return func(*args, **kwargs)
        if frame.opaque:
            return layers.inside_opaque_linear(Call(func, args, kwargs, frame))
        # Other hooks mean that a checkpoint began in this module's own code. When that is run
        # again, only the modules inside it will be watched, and both runs must save alike.
        if not torch.is_grad_enabled() or outer_hooks() != frame.hooks:
            return func(*args, **kwargs)
        return self.apply(func, types, args, kwargs)

    def was_interrupted(self) -> bool:
        """After KeyboardInterrupt, torch calls no hook that would end the pass."""
        try:
            if self.caller:
                self.caller.clear()  # Only a frame that has ended can be cleared.
        except RuntimeError:
            return False
        return self.caller is not None

    def leave(self) -> None:
        frames = self.frames
        try:
            if cleanup := frames[-1].cleanup:
                cleanup.close()
        finally:
            frames.pop()
            if frames:
                self.key = frames[-1].key
            else:
                self.key, self.caller = "", None


class _Threads(threading.local):
    def __init__(self) -> None:
        self.current = _Pass()


_threads = _Threads()


def end_pass() -> None:
    while _threads.current.frames:
        _threads.current.leave()


@torch.compiler.assume_constant_result
def _trace_inside(key: str) -> bool:
    current = _threads.current
    if top_hooks(True) == current.frames[-1].hooks and not current.was_interrupted():
        graphs.run_inside(current.frames[-1].role)
    return True


def _repeat(module: nn.Module, recorder: Recorder, args: Any, kwargs: Any) -> None:
    """The arguments have been through the hooks before ours. The replay puts those back."""
    hooks = dropwhile(lambda item: item[0] != graphs.HOOK, module._forward_pre_hooks.items())
    module._forward_pre_hooks = OrderedDict(hooks)
    running, _threads.current = _threads.current, _Pass(recorder)
    try:
        with stepping_aside(_Pass):
            module._call_impl(*args, **kwargs)
    finally:
        _threads.current = running


class Watcher:
    """The hooks of one module. A copy of the module gets a copy of them."""

    def __init__(self, policy: Policy, module: nn.Module, name: str) -> None:
        self.policy, self._name = policy, name
        self._handles = [
            graphs.renumbered(module.register_forward_pre_hook(self._before)),
            graphs.renumbered(module.register_forward_hook(self._after, always_call=True)),
        ]
        self.read_policy()

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.read_policy()

    def read_policy(self) -> None:
        self._key = key_of(self.policy.options, self._name) if self.policy.options else ""

    def remove(self) -> None:
        for handle in self._handles:
            handle.remove()

    @only_inlined
    def _before(self, module: nn.Module, args: tuple[Any, ...]) -> None:
        if self.policy.options is None:
            return
        if is_dynamo_compiling():
            graphs.enter(self._key, type(module))
        elif torch.is_grad_enabled() or _threads.current.frames:
            self._enter(module, args)

    @only_inlined
    def _after(self, module: nn.Module, args: Any, output: Any) -> None:
        if not is_dynamo_compiling():
            self._exit(module, output)
        elif self.policy.options is not None:
            graphs.leave()

    def _enter(self, module: nn.Module, args: tuple[Any, ...]) -> None:
        current, hooks = _threads.current, outer_hooks()
        if current.was_interrupted():
            end_pass()
        outer = current.frames[-1] if current.frames else None
        if outer is None and isinstance(module, _WRAPPERS):
            return
        if outer is None:
            refuse_capture("a pass under DropIT")
        # What a checkpoint stores must not depend on anything outside it.
        if shares := outer is not None and outer.hooks == hooks and not outer.opaque:
            ledger = outer.ledger
        else:
            ledger = Ledger(hooks, outer.ledger.replay if outer else self._begin(current, module))
        current.frames.append(frame := Frame(role_of(self._key, type(module)), ledger, module))
        current.key = frame.key = self._key
        grad, opaque = torch.is_grad_enabled(), layers.has_opaque_linear(module)
        if shares and grad and not opaque and is_entered(current):
            return
        frame.cleanup = cleanup = ExitStack()
        if not shares:
            cleanup.callback(ledger.close)
        if not grad:
            cleanup.enter_context(stepping_aside(_Pass))
        elif not is_entered(current):
            cleanup.enter_context(current)
        if opaque and grad and args and is_plain(args[0]) and not is_transformed():
            cleanup.enter_context(layers.around_opaque_linear(frame, args[0]))

    def _begin(self, current: _Pass, module: nn.Module) -> Replay | Recorder | None:
        if current.recorder:
            return current.recorder
        current.caller = caller = calling_frame()
        modules = _with_descendants(module)
        if not all(graphs.HOOK in each._forward_pre_hooks for each in modules):
            modules = watch(self.policy, module, self._name)  # Such as adapters, added since.
        options = self.policy.options
        if not (caller and options and options.rounds) or running_node() or is_transformed():
            return None
        given = caller.f_locals  # A hook is not given the keywords.
        return Replay(_repeat, modules, given["args"], given["kwargs"])

    def _exit(self, module: nn.Module, output: Any) -> None:
        current = _threads.current
        if current.frames and current.frames[-1].module is module:
            current.leave()
            if len(module._forward_hooks) > 1 and type(output) is torch.Tensor:
                ancestry.note_output(module, output)


def _with_descendants(module: nn.Module) -> list[nn.Module]:
    """``modules()`` takes several times as long, since it names them."""
    modules, seen = [module], {module, None}
    for parent in modules:
        for child in parent._modules.values():
            if child not in seen:
                seen.add(child)
                modules.append(child)  # type: ignore[arg-type]
    return modules


def watch(policy: Policy, model: nn.Module, prefix: str = "") -> list[nn.Module]:
    """Give hooks to each module that has none, and return the modules."""
    modules = []
    for name, module in model.named_modules(prefix=prefix):
        if graphs.HOOK in module._forward_pre_hooks:
            modules.append(module)
        elif not isinstance(module, torch.jit.ScriptModule):
            Watcher(policy, module, name)
            modules.append(module)
    return modules


@contextmanager
def changed(model: nn.Module, change: Callable[[Options], Options | None]) -> Iterator[None]:
    """Give a model other settings for a while."""
    before = [(watcher.policy, watcher.policy.options) for watcher in watchers(model)]

    def adopt(choose: Callable[[Options], Options | None]) -> None:
        for policy, options in before:
            policy.options = options and choose(options)
        for watcher in watchers(model):
            watcher.read_policy()

    try:
        adopt(change)
        yield
    finally:
        adopt(lambda options: options)


def watchers(model: nn.Module) -> list[Watcher]:
    return [watcher for module in model.modules() for watcher in _watchers_of(module)]


def _watchers_of(module: nn.Module) -> Iterator[Watcher]:
    owners = (getattr(hook, "__self__", None) for hook in module._forward_pre_hooks.values())
    return (owner for owner in owners if isinstance(owner, Watcher))
