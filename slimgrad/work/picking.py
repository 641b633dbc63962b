"""Sending picks and applying them, and what a dense bucket does in their place."""

from functools import lru_cache

import torch

from slimgrad import kernels
from slimgrad.kernels.operands import WORD, Vector, ceil_div
from slimgrad.kernels.picks import Part, Picks, Units
from slimgrad.kernels.reference_picks import units_of
from slimgrad.work.patterns import round_trip
from slimgrad.work.pipeline import Collectives
from slimgrad.work.update import UpdateWork


def caught(group: int) -> float:
    """The share of a Gaussian residual that one message takes, by a fit to groups of 1 to 127."""
    return 0.8 * group**-0.4


def send(
    work: UpdateWork, message: torch.Tensor, picks: Picks, error: Vector | None, feedback: float
) -> Collectives[torch.Tensor]:
    """Return all ranks' messages. With a server's `error`, return the replies to them instead::

    x = mean(received);   p = C(feedback*error + k*x);   error = error + x - p

    With a `feedback` of 1, so is k. Otherwise k is larger: more of x goes on at once, and the rest
    is spread so thin that it does not act as a delay.
    """
    transport, work.sent = work.transport, picks.entries
    if error is None:
        sizes = [len(message)] * transport.size
        return (yield transport.all_gather(f"{work.name}.share", message, sizes))

    def reply(received: torch.Tensor) -> torch.Tensor:
        own = plain_picks(tuple(error.sizes), (0, error.size), picks.group)
        report = work.server_report
        first, plain, back, unsent = _factors(own, transport.size, feedback, error.device)
        kernels.check_picks(received, own, report)
        kernels.add_picks(error, received, own, first, report)
        answer = kernels.extract_picks(error, own, Units(plain), 1.0)
        if feedback != 1:
            kernels.add_picks(error, received, own, back, report)
            kernels.add_picks(error, answer, own, unsent, report)
        return answer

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
def plain_picks(sizes: tuple[int, ...], cuts: tuple[int, ...], group: int) -> Picks:
    """Each piece of a vector is one part, with a line of its own in the tables."""
    return Picks([*map(Part, sizes, range(len(sizes)))], cuts, group)


@lru_cache(maxsize=1 << 13)
def _factors(
    own: Picks, senders: int, feedback: float, device: torch.device
) -> tuple[torch.Tensor, ...]:
    """Return the server's tables by part, in the order of their use."""
    lines = (min(max(ceil_div(part.size, WORD), 1), own.group) for part in own.parts)
    ks = [1.0 if feedback == 1 else each**0.25 for each in lines]  # More adds too much noise.
    f, n = feedback, senders
    tables = [[(f, k / n), (1, 0), (1, (f - k) / n), (1 / f, 1 / f - 1)] for k in ks]
    host = torch.tensor(tables, dtype=torch.float32, device="cpu").transpose(0, 1).contiguous()
    return host.to(device).unbind()
