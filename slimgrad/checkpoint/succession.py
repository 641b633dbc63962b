"""Handing each node the files that it wrote, after hosts have come, gone or changed places."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from slimgrad.checkpoint.format import Checkpoint
from slimgrad.checkpoint.saver import Saver
from slimgrad.comm import objects
from slimgrad.comm.agreement import gather_json
from slimgrad.synchronizer import Synchronizer


class Files(NamedTuple):
    """The former ranks whose files one rank finds in an entry, and those that its host wrote."""

    ranks: int = 0  # That there were.
    found: Sequence[int] = ()
    written: Sequence[int] = ()


class Inherited(NamedTuple):
    state: Checkpoint
    optimizer: dict[str, Any] | None
    former: list[int | None]  # For each rank, whose file it has taken.


def successors(by_rank: Sequence[Files], node_size: int) -> list[int | None]:
    """Give each node one former node: its host's, or else one whose files it can read."""

    def claim(node: int, former: int) -> tuple[int, int, bool]:
        pairs = [(by_rank[node * node_size + i], former * node_size + i) for i in range(node_size)]
        written = sum(rank in own.written and rank in own.found for own, rank in pairs)
        return written, sum(rank in own.found for own, rank in pairs), node == former

    claims = {
        (node, former): claim(node, former)
        for node in range(len(by_rank) // node_size)
        for former in {rank // node_size for rank in by_rank[node * node_size].found} | {node}
    }
    taken: dict[int, int] = {}
    for node, former in sorted(sorted(claims), key=claims.__getitem__, reverse=True):
        if claims[node, former][1] and node not in taken and former not in taken.values():
            taken[node] = former
    wanted = (
        taken.get(rank // node_size, -1) * node_size + rank % node_size
        for rank in range(len(by_rank))
    )
    return [rank if rank in own.found else None for rank, own in zip(wanted, by_rank, strict=True)]


def inherit(
    synchronizer: Synchronizer, by_rank: Sequence[Files], read: Callable[[int], dict[str, Any]]
) -> Inherited | None:
    """A rank with no file takes what ranks have in common from one with its shards.

    All ranks call it. They get None if the files are of other shards, or if too few are there.
    """
    saver, transport = Saver(synchronizer), synchronizer.meter.transport
    device, everywhere = synchronizer.context.device, saver.consolidation.everywhere
    first = next((rank for rank, files in enumerate(by_rank) if files.found), None)
    if first is None:
        return None

    def state_of(saved: dict[str, Any]) -> Checkpoint:
        return saver.check_state(saved["state"], any_rank=True)

    def former_node_size() -> int:
        return state_of(read(by_rank[first].found[0])).node_size if transport.rank == first else 0

    former: list[int | None] = [*range(transport.size)]
    is_whole = all(f.ranks == transport.size and r in f.found for r, f in enumerate(by_rank))
    if not is_whole:
        node_size = max(gather_json(transport, "node", everywhere(former_node_size), device))
        if transport.size % node_size:
            return None
        former = successors(by_rank, node_size)
    own_file = former[transport.rank]
    saved = everywhere(lambda: None if own_file is None else read(own_file))
    if is_whole:
        assert saved
        return Inherited(
            everywhere(lambda: saver.check_state(saved["state"])), saved["optimizer"], former
        )

    state = everywhere(lambda: state_of(saved) if saved else None)
    place = state and saver.place_for(state)
    fits = not (state and place) or (place.node_size, place.ranges) == (node_size, state.ranges)
    donors = {rank % node_size: rank for rank, file in enumerate(former) if file is not None}
    if len(donors) < node_size or not all(gather_json(transport, "fits", fits, device)):
        return None
    if state and place:
        state = replace(state, **place._asdict(), summaries={})
    for rank in (rank for rank, file in enumerate(former) if file is None):
        offer = saver.stand_in(state).to_dict(copy=False) if state else None
        given = objects.move(transport, device, offer, donors[rank % node_size], rank)
        state = state if given is None else saver.stand_in(Checkpoint.from_dict(given))
    assert state
    return Inherited(state, saved["optimizer"] if saved else None, former)
