"""Sending picks and applying them, and what a dense bucket does in their place."""

from functools import cache, lru_cache

import torch

from slimgrad import kernels
from slimgrad.kernels.operands import Vector
from slimgrad.kernels.picks import Part, Picks, Units
from slimgrad.kernels.reference_picks import units_of
from slimgrad.work.patterns import round_trip
from slimgrad.work.pipeline import Collectives
from slimgrad.work.update import UpdateWork


def send(
    work: UpdateWork, message: torch.Tensor, picks: Picks, error: Vector | None
) -> Collectives[torch.Tensor]:
    """Return all ranks' messages. With a server's `error`, return the replies to them instead::

    v = mean(received) + error;   p = C(v);   error = v - p
    """
    transport, work.sent = work.transport, picks.entries
    if error is None:
        sizes = [len(message)] * transport.size
        return (yield transport.all_gather(f"{work.name}.share", message, sizes))

    def reply(received: torch.Tensor) -> torch.Tensor:
        own = _served(tuple(error.sizes), picks.group)
        kernels.check_picks(received, own, report := work.server_report)
        kernels.add_picks(error, received, own, _pair(1 / transport.size, error.device), report)
        return kernels.extract_picks(error, own, Units(_pair(0, error.device)), 1.0)

    return (yield from round_trip(work, message, picks.sizes, reply))


def apply(work: UpdateWork, messages: torch.Tensor, picks: Picks, factors: torch.Tensor) -> None:
    bucket = work.relay.whole if work.relay else work.bucket
    if work.relay:
        messages, picks, factors = work.relay.share(work.name, messages, picks, factors)
    kernels.check_picks(messages, picks, work.report)
    with work.staged(bucket.weights(), "staging", write=True, bucket=bucket) as weights:
        kernels.add_picks(weights, messages, picks, factors, work.report)


def extract_all(
    work: UpdateWork, residual: Vector, picks: Picks, units: Units, share: float
) -> torch.Tensor:
    """Return a share of every entry, in its unit, and subtract that from the residual."""
    unit = units_of(residual, picks, units)
    taken = (residual.joined() * share).masked_fill_(unit == torch.inf, 0)
    kernels.assign(residual, residual - work.bucket.cut(taken))
    return taken / unit


def apply_all(work: UpdateWork, total: torch.Tensor, picks: Picks, factors: torch.Tensor) -> None:
    keep, rate = factors[picks.places(total.device)[0]].unbind(1)
    work.write(lambda w: kernels.assign(w, work.bucket.cut(w.joined() * keep + total * rate)))


@lru_cache(maxsize=1 << 13)
def _served(sizes: tuple[int, ...], group: int) -> Picks:
    return Picks([*map(Part, sizes)], (0, sum(sizes)), group)


@cache
def _pair(second: float, device: torch.device) -> torch.Tensor:
    return torch.tensor([[1.0, second]], dtype=torch.float32, device="cpu").to(device)
