"""Moving the state of all ranks through rank 0: to a file, from one, or to a new set of ranks.

Rank 0 holds one rank's at a time.
"""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import partial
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

FORMAT = 3

Entry = dict[str, Any]  # A rank's `state`, and its `optimizer`'s if that differs by rank.
Entries = Callable[[], Iterator[Entry]]  # Each call gives rank 0 those of all ranks in turn.
Source = Path | Entries


def entries_in(content: Any, file: files.Mapped | None = None) -> Iterator[Entry]:
    """Give those that `write` or `gather` has joined. `file` is the one that they lie in."""
    for entry in files.checked(content, "by_rank", FORMAT)["by_rank"]:
        yield entry
        if file:
            file.release()


class Stateful(Protocol):
    def check_state(self, state: Mapping[str, Any], any_rank: bool = False) -> Checkpoint: ...
    def pool(self, states: Iterable[Checkpoint], ranges: Ranges) -> Checkpoint: ...
    def place_for(self, saved: Checkpoint) -> Place: ...


class Consolidation:
    """Every rank makes each call, and all raise if one does."""

    def __init__(self, owner: Stateful, transport: Transport, device: torch.device) -> None:
        self._owner, self._transport, self._device = owner, transport, device
        self._first = transport.rank == 0

    def gather(self, entry: Entry) -> dict[str, Any]:
        """Give rank 0 in memory what `write` writes."""
        return _joined(list(objects.gather(self._transport, self._device, entry)))

    def write(self, entry: Entry, write: Callable[[dict[str, Any]], None]) -> None:
        """Rank 0 is to `torch.save` the content once, and to do nothing else with it."""

        def stream() -> None:
            with objects.gathering(self._transport, self._device, entry) as entries:
                if self._first:
                    write(_joined(entries))

        self.everywhere(stream)

    def load(self, source: Source) -> tuple[Checkpoint, dict[str, Any] | None]:
        """Return this rank's state and its optimizer's."""
        entries, saved = self.everywhere(lambda: self._open(source) if self._first else (list, []))
        places = self._places(saved[0] if saved else None)
        if self._first and places != [state.place for state in saved]:
            states = (Checkpoint.from_dict(entry["state"]) for entry in entries())
            own = self._scatter(self._shares(states, places))
        else:
            own = self._scatter(iter(entries()))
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
        places = self._places(pooled)
        shares = (_entry(hand_out(pooled, place)) for place in places if pooled)
        new = Checkpoint.from_dict(self._scatter(shares)["state"])
        return replace(new, stats=own.stats | {"steps": new.stats["steps"]})

    def everywhere(self, action: Callable[[], T]) -> T:
        return on_all_ranks(self._transport, self._device, action)

    def _open(self, source: Source) -> tuple[Callable[[], Iterable[Entry]], list[Checkpoint]]:
        """Return the entries, and their states without any tensors."""
        if not isinstance(source, Path):
            return source, self._checked(source())
        with files.naming(source):
            file = files.mapped(source)
            entries = partial(entries_in, file.content, file)
            return entries, self._checked(entries())

    def _checked(self, entries: Iterable[Entry]) -> list[Checkpoint]:
        states = []
        for entry in entries:
            if "optimizer" not in entry:
                raise ConfigError("it is damaged: a rank has no entry for its optimizer.")
            states.append(_bare(self._owner.check_state(entry["state"], any_rank=True)))
        if [(s.rank, s.ranks) for s in states] != [(r, len(states)) for r in range(len(states))]:
            raise ConfigError("it does not hold the state of every rank.")
        if not states:
            raise ConfigError("it holds no state.")
        return states

    def _places(self, saved: Checkpoint | None) -> list[Place]:
        """Tell rank 0 what each rank would hold of its state. Under auto, that depends on it."""
        transport, device = self._transport, self._device
        bare = json.dumps(saved and _bare(saved).to_dict()).encode()
        told = json.loads(objects.tell(transport, device, bare, 0))
        own = self.everywhere(lambda: self._owner.place_for(Checkpoint.from_dict(told)))
        places = gather_bytes(transport, "places", json.dumps(own).encode(), device)
        return [Place(*json.loads(place)) for place in places if self._first]

    def _shares(self, states: Iterable[Checkpoint], places: list[Place]) -> Iterator[Entry]:
        pooled = self._owner.pool(states, {})
        yield from (_entry(hand_out(pooled, place)) for place in places)

    def _scatter(self, entries: Iterator[Entry]) -> Entry:
        """Give each rank its own of rank 0's entries. The others have none."""

        def move(rank: int) -> Any:
            entry = self.everywhere(lambda: next(entries, None))
            return objects.move(self._transport, self._device, entry, 0, rank)

        return [move(rank) for rank in range(self._transport.size)][self._transport.rank]


def _joined(entries: list[Entry]) -> dict[str, Any]:
    return {"format": FORMAT, "by_rank": entries}


def _entry(state: Checkpoint) -> Entry:
    return {"state": state.to_dict(copy=False), "optimizer": None}


def _bare(state: Checkpoint) -> Checkpoint:
    return replace(state, state={}, served_state={}, summaries={})
