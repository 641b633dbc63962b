"""How many collectives a rank has started on a process group, whoever asked for them."""

import threading
from typing import Any

import torch.distributed as dist

from slimgrad.comm.transport import TorchTransport
from slimgrad.patching import Undo, intercept, together

# Gloo numbers these too, and ranks need not make equally many.
_POINT_TO_POINT = "send", "recv", "recv_anysource", "monitored_barrier"


class CollectiveCount:
    def __init__(self, transport: TorchTransport) -> None:
        self._transport = transport
        self._left_out = 0
        self._held: int | None = None  # The count, during a call that is left out.
        self._lock = threading.RLock()

    def read(self) -> int:
        """Any thread may call it. It is 0 if the backend does not count."""
        with self._lock:
            return self._sequence_number() - self._left_out if self._held is None else self._held

    def leave_out_point_to_point(self) -> Undo:
        names = _POINT_TO_POINT if "gloo" in dist.get_backend(self._transport.group) else ()
        return together(intercept(dist.ProcessGroup, name, self._leave_out) for name in names)

    def _leave_out(self, stock: Any, /, *args: Any, **kwargs: Any) -> Any:
        with self._lock:
            self._held = before = self.read()
        try:
            return stock(*args, **kwargs)
        finally:
            with self._lock:
                self._left_out, self._held = self._sequence_number() - before, None

    def _sequence_number(self) -> int:
        group: Any = self._transport.group
        try:
            return int(group._get_sequence_number_for_group())
        except RuntimeError:
            return 0
