"""Under elastic Horovod, state is committed, rolled back and shared out with the model.

It cannot ride in the optimizer's state, which TorchState overwrites with that of rank 0.
"""

import os
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import horovod.torch as hvd

from hvd_compress import seam
from slimgrad.checkpoint.format import Checkpoint
from slimgrad.checkpoint.saver import Saver
from slimgrad.patching import intercept
from slimgrad.synchronizer import Synchronizer

Stock = Callable[[Any], None]


def is_on() -> bool:
    return os.environ.get("HOROVOD_ELASTIC") == "1"


class Follower:
    """Takes part in each call of a TorchState. Followers act in the order in which they were made.

    Args:
        abandon: makes the adapter forget the step under way.
        rejoin: resizes the synchronizer for the ranks that there are now.
    """

    def __init__(
        self, synchronizer: Synchronizer, abandon: Callable[[], None], rejoin: Callable[[], None]
    ) -> None:
        self._saver, self._step = Saver(synchronizer), synchronizer.step
        self._abandon, self._rejoin = abandon, rejoin
        self._committed: Checkpoint | None = None
        self._estranged = False  # The ranks have changed, and the state is not yet shared out.

    def install(self, stack: ExitStack) -> None:
        calls = {"save": self._save, "restore": self._restore, "reset": self._reset}
        for name, around in (calls | {"sync": self._sync}).items():
            stack.callback(intercept(hvd.elastic.TorchState, name, around))

    def catch_up(self) -> None:
        """When ranks have only left, Horovod does not call sync()."""
        if self._estranged:
            self._estranged = False
            self._rejoin()

    def _save(self, stock: Stock, state: Any) -> None:
        stock(state)
        self._committed = self._saver.snapshot()

    def _restore(self, stock: Stock, state: Any) -> None:
        self._abandon()
        self._step.disconnect()
        self._step.driver.forget()
        if self._committed:
            self._saver.restore(self._committed.copy())
        stock(state)

    def _reset(self, stock: Stock, state: Any) -> None:
        seam.restart_names()
        self._estranged = True
        stock(state)

    def _sync(self, stock: Stock, state: Any) -> None:
        stock(state)
        self._estranged = True
        self.catch_up()
        self._committed = self._saver.snapshot()
