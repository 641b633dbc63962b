"""The asynchronous collectives that methods need, and their torch.distributed version."""

import atexit
import functools
import time
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any, Protocol, TypeVar

import numpy as np
import torch
import torch.distributed as dist
from torch.distributed.distributed_c10d import _get_default_group

T = TypeVar("T")
Pending = Callable[[], T]  # Call it once, to wait for the result. An engine's also has `is_ready`.


class Transport(Protocol):
    """Every rank starts the same collectives in the same order, and waits for each of them.

    Messages are flat uint8 tensors. Those of several ranks travel joined, in rank order, so that
    no work grows with the ranks. `name` is unique among the collectives in flight.
    """

    rank: int
    size: int

    def all_reduce(self, name: str, tensor: torch.Tensor) -> Pending[torch.Tensor]:
        """Sum a tensor in place, in fp32 unless inside a node, with the same bits on every rank."""

    def all_gather(
        self, name: str, message: torch.Tensor, sizes: Sequence[int]
    ) -> Pending[torch.Tensor]:
        """Give every rank every message. Rank r's has ``sizes[r]`` bytes.

        With equal sizes, or one sender, it needs only a ring. Otherwise it may be an all-to-all.
        """

    def all_gather_ragged(self, name: str, message: torch.Tensor) -> Pending[list[torch.Tensor]]:
        """The same, for sizes that only the sender knows. Each travels as 8 more bytes.

        Messages may leave only in the wait, unless the class sets `sends_ragged_at_once`.
        """

    def all_to_all(
        self, name: str, messages: torch.Tensor, sent: Sequence[int], received: Sequence[int]
    ) -> Pending[torch.Tensor]:
        """Send rank r the next ``sent[r]`` bytes, and receive ``received[r]`` from it.

        NCCL connects every pair of ranks for it, even for no bytes. So it is for methods alone.
        """


class TorchTransport:
    """It calls the group's own methods: those of `dist` fail on a backend that stands alone."""

    def __init__(self, group: dist.ProcessGroup | None = None) -> None:
        _linger_at_exit()
        self._group = group
        self.rank = dist.get_rank() if group is None else group.rank()
        self.size = dist.get_world_size(group)

    @property
    def group(self) -> dist.ProcessGroup:
        return self._group or _get_default_group()

    def all_reduce(self, name: str, tensor: torch.Tensor) -> Pending[torch.Tensor]:
        return _Arrival(self.group.allreduce([tensor]), tensor)

    def all_gather(
        self, name: str, message: torch.Tensor, sizes: Sequence[int]
    ) -> Pending[torch.Tensor]:
        if max(sizes) == sum(sizes) > 0:
            options = dist.BroadcastOptions()
            options.rootRank = sizes.index(max(sizes))
            result = message.clone() if len(message) else message.new_empty(max(sizes))
            return _Arrival(self.group.broadcast([result], options), result)
        # An all-gather into one tensor takes equal sizes only, and MPI's came late to torch.
        if len(set(sizes)) > 1 or self.group.name() == "mpi":
            own = [len(message)] * self.size
            return self.all_to_all(name, message.repeat(self.size), own, sizes)
        result = message.new_empty(self.size * len(message))  # NCCL copies to each of a list.
        return _Arrival(self.group._allgather_base(result, message), result)

    def all_gather_ragged(self, name: str, message: torch.Tensor) -> Pending[list[torch.Tensor]]:
        return gather_ragged(self, name, message)

    def all_to_all(
        self, name: str, messages: torch.Tensor, sent: Sequence[int], received: Sequence[int]
    ) -> Pending[torch.Tensor]:
        result, splits = messages.new_empty(sum(received)), (list(received), list(sent))
        work = self.group.alltoall_base(result, messages, *splits, dist.AllToAllOptions())
        return _Arrival(work, result)


def gather_ragged(
    transport: Transport, name: str, message: torch.Tensor
) -> Pending[list[torch.Tensor]]:
    """Gather the sizes, and then the messages, padded to one size so that a ring will do."""
    told = transport.all_gather(f"{name}.size", size_of(message), [8] * transport.size)

    def wait() -> list[torch.Tensor]:
        sizes = told().view(torch.int64).tolist()
        room, ranks = max(sizes), transport.size
        padded = torch.cat([message, message.new_zeros(room - len(message))])
        rows = transport.all_gather(name, padded, [room] * ranks)().view(ranks, room)
        return [row[:size] for row, size in zip(rows, sizes, strict=True)]

    return wait


def broadcast(
    transport: Transport, name: str, message: torch.Tensor, size: int, source: int
) -> torch.Tensor:
    """Give every rank the source's message, which has `size` bytes."""
    sizes = [size * (rank == source) for rank in range(transport.size)]
    return transport.all_gather(name, message[: sizes[transport.rank]], sizes)()


def as_message(data: bytes, device: torch.device) -> torch.Tensor:
    return torch.tensor(np.frombuffer(data, np.uint8), device=device)


def as_bytes(message: torch.Tensor) -> bytes:
    return message.cpu().numpy().tobytes()


def summed(transport: Transport, name: str, own: torch.Tensor) -> Pending[torch.Tensor]:
    """Add up a few numbers in fp32. Two ranks need one hop for that, where a ring takes two."""
    if transport.size != 2:
        return transport.all_reduce(name, own)
    both = transport.all_gather(name, own.view(torch.uint8), [own.nbytes] * 2)
    return lambda: both().view(torch.float32).view(2, -1).sum(0)


def timeout_of(group: Any) -> timedelta:
    """New groups would not inherit it, and a lost rank should be noticed as soon as in stock."""
    return group._get_backend(group._device_types[0]).options._timeout


def size_of(message: torch.Tensor) -> torch.Tensor:
    """Return a message's size, as a message of 8 bytes. A copy from the host would wait."""
    return message.new_full([1], len(message), dtype=torch.int64).view(torch.uint8)


@functools.cache
def _linger_at_exit() -> None:
    """Gloo's threads need the GIL to let go of the last messages. Once Python is shutting down,
    asking for it aborts the process.
    """
    atexit.register(time.sleep, 0.05)


class _Arrival:
    def __init__(self, work: dist.Work, result: torch.Tensor) -> None:
        self._work, self._result, self.is_ready = work, result, work.is_completed

    def __call__(self) -> torch.Tensor:
        self._work.wait()
        return self._result
