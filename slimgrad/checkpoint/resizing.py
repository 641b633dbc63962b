"""Carrying state over to another number of ranks."""

from collections.abc import Iterable
from dataclasses import replace

import torch

from slimgrad.checkpoint.format import Checkpoint
from slimgrad.layout.state import Role, Roles


def pool(total: Checkpoint, others: Iterable[Checkpoint], roles: Roles) -> Checkpoint:
    """Return the mean of the ranks' states, which are used up. A missing rank counts as zero.

    Gradients are averaged over the ranks, so the mean residual is just what is still owed.
    """
    for other in others:
        for field, tensors in other.state.items():
            held = total.state.setdefault(field, {})
            for name, tensor in tensors.items():
                if name not in held:
                    held[name] = tensor
                elif roles[field] is Role.COMMON:  # Under ZeRO, all but the owner hold zeros.
                    held[name] = torch.where(held[name] == 0, tensor, held[name])
                else:
                    held[name] += tensor
        for field, by_name in other.served_state.items():
            for name, ranges in by_name.items():
                total.served_state.setdefault(field, {}).setdefault(name, {}).update(ranges)
    total.state = {f: held for f, held in total.state.items() if roles[f] is not Role.PRIVATE}
    for field, tensors in total.state.items():
        for tensor in () if roles[field] is Role.COMMON else tensors.values():
            tensor /= total.ranks
    return total


def hand_out(pooled: Checkpoint, rank: int, ranks: int) -> Checkpoint:
    """Served ranges all go to rank 0, and find their owners at the next step."""
    return replace(pooled, rank=rank, ranks=ranks, served_state={} if rank else pooled.served_state)
