"""How many collectives a rank has started, whoever asked for them.

Those of the job's default group count with the transport's. DeepSpeed trains on a copy of that
group, and on NCCL, ranks that use two groups in different orders wait for each other.
"""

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
        on_gloo = any("gloo" in dist.get_backend(group) for group in self._groups())
        names = _POINT_TO_POINT if on_gloo else ()
        return together(intercept(dist.ProcessGroup, name, self._leave_out) for name in names)

    def _leave_out(self, stock: Any, /, *args: Any, **kwargs: Any) -> Any:
        with self._lock:
            self._held = before = self.read()
        try:
            return stock(*args, **kwargs)
        finally:
            with self._lock:
                self._left_out, self._held = self._sequence_number() - before, None

    def _groups(self) -> list[Any]:
        own, job = self._transport.group, dist.group.WORLD
        stands_alone = not isinstance(own, dist.ProcessGroup)  # Gloo's, which no GPU waits for.
        return [own] if stands_alone or job in (None, own) else [own, job]

    def _sequence_number(self) -> int:
        return sum(map(_sequence_number, self._groups()))


def _sequence_number(group: Any) -> int:
    try:
        return int(group._get_sequence_number_for_group())
    except RuntimeError:
        return 0
