"""The windows of a max-pool, in terms of the flat indices that it saves."""

from collections.abc import Sequence
from typing import NamedTuple

import torch


class Windows(NamedTuple):
    """A grid of windows, and one of the places in each. Both have three dimensions."""

    first: int  # The index at which the first window begins, padding included.
    counts: Sequence[int]
    strides: Sequence[int]
    kernel: Sequence[int]
    dilations: Sequence[int]

    def origins(self, device: torch.device) -> torch.Tensor:
        return _grid(self.counts, self.strides, device)[:, None] + self.first

    def offsets(self, device: torch.device) -> torch.Tensor:
        return _grid(self.kernel, self.dilations, device)

    @property
    def span(self) -> int:
        """The last offset."""
        return sum((k - 1) * step for k, step in zip(self.kernel, self.dilations, strict=True))


def _grid(counts: Sequence[int], steps: Sequence[int], device: torch.device) -> torch.Tensor:
    a, b, c = (torch.arange(n, device=device) * step for n, step in zip(counts, steps, strict=True))
    return (a[:, None, None] + b[:, None] + c).view(-1)
