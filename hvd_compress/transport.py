"""slimgrad's Transport over Horovod's named collectives."""

import time
import zlib
from collections.abc import Sequence
from functools import partial
from typing import Any

import horovod.torch as hvd
import torch

from slimgrad.comm.streams import from_default_stream
from slimgrad.comm.transport import Pending, size_of
from slimgrad.errors import ConfigError, MessageError


class HorovodTransport:
    sends_ragged_at_once = True

    def __init__(self, prefix: str, process_set: hvd.ProcessSet) -> None:
        self.prefix, self.process_set = prefix, process_set
        self.rank: int = process_set.rank()
        self.size: int = process_set.size()

    def all_reduce(self, name: str, tensor: torch.Tensor) -> Pending[torch.Tensor]:
        # Horovod fuses whichever sums are ready together, which changes the order of additions
        # from run to run. It keeps unequal scale factors apart, and this one is 1 in fp32.
        one = 1 + zlib.crc32(name.encode()) % 2**20 * 2.0**-52
        handle = hvd.allreduce_async_(
            tensor, op=hvd.Sum, postscale_factor=one, **self._address(name)
        )
        return lambda: self._result(handle)

    def all_gather(
        self, name: str, message: torch.Tensor, sizes: Sequence[int]
    ) -> Pending[torch.Tensor]:
        if sum(sizes) >= 1 << 31:
            raise ConfigError(
                f"one bucket's messages from {self.size} ranks take {sum(sizes):,} bytes, and "
                "Horovod gathers less than 2 GiB at a time. Lower bucket_size."
            )
        handle = hvd.allgather_async(message, **self._address(name))
        arrival = partial(self._result, handle)
        vars(arrival)["is_ready"] = partial(hvd.poll, handle)
        return arrival

    def all_gather_ragged(self, name: str, message: torch.Tensor) -> Pending[list[torch.Tensor]]:
        # Horovod gathers unequal messages, but does not say where each one ends.
        handle = hvd.allgather_async(torch.cat([size_of(message), message]), **self._address(name))
        return lambda: self._separate(self._result(handle))

    def all_to_all(
        self, name: str, messages: torch.Tensor, sent: Sequence[int], received: Sequence[int]
    ) -> Pending[torch.Tensor]:
        splits = torch.tensor(sent, dtype=torch.int32, device="cpu")
        handle = hvd.alltoall_async(messages, splits, **self._address(name))
        return lambda: self._result(handle)

    def _address(self, name: str) -> dict[str, object]:
        return {"name": f"{self.prefix}.{name}", "process_set": self.process_set}

    def _result(self, handle: int) -> torch.Tensor:
        result = self._wait(handle)  # That of an all-to-all comes with its sizes.
        # Horovod's thread allocates on the default stream, and makes only that one wait.
        return from_default_stream(result[0] if isinstance(result, tuple) else result)

    def _wait(self, handle: int) -> Any:
        return hvd.synchronize(handle)

    def _separate(self, joined: torch.Tensor) -> list[torch.Tensor]:
        messages = []
        for _ in range(self.size):
            size = int.from_bytes(bytes(joined[:8].tolist()), "little")
            if len(joined) < 8 + size:
                raise MessageError(f"a message claims {size} bytes, more than were received")
            messages.append(joined[8 : 8 + size])
            joined = joined[8 + size :]
        return messages


class BackgroundTransport(HorovodTransport):
    """For a thread beside the training. Horovod's own wait spins, which would slow that down."""

    def _wait(self, handle: int) -> Any:
        while not hvd.poll(handle):
            time.sleep(0.002)
        return hvd.synchronize(handle)
