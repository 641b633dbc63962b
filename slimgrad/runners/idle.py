"""Telling a script that the flags do nothing for it: within its first steps, or else at exit."""

import atexit
import os
import sys
from collections.abc import Callable
from functools import partial

from torch.optim import Optimizer

from slimgrad.logs import log
from slimgrad.optimizer.hooks import before_any_step
from slimgrad.patching import Undo, together

_STEPS = 3  # Engines and checkpoints step an optimizer once, to make its state.


def warn_if_idle(cause: Callable[[], str | None]) -> Undo:
    notice = _Notice(cause)
    at_exit = partial(atexit.unregister, atexit.register(notice.on_exit))  # It keeps it alive.
    return together([at_exit, before_any_step(notice.on_step)])


class _Notice:
    def __init__(self, cause: Callable[[], str | None]) -> None:
        self._cause, self._told = cause, False
        self._steps: dict[int, int] = {}  # By optimizer.

    def on_step(self, optimizer: Optimizer, _: bool) -> None:
        self._steps[id(optimizer)] = steps = self._steps.get(id(optimizer), 0) + 1
        if steps == _STEPS:
            self._tell()

    def on_exit(self) -> None:
        if not hasattr(sys, "last_value"):  # Otherwise the script has failed.
            self._tell()

    def _tell(self) -> None:
        # The engine may never have been started, so the rank comes from the launcher.
        ranks = map(os.environ.get, ("RANK", "HOROVOD_RANK", "OMPI_COMM_WORLD_RANK"))
        first = next(filter(None, ranks), "0") == "0"
        if first and not self._told and (text := self._cause()):
            self._told = True
            log.warning(text)
