"""The calls that a script can make, the same under DDP, FSDP2 and Horovod."""

import os
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any, ClassVar

from slimgrad.checkpoint.saver import Saver
from slimgrad.config.settings import Spec
from slimgrad.diagnostics.health import idle_stats
from slimgrad.synchronizer import Synchronizer


def _as_asked(make: Callable[[Spec], "Handle"], model: Any, spec: Spec) -> "Handle":
    return make(spec)


class Handle:
    # Every DDP or FSDP2 hook is made through it. The runner puts its own in its place.
    maker: ClassVar[Callable[..., Any]] = _as_asked

    def __init__(self) -> None:
        self._synchronizer: Synchronizer | None = None
        self._installed = ExitStack()  # Undoes what the adapter has done to its engine.
        self._last_stats: dict[str, float] | None = None  # Once it is removed.

    def stats(self) -> dict[str, float]:
        """Return this rank's `steps`, `bytes_sent`, `bytes_received`, `dense_bytes` and more."""
        if self._synchronizer:
            return self._synchronizer.stats()
        return dict(self._last_stats or idle_stats())

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the state of all ranks to one file, on rank 0. Call it on every rank."""
        self._check_between_steps()
        Saver(self._refreshed()).save(Path(path))

    def load(self, path: str | os.PathLike[str]) -> None:
        """Restore what `save` wrote, with any number of ranks. Call it on every rank."""
        Saver(self._refreshed()).load(Path(path))

    def state_dict(self) -> dict[str, Any]:
        """Return a copy of this rank's state. Every rank has its own."""
        self.average_parameters()
        return Saver(self._attached()).state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore what this rank saved. Call it on every rank, between steps."""
        Saver(self._refreshed()).load_state_dict(state)

    def average_parameters(self) -> None:
        """Set the weights to their mean over the ranks, if the method lets replicas differ."""
        if self._synchronizer:
            self._check_between_steps()
            self._synchronizer.average_parameters()

    def remove(self) -> None:
        """Go back to stock training. Call it on every rank, between steps.

        Ranks are left with the same weights and the same optimizer state. What they had not sent
        is dropped.
        """
        if self._synchronizer:
            self._refreshed().remove()
        self._last_stats, self._synchronizer = self.stats(), None
        self._installed.close()

    def _check_between_steps(self) -> None:
        """Raise if the replicas cannot be averaged now."""

    def _refreshed(self) -> Synchronizer:
        """For calls that all ranks make, before which an adapter may catch up with its engine."""
        return self._attached()

    def _attached(self) -> Synchronizer:
        if self._synchronizer is None:
            raise RuntimeError("remove() has dropped the state. Save it before removing.")
        return self._synchronizer
