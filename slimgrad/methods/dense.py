"""The dense baselines."""

from dataclasses import dataclass
from itertools import pairwise

import torch

from slimgrad import kernels
from slimgrad.config.settings import Choice, Spec, setting
from slimgrad.layout.state import (
    NoState,
)
from slimgrad.methods.method import (
    GradientMethod,
    Traits,
)
from slimgrad.work.gradient import GradientWork
from slimgrad.work.patterns import dense_mean, round_trip
from slimgrad.work.pipeline import Collectives
from slimgrad.work.work import Commit


@dataclass(frozen=True, kw_only=True)
class DenseSpec(Spec):
    method = "none"
    values: str = setting("fp32", Choice("fp32"))


class Dense(GradientMethod[Spec, NoState]):
    """``gradient = mean(g)``, in fp32. Warm-up steps and excluded parameters use it too."""

    spec_type = DenseSpec
    traits = Traits(over_nodes=True, linear=True)
    state_type = NoState

    def reduce(self, work: GradientWork, state: NoState) -> Collectives[Commit]:
        return _averaged(work, work.gradient.joined())


@dataclass(frozen=True, kw_only=True)
class HalfSpec(Spec):
    method = "fp16"
    values: str = setting("fp16", Choice("fp16"))


class Half(GradientMethod[HalfSpec, NoState]):
    """``gradient = fp16(mean(fp16(g)))``.

    It moves the bytes of an fp16 ring, but each rank sums its shard in fp32, so the sum of
    finite values cannot overflow.
    """

    spec_type = HalfSpec
    traits = Traits(over_nodes=True, linear=True)
    state_type = NoState

    def reduce(self, work: GradientWork, state: NoState) -> Collectives[Commit]:
        halves = torch.cat([part.half() for part in work.gradient.parts])
        if work.bucket.owner is not None:
            return (yield from _averaged(work, halves))
        ranks, sizes = work.transport.size, [2 * (b - a) for a, b in pairwise(work.cuts)]

        def reply(received: torch.Tensor) -> torch.Tensor:
            total = work.scratch.take(sizes[work.transport.rank] // 2, halves.device).zero_()
            for message in received.view(torch.float16).view(ranks, len(total)):
                total += message
            return total.div_(ranks).half().view(torch.uint8)

        replies = yield from round_trip(work, halves.view(torch.uint8), sizes, reply)
        result = replies.view(torch.float16)
        work.watch(result)
        return lambda gradient: gradient.copy_(result)


def _averaged(work: GradientWork, flat: torch.Tensor) -> Collectives[Commit]:
    result = yield from dense_mean(work, flat)
    # A rank that does not own the bucket has no result.
    return lambda gradient: kernels.assign(gradient, result) if result.terms else None
