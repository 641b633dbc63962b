"""Moving the state of all ranks through rank 0: to a file, from one, or to a new set of ranks."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, Protocol, TypeVar

import torch

from slimgrad.checkpoint import files
from slimgrad.checkpoint.format import Checkpoint
from slimgrad.checkpoint.resizing import hand_out
from slimgrad.comm import objects
from slimgrad.comm.agreement import gather_bytes, on_all_ranks
from slimgrad.comm.transport import Transport
from slimgrad.errors import ConfigError

T = TypeVar("T")

FORMAT = 1


class Stateful(Protocol):
    def check_state(self, state: Mapping[str, Any], any_rank: bool = False) -> Checkpoint: ...
    def pool(self, states: Iterable[Checkpoint]) -> Checkpoint: ...


class Consolidation:
    """Every rank makes each call, and all raise if one does.

    An entry is a rank's `state`, and its `optimizer`'s if that differs by rank.
    """

    def __init__(self, owner: Stateful, transport: Transport, device: torch.device) -> None:
        self._owner, self._transport, self._device = owner, transport, device
        self._first = transport.rank == 0

    def save(self, path: Path, entry: Callable[[], dict[str, Any]]) -> None:
        entries = objects.gather(self._transport, self._device, self.everywhere(entry))
        content = {"format": FORMAT, "by_rank": list(entries)}
        self.everywhere(lambda: files.write(path, content) if self._first else None)

    def load(self, path: Path) -> tuple[Checkpoint, dict[str, Any] | None]:
        """Return this rank's state and its optimizer's."""
        own = self._scatter(self.everywhere(lambda: self._read(path) if self._first else []))
        return self.everywhere(lambda: self._owner.check_state(own["state"])), own["optimizer"]

    def resize(self, own: Checkpoint) -> Checkpoint:
        """Share out state from before ranks came or went. What is not at rank 0's step is lost."""
        transport, steps = self._transport, own.stats["steps"]
        text = f"{own.rank} {own.ranks} {steps}".encode()
        told = gather_bytes(transport, "resize", text, self._device)
        facts = [tuple(map(int, other.split())) for other in told]
        if facts == [(rank, transport.size, facts[0][2]) for rank in range(transport.size)]:
            return own
        offered = own.to_dict() if facts[0][1:] == (own.ranks, steps) else None
        states = objects.gather(transport, self._device, offered)
        current = (Checkpoint.from_dict(state) for state in states if state)
        pooled = self._owner.pool(current) if self._first else next(current, None)
        new = Checkpoint.from_dict(self._scatter(self._shares(pooled))["state"])
        return replace(new, stats=own.stats | {"steps": new.stats["steps"]})

    def everywhere(self, action: Callable[[], T]) -> T:
        return on_all_ranks(self._transport, self._device, action)

    def _read(self, path: Path) -> list[Any]:
        with files.reading(path, "by_rank", FORMAT) as content:
            entries = [
                {k: entry[k] for k in ("state", "optimizer")} for entry in content["by_rank"]
            ]
            states = [self._owner.check_state(e["state"], any_rank=True) for e in entries]
            if [(s.rank, s.ranks) for s in states] != [
                (r, len(states)) for r in range(len(states))
            ]:
                raise ConfigError("it does not hold the state of every rank.")
            if len(states) == self._transport.size:
                return entries
            return self._shares(self._owner.pool(states))

    def _shares(self, pooled: Checkpoint | None) -> list[Any]:
        size = self._transport.size
        shares = [hand_out(pooled, rank, size) for rank in range(size)] if pooled else []
        return [{"state": share.to_dict(copy=False), "optimizer": None} for share in shares]

    def _scatter(self, items: list[Any]) -> Any:
        return objects.scatter(self._transport, self._device, items)
