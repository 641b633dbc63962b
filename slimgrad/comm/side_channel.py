"""Reaching ranks that are blocked in a collective. An ordinary step never uses it."""

import ctypes
import sys
import threading
import uuid
import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import Protocol

import torch
import torch.distributed as dist
from torch.distributed.distributed_c10d import _get_default_store, _world

from slimgrad.comm.agreement import gather_bytes
from slimgrad.comm.transport import Transport
from slimgrad.patching import Undo

_COMMUNICATING = "torch.distributed", "torch.nn.parallel", "slimgrad.comm"


class SideChannel(Protocol):
    """Any thread may call it. It raises RuntimeError or OSError once its host is gone."""

    def post(self, key: str, text: str) -> None: ...
    def read(self, key: str) -> str | None: ...

    def collectives(self) -> dict[str, int]:
        """Give counts that are higher on a rank that waits in a collective which others lack."""

    def may_be_waiting(self) -> bool:
        """Say whether the script may be in a collective, so that the counts mean that."""

    def abandon(self) -> None:
        """Let the process end, though a collective of its own never will."""


class StoreChannel:
    def __init__(self, name: str) -> None:
        self._store = dist.PrefixStore(f"slimgrad/{name}", _get_default_store())
        self._script = threading.get_ident()

    def post(self, key: str, text: str) -> None:
        self._store.set(key, text)

    def read(self, key: str) -> str | None:
        return self._store.get(key).decode() if self._store.check([key]) else None

    def collectives(self) -> dict[str, int]:
        counts: dict[str, int] = {}
        for group, name in list(_world.pg_names.items()):
            with suppress(RuntimeError):  # Not every backend counts.
                counts[name] = group._get_sequence_number_for_group()  # type: ignore[attr-defined]
        return counts

    def may_be_waiting(self) -> bool:
        """Gloo also counts sends and receives, in which ranks differ. But it blocks its caller."""
        if dist.get_backend() != "gloo" or not (top := sys._current_frames().get(self._script)):
            return True
        while top.f_back and top.f_globals.get("__name__") == "torch._ops":
            top = top.f_back
        in_torch = top.f_globals.get("__name__", "").startswith(_COMMUNICATING)
        waits = in_torch or "wait" in top.f_code.co_names
        return waits and top.f_code.co_name not in ("send", "recv")

    def abandon(self) -> None:
        """To free a Gloo group is to wait for its collectives, so none is ever freed."""
        for group in list(_world.pg_names):
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(group))


def over_store(transport: Transport, device: torch.device) -> SideChannel | None:
    """All ranks call it. MPI starts with no store."""
    name = gather_bytes(transport, "channel", uuid.uuid4().bytes[:8], device)[0].hex()
    return None if dist.get_backend() == "mpi" else StoreChannel(name)


def repeat(method: Callable[[], None], seconds: float) -> Undo:
    """Call a method in a thread of its own, until the undo or until its object is collected."""
    stop, weak = threading.Event(), weakref.WeakMethod(method)

    def run() -> None:
        while not stop.wait(seconds) and (alive := weak()):
            with suppress(RuntimeError, OSError):  # A lost host is the engine's to report.
                alive()
            del alive

    def undo() -> None:
        stop.set()
        if thread is not threading.current_thread():  # A finalizer may run in any.
            thread.join()

    (thread := threading.Thread(target=run, name="slimgrad", daemon=True)).start()
    return undo
