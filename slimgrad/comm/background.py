"""A second transport over a process group's ranks, for a thread or for tensors on the CPU."""

import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import cast

import torch
import torch.distributed as dist
from torch.distributed.distributed_c10d import _get_default_store

from slimgrad.comm.agreement import gather_bytes
from slimgrad.comm.transport import TorchTransport, timeout_of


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
    name = gather_bytes(first, "background", uuid.uuid4().bytes, device)[0].hex()
    store = dist.PrefixStore(f"slimgrad/{name}", _get_default_store())
    gloo = dist.ProcessGroupGloo(store, first.rank, first.size, timeout)
    return TorchTransport(cast(dist.ProcessGroup, gloo))
