"""Moving plain values and tensors between rank 0 and the others. All ranks make each call."""

import io
from collections.abc import Iterator
from typing import Any

import torch

from slimgrad.comm.agreement import gather_bytes
from slimgrad.comm.transport import Transport

_PIECE = 1 << 28  # Bytes in one message. Horovod counts them in an int32.


def gather(transport: Transport, device: torch.device, item: Any) -> Iterator[Any]:
    """Give rank 0 each rank's item in turn. The others are given nothing."""
    for rank in range(transport.size):
        received = move(transport, device, item, rank, 0)
        if transport.rank == 0:
            yield received


def scatter(transport: Transport, device: torch.device, items: list[Any]) -> Any:
    """Give each rank its own of rank 0's items."""
    ranks = range(transport.size)
    moved = [move(transport, device, items[rank] if items else None, 0, rank) for rank in ranks]
    return moved[transport.rank]


def move(transport: Transport, device: torch.device, item: Any, source: int, target: int) -> Any:
    if source == target:
        return item
    buffer = io.BytesIO()
    if transport.rank == source:
        torch.save(item, buffer)
    size = int(gather_bytes(transport, "object.size", str(buffer.tell()).encode(), device)[source])
    for start in range(0, size, _PIECE):
        count = min(_PIECE, size - start)
        piece = torch.empty(0, dtype=torch.uint8)
        sent, received = [0] * transport.size, [0] * transport.size
        if transport.rank == source:
            piece = torch.frombuffer(buffer.getbuffer()[start : start + count], dtype=torch.uint8)
            sent[target] = count
        if transport.rank == target:
            received[source] = count
        arrived = transport.all_to_all("object", piece.to(device), sent, received)()
        if transport.rank == target:
            buffer.write(arrived.cpu().numpy().data)
    if transport.rank != target:
        return None
    buffer.seek(0)
    return torch.load(buffer, map_location="cpu", weights_only=True)
