"""The ways in which methods communicate. Each also shows the guard what arrives."""

from collections.abc import Callable, Sequence

import torch

from slimgrad import kernels
from slimgrad.codecs.message import Codec, Decoder, Packet
from slimgrad.codecs.sharded import ShardedTopKCodec
from slimgrad.comm.transport import size_of
from slimgrad.kernels.operands import Operand, Vector, Weight, mean
from slimgrad.work.gradient import GradientWork
from slimgrad.work.pipeline import Collectives
from slimgrad.work.work import Commit, Work


def dense_mean(work: Work, flat: torch.Tensor) -> Collectives[Operand]:
    """Average a copy of the bucket. Only a bucket with an owner may send it in another type."""
    if work.bucket.owner is None:
        total = yield work.transport.all_reduce(f"{work.name}.sum", flat)
    else:
        messages = yield from _to_owner(work, flat.view(torch.uint8), flat.nbytes)
        if not messages:
            return mean([])
        total = torch.zeros_like(flat, dtype=torch.float32)
        for message in messages:
            total += message.view(flat.dtype)
    work.watch(total)
    return work.bucket.cut(total) * (1 / work.transport.size)


def share(work: Work, codec: Decoder, packet: Packet) -> Collectives[list[Operand]]:
    """Send a message to the ranks that need the result, and return what this one receives."""
    size, name, transport = codec.size(work.shape), f"{work.name}.share", work.transport
    if work.bucket.owner is not None:
        messages = yield from _to_owner(work, packet.message, size)
    elif size is None:
        messages = yield transport.all_gather_ragged(name, packet.message)
    else:
        sizes = [size] * transport.size
        messages = (yield transport.all_gather(name, packet.message, sizes)).split(sizes)
    received = _decode(work, codec, messages, [work.shape] * len(messages), packet)
    work.watch_messages(received or [packet.decoded])
    work.count_sent([packet.decoded], [work.shape])
    return received


def _to_owner(
    work: Work, message: torch.Tensor, size: int | None
) -> Collectives[list[torch.Tensor]]:
    transport, owner = work.transport, work.bucket.owner

    def send(stage: str, data: torch.Tensor, sizes: list[int]) -> Collectives[list[torch.Tensor]]:
        sent = [len(data) * (rank == owner) for rank in range(transport.size)]
        sizes = sizes if transport.rank == owner else [0] * transport.size
        received = yield transport.all_to_all(f"{work.name}.{stage}", data, sent, sizes)
        return list(received.split(sizes)) if transport.rank == owner else []

    sizes = [size or 8] * transport.size
    if size is None:
        told = yield from send("size", size_of(message), sizes)
        sizes = [int(each.view(torch.int64)) for each in told]
    return (yield from send("own", message, sizes))


def error_feedback(
    work: GradientWork, codec: Codec, residual: Vector, decay: Weight = 1.0
) -> Collectives[Commit]:
    """``a = g + decay*e;  p = C(a);  e = a - p;  gradient = mean(p)``."""
    sent = codec.encode(work.accumulate(residual, decay))
    work.amend(residual, sent.decoded)
    received = yield from share(work, codec, sent)
    return lambda gradient: kernels.assign(gradient, mean(received))


def shards(work: Work, vector: Vector) -> list[Vector]:
    """Cut a bucket's Vector into the ranges that the ranks serve."""
    ranks = work.transport.size
    return [vector.slice(*work.bucket.shard(rank, ranks)) for rank in range(ranks)]


def recode(work: Work, codec: Codec, source: Operand, shape: Vector) -> Packet:
    """Encode a Sum that holds decoded messages."""
    total = Vector(work.scratch.take(shape.size, shape.device).split(shape.sizes))
    kernels.assign(total, source)
    return codec.encode(total)


def round_trip(
    work: Work,
    messages: torch.Tensor,
    sizes: Sequence[int],
    reply: Callable[[torch.Tensor], torch.Tensor],
) -> Collectives[torch.Tensor]:
    """Send each shard's message to its server, and return the servers' replies, of equal sizes."""
    transport = work.transport
    own = [sizes[transport.rank]] * transport.size
    received = yield transport.all_to_all(f"{work.name}.up", messages, sizes, own)
    return (yield transport.all_gather(f"{work.name}.down", reply(received), sizes))


def serve(
    work: Work, codec: Codec, packets: Sequence[Packet], combine: Callable[[list[Operand]], Operand]
) -> Collectives[tuple[list[Operand], list[Operand]]]:
    """Run the sharded server on one packet a shard. Its reply is ``C(combine(received))``.

    Return what this rank received, and each shard's reply.
    """
    rank, ranks, shapes = work.transport.rank, work.transport.size, shards(work, work.shape)
    sizes = [codec.size(shape) or 0 for shape in shapes]
    received: list[Operand] = []
    replied: list[Packet] = []

    def reply(joined: torch.Tensor) -> torch.Tensor:
        messages = joined.split([sizes[rank]] * ranks)
        received.extend(_decode(work, codec, messages, [shapes[rank]] * ranks, packets[rank]))
        replied.append(recode(work, codec, combine(received), shapes[rank]))
        return replied[0].message  # It carries any NaN on to the others.

    joined = yield from round_trip(work, torch.cat([p.message for p in packets]), sizes, reply)
    replies = _decode(work, codec, joined.split(sizes), shapes, replied[0])
    work.watch_messages(replies)
    work.count_sent([packet.decoded for packet in packets], shapes)
    return received, replies


def serve_with_feedback(
    work: Work, codec: Codec, packets: Sequence[Packet], error: Vector
) -> Collectives[tuple[list[Operand], Commit]]:
    """``v = mean(received) + error;  p = C(v);  error = v - p``.

    Return each shard's p, and the commit that updates `error`.
    """
    received, replies = yield from serve(work, codec, packets, lambda each: error + mean(each))
    own = replies[work.transport.rank]
    return replies, lambda _: kernels.assign(error, error + mean(received) - own)


def serve_at_once(
    work: Work, codec: ShardedTopKCodec, messages: torch.Tensor, error: Vector
) -> Collectives[torch.Tensor]:
    """The same with no way back, on all shards' messages at once. Return all the replies."""
    cuts = work.cuts

    def reply(received: torch.Tensor) -> torch.Tensor:
        codec.add_mean(error, received, work.transport.size)
        return codec.extract(error, (0, error.size), error)

    work.sent, work.numbers = codec.count(cuts), lambda: codec.decode(messages, cuts).numbers
    return round_trip(work, messages, codec.sizes(cuts), reply)


def _decode(
    work: Work, codec: Decoder, messages: Sequence[torch.Tensor], shapes: list[Vector], own: Packet
) -> list[Operand]:
    """This rank's own message was decoded when it was made."""
    return [
        own.decoded if rank == work.transport.rank else codec.decode(message, shape)
        for rank, (message, shape) in enumerate(zip(messages, shapes, strict=True))
    ]
