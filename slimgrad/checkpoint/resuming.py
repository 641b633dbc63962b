"""Finding the state that belongs to the weights with which a run starts."""

import hashlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from slimgrad.checkpoint.format import Checkpoint
from slimgrad.checkpoint.saver import Saver
from slimgrad.checkpoint.state_folder import StateFolder, order_of, read
from slimgrad.comm import objects
from slimgrad.comm.agreement import gather_json
from slimgrad.layout.checksums import checksums
from slimgrad.optimizer.state import has_history
from slimgrad.synchronizer import Synchronizer


class _Seen(NamedTuple):
    """What one rank finds in an entry."""

    marked: bool
    matches: bool
    own_file: bool
    all_files: bool


def fingerprint(synchronizer: Synchronizer) -> str:
    sums = checksums(synchronizer.context.trained).tolist()
    return hashlib.sha256(repr(sums).encode()).hexdigest()[:24]


def resume(synchronizer: Synchronizer, folder: StateFolder) -> int:
    """Take up the state for these weights, and return the new run's number. All ranks call it."""
    entries = folder.entries()
    by_rank = _survey(synchronizer, folder, entries)
    found = {name for seen in by_rank for name in seen}
    names = sorted(found, key=lambda name: (folder.owns(name), order_of(name), name))

    def anywhere(name: str, fact: str) -> bool:
        return any(getattr(seen[name], fact) for seen in by_rank if name in seen)

    marked = [name for name in names if anywhere(name, "marked")]
    matching = [name for name in marked if anywhere(name, "matches")]
    if not synchronizer.restored:
        for name in reversed(matching):
            if _load(synchronizer, folder, entries.get(name), [seen.get(name) for seen in by_rank]):
                synchronizer.meter.log.info(
                    f"resumed with the state in {folder.root.parent / name}"
                )
                break
    for name in filter(folder.owns, entries.keys() - marked):  # Ranks wrote these as they ended.
        folder.discard(entries[name])
    if not synchronizer.restored:
        if matching:
            Saver(synchronizer).tell_loss(
                f"Not every rank's file is in {folder.root.parent / matching[-1]}."
            )
        elif any(map(folder.owns, marked)):
            aside = folder.set_aside()
            complaint = f"the state in {folder.root} belongs to other weights, and goes to {aside}"
            synchronizer.meter.log.warning(f"{complaint}. This run starts without.")
        elif has_history(synchronizer.optimizers):
            Saver(synchronizer).tell_loss(f"{folder.root} holds none.")
    return 1 + max((order_of(name)[0] for name in names if folder.owns(name)), default=0)


def _survey(
    synchronizer: Synchronizer, folder: StateFolder, entries: dict[str, Path]
) -> list[dict[str, _Seen]]:
    own, weights = {}, fingerprint(synchronizer)
    for name, entry in entries.items():
        marks, files = folder.marks(entry), (folder.own_file(entry), folder.all_files(entry))
        own[name] = [bool(marks), weights in marks, *map(bool, files)]
    transport, device = synchronizer.meter.transport, synchronizer.context.device
    told = gather_json(transport, "entries", own, device)
    return [{name: _Seen(*facts) for name, facts in each.items()} for each in told]


def _load(
    synchronizer: Synchronizer, folder: StateFolder, entry: Path | None, seen: list[_Seen | None]
) -> bool:
    def every_rank() -> Iterator[dict[str, Any]]:
        assert entry
        return map(read, folder.all_files(entry))

    def own() -> dict[str, Any] | None:
        path = entry and folder.own_file(entry)
        return read(path) if path else None

    # The script's rates are those of this step by now. If it loaded no optimizer, it wants none.
    resumed = any(member.state for member in synchronizer.optimizers.members)
    saver, present = Saver(synchronizer), [r for r, own in enumerate(seen) if own and own.own_file]
    if seen[0] and seen[0].all_files and len(present) < len(seen):
        state, optimizer = saver.consolidation.load(every_rank)
    elif present:
        saved = saver.consolidation.everywhere(own)
        found = saver.consolidation.everywhere(lambda: saved and saver.check_state(saved["state"]))
        if not (filled := _fill_in(synchronizer, found or None, present)):
            return False
        state, optimizer = filled, saved["optimizer"] if saved else None
    else:
        return False
    saver.take_up(state, optimizer if resumed else None, settings=False)
    return True


def _fill_in(
    synchronizer: Synchronizer, own: Checkpoint | None, present: list[int]
) -> Checkpoint | None:
    """A rank whose file is missing takes what ranks have in common from one with its shards."""
    transport, device = synchronizer.meter.transport, synchronizer.context.device
    if not (lost := sorted(set(range(transport.size)) - set(present))):
        return own
    node_size = max(gather_json(transport, "node", own.node_size if own else 1, device))
    donors = {rank % node_size: rank for rank in present}
    if len(donors) < node_size:
        return None
    saver = Saver(synchronizer)
    for rank in lost:
        offer = saver.stand_in(own).to_dict(copy=False) if own else None
        given = objects.move(transport, device, offer, donors[rank % node_size], rank)
        own = own if given is None else saver.stand_in(Checkpoint.from_dict(given))
    complaint = f"the files of ranks {lost} are missing, so what those had not sent is lost"
    synchronizer.meter.log.warning(f"{complaint}. The others keep theirs.")
    return own
