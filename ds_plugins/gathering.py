"""Telling other ranks of small Python objects."""

from typing import Any, TypeVar

import torch.distributed as dist

T = TypeVar("T")


def gather(own: T, group: Any = None) -> list[T]:
    """Give every rank of the group, or of the job, each rank's value."""
    told: list[Any] = [None] * dist.get_world_size(group)
    dist.all_gather_object(told, own, group)
    return told
