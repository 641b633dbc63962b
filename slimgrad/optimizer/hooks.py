"""Calling back around an optimizer's update."""

import functools
from collections.abc import Callable
from types import MethodType
from typing import Any, Protocol

import torch

from slimgrad.patching import replace


class Follower(Protocol):
    reduced: bool  # Whether gradients are waiting for the optimizer.

    def before_update(self) -> None:
        """The step has its gradients. It may be told more than once."""

    def after_update(self) -> None: ...
    def abort_update(self) -> None: ...


class StepHooks:
    """Hooks see every step, however it is called. But they see no exception, and they run again
    when a subclass calls ``super().step()``, so the instance's `step` is wrapped too.
    """

    def __init__(self, optimizer: torch.optim.Optimizer, follower: Follower) -> None:
        self._follower, self._removed = follower, False
        self._before_update = torch.compiler.disable(follower.before_update)
        self._depth: int | None = None  # Of steps within steps, while the wrapper runs.
        # Kernels write through raw addresses, which torch.compile cannot follow.
        self._handles = [
            optimizer.register_step_pre_hook(torch.compiler.disable(self._on_entry)),
            optimizer.register_step_post_hook(torch.compiler.disable(self._on_exit)),
        ]
        # First, so that the script's own hooks find the new weights.
        hooks: Any = optimizer._optimizer_step_post_hooks
        hooks.move_to_end(self._handles[1].id, last=False)
        stock = optimizer.step

        @functools.wraps(getattr(stock, "__func__", stock))
        def step(_: object, *args: Any, **kwargs: Any) -> Any:
            return self._guarded(stock, args, kwargs)

        # A schedule of the rate wraps it in turn, and needs a method for that.
        self._unwrap = replace(optimizer, "step", MethodType(step, optimizer))

    def remove(self) -> None:
        for handle in self._handles:
            handle.remove()
        self._unwrap()
        self._removed = True  # A schedule may still call the wrapper.

    def _guarded(self, stock: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        outer, self._depth = self._depth, self._depth or 0
        try:
            return stock(*args, **kwargs)
        except BaseException:
            if not self._removed:
                self._follower.abort_update()
            raise
        finally:
            self._depth = outer

    def _on_entry(self, _: object, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._depth is not None:
            self._depth += 1
        by_position = len(args) > 1 and callable(args[1])  # The first is the optimizer.
        closure = args[1] if by_position else kwargs.get("closure")
        if closure is None or self._follower.reduced:
            self._before_update()
        if closure is None:
            return None

        def then_before(*given: Any, **named: Any) -> Any:
            loss = closure(*given, **named)
            self._before_update()
            return loss

        if by_position:
            return (args[0], then_before, *args[2:]), kwargs
        return args, kwargs | {"closure": then_before}

    def _on_exit(self, *_: object) -> None:
        if self._depth:
            self._depth -= 1
        if not self._depth:
            self._follower.after_update()
