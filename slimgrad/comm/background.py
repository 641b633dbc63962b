"""A second transport over a process group's ranks, for a thread or for tensors on the CPU."""

import os
import socket
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any, cast

import torch
import torch.distributed as dist
from torch.distributed.distributed_c10d import _get_default_store

from slimgrad.comm import interfaces
from slimgrad.comm.agreement import gather_json, on_all_ranks
from slimgrad.comm.transport import TorchTransport, timeout_of

_Gloo: Any = dist.ProcessGroupGloo  # torch's stubs lack its options.


@contextmanager
def beside(group: dist.ProcessGroup, device: torch.device) -> Iterator[TorchTransport]:
    yield _over_gloo(group, device, dist.default_pg_timeout)


def reaching(
    group: dist.ProcessGroup, device: torch.device, memory: torch.device
) -> TorchTransport:
    """Return a transport for tensors in `memory`. NCCL cannot send those offloaded to the CPU."""
    able = f"{memory.type}:" in dist.get_backend_config(group)
    return TorchTransport(group) if able else _over_gloo(group, device, timeout_of(group))


def _over_gloo(
    group: dist.ProcessGroup, device: torch.device, timeout: timedelta
) -> TorchTransport:
    """Connect the group's ranks anew, over Gloo. Only they call it.

    `new_group` would not do. It needs the other ranks of the job too, or else it gives the name of
    a destroyed group to the next one, whose ranks then read the old addresses from the store.
    """
    first = TorchTransport(group)
    own = uuid.uuid4().hex, interfaces.outside_address(_meeting_place())
    names, addresses = zip(*gather_json(first, "background", own, device), strict=True)
    options = _Gloo._Options()
    options._timeout = timeout
    options._devices = on_all_ranks(first, device, lambda: _devices(addresses))
    options._threads = 2 * len(options._devices)  # As in torch's own groups.
    store = dist.PrefixStore(f"slimgrad/{names[0]}", _get_default_store())
    return TorchTransport(cast(dist.ProcessGroup, _Gloo(store, first.rank, first.size, options)))


def _meeting_place() -> str:
    """Return the host of the job's store. One in a file has none."""
    store = _get_default_store()
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    return getattr(store, "host", socket.gethostname())


def _devices(addresses: Iterable[str | None]) -> list[Any]:
    """Listen where the user says, or else on the route to the store, which all ranks reach.

    `addresses` are the store's, as each rank finds it. Its own host may know it only as loopback.
    """
    if names := os.environ.get("GLOO_SOCKET_IFNAME"):
        return [_Gloo.create_device(interface=name) for name in names.split(",")]
    for name in interfaces.selected(os.environ.get("NCCL_SOCKET_IFNAME", "")):
        with suppress(RuntimeError):  # NCCL too passes over one that has no address.
            return [_Gloo.create_device(interface=name)]
    if address := next(filter(None, addresses), None):
        return [_Gloo.create_device(hostname=interfaces.address_towards(address))]
    return [_Gloo.create_default_device()]
