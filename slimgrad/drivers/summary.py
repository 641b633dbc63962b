"""The one collective at the end of backward, when each rank keeps its own gradient.

It is a sum, so its size is the same for any number of ranks. From the ranks' count sketches
follows the norm of their mean gradient, and an inf or NaN in any of them reaches all.
"""

from collections.abc import Mapping, Sequence
from functools import cached_property

import torch

from slimgrad import kernels
from slimgrad.comm.transport import Pending, summed
from slimgrad.drivers.driver import Context
from slimgrad.drivers.verdict import Verdict
from slimgrad.kernels.operands import is_addressable
from slimgrad.kernels.readback import Readback
from slimgrad.layout.buckets import Bucket, Parameter, plan

_IN_PLACE, _COPIED = 1 << 28, 1 << 22  # Entries for one launch.
# A checksum travels as digits in this base. Sums of their squares are exact on 4,096 ranks.
_BASE, _DIGITS = 61, 4


def counters_for(entries: int) -> int:
    """The norm's standard error is at most 2.2% with 1,024. Small models get fewer bytes."""
    return 1024 if entries >= 1 << 19 else 256 if entries >= 1 << 13 else 64


class Summary:
    """What one reduction has told. Every rank has the same, but for `factor`."""

    def __init__(
        self,
        verdict: torch.Tensor,
        norm: torch.Tensor,
        squares: torch.Tensor,
        factor: torch.Tensor,
        flags: torch.Tensor,
    ) -> None:
        self.verdict = verdict
        self.norm = norm  # Of the mean gradient.
        self.squares = squares  # The sum of the nodes' squared norms.
        self.factor = factor  # From the norm of this rank's gradient to that of the mean.
        self._readback = Readback(flags)

    @property
    def someone_saved(self) -> bool:
        return self._flags[0]

    @property
    def weights_differ(self) -> bool:
        return self._flags[1]

    @cached_property
    def _flags(self) -> list[bool]:
        return self._readback.get()


class Summarizer:
    """Observers set `saved` and `checksum`, which go with the next summary."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self.saved = False
        self.checksum: torch.Tensor | None = None  # One int64.

    def follow(self, parameters: Sequence[Parameter]) -> None:
        """These, or this rank's shards of them, have local gradients."""
        self._buckets = [plan(parameters, capacity, ()) for capacity in (_COPIED, _IN_PLACE)]
        self._counters = counters_for(sum(torch.Size(p.shape).numel() for p in parameters))
        self._powers: torch.Tensor | None = None

    @torch.no_grad()
    def exchange(
        self, gradients: Mapping[str, torch.Tensor], step: int, damaged: torch.Tensor
    ) -> Summary:
        """All ranks call it. On a GPU the host waits for nothing."""
        context, k, nodes = self._context, self._counters, self._context.meter.size
        with context.health.timing("encode"):
            rows = self._sketch(gradients, step)
            sketch, square = rows[0].view(-1, k).sum(0), rows[1].sum(0, keepdim=True)
            flags = damaged.view(1), square.new_full([1], self.saved)
            own = torch.cat([sketch, square, *flags, _with_squares(self._digits())]).float()
            self.saved, self.checksum = False, None
        with context.health.timing("wait"):
            if context.inside:  # Then it is the node's.
                own = context.inside.all_reduce("summary", own)()
            if context.inside and context.engine.nodes:  # Its ranks hold one model between them.
                own[-2 * _DIGITS :] = _with_squares(own[-2 * _DIGITS : -_DIGITS] % _BASE)
            own = torch.cat([own, own[:k].square().sum(0, keepdim=True)])
            square = own[k].double()
            total = summed(context.meter, "summary", own)().double()
        sketch, (all_squares, damaged, saved), digits, digits_squared, sketched = total.split(
            [k, 3, _DIGITS, _DIGITS, 1]
        )
        # Dividing by the sketches' error on the ranks' own norms cancels part of that on the mean.
        of_sum = sketch.square().sum()
        norm = (of_sum / sketched[0] * all_squares).sqrt() / nodes
        finite = of_sum < torch.inf
        if context.engine.skips_huge_gradients:
            finite &= all_squares < torch.finfo(torch.float32).max / 2
        verdict = (~finite).byte().masked_fill_(damaged > 0, Verdict.DAMAGED).view(1)
        differ = (digits.square() != context.holders.size * digits_squared).any()
        told = torch.stack([saved > 0, differ])
        return Summary(verdict, norm, all_squares, norm / square.sqrt(), told)

    def exchange_saved(self) -> Pending[bool]:
        """With no summary, ask whether any rank has saved. It is not counted as traffic."""
        device, transport = self._context.device, self._context.everyone.transport
        own, self.saved = torch.full([1], self.saved, dtype=torch.uint8, device=device), False
        told = transport.all_gather("saved", own, [1] * transport.size)
        return lambda: bool(told().any())

    def _sketch(self, gradients: Mapping[str, torch.Tensor], step: int) -> torch.Tensor:
        """The hashes differ from step to step, so that no error persists, and by shard."""
        context, sums = self._context, []
        place = context.inside.rank if context.inside else 0
        for index, bucket in enumerate(self._buckets[all(map(is_addressable, gradients.values()))]):
            vector = bucket.view(gradients, or_bf16=True)
            vector = vector or bucket.read(gradients, self._scratch(bucket))
            seed = (step * 1_000_003 + place * 10_007 + index) % (1 << 31)
            sums.append(kernels.sketch(vector, seed).sum(0).to(context.device))
        if not sums:
            return torch.zeros(2, self._counters, device=context.device)
        return torch.stack(sums).sum(0, dtype=torch.double)

    def _scratch(self, bucket: Bucket) -> torch.Tensor:
        return self._context.scratch.take(bucket.size, bucket.device, "staging")

    def _digits(self) -> torch.Tensor:
        device = self._context.device
        if self.checksum is None:
            return torch.zeros(_DIGITS, device=device)
        if self._powers is None:
            self._powers = _BASE ** torch.arange(_DIGITS, device=device)
        return self.checksum.to(device) // self._powers % _BASE


def _with_squares(digits: torch.Tensor) -> torch.Tensor:
    return torch.cat([digits, digits.square()])
