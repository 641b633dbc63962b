"""Following a forward pass: which module is running, and which torch calls it makes.

Modules get hooks and nothing else, so their classes, `forward` and `state_dict` stay as they are.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from types import FrameType
from typing import Any

import torch
from torch import nn

from slimgrad.dropit import graphs, head_output, layers
from slimgrad.dropit.call import Frame, is_plain
from slimgrad.dropit.ledger import Ledger
from slimgrad.dropit.options import Options
from slimgrad.dropit.roles import key_of, role_of
from slimgrad.dropit.rules import Rules
from slimgrad.dropit.saving import (
    calling_frame,
    is_entered,
    is_transformed,
    outer_hooks,
    stepping_aside,
)
from slimgrad.dropit.weights import has_storage

# Whoever gets a tensor's memory in these ways can change it without a trace.
_BACK_DOORS = torch.Tensor.data.__get__, torch.Tensor.data_ptr, torch.Tensor.numpy  # type: ignore[attr-defined]


@dataclass
class Policy:
    """What one call of `apply_dropit` asked for. Without options, its hooks do nothing."""

    options: Options | None


class _Pass(Rules):
    """The forward pass that a thread is in."""

    def __init__(self) -> None:
        super().__init__()
        self.caller: FrameType | None = None
        self.key = ""  # Of the innermost frame, for torch.compile to guard its code with.
        self.keys: list[str] = []

    @graphs.only_inlined
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_dynamo_compiling():
            _trace_inside(self.key)
            return func(*args, **(kwargs or {}))
        return self._watch(func, types, args, kwargs or {})

    @torch.compiler.disable
    def _watch(self, func: Any, types: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        frame = self.frames[-1]
        if func in _BACK_DOORS and has_storage(args[0]):
            frame.ledger.forget(args[0])
        # Other hooks mean that a checkpoint began in this module's own code. When that is run
        # again, only the modules inside it will be watched, and both runs must save alike.
        if not torch.is_grad_enabled() or outer_hooks() != frame.hooks:
            return func(*args, **kwargs)
        if is_transformed() or torch.compiler.is_compiling() or self.was_interrupted():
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

    def leave(self, depth: int) -> None:
        if depth == 0:
            self.caller = None
        del self.keys[depth:]
        self.key = self.keys[-1] if self.keys else ""
        while len(self.frames) > depth:
            try:
                self.frames[-1].cleanup.close()
            finally:
                self.frames.pop()


class _Threads(threading.local):
    def __init__(self) -> None:
        self.current = _Pass()


_threads = _Threads()


def end_pass() -> None:
    _threads.current.leave(0)


@torch.compiler.assume_constant_result
def _trace_inside(key: str) -> bool:
    current = _threads.current
    if outer_hooks(suspended=True) == current.frames[-1].hooks and not current.was_interrupted():
        graphs.run_inside(current.frames[-1].role)
    return True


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

    @graphs.only_inlined
    def _before(self, module: nn.Module, args: tuple[Any, ...]) -> None:
        if self.policy.options is None:
            return
        if torch.compiler.is_dynamo_compiling():
            graphs.enter(self._key, type(module))
        elif torch.is_grad_enabled() or _threads.current.frames:
            self._enter(module, args)

    @graphs.only_inlined
    def _after(self, module: nn.Module, args: Any, output: Any) -> None:
        if not torch.compiler.is_dynamo_compiling():
            self._exit(module, output)
        elif self.policy.options is not None:
            graphs.leave()

    @torch.compiler.disable
    def _enter(self, module: nn.Module, args: tuple[Any, ...]) -> None:
        current, hooks = _threads.current, outer_hooks()
        if current.was_interrupted():
            end_pass()
        if not current.frames:
            current.caller = calling_frame()
            watch(self.policy, module, self._name)  # Adapters, for one, may have been added since.
        # What a checkpoint stores must not depend on anything outside it.
        shares = current.frames and current.frames[-1].hooks == hooks
        ledger = current.frames[-1].ledger if shares else Ledger()
        current.frames.append(frame := Frame(role_of(self._key, type(module)), ledger, module))
        current.keys.append(self._key)
        current.key = self._key
        if not torch.is_grad_enabled():
            frame.cleanup.enter_context(stepping_aside(_Pass))
        elif not is_entered(current):
            frame.cleanup.enter_context(current)
        if layers.has_opaque_linear(module) and args and is_plain(args[0]) and not is_transformed():
            frame.cleanup.enter_context(layers.around_opaque_linear(frame, args[0]))
        frame.hooks = outer_hooks()

    @torch.compiler.disable
    def _exit(self, module: nn.Module, output: object) -> None:
        current = _threads.current
        if current.frames and current.frames[-1].module is module:
            slices = current.frames[-1].role.options.head == "sliced"
            current.leave(len(current.frames) - 1)
            if slices and not current.frames:
                head_output.follow(output)


def watch(policy: Policy, model: nn.Module, prefix: str = "") -> None:
    """Give hooks to each module that has none."""
    for name, module in model.named_modules(prefix=prefix):
        if not isinstance(module, torch.jit.ScriptModule) and not any(_watchers_of(module)):
            Watcher(policy, module, name)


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
