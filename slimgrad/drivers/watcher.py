"""Noticing that a script evaluates or saves, while its ranks hold weights of their own."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, Protocol

import torch

from slimgrad.drivers.driver import Context
from slimgrad.logs import log
from slimgrad.patching import Around, intercept

_OFTEN = 10  # Averagings in a row, each after a single step, that earn a warning.


class OwnWeights(Protocol):
    @property
    def is_stale(self) -> bool:
        """Whether the parameters are not those that all ranks share, and could be made so now."""

    def average(self, keep_edits: bool = False) -> None: ...


class ScriptWatcher:
    """`harm` says what it costs to average after every step."""

    def __init__(self, own: OwnWeights, context: Context, harm: str) -> None:
        self._own, self._context, self._harm = own, context, harm
        self._evaluating: set[int] = set()  # Parameters put in eval mode since the last step.
        self._averaged, self._streak = False, 0

    def install(self, stack: ExitStack) -> None:
        # On the class, because hooks on the user's modules would break pickling and deepcopy.
        on_modules: dict[str, Around] = {
            "train": self._on_train,
            "state_dict": self._on_read,
            "__getstate__": self._on_read,
            "load_state_dict": self._on_replace,
            "_apply": self._on_replace,
        }
        for name, around in on_modules.items():
            stack.callback(intercept(torch.nn.Module, name, around))

    def see_step(self) -> None:
        self._evaluating.clear()
        self._streak, self._averaged = self._streak + 1 if self._averaged else 0, False

    def see_average(self) -> None:
        if self._streak == _OFTEN and not self._averaged:
            log.warning(
                "the model is averaged after every step, because the script calls eval() "
                f"or state_dict() that often. This {self._harm}; call them less, or use auto."
            )
        self._averaged = True

    def _on_train(
        self, stock: Callable[..., Any], module: torch.nn.Module, mode: bool = True
    ) -> Any:
        # Not for a small part of the model: freezing BatchNorm with eval() is no evaluation.
        if not mode and self._own.is_stale:
            sizes = self._context.model_sizes()
            self._evaluating.update(ours := sizes.keys() & map(id, module.parameters()))
            if ours and 2 * sum(sizes.get(k, 0) for k in self._evaluating) > sum(sizes.values()):
                self._own.average(keep_edits=True)
        return stock(module, mode)

    def _on_read(self, stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self._average_if_ours(args[0], keep_edits=True)
        return stock(*args, **kwargs)

    def _on_replace(self, stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """The weights are loaded, or go to another device or type. A later mean would undo that."""
        self._average_if_ours(args[0], keep_edits=False)
        return stock(*args, **kwargs)

    def _average_if_ours(self, module: torch.nn.Module, keep_edits: bool) -> None:
        if self._own.is_stale and self._context.model_sizes().keys() & map(id, module.parameters()):
            self._own.average(keep_edits)
