"""Following a forward pass: which module is running, and which torch calls it makes.

Modules get hooks and nothing else, so their classes, `forward` and `state_dict` stay as they are.
"""

import threading
from collections.abc import Iterator
from dataclasses import dataclass, replace
from types import FrameType
from typing import Any

import torch
from torch import nn
from torch.nn import functional

from slimgrad.config.names import matches
from slimgrad.dropit import layers, lossless, quantize
from slimgrad.dropit.call import Call, Frame, Rule, follow_weights, is_plain
from slimgrad.dropit.forms import Copies
from slimgrad.dropit.options import Options
from slimgrad.dropit.saving import (
    calling_frame,
    is_entered,
    is_transformed,
    look_inside,
    outer_hooks,
    stepping_aside,
)

_LOSSLESS: dict[Any, Rule] = {
    **layers.RULES,
    **lossless.RULES,
    functional.scaled_dot_product_attention: quantize.attention,
}
_QUANTIZE = _LOSSLESS | quantize.RULES


@dataclass
class Policy:
    """What one call of `apply_dropit` asked for. Without options, its hooks do nothing."""

    options: Options | None


class _Pass(torch.overrides.TorchFunctionMode):
    """The forward pass that a thread is in."""

    def __init__(self) -> None:
        super().__init__()
        self.frames: list[Frame] = []
        self.caller: FrameType | None = None
        self.copies = Copies()

    @torch.compiler.disable
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        frame, kwargs = self.frames[-1], kwargs or {}
        # Other hooks mean that a checkpoint began in this module's own code. When that is run
        # again, only the modules inside it will be watched, and both runs must save alike.
        if not torch.is_grad_enabled() or outer_hooks() != frame.hooks:
            return func(*args, **kwargs)
        if is_transformed() or self.was_interrupted():
            return func(*args, **kwargs)
        # That layer is never called as a module.
        if frame.projection and any(x is frame.module.out_proj.weight for x in args[1:2]):  # type: ignore[union-attr]
            frame = replace(frame, drops=frame.projection[0], quantizes=frame.projection[1])
        if func is functional.multi_head_attention_forward:
            with self:
                return look_inside(func, types, args, kwargs)
        call, others = (
            Call(func, args, dict(kwargs), frame, self.copies),
            frame.options.other_layers,
        )
        rules = _QUANTIZE if frame.quantizes else layers.RULES if others == "keep" else _LOSSLESS
        rule: Rule = rules.get(func, Call.run)
        result = rule(call)
        if others == "quantize":
            follow_weights(call, result)
        return result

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
            self.copies, self.caller = Copies(), None
        while len(self.frames) > depth:
            try:
                self.frames[-1].cleanup.close()
            finally:
                self.frames.pop()


class _Threads(threading.local):
    def __init__(self) -> None:
        self.current = _Pass()
        self.depth = 0  # A plain number, which torch.compile can read without leaving its graph.


_threads = _Threads()


def end_pass(depth: int = 0) -> None:
    _threads.depth = depth
    _threads.current.leave(depth)


class Watcher:
    """The hooks of one module. A copy of the module gets a copy of them."""

    def __init__(self, policy: Policy, module: nn.Module, name: str) -> None:
        self.policy, self._name = policy, name
        self._options: Options | None = None
        self._handles = [
            module.register_forward_pre_hook(self._before),
            module.register_forward_hook(self._after, always_call=True),
        ]

    def remove(self) -> None:
        for handle in self._handles:
            handle.remove()

    def _before(self, module: nn.Module, args: tuple[Any, ...]) -> None:
        if self.policy.options and (torch.is_grad_enabled() or _threads.depth):
            self._enter(module, self.policy.options, args)

    def _after(self, module: nn.Module, args: Any, output: Any) -> None:
        if _threads.depth:
            self._exit(module)

    @torch.compiler.disable
    def _enter(self, module: nn.Module, options: Options, args: tuple[Any, ...]) -> None:
        current = _threads.current
        if current.was_interrupted():
            end_pass()
        if not current.frames:
            current.caller = calling_frame()
            watch(self.policy, module, self._name)  # Adapters, for one, may have been added since.
        if options is not self._options:
            self._options, self._role = options, role(module, self._name, options)
        frame = Frame(module, options, *self._role)
        if isinstance(module, nn.MultiheadAttention):
            frame.projection = role(module.out_proj, f"{self._name}.out_proj", options)
        current.frames.append(frame)
        _threads.depth = len(current.frames)
        if not torch.is_grad_enabled():
            frame.cleanup.enter_context(stepping_aside(current))
        elif not is_entered(current):
            frame.cleanup.enter_context(current)
        if layers.has_opaque_linear(module) and args and is_plain(args[0]) and not is_transformed():
            frame.cleanup.enter_context(layers.around_opaque_linear(frame, current.copies, args[0]))
        frame.hooks = outer_hooks()

    @torch.compiler.disable
    def _exit(self, module: nn.Module) -> None:
        frames = _threads.current.frames
        if frames[-1].module is module:
            end_pass(len(frames) - 1)


def role(module: nn.Module, name: str, options: Options) -> tuple[bool, bool]:
    """Say whether DropIT thins a module's inputs, and whether it may be quantized."""
    if matches(options.exclude, name) or isinstance(module, nn.modules.loss._Loss):
        return False, False
    chosen = not options.include or matches(options.include, name)
    drops = chosen and options.drop > 0 and layers.is_layer(module)
    return drops, options.other_layers == "quantize"


def watch(policy: Policy, model: nn.Module, prefix: str = "") -> None:
    """Give hooks to each module that has none."""
    for name, module in model.named_modules(prefix=prefix):
        if not isinstance(module, torch.jit.ScriptModule) and not any(_watchers_of(module)):
            Watcher(policy, module, name)


def watchers(model: nn.Module) -> list[Watcher]:
    return [watcher for module in model.modules() for watcher in _watchers_of(module)]


def _watchers_of(module: nn.Module) -> Iterator[Watcher]:
    owners = (getattr(hook, "__self__", None) for hook in module._forward_pre_hooks.values())
    return (owner for owner in owners if isinstance(owner, Watcher))
