"""Making sure that all ranks go on alike, or all raise."""

import hashlib
import json
from collections.abc import Callable
from itertools import zip_longest
from typing import Any, TypeVar

import torch

from slimgrad.comm.transport import Transport, as_bytes, as_message
from slimgrad.errors import ConfigError

T = TypeVar("T")


def agree(transport: Transport, facts: list[str], flag: bool, device: torch.device) -> bool:
    """Raise on every rank unless all have the same facts. Return whether any set the flag."""
    text = "\n".join(facts).encode()
    digests = gather_bytes(
        transport, "digest", hashlib.sha256(text).digest()[:15] + bytes([flag]), device
    )
    if len({digest[:15] for digest in digests}) == 1:
        return any(digest[15] for digest in digests)
    texts = gather_bytes(transport, "facts", text, device)
    ranks = [other.decode().split("\n") for other in texts]
    lines = next(row for row in zip_longest(*ranks, fillvalue="nothing more") if len(set(row)) > 1)
    rank = next(rank for rank, line in enumerate(lines) if line != lines[0])
    raise ConfigError(
        f"the ranks differ: rank 0 has {lines[0]}, but rank {rank} has {lines[rank]}. "
        "Give every rank the same spec and model, and load a saved state on all or on none."
    )


def on_all_ranks(transport: Transport, device: torch.device, action: Callable[[], T]) -> T:
    """Run an action, and raise everywhere if it failed anywhere."""
    try:
        result = action()
    except Exception as error:
        report = f"{'OSError' if isinstance(error, OSError) else ''}:{error}"
        _reports(transport, device, report.encode(errors="replace"))
        raise
    for rank, told in enumerate(_reports(transport, device, b"")):
        if told:
            kind, _, cause = told.decode().partition(":")
            raise (OSError if kind else ConfigError)(f"on rank {rank}: {cause}")
    return result


def _reports(transport: Transport, device: torch.device, own: bytes) -> list[bytes]:
    """As a rule there are none, which one byte from each rank can tell."""
    failed = as_message(bytes([bool(own)]), device)
    if not transport.all_gather("failed", failed, [1] * transport.size)().any():
        return []
    return gather_bytes(transport, "outcome", own, device)


def gather_bytes(transport: Transport, name: str, data: bytes, device: torch.device) -> list[bytes]:
    return list(map(as_bytes, transport.all_gather_ragged(name, as_message(data, device))()))


def gather_json(transport: Transport, name: str, value: object, device: torch.device) -> list[Any]:
    told = gather_bytes(transport, name, json.dumps(value).encode(), device)
    return [json.loads(each) for each in told]
