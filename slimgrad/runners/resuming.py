"""Finding the state that belongs to the weights with which a run starts."""

import hashlib
import logging
from pathlib import Path
from typing import Any, NamedTuple

from slimgrad.checkpoint import consolidation
from slimgrad.checkpoint.shelf import Shelf, order_of, read
from slimgrad.comm.agreement import gather_json
from slimgrad.drivers.divergence import checksums
from slimgrad.optimizer.state import has_history
from slimgrad.synchronizer import Synchronizer

log = logging.getLogger("slimgrad")


class _Seen(NamedTuple):
    """What one rank finds in an entry."""

    marked: bool
    matches: bool
    own_file: bool
    all_files: bool


def fingerprint(synchronizer: Synchronizer) -> str:
    sums = checksums(synchronizer.context.trained).tolist()
    return hashlib.sha256(repr(sums).encode()).hexdigest()[:24]


def resume(synchronizer: Synchronizer, shelf: Shelf) -> int:
    """Take up the state for these weights, and return the new run's number. All ranks call it."""
    entries = shelf.entries()
    by_rank = _survey(synchronizer, shelf, entries)
    found = {name for seen in by_rank for name in seen}
    names = sorted(found, key=lambda name: (shelf.owns(name), order_of(name), name))

    def anywhere(name: str, fact: str) -> bool:
        return any(getattr(seen[name], fact) for seen in by_rank if name in seen)

    marked = [name for name in names if anywhere(name, "marked")]
    matching = [name for name in marked if anywhere(name, "matches")]
    if not synchronizer.restored:
        for name in reversed(matching):
            if _load(synchronizer, shelf, entries.get(name), [seen.get(name) for seen in by_rank]):
                _tell(
                    synchronizer,
                    logging.INFO,
                    f"resumed with the state in {shelf.root.parent / name}",
                )
                break
    for name in filter(shelf.owns, entries.keys() - marked):  # Ranks wrote these as they ended.
        shelf.discard(entries[name])
    if not synchronizer.restored:
        if matching:
            synchronizer.tell_loss(
                f"Not every rank's file is in {shelf.root.parent / matching[-1]}."
            )
        elif any(map(shelf.owns, marked)):
            aside = shelf.set_aside()
            complaint = f"the state in {shelf.root} belongs to other weights, and goes to {aside}"
            _tell(synchronizer, logging.WARNING, f"warning: {complaint}. This run starts without.")
        elif has_history(synchronizer.optimizers):
            synchronizer.tell_loss(f"{shelf.root} holds none.")
    return 1 + max((order_of(name)[0] for name in names if shelf.owns(name)), default=0)


def _survey(
    synchronizer: Synchronizer, shelf: Shelf, entries: dict[str, Path]
) -> list[dict[str, _Seen]]:
    own, weights = {}, fingerprint(synchronizer)
    for name, entry in entries.items():
        marks, files = shelf.marks(entry), (shelf.own_file(entry), shelf.all_files(entry))
        own[name] = [bool(marks), weights in marks, *map(bool, files)]
    transport, device = synchronizer.meter.transport, synchronizer.context.device
    told = gather_json(transport, "entries", own, device)
    return [{name: _Seen(*facts) for name, facts in each.items()} for each in told]


def _load(
    synchronizer: Synchronizer, shelf: Shelf, entry: Path | None, seen: list[_Seen | None]
) -> bool:
    def every_rank() -> dict[str, Any]:
        assert entry
        by_rank = [read(path) for path in shelf.all_files(entry)]
        return {"format": consolidation.FORMAT, "by_rank": by_rank}

    def own() -> dict[str, Any]:
        path = entry and shelf.own_file(entry)
        assert path
        return read(path)

    # The script's rates are those of this step by now. If it loaded no optimizer, it wants none.
    resumed = any(member.state for member in synchronizer.optimizers.members)
    if all(each and each.own_file for each in seen):
        saved = synchronizer.consolidation.everywhere(own)
        state = synchronizer.consolidation.everywhere(
            lambda: synchronizer.check_state(saved["state"])
        )
        optimizer = saved["optimizer"]
    elif seen[0] and seen[0].all_files:
        state, optimizer = synchronizer.consolidation.load(every_rank)
    else:
        return False
    synchronizer.take_up(state, optimizer if resumed else None, settings=False)
    return True


def _tell(synchronizer: Synchronizer, level: int, message: str) -> None:
    if synchronizer.meter.rank == 0:
        log.log(level, message)
