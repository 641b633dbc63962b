"""Copying many tensors, in few launches."""

from collections import defaultdict
from collections.abc import Sequence

import torch


def copy_each(targets: Sequence[torch.Tensor], sources: Sequence[torch.Tensor]) -> None:
    """One call for each pair of types: on CUDA, torch 2.8 writes all targets as the first's."""
    groups = defaultdict(list)
    for target, source in zip(targets, sources, strict=True):
        groups[target.dtype, source.dtype].append((target, source))
    for pairs in groups.values():
        torch._foreach_copy_([target for target, _ in pairs], [source for _, source in pairs])
