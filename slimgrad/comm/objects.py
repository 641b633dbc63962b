"""Moving plain values and tensors between ranks. All ranks make each call.

Bytes travel as broadcasts, which NCCL passes along the ring that it has connected anyway. They go
a piece at a time, so that a rank needs no memory for what it does not keep.
"""

import io
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain
from typing import Any

import torch

from slimgrad.comm.transport import Transport, as_bytes, as_message, broadcast

_PIECE = 1 << 22  # Bytes in one message.


def move(transport: Transport, device: torch.device, item: Any, source: int, target: int) -> Any:
    """Give the target a copy of the source's item, on the CPU. The others are given None."""
    outline, pieces = _send(transport, device, item, source, target)
    moved = _unpacked(outline, _Reader(pieces).take) if transport.rank == target else None
    _drain(pieces)
    return moved


def gather(transport: Transport, device: torch.device, item: Any) -> Iterator[Any]:
    """Give rank 0 each rank's item in turn. The others are given nothing."""
    for rank in range(transport.size):
        received = move(transport, device, item, rank, 0)
        if transport.rank == 0:
            yield received


@contextmanager
def gathering(transport: Transport, device: torch.device, item: Any) -> Iterator[list[Any]]:
    """Give rank 0 all ranks' items for one `torch.save`. Each tensor travels as it is written."""
    sent = [_send(transport, device, item, rank, 0) for rank in range(transport.size)]
    reader = _Reader(pieces := chain.from_iterable(pieces for _, pieces in sent))
    outlines = [outline for outline, _ in sent if transport.rank == 0]
    try:
        yield [_unpacked(outline, lambda like: _Coming(like, reader)) for outline in outlines]
    finally:
        _drain(pieces)


def spread(
    transport: Transport, device: torch.device, tensors: Sequence[torch.Tensor], source: int
) -> None:
    """Copy the source's tensors into those of the others, which have their shapes and types."""
    size, parts = sum(t.nbytes for t in tensors), (_memory(t.contiguous()) for t in tensors)
    reader = _Reader(pieces := _pieces(transport, device, parts, size, source))
    for tensor in () if transport.rank == source else tensors:
        tensor.copy_(reader.take(torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")))
    _drain(pieces)


def tell(transport: Transport, device: torch.device, data: bytes, source: int) -> bytes:
    """Give every rank the source's bytes."""
    size = as_message(len(data).to_bytes(8, "little"), device)
    count = int.from_bytes(as_bytes(broadcast(transport, "size", size, 8, source)), "little")
    return as_bytes(broadcast(transport, "told", as_message(data, device), count, source))


class _Reader:
    """Bytes that come in parts, read in other lengths."""

    def __init__(self, parts: Iterable[torch.Tensor]) -> None:
        self._parts, self._rest = iter(parts), torch.empty(0, dtype=torch.uint8, device="cpu")

    def fill(self, tensor: torch.Tensor) -> torch.Tensor:
        room = _memory(tensor)
        while len(room):
            part = self._rest if len(self._rest) else next(self._parts)
            count = min(len(room), len(part))
            room[:count] = part[:count]
            room, self._rest = room[count:], part[count:]
        return tensor

    def take(self, like: torch.Tensor) -> torch.Tensor:
        return self.fill(_laid_out_like(like, "cpu"))


class _Coming:
    """It is saved as a CPU tensor, whose bytes are read only then.

    `torch.save` first pickles everything. Then it asks each storage in turn for its `cpu()`.
    """

    def __init__(self, like: torch.Tensor, reader: _Reader) -> None:
        self._like, self._reader = like, reader

    def __reduce__(self) -> tuple[Any, ...]:
        like, reader = self._like, self._reader
        storage = torch.UntypedStorage(like.nbytes, device="meta")
        vars(storage).update(_fake_device="cpu", cpu=lambda: reader.take(like).untyped_storage())
        layout = 0, tuple(like.shape), like.stride()
        return torch._utils._rebuild_tensor_v3, (storage, *layout, False, OrderedDict(), like.dtype)


def _send(
    transport: Transport, device: torch.device, item: Any, source: int, target: int
) -> tuple[bytes, Iterator[torch.Tensor]]:
    """Return the item's outline at once, and its tensors' bytes as they are asked for."""
    outline, tensors = _packed(item) if transport.rank == source else (b"", [])
    if source == target:
        return outline, map(_memory, tensors)
    size = sum(tensor.nbytes for tensor in tensors).to_bytes(8, "little")
    told = tell(transport, device, size + outline, source)
    count, parts = int.from_bytes(told[:8], "little"), map(_memory, tensors)
    outline = told[8:] if transport.rank == target else b""
    return outline, _pieces(transport, device, parts, count, source)


def _pieces(
    transport: Transport,
    device: torch.device,
    parts: Iterable[torch.Tensor],
    size: int,
    source: int,
) -> Iterator[torch.Tensor]:
    reader = _Reader(parts)
    for start in range(0, size, _PIECE):
        count = min(_PIECE, size - start)
        own = torch.empty(count * (transport.rank == source), dtype=torch.uint8, device=device)
        # Every host waits for it. One that ran far ahead would meet NCCL's timeout.
        yield broadcast(transport, "piece", reader.fill(own), count, source).cpu()


def _drain(pieces: Iterator[torch.Tensor]) -> None:
    deque(pieces, maxlen=0)


def _packed(item: Any) -> tuple[bytes, list[torch.Tensor]]:
    """Return the item with a meta tensor in the place of each tensor, and those tensors."""
    tensors, buffer = [], io.BytesIO()

    def set_aside(tensor: torch.Tensor) -> torch.Tensor:
        order = sorted(range(tensor.dim()), key=tensor.stride().__getitem__, reverse=True)
        dense = tensor if tensor.permute(order).is_contiguous() else tensor.contiguous()
        tensors.append(dense.detach())
        return _laid_out_like(dense, "meta")

    torch.save(_each_tensor(item, set_aside), buffer)
    return buffer.getvalue(), tensors


def _unpacked(outline: bytes, make: Callable[[torch.Tensor], Any]) -> Any:
    return _each_tensor(torch.load(io.BytesIO(outline), "cpu", weights_only=True), make)


def _each_tensor(value: Any, change: Callable[[torch.Tensor], Any]) -> Any:
    """Go in the order of a pickle. Sparse tensors and subclasses stay where they are."""
    if isinstance(value, dict):
        return {key: _each_tensor(item, change) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_each_tensor(item, change) for item in value)
    return change(value) if type(value) is torch.Tensor and value.layout is torch.strided else value


def _laid_out_like(like: torch.Tensor, device: str) -> torch.Tensor:
    return torch.empty_strided(like.shape, like.stride(), dtype=like.dtype, device=device)


def _memory(dense: torch.Tensor) -> torch.Tensor:
    return dense.as_strided([dense.numel()], [1]).view(torch.uint8)
