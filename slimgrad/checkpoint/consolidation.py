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
from slimgrad.layout.shards import Place, Ranges

T = TypeVar("T")

FORMAT = 2

# A file that `write` made, or a call that gives rank 0 its content.
Source = Path | Callable[[], dict[str, Any]]


class Stateful(Protocol):
    def check_state(self, state: Mapping[str, Any], any_rank: bool = False) -> Checkpoint: ...
    def pool(self, states: Iterable[Checkpoint], ranges: Ranges) -> Checkpoint: ...
    def place_for(self, saved: Checkpoint) -> Place: ...


class Consolidation:
    """Every rank makes each call, and all raise if one does.

    An entry is a rank's `state`, and its `optimizer`'s if that differs by rank.
    """

    def __init__(self, owner: Stateful, transport: Transport, device: torch.device) -> None:
        self._owner, self._transport, self._device = owner, transport, device
        self._first = transport.rank == 0

    def gather(self, entry: Callable[[], dict[str, Any]]) -> dict[str, Any]:
        entries = objects.gather(self._transport, self._device, self.everywhere(entry))
        return {"format": FORMAT, "by_rank": list(entries)}

    def write(self, path: Path, content: dict[str, Any]) -> None:
        self.everywhere(lambda: files.write(path, content) if self._first else None)

    def load(self, source: Source) -> tuple[Checkpoint, dict[str, Any] | None]:
        """Return this rank's state and its optimizer's."""
        entries = self.everywhere(lambda: self._read(source) if self._first else [])
        places = self._places(entries[0]["state"] if entries else None)
        if places != [entry["state"].place for entry in entries]:
            entries = self._shares(self._owner.pool((e["state"] for e in entries), {}), places)
        own = self._scatter(entries)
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
        pooled = self._owner.pool(current, {}) if self._first else next(current, None)
        new = Checkpoint.from_dict(
            self._scatter(self._shares(pooled, self._places(pooled)))["state"]
        )
        return replace(new, stats=own.stats | {"steps": new.stats["steps"]})

    def everywhere(self, action: Callable[[], T]) -> T:
        return on_all_ranks(self._transport, self._device, action)

    def _read(self, source: Source) -> list[Any]:
        if not isinstance(source, Path):
            return self._entries(files.checked(source(), "by_rank", FORMAT))
        with files.reading(source, "by_rank", FORMAT) as content:
            return self._entries(content)

    def _entries(self, content: dict[str, Any]) -> list[Any]:
        entries = content["by_rank"]
        states = [self._owner.check_state(e["state"], any_rank=True) for e in entries]
        if [(s.rank, s.ranks) for s in states] != [(r, len(states)) for r in range(len(states))]:
            raise ConfigError("it does not hold the state of every rank.")
        if not states:
            raise ConfigError("it holds no state.")
        pairs = zip(states, entries, strict=True)
        return [{"state": state, "optimizer": entry["optimizer"]} for state, entry in pairs]

    def _places(self, saved: Checkpoint | None) -> list[Place]:
        """Tell rank 0 what each rank would hold of its state. Under auto, that depends on it."""
        bare = [replace(saved, state={}, served_state={}, summaries={}).to_dict()] if saved else []
        told = objects.scatter(self._transport, self._device, bare * self._transport.size)
        own = self.everywhere(lambda: self._owner.place_for(Checkpoint.from_dict(told)))
        return [Place(*p) for p in objects.gather(self._transport, self._device, tuple(own))]

    def _shares(self, pooled: Checkpoint | None, places: list[Place]) -> list[Any]:
        return [{"state": hand_out(pooled, p), "optimizer": None} for p in places if pooled]

    def _scatter(self, entries: list[Any]) -> Any:
        items = [entry | {"state": entry["state"].to_dict(copy=False)} for entry in entries]
        return objects.scatter(self._transport, self._device, items)
