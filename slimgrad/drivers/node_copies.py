"""Keeping a node's ranks alike under local steps, where each holds more than its own shard.

Where each holds the whole model, they pass their messages on, and each lands all. If they cannot,
each lands its own, and they join their shards: of the node's weights, and of the shared ones.
"""

from collections.abc import Collection, Sequence

import torch

from slimgrad.comm.agreement import gather_json
from slimgrad.comm.subset import Subset
from slimgrad.drivers.driver import Context
from slimgrad.layout.buckets import Bucket, parameters_in
from slimgrad.methods.leading import checksum
from slimgrad.methods.local.lanes import Lane, Lanes, WholeLane
from slimgrad.methods.local_steps import LocalSteps
from slimgrad.optimizer.moments import second_moments
from slimgrad.work.mirror import Mirror
from slimgrad.work.relay import Relay
from slimgrad.work.replica import Replica


class NodeCopies:
    """All ranks of the node call `wholes` and the joins together."""

    def __init__(self, method: LocalSteps, context: Context) -> None:
        self._method, self._context = method, context
        self._turns: tuple[Lanes, dict[int, set[str]]] | None = None
        self._mirrored: tuple[object, list[Mirror]] | None = None
        self._joined: set[Lane] = set()  # Since `keep`, so that the ranks' mirrors are alike.

    @property
    def mirrors(self) -> list[Mirror]:
        """The replica's is the last."""
        context = self._context
        if not (self._mirrored and self._mirrored[0] is context.trained):
            trained = {p.name: p for p in context.trained}
            mirrors = [context.engine.mirror] if context.engine.mirror else []
            if replica := context.replica:
                names = trained if isinstance(replica, Replica) else context.engine.overlaps.own
                held = [trained[name] for name in trained if name in names]

                def weights() -> dict[str, torch.Tensor]:
                    return {parameter.name: parameter.weights.data for parameter in held}

                mirrors.append(Mirror(weights(), weights, replica))
            self._mirrored = context.trained, mirrors
        return self._mirrored[1]

    def keep(self) -> None:
        """The parameters hold the shared weights, and are about to leave them."""
        self._joined.clear()
        for mirror in self.mirrors:
            mirror.keep()

    def wholes(self, landing: Sequence[Lane], frozen: Collection[str]) -> dict[Lane, WholeLane]:
        """Return the lanes that every rank can land whole, since all have the same weights."""
        context, inside = self._context, self._context.inside
        lanes = [lane for lane in landing if self._method.sends_picks(lane.bucket)]
        if not (lanes and inside and isinstance(context.replica, Replica)):
            return {}
        found = {lane: whole for lane in lanes if (whole := self._whole(lane, frozen))}
        own = torch.full([2], len(found) == len(lanes), dtype=torch.int32, device=context.device)
        for whole in found.values():
            own[1] += checksum(whole.own).to(context.device)
        # Without groups of their own, all nodes must make the same calls.
        voters = context.everyone if isinstance(inside.transport, Subset) else inside
        with context.health.timing("wait"):
            told = voters.all_gather("alike", own.view(torch.uint8), [own.nbytes] * voters.size)()
            nodes = told.view(torch.int32).view(-1, inside.size, 2).tolist()
        return found if all(rank[0] and rank == node[0] for node in nodes for rank in node) else {}

    def join_landed(
        self, lanes: Lanes, sent_at: int, landed: Sequence[Lane], wholes: Collection[Lane]
    ) -> None:
        """Give all ranks what has landed on each."""
        timetable, turns = self._method.timetable, self._turns_in_node(lanes).items()
        names = {name for turn, own in turns if timetable.leaves(turn, sent_at) for name in own}
        rest = [lane for lane in landed if lane not in wholes]
        self.join(names, _names(wholes) - _names(rest))
        self._joined.update(rest)
        if isinstance(replica := self._context.replica, Replica) and timetable.shares_rows(sent_at):
            self._join_second_moments(names, replica)

    def join(self, names: Collection[str], relayed: Collection[str] = ()) -> None:
        context, store = self._context, self._context.store
        left = {name for name in names if name not in relayed}
        with context.health.timing("wait"):
            if context.replica and left:
                context.replica.join(
                    {p.name: p.weights.data for p in context.trained if p.name in left}
                )
            for mirror in self.mirrors:
                stale = names if mirror is context.engine.mirror else left
                shards = (shard for shard in context.shards if shard.name in stale)
                mirror.refresh({shard.name: store.tensor("residual", shard) for shard in shards})
        if left:
            context.history.note()

    def _join_second_moments(self, names: Collection[str], replica: Replica) -> None:
        context = self._context
        if held := [p for p in context.trained if p.name in names and self._method.has_rows(p)]:
            pairs = zip(held, second_moments(context.optimizers, held), strict=True)
            with context.health.timing("wait"):
                replica.join(
                    {p.name: torch.zeros_like(p.weights) if v is None else v for p, v in pairs}
                )

    def _whole(self, lane: Lane, frozen: Collection[str]) -> WholeLane | None:
        """Weights that kernels cannot work on in place would take a whole lane of scratch."""
        moves = lane.flight and len(lane.flight.own) and _names([lane]).isdisjoint(frozen)
        if not (moves and lane in self._joined):
            return None
        relay = lane.relay = lane.relay or self._relay(lane.bucket)
        own, shared = map(relay.whole.view, (relay.whole.weights(), self.mirrors[-1].kept))
        return WholeLane(relay, own, shared) if own and shared else None

    def _relay(self, bucket: Bucket) -> Relay:
        context, replica = self._context, self._context.replica
        assert context.inside
        assert isinstance(replica, Replica)
        by_rank = [Bucket(bucket.dense, rooms=bucket.rooms).fill(own) for own in replica.shards]
        slots = [{p.name: i for i, p in enumerate(parameters_in([each]))} for each in by_rank]
        return Relay(context.inside, by_rank, slots, {p.name: p for p in context.trained})

    def _turns_in_node(self, lanes: Lanes) -> dict[int, set[str]]:
        """Name the parameters that any rank sends in each turn, since their buckets may differ."""
        context = self._context
        if not (self._turns and self._turns[0] is lanes):
            assert context.inside
            own = [(lane.turn, sorted(_names([lane]))) for lane in lanes.all]
            self._turns = lanes, {}
            for told in gather_json(context.inside.transport, "turns", own, context.device):
                for turn, names in told:
                    self._turns[1].setdefault(turn, set()).update(names)
        return self._turns[1]


def _names(lanes: Collection[Lane]) -> set[str]:
    return {room.parameter.name for lane in lanes for room in lane.bucket.rooms}
