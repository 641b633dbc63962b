"""Calling back around the update of any optimizer that holds certain tensors."""

import functools
import traceback
import weakref
from collections.abc import Callable, Collection, Iterable
from contextlib import ExitStack
from types import MethodType
from typing import Any, ClassVar, Protocol

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.hooks import RemovableHandle

from slimgrad.optimizer.ensemble import holds_any, listed_in
from slimgrad.patching import Undo, replace


class Follower(Protocol):
    @property
    def reduced(self) -> bool:
        """Whether gradients are waiting for an optimizer."""

    def before_update(self, optimizer: Optimizer, last: bool) -> None:
        """The step has its gradients. Until the `last` call, the script may yet change them."""

    def joined_late(self, optimizer: Optimizer) -> None: ...
    def after_update(self, optimizer: Optimizer) -> None: ...
    def abort_update(self, optimizer: Optimizer) -> None: ...
    def before_zero_grad(self, optimizer: Optimizer) -> None: ...


# In the order of their making, which is the same on every rank.
_watchers: dict[object, Callable[[], Callable[[Optimizer, bool], None] | None]] = {}
_global_hook: list[RemovableHandle] = []


def before_any_step(method: Callable[[Optimizer, bool], None]) -> Undo:
    """The method is told whether there is a closure.

    All share one hook, since torch's list of them cannot change while it is being called.
    """

    def undo() -> None:
        _watchers.pop(undo, None)
        while _global_hook and not _watchers:
            _global_hook.pop().remove()

    _watchers[undo] = weakref.WeakMethod(method)
    if not _global_hook:
        _global_hook.append(register_optimizer_step_pre_hook(torch.compiler.disable(_on_any_step)))
    return undo


