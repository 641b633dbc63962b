"""Telling whether weights have changed, without a copy of them."""

from collections.abc import Sequence

import torch

from slimgrad.layout.buckets import Parameter

_BITS = {2: torch.int16, 4: torch.int32, 8: torch.int64}


def checksums(parameters: Sequence[Parameter]) -> torch.Tensor:
    """Return an int64 for each."""
    weights = [parameter.weights.data for parameter in parameters]
    sums = [w.view(_BITS[w.itemsize]).sum(dtype=_BITS[max(w.itemsize, 4)]) for w in weights]
    return torch.stack([each.to(sums[0].device) for each in sums]).long()
