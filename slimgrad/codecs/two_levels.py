"""A sign and one of two magnitudes for each entry, as the sum of two messages of scaled signs."""

from functools import lru_cache
from itertools import pairwise

import numpy as np
import torch

from slimgrad.codecs.codec import Cuts, Packet
from slimgrad.codecs.sign import SignCodec
from slimgrad.kernels.operands import Vector

_ROUNDS = 3  # Of Lloyd's algorithm.


def encode(
    flat: torch.Tensor, sizes: list[int], cuts: Cuts, block: int, values: str
) -> list[Packet]:
    """A block's magnitudes are the means of its small entries and of its large ones."""
    lengths = _blocks(tuple(sizes), cuts or (0, len(flat)), block, flat.device)
    owners = torch.repeat_interleave(lengths, output_size=len(flat))

    def sums(x: torch.Tensor) -> torch.Tensor:
        return torch.segment_reduce(x, "sum", lengths=lengths, unsafe=True)

    def spread(x: torch.Tensor) -> torch.Tensor:
        return x.index_select(0, owners)

    size = flat.abs()
    mean = sums(size) / lengths.clamp(min=1)
    size /= spread(mean.where(mean > 0, 1))  # So that no square overflows.
    limit = (sums(size.square()) / lengths.clamp(min=1)).sqrt()
    for _ in range(_ROUNDS):
        is_large = (size > spread(limit)).float()
        count, large = sums(is_large), size * is_large
        low = sums(size - large) / (lengths - count).clamp(min=1)
        high = (sums(large) / count).where(count > 0, low)
        limit = (low + high) / 2
    first = spread(mean * (high + low) / 2).copysign_(flat)
    second = spread(mean * (high - low) / 2).copysign_(flat).mul_(is_large.mul_(2).sub_(1))
    codec = SignCodec(block, values)
    return [codec.encode(Vector(each.split(sizes)), cuts) for each in (first, second)]


@lru_cache(maxsize=1 << 13)
def _blocks(
    sizes: tuple[int, ...], cuts: tuple[int, ...], block: int, device: torch.device
) -> torch.Tensor:
    """Return their lengths. Each part and each shard starts a new one."""
    edges = np.union1d(np.cumsum(sizes), cuts)
    starts = [np.arange(start, stop, block) for start, stop in pairwise(edges)]
    lengths = np.diff(np.concatenate([[0], *starts, edges[-1:]])).astype(np.int32)
    return torch.from_numpy(lengths).to(device, non_blocking=True)
