"""Each bucket's turn, what it has under way, and the saved form of that.

No state changes before a flight lands, and a rank's residual holds its message until then. So a
flight can be dropped on all ranks, as when they are not the same any more, and nothing is lost.
"""

import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import NamedTuple

import torch

from slimgrad.comm.transport import Pending
from slimgrad.config.settings import Spec
from slimgrad.kernels.operands import Vector
from slimgrad.layout.buckets import Bucket, Parameter, parameters_in
from slimgrad.layout.sample import Sample
from slimgrad.optimizer.rows import Rows
from slimgrad.work.relay import Relay

_SAMPLED = 64, 1024, 2048  # Entries: at least, at most, and otherwise one in so many.

Summaries = dict[str, torch.Tensor]


@dataclass
class Flight:
    """Its arrivals can be asked for again, and no other rank has to do anything for them."""

    sent_at: int  # The step.
    own: torch.Tensor  # This rank's message. It is empty once the script has gone back behind it.
    leads: torch.Tensor  # At which its weights hold that, by piece.
    # The nodes' "notes", what it has "received" as a server, and the "common" update.
    arrivals: dict[str, Pending[torch.Tensor]] = field(default_factory=dict)

    def expect(self, name: str, arrival: Pending[torch.Tensor]) -> None:
        self.arrivals[name] = cache(arrival)


class Lane:
    def __init__(self, bucket: Bucket, turn: int, has_rows: Callable[[Parameter], bool]) -> None:
        self.bucket, self.turn = bucket, turn
        self.with_rows = [piece for piece in bucket.pieces if has_rows(piece.parameter)]
        self.rows = Rows(self.with_rows)
        self.decays = torch.zeros(len(bucket.pieces), device="cpu")  # Since it last left.
        # 1 for a piece that stayed frozen here while the shared weights moved on.
        self.behind = torch.zeros(len(bucket.pieces), device="cpu")
        self.flight: Flight | None = None
        self.relay: Relay | None = None


class WholeLane(NamedTuple):
    """A lane's range in all shards of the node, on a rank that holds the whole model."""

    relay: Relay
    own: Vector  # The node's weights.
    shared: Vector


class Lanes:
    """They serve one set of buckets, which take turns so that the link is used evenly."""

    def __init__(
        self,
        buckets: Sequence[Bucket],
        spec: Spec,
        period: int,
        nodes: int,
        has_rows: Callable[[Parameter], bool],
    ) -> None:
        self.buckets, self.parameters = buckets, parameters_in(buckets)
        turns = (index * period // len(buckets) for index in range(len(buckets)))
        self.all = [Lane(*each, has_rows) for each in zip(buckets, turns, strict=True)]
        least, most, share = _SAMPLED
        entries = min(max(sum(bucket.size for bucket in buckets) // share, least), most)
        self.sample = Sample(self.parameters, entries)
        self.before: torch.Tensor | None = None  # The sample, a step before the first lane leaves.
        pieces = [[(p.parameter.name, p.start, p.stop) for p in b.pieces] for b in buckets]
        facts = str(spec), nodes, pieces, [lane.rows.count for lane in self.all]
        self._signature = _as_floats(zlib.crc32(repr(facts).encode()))

    def read_sample(self) -> torch.Tensor:
        return self.sample.read(lambda i: self.parameters[i].weights.data, self.buckets[0].device)

    def wait(self) -> bool:
        """Say whether all that is under way has arrived. After a failure it may never."""
        has_arrived = True
        for lane in self.all:
            for arrival in lane.flight.arrivals.values() if lane.flight else ():
                try:
                    arrival()
                except (RuntimeError, ValueError):
                    has_arrived = False
        return has_arrived

    def summaries(self) -> Summaries:
        """Saved state is in fp32, so messages take a number for each two bytes.

        There are none if a host that has died has cut a message off. A restart then drops all.
        """
        if not self.wait():
            return {}
        saved = {"lanes": self._signature}
        if self.before is not None:
            saved["sample"] = self.before.nan_to_num()
        for index, lane in enumerate(self.all):
            saved[f"{index}.decays"], saved[f"{index}.behind"] = lane.decays, lane.behind
            if flight := lane.flight:
                saved[f"{index}.step"] = _as_floats(flight.sent_at)
                saved[f"{index}.leads"] = flight.leads
                messages = {name: arrival() for name, arrival in flight.arrivals.items()}
                for name, message in (messages | {"own": flight.own}).items():
                    saved[f"{index}.{name}"] = message.view(torch.int16).float()
        return saved

    def take_up(self, saved: Summaries) -> None:
        """It takes nothing that is of other buckets, other nodes or another spec."""
        if not ("lanes" in saved and saved["lanes"].cpu().equal(self._signature.cpu())):
            return
        if "sample" in saved:
            self.before = saved["sample"].to(self.buckets[0].device)
        for index, lane in enumerate(self.all):
            lane.decays.copy_(saved[f"{index}.decays"])
            lane.behind.copy_(saved[f"{index}.behind"])
            messages = {
                name: found.to(lane.bucket.device, torch.int16).view(torch.uint8)
                for name in ("own", "notes", "received", "common")
                if (found := saved.get(f"{index}.{name}")) is not None
            }
            if messages:
                high, low = map(int, saved[f"{index}.step"].tolist())
                lane.flight = Flight(high << 16 | low, messages.pop("own"), saved[f"{index}.leads"])
                for name, message in messages.items():
                    lane.flight.expect(name, message.detach)


def _as_floats(number: int) -> torch.Tensor:
    return torch.tensor(divmod(number, 1 << 16), dtype=torch.float32, device="cpu")
