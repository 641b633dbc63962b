"""Finding the state that belongs to the weights with which a run starts."""

import hashlib
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from slimgrad.checkpoint.format import Checkpoint
from slimgrad.checkpoint.saver import Saver
from slimgrad.checkpoint.state_folder import StateFolder, order_of, read
from slimgrad.checkpoint.succession import Files, inherit
from slimgrad.comm.agreement import gather_json
from slimgrad.layout.checksums import checksums
from slimgrad.optimizer.state import has_history
from slimgrad.synchronizer import Synchronizer


class _Seen(NamedTuple):
    """What one rank finds in an entry."""

    marked: bool
    matches: bool
    files: Files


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
            files = [seen[name].files if name in seen else Files() for seen in by_rank]
            if _load(synchronizer, folder, entries.get(name), files):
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
        marks = folder.marks(entry)
        own[name] = [bool(marks), weights in marks, folder.files(entry)]
    transport, device = synchronizer.meter.transport, synchronizer.context.device
    told = gather_json(transport, "entries", own, device)
    return [{n: _Seen(a, b, Files(*c)) for n, (a, b, c) in each.items()} for each in told]


def _load(
    synchronizer: Synchronizer, folder: StateFolder, entry: Path | None, by_rank: list[Files]
) -> bool:
    saver, ranks, before = Saver(synchronizer), len(by_rank), max(f.ranks for f in by_rank)

    def read_one(rank: int) -> dict[str, Any]:
        assert entry
        return read(folder.file(entry, rank, before))

    # The script's rates are those of this step by now. If it loaded no optimizer, it wants none.
    resumed = any(member.state for member in synchronizer.optimizers.members)
    is_complete = 0 < before == len(by_rank[0].found)  # On rank 0's disk.
    hands_out = (
        is_complete and before == ranks and any(r not in f.found for r, f in enumerate(by_rank))
    )
    own = None if hands_out else inherit(synchronizer, by_rank, read_one)
    if is_complete and (before != ranks or not own):
        state, optimizer = saver.consolidation.load(lambda: map(read_one, range(before)))
        if own and synchronizer.method.traits.local:  # They go with the rank's own optimizer.
            state, optimizer = replace(state, scalars=own.state.scalars), own.optimizer
    elif own:
        state, optimizer = own.state, own.optimizer
        _tell_of_changes(synchronizer, own.former, before)
    else:
        return False
    saver.take_up(_alike(synchronizer, state), optimizer if resumed else None, settings=False)
    return True


def _alike(synchronizer: Synchronizer, state: Checkpoint) -> Checkpoint:
    """Messages that were under way must land on all nodes, or on none."""
    transport, size = synchronizer.meter.transport, state.node_size
    kept = gather_json(transport, "summaries", bool(state.summaries), synchronizer.context.device)
    if any(len(set(kept[place::size])) > 1 for place in range(size)):
        synchronizer.meter.log.info("messages that the end of the last run cut off are sent again")
    return state if all(kept[transport.rank % size :: size]) else replace(state, summaries={})


def _tell_of_changes(synchronizer: Synchronizer, former: list[int | None], before: int) -> None:
    log = synchronizer.meter.log
    if lost := sorted(set(range(before)).difference(former)):
        complaint = f"the files of ranks {lost} are missing, so what those had not sent is lost"
        log.warning(f"{complaint}. The others keep theirs.")
    if before < len(former):
        new = [rank for rank, file in enumerate(former) if file is None]
        log.info(f"ranks {new} are new, and start from the script's checkpoint")
