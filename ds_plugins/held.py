"""Keeping a step's local gradients, which ZeRO would otherwise reduce and free as they come.

A step then sends one message for each bucket, however many micro-steps it has.
"""

from collections import Counter
from collections.abc import Iterator

import torch

from ds_plugins.reduction import Member, Reduction


class HeldGradients:
    """With `overlap`, a gradient of the last micro-step is submitted as it comes."""

    def __init__(self, reduction: Reduction, dtype: torch.dtype, hold: bool, overlap: bool) -> None:
        self._reduction, self._dtype, self._hold = reduction, dtype, hold
        self._overlap = overlap and hold
        self._sums: dict[Member, torch.Tensor] = {}
        self._outputs: dict[Member, torch.Tensor] = {}
        self._arrivals: Counter[Member] = Counter()  # In the last micro-step.
        self._once: set[Member] = set()  # Those that came just once in the first step.
        self._first = True
        self.used: set[Member] = set()  # Since the last reduction.

    @torch.no_grad()
    def take(self, member: Member, gradient: torch.Tensor, scale: float, last: bool) -> None:
        if member in self._outputs:
            raise RuntimeError(
                f"'{member.name}' has got a second gradient in one backward pass, and its first "
                'has left already. Set "overlap_comm": false.'
            )
        self.used.add(member)
        gradient = gradient.to_dense().view(member.core.weights.shape)
        if not self._hold and self._reduction.absorb(member, gradient, scale):
            return
        if member in self._sums:
            self._sums[member] += gradient
        else:  # A copy, since the memory may be one of ZeRO's buckets, or shared by autograd.
            self._sums[member] = gradient.to(
                self._dtype, copy=True, memory_format=torch.contiguous_format
            )
        self._arrivals[member] += last
        if self._overlap and last and member in self._once:
            if not self._outputs:
                self._reduction.refresh()
            self._reduction.submit(member, self._sums[member], scale, self._output(member))

    def reduce(self, scale: float) -> Iterator[tuple[Member, torch.Tensor]]:
        """Give this rank's range of every reduced gradient, used in this step or not."""
        if not self._outputs:
            self._reduction.refresh()
        gradients, outputs = {}, {}
        for member in self._reduction.trained:
            like, held = member.core.weights, self._sums.pop(member, None)
            if held is None:
                held = like.new_zeros((), dtype=self._dtype).expand(like.shape)
            gradients[member], outputs[member] = held, self._output(member)
        if self._first:  # Reentrant checkpointing gives a shared weight several gradients.
            self._once = {m for m in self._reduction.members if self._arrivals[m] <= 1}
            self._first = False
        self._reduction.reduce(gradients, scale, outputs)
        self.clear()
        return iter(outputs.items())

    def clear(self) -> None:
        for held in (self._sums, self._outputs, self._arrivals, self.used):
            held.clear()
        self._reduction.abandon()

    def _output(self, member: Member) -> torch.Tensor:
        if member not in self._outputs:
            start, stop = member.own_range
            self._outputs[member] = member.core.weights.new_empty(stop - start, dtype=self._dtype)
        return self._outputs[member]