def _on_any_step(optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    for key, reference in list(_watchers.items()):
        if method := reference():
            method(optimizer, any(map(callable, (*args[1:2], kwargs.get("closure")))))
        else:
            del _watchers[key]


class Following:
    """Scripts make optimizers without telling anyone. torch's hook for all of them finds those."""

    def __init__(
        self,
        follower: Follower,
        members: Iterable[Optimizer],
        tensors: Callable[[], Collection[torch.Tensor]],
        on_load: Callable[[Optimizer], None],
    ) -> None:
        self._follower, self._tensors, self._on_load = follower, tensors, on_load
        self._hooks: dict[Optimizer, _StepHooks] = {}
        self._foreign: weakref.WeakKeyDictionary[Optimizer, int] = weakref.WeakKeyDictionary()
        self.follow(members)
        self._unwatch = before_any_step(self._on_any_step)
        for frame, _ in traceback.walk_stack(None):
            caller = frame.f_locals.get("self") if frame.f_code.co_name == "step" else None
            if isinstance(caller, Optimizer) and caller in self._hooks:
                follower.joined_late(caller)

    def follow(self, members: Iterable[Optimizer]) -> None:
        """Let go of all others, but for one that is in its step."""
        members = list(members)
        for optimizer, hooks in list(self._hooks.items()):
            if optimizer not in members and not hooks.in_step:
                self._hooks.pop(optimizer).remove()
        for optimizer in members:
            self._hook(optimizer)

    def remove(self) -> None:
        while self._hooks:
            self._hooks.popitem()[1].remove()
        self._unwatch()

    def _hook(self, optimizer: Optimizer) -> None:
        if optimizer not in self._hooks:
            self._hooks[optimizer] = _StepHooks(optimizer, self._follower, self._on_load)

    def _on_any_step(self, optimizer: Optimizer, _: bool) -> None:
        groups = len(optimizer.param_groups)
        if optimizer in self._hooks or self._foreign.get(optimizer) == groups:
            return
        if listed_in(optimizer) or not holds_any(optimizer, self._tensors()):
            self._foreign[optimizer] = groups
        elif not any(hooks.in_step for hooks in self._hooks.values()):
            self._hook(optimizer)  # torch calls these hooks next, for this same step.


class _StepHooks:
    """Hooks see every step, however it is called. But they see no exception, and they run again
    when a subclass calls ``super().step()``, so the instance's `step` is wrapped too.
    """

    _entries: ClassVar[set[int]] = set()  # The numbers of all our pre-hooks.

    def __init__(
        self, optimizer: Optimizer, follower: Follower, on_load: Callable[[Optimizer], None]
    ) -> None:
        self._optimizer, self._follower, self._removed = optimizer, follower, False
        # Kernels write through raw addresses, which torch.compile cannot follow.
        self._before_update = torch.compiler.disable(follower.before_update)
        before_zero_grad = torch.compiler.disable(follower.before_zero_grad)
        self._installed, self.in_step = ExitStack(), False
        self._has_closure = self._has_last = False
        self._depth: int | None = None  # Of steps within steps, while the wrapper runs.
        handles = [
            optimizer.register_step_pre_hook(torch.compiler.disable(self._on_entry)),
            optimizer.register_step_post_hook(torch.compiler.disable(self._on_exit)),
            optimizer.register_load_state_dict_post_hook(on_load),
        ]
        self._entry = handles[0].id
        self._entries.add(self._entry)
        self._installed.callback(self._entries.discard, self._entry)
        for handle in handles:
            self._installed.callback(handle.remove)
        # First, so that the script's own hooks find the new weights.
        hooks: Any = optimizer._optimizer_step_post_hooks
        hooks.move_to_end(handles[1].id, last=False)

        def zero_grad(stock: Callable[..., Any], args: Any, kwargs: Any) -> Any:
            if not self._removed:
                before_zero_grad(optimizer)
            return stock(*args, **kwargs)

        self._wrap("step", self._guarded)
        self._wrap("zero_grad", zero_grad)

    def remove(self) -> None:
        self._installed.close()
        self._removed = True  # A schedule may still call the wrapper.

    def _wrap(self, name: str, around: Callable[..., Any]) -> None:
        stock = getattr(self._optimizer, name)

        @functools.wraps(getattr(stock, "__func__", stock))
        def wrapper(_: object, *args: Any, **kwargs: Any) -> Any:
            return around(stock, args, kwargs)

        # A schedule of the rate wraps `step` in turn, and needs a method for that.
        method = MethodType(wrapper, self._optimizer)
        self._installed.callback(replace(self._optimizer, name, method))

    def _guarded(self, stock: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        outer, self._depth = self._depth, self._depth or 0
        last = None
        if not self._removed and self._is_followed():
            last = self._optimizer.register_step_pre_hook(torch.compiler.disable(self._on_last))
            self._has_last = True
        try:
            return stock(*args, **kwargs)
        except BaseException:
            self.in_step = False
            if not self._removed:
                self._follower.abort_update(self._optimizer)
            raise
        finally:
            self._depth = outer
            if last:
                self._has_last = False
                last.remove()

    def _is_followed(self) -> bool:
        """By a hook of the script's. Two of ours could not both take their changes back first."""
        hooks = self._optimizer._optimizer_step_pre_hooks
        return [*hooks][-1] != self._entry and len(self._entries.intersection(hooks)) == 1

    def _on_entry(self, _: object, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self.in_step = True
        if self._depth is not None:
            self._depth += 1
        by_position = len(args) > 1 and callable(args[1])  # The first is the optimizer.
        closure = args[1] if by_position else kwargs.get("closure")
        self._has_closure = closure is not None
        if closure is None or self._follower.reduced:
            self._before_update(self._optimizer, closure is None and not self._has_last)
        if closure is None:
            return None

        def then_before(*given: Any, **named: Any) -> Any:
            loss = closure(*given, **named)
            self._before_update(self._optimizer, True)
            return loss

        if by_position:
            return (args[0], then_before, *args[2:]), kwargs
        return args, kwargs | {"closure": then_before}

    def _on_last(self, *_: object) -> None:
        """Hooks that follow ours may have changed the settings or the gradients."""
        if not self._has_closure:
            self._before_update(self._optimizer, True)

    def _on_exit(self, *_: object) -> None:
        if self._depth:
            self._depth -= 1
        if not self._depth:
            self.in_step = False
            self._follower.after_update(self._optimizer)
