"""The gradients of the step under way."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import torch

from slimgrad.layout.buckets import Bucket
from slimgrad.layout.scaling import scale_if


class Gradients:
    """What an adapter has handed over in this step, by parameter name."""

    def __init__(self, tensors: dict[str, torch.Tensor] | None = None, scale: float = 1.0) -> None:
        self.tensors = tensors or {}
        self.outputs: dict[str, torch.Tensor] = {}  # For the owned ranges.
        self.scale = scale  # Of the loss. State is kept without it.
        self._started = 0  # Buckets.
        self._arrived = 0  # Pieces of the next bucket.

    def full(self, buckets: Sequence[Bucket]) -> Iterator[tuple[int, Bucket]]:
        """Give each bucket once, with its index, when all of its gradients are here.

        In the planned order, not as they fill: some transports match collectives by order.
        """
        while self._started < len(buckets):
            bucket = buckets[self._started]
            while self._arrived < len(bucket.pieces):
                if bucket.pieces[self._arrived].parameter.name not in self.tensors:
                    return
                self._arrived += 1
            self._started, self._arrived = self._started + 1, 0
            yield self._started - 1, bucket

    def fill_with_nan(self) -> None:
        for result in (self.outputs or self.tensors).values():
            result.fill_(torch.nan)

    def fill_with_nan_if(self, flag: torch.Tensor) -> None:
        """The device decides, so the host does not wait."""
        scale_if(flag, self.tensors.values, math.nan)


class LocalGradients(NamedTuple):
    """A rank's own, and what the summary has told of all nodes'."""

    own: Mapping[str, torch.Tensor]
    norm: torch.Tensor  # Of their mean.
    squares: torch.Tensor  # The sum of their squared norms.
    scale: float  # Of the loss. All three carry it.
