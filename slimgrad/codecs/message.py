"""The frame of a message, for codecs whose kernels do not write it.

A message is an int32 count, an int32 check and then its sections, each padded to 8 bytes. A
sender that met inf or NaN needs no flag for it: one of the values that it sends is NaN.
"""

from collections.abc import Sequence
from functools import lru_cache

import torch

from slimgrad.errors import MessageError
from slimgrad.kernels.shards import CHECK_TOTAL as _TOTAL
from slimgrad.kernels.shards import HEADER


def framed_size(sections: Sequence[int]) -> int:
    return HEADER + sum(size + -size % 8 for size in sections)


def frame(count: int, sections: Sequence[torch.Tensor]) -> torch.Tensor:
    pieces = [_constant(count.to_bytes(HEADER, "little"), sections[0].device)]
    for section in sections:
        if section.numel():
            pieces.append(section.view(torch.uint8))
            if padding := -section.nbytes % 8:
                pieces.append(_constant(bytes(padding), section.device))
    message = torch.cat(pieces)
    words = message.view(torch.int32)
    words[1] = _TOTAL - words.sum(dtype=torch.int32)
    return message


@lru_cache(maxsize=1024)
def _constant(data: bytes, device: torch.device) -> torch.Tensor:
    return torch.tensor(list(data), dtype=torch.uint8, device=device)


def read_count(message: torch.Tensor, most: int) -> int:
    """For messages whose size varies. On a GPU this waits for the device."""
    if message.numel() < HEADER:
        raise MessageError(f"a message of {message.numel()} bytes is too short for its header")
    if not 0 <= (count := int(message[:4].view(torch.int32))) <= most:
        raise MessageError(f"a message claims {count} of {most} entries")
    return count


def unframe(message: torch.Tensor, sizes: Sequence[int]) -> list[torch.Tensor]:
    """Return the sections as bytes."""
    if message.numel() != framed_size(sizes):
        raise MessageError(f"a message has {message.numel()} bytes, not {framed_size(sizes)}")
    if message.view(torch.int32).sum(dtype=torch.int32) != _TOTAL:
        raise MessageError("a message does not match its checksum")
    sections, at = [], HEADER
    for size in sizes:
        sections.append(message[at : at + size])
        at += size + -size % 8
    return sections


def all_finite(values: torch.Tensor) -> bool:
    # Many times faster than isfinite(), and with no temporary.
    return values.numel() == 0 or all(abs(end.item()) < torch.inf for end in values.aminmax())
