"""Calling back around an optimizer's update."""

from collections.abc import Callable
from typing import Any

import torch

from slimgrad.patching import Undo


def around_step(
    optimizer: torch.optim.Optimizer,
    before: Callable[[], None],
    after: Callable[[], None],
    has_gradients: Callable[[], bool],
) -> Undo:
    """Call `before` once the step has its gradients, and `after` when it has updated the weights.

    Either may be called twice in a row: a wrapper's step and the one that it wraps both run hooks.
    """

    def on_entry(_: object, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        by_position = len(args) > 1 and callable(args[1])  # The first is the optimizer.
        closure = args[1] if by_position else kwargs.get("closure")
        if closure is None or has_gradients():
            before()
        if closure is None:
            return None

        def then_before(*given: Any, **named: Any) -> Any:
            loss = closure(*given, **named)
            before()
            return loss

        if by_position:
            return (args[0], then_before, *args[2:]), kwargs
        return args, kwargs | {"closure": then_before}

    # Kernels write through raw addresses, which torch.compile cannot follow.
    handles = [
        optimizer.register_step_pre_hook(torch.compiler.disable(on_entry)),
        optimizer.register_step_post_hook(torch.compiler.disable(lambda *_: after())),
    ]

    def undo() -> None:
        for handle in handles:
            handle.remove()

    return undo
