"""Local steps: nodes train on their own, while the largest entries of their movement travel."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.optim import Optimizer

from slimgrad import kernels
from slimgrad.codecs.sparse import TopKCodec
from slimgrad.config.settings import (
    NODE_SIZE,
    VALUES,
    Between,
    Cap,
    OrMeasured,
    Share,
    Spec,
    Whole,
    setting,
)
from slimgrad.errors import ConfigError
from slimgrad.kernels.operands import Exchange, Vector
from slimgrad.layout.buckets import Bucket, Parameter
from slimgrad.layout.state import OneWay, TwoWay
from slimgrad.methods.blockwise import DENSITY, LEAST_DENSITY, RAMP, group_size
from slimgrad.methods.decaying import Decaying, DecayingScalars
from slimgrad.methods.leading import Leading, LeadingScalars, checksum, round_like_the_parameters
from slimgrad.methods.local.coders import ByBlock, ByCodec, Coder
from slimgrad.methods.local.lanes import Flight, Lane, Lanes, Summaries, WholeLane
from slimgrad.methods.local.notes import Notes, read_notes, write_note
from slimgrad.methods.local.timetable import Timetable
from slimgrad.methods.method import Traits
from slimgrad.methods.scalars import stored_as
from slimgrad.optimizer.ensemble import Optimizers, held_by
from slimgrad.optimizer.families import Family, families_of, family_of
from slimgrad.optimizer.moments import second_moments
from slimgrad.optimizer.stepper import Group, Stepper
from slimgrad.optimizer.weight_decay import decay_key, decays_by_rate
from slimgrad.work.picking import caught
from slimgrad.work.update import UpdateWork

PACE = 0.5  # The share of the script's rate at which a node's own weights move.
FEEDBACK = 0.5  # The server's. With all of its error, replies come so late that the weights swing.
MEMORY = 0.95  # Of the nodes' agreement, for each step.
_MEASURED, _FIXED = {"ramp": RAMP, "momentum": 0.0}, {"ramp": 0, "momentum": 0.5}


@dataclass(frozen=True, kw_only=True)
class LocalStepsSpec(Spec):
    method, finds_nodes = "local_steps", True
    period: int = setting(4, Whole(1))
    delay: int = setting(None, Whole(0))
    density: float = setting(DENSITY, Share())
    decay: float = setting(0.95, Between(0, 1))
    outer_rate: float | str = setting("measured", OrMeasured(Between(1, 20)))
    ramp: int | None = setting(None, Whole(0))
    values: str = setting("sign", VALUES)
    momentum: float | str = setting(None, Cap())
    node_size: int = setting(None, NODE_SIZE)

    def __post_init__(self) -> None:
        for key, value in (_MEASURED if self.outer_rate == "measured" else _FIXED).items():
            self._default(key, value)
        self._default("delay", int(self.period > 2))
        if 2 * self.delay >= self.period:
            raise ConfigError(
                f"local_steps: a message and its reply take twice delay={self.delay} steps, and "
                f"must be back before the next leaves. Raise period to {2 * self.delay + 1}, or "
                "lower delay."
            )


@dataclass
class LocalStepsScalars(DecayingScalars, LeadingScalars):
    agreement: float | None = stored_as("outer.agreement", None)  # Of the nodes' steps.


class LocalSteps(Decaying[LocalStepsSpec, OneWay], Leading[LocalStepsSpec, OneWay]):
    """A node's optimizer trains ``x = w - lead*e``, at `pace` times its rate. In each period::

    send:   p_i = C(e)
    reply:  p = C(feedback*s + mean(p_i)), on the server of each shard.  On 2 nodes, p = mean(p_i)
    land:   e = keep*decay*(e - p_i);   w = keep*w - p;   s = s + mean(p_i) - p

    The lead is ``pace/outer_rate``, and `keep` is what the weight decay of a period leaves.
    """

    spec_type = LocalStepsSpec
    scalars_type = LocalStepsScalars
    scalars: LocalStepsScalars
    state_type = TwoWay
    traits = Traits(over_nodes=True, local=True, own_weights=True)

    def __init__(self, spec: LocalStepsSpec, optimizers: Optimizers) -> None:
        super().__init__(spec, optimizers)
        self._by_block = spec.values == "sign" and spec.density >= LEAST_DENSITY
        self._drain = caught(round(1 / spec.density))
        self.timetable = Timetable(spec.period, spec.delay, spec.ramp or 0)
        self._is_measured = spec.outer_rate == "measured"
        self.lead = 0.0  # No number of its own, but not 1, so that edited parameters are noted.
        self._lanes: Lanes | None = None
        self._saved: Summaries = {}  # Until there are lanes to take them up.
        self._decays: dict[str, float] = {}  # Of the step under way, by name.
        self._see_optimizers()

    @classmethod
    def why_not_sharded(cls, spec: LocalStepsSpec) -> str:
        return "local_steps needs a whole optimizer in each node, and so a node_size of 2 or more"

    @property
    def amplification(self) -> float:
        """One node's gradients are noisier than the mean, so adaptive steps by them are shorter."""
        if not self._is_measured:
            return float(self.spec.outer_rate)
        return 1.0 if self._is_linear else (self.scalars.agreement or 1) ** -0.5

    @property
    def pace(self) -> float:
        """A node's own steps carry its noise, and the shared weights only a share of that."""
        return PACE if self._is_paced and not self.scalars.leads else 1.0

    @property
    def sections(self) -> dict[int | None, int]:
        """Each block sends its share, so groups with different rates can have one bucket."""
        return {} if self._by_block else super().sections

    def update_sections(self) -> bool:
        return not self._by_block and super().update_sections()

    def state_for(self, nodes: int) -> type:
        """Between two nodes a server would save no byte."""
        return TwoWay if nodes > 2 else OneWay

    def has_rows(self, parameter: Parameter) -> bool:
        """Say whether its optimizer divides each entry by a second moment."""
        return self._divides[parameter.group or 0]

    def sends_picks(self, bucket: Bucket) -> bool:
        return self._by_block and not bucket.dense

    def lanes(self, buckets: Sequence[Bucket], nodes: int) -> Lanes:
        if not (self._lanes and self._lanes.buckets is buckets):
            saved, self._saved = self.summaries(), {}
            self._see_optimizers()
            self._lanes = Lanes(buckets, self.spec, self.spec.period, nodes, self.has_rows)
            self._lanes.take_up(saved)
        return self._lanes

    def under_way(self) -> list[tuple[Lane, Flight]]:
        return (
            [(lane, lane.flight) for lane in self._lanes.all if lane.flight] if self._lanes else []
        )

    def wait(self) -> None:
        if self._lanes:
            self._lanes.wait()

    def summaries(self) -> Summaries:
        return self._lanes.summaries() if self._lanes else self._saved

    def load_summaries(self, saved: Summaries) -> None:
        self.wait()
        self._lanes, self._saved = None, saved

    def roll_back(self, flag: torch.Tensor) -> None:
        """Flights go on, since the other ranks wait for their collectives."""
        for lane in self._lanes.all if self._lanes else ():
            lane.decays.zero_()
            if lane.flight:
                lane.flight.own = lane.flight.own[:0]

    # The optimizer's step.

    def see_optimizer(self, stepper: Stepper) -> None:
        """A weight decay would be too small beside the steps to be sent, so it lands by itself."""
        decays = {
            id(group): float(group["lr"]) * group[decay_key(group)]
            for group in stepper.distinct_groups
            if decays_by_rate(stepper.optimizer, group)
        }
        stepped = stepper.groups.keys() - stepper.idle
        self._decays = {name: decays.get(id(stepper.groups[name]), 0.0) for name in stepped}

    def overrides(self, optimizer: Optimizer, group: Group) -> dict[str, Any]:
        changes = {decay_key(group): 0.0} if decays_by_rate(optimizer, group) else {}
        return changes | ({} if self.pace == 1 else {"lr": group["lr"] * self.pace})

    def end_update(self, kept: bool) -> None:
        decays, self._decays = self._decays, {}
        for lane in self._lanes.all if self._lanes and kept and any(decays.values()) else ():
            own = [decays.get(piece.parameter.name, 0.0) for piece in lane.bucket.pieces]
            lane.decays += lane.decays.new_tensor(own)

    # Between the shared weights and a node's own.

    def prepare(self, work: UpdateWork, state: OneWay) -> None:
        """It is called only while the parameters hold the shared weights."""
        e, leads = state.residual, self.leads(work)
        work.write(lambda x: kernels.assign(x, Exchange(e, x, 1.0, weight=-leads)))

    def revert(self, work: UpdateWork, state: OneWay) -> None:
        w, rates = state.residual, 1 / self.leads(work)
        work.write(lambda x: kernels.assign(w, Exchange(x, w, rates, weight=-rates)))
        for part in w.parts:
            part.nan_to_num_(0, 0, 0)

    def lead_of(self, parameter: Parameter) -> float:
        """A measured outer rate also makes up for what decays before it is sent."""
        if parameter.name in self.scalars.leads:
            return 1.0
        left = self.spec.decay * (1 - self._drain)
        boost = (1 - left) / self._drain if self._is_measured and self._by_block else 1.0
        return self.pace / (self.amplification * boost)

    # A flight. The parameters hold the node's own weights, and the residual's memory holds w.

    def send(  # type: ignore[override]
        self,
        work: UpdateWork,
        state: OneWay,
        lane: Lane,
        age: int,
        frozen: Collection[str],
        damaged: torch.Tensor,
    ) -> None:
        transport, name, bucket, w = work.transport, work.name, work.bucket, state.residual
        leads, coder = self.leads(work), self._coder(work, age)
        flat = work.scratch.take(bucket.size, bucket.device, "swap")
        moving = _moving(bucket, frozen)
        share = moving * (1 - lane.behind.numpy()) * (self._drain if bucket.dense else 1) / leads
        kernels.assign(e := bucket.cut(flat), (w - work.read()) * share)
        flat.nan_to_num_(0, 0, 0)  # What has gone wrong here must not reach the other nodes.
        with work.watching(e):
            message, work.sent = coder.extract(e), coder.entries

        decays = lane.decays.copysign(torch.from_numpy(moving).float() - 0.5)
        note = write_note(checksum(w), damaged, decays, self._step(lane), self._rows(lane, age))
        lane.decays = torch.zeros_like(lane.decays)
        flight = lane.flight = Flight(age, message, torch.from_numpy(leads).float())
        nodes = transport.size
        flight.expect("notes", transport.all_gather(f"{name}.notes", note, [len(note)] * nodes))
        if isinstance(state, TwoWay):
            served = [coder.sizes[transport.rank]] * nodes
            arrival = transport.all_to_all(f"{name}.up", message, coder.sizes, served)
            flight.expect("received", arrival)
        else:
            arrival = transport.all_gather(f"{name}.share", message, coder.sizes * nodes)
            flight.expect("common", arrival)

    def reply(self, work: UpdateWork, state: TwoWay, flight: Flight) -> None:
        sent_at = flight.sent_at
        shape = work.served(work.shape) if work.bucket.dense else state.server_residual
        flat = work.scratch.take(shape.size, shape.device, "swap").zero_()
        x, coder = Vector(flat.split(shape.sizes)), self._coder(work, sent_at, shape)
        if not work.bucket.dense:
            kernels.assign(x, state.server_residual)
        feedback = FEEDBACK if self._by_block else 1.0
        share = bool(len(flight.own)) / work.transport.size
        coder.add(x, flight.arrivals["received"](), feedback, share)
        sizes = self._coder(work, sent_at).sizes
        flight.expect(
            "common", work.transport.all_gather(f"{work.name}.down", coder.extract(x), sizes)
        )

    def check(self, work: UpdateWork, flight: Flight) -> None:
        """Look for damage in what has arrived, so that it is not saved."""
        served = work.served(work.shape)
        if arrival := flight.arrivals.get("received"):
            self._coder(work, flight.sent_at, served).check(served, arrival())
        if arrival := flight.arrivals.get("common"):
            self._coder(work, flight.sent_at).check(work.shape, arrival())

    def land(
        self,
        work: UpdateWork,
        state: OneWay,
        lane: Lane,
        frozen: Collection[str],
        whole: WholeLane | None,
    ) -> Notes:
        flight, lane.flight = lane.flight, None
        assert flight
        assert self._lanes
        nodes, bucket, w, sent_at = work.transport.size, work.bucket, state.residual, flight.sent_at
        arrived = {name: arrival() for name, arrival in flight.arrivals.items()}
        common = arrived["common"]
        sampled = len(self._lanes.sample.owners) * (lane is self._lanes.all[0])
        rows = lane.rows.count * self.timetable.shares_rows(sent_at)
        notes = read_notes(arrived["notes"], nodes, len(bucket.pieces), sampled, rows)
        if not len(flight.own):
            return notes
        coder, moving = self._coder(work, sent_at), _moving(bucket, frozen)
        decay, decays = 1.0 if bucket.dense else self.spec.decay, notes.decays * notes.trained
        weight = -notes.trained / (1 if isinstance(state, TwoWay) else nodes)
        lane.behind = lane.behind.maximum(torch.from_numpy(notes.trained * (1 - moving)).float())

        sent = flight.own, 1.0, moving * decay * flight.leads.numpy()
        update = common, np.exp(-decays * moving), weight * moving

        def fade(own: Vector, shared: Vector) -> None:
            if decay != 1:
                kernels.assign(own, (own - shared) * decay + shared)

        def move(x: Vector) -> None:
            if places := np.flatnonzero(moving).tolist():
                fade(x.pick(places), w.pick(places))
            coder.add(x, *sent)
            coder.add(x, *update)

        if whole and isinstance(coder, ByBlock):
            fade(whole.own, whole.shared)
            coder.add_relayed(whole.relay, [whole.own], *sent)
            coder.add_relayed(whole.relay, [whole.own, whole.shared], *update)
        else:
            work.write(move)
        coder.add(w, common, np.exp(-decays), weight)  # It must not depend on this node.
        round_like_the_parameters(work, w)
        if isinstance(state, TwoWay) and not bucket.dense:
            s = state.server_residual
            served = self._coder(work, sent_at, s)
            served.add(s, arrived["received"], 1.0, 1 / nodes)
            served.add(s, common.split(coder.sizes)[work.transport.rank], 1.0, -1.0)
        if rows:
            self._take_rows(lane, notes.rows, work.transport.rank)
        if notes.agreement is not None and self._is_measured:
            self._take_agreement(notes.agreement, nodes, self.timetable.period_at(sent_at))
        return notes

    def catch_up(
        self, work: UpdateWork, state: OneWay, lane: Lane, frozen: Collection[str]
    ) -> None:
        """What thaws starts from the shared weights. Or it would send back what it has missed."""
        thawed = lane.behind.numpy() * _moving(work.bucket, frozen)
        if places := np.flatnonzero(thawed).tolist():
            work.write(lambda x: kernels.assign(x.pick(places), state.residual.pick(places)))
            lane.behind = lane.behind - torch.from_numpy(thawed).float()

    def _coder(self, work: UpdateWork, sent_at: int, served: Vector | None = None) -> Coder:
        """Return that of the bucket, or of the shard that this rank serves."""
        spec, nodes = self.spec, work.transport.size
        shape, report = (served, work.server_report) if served else (work.shape, work.report)
        cuts = work.cuts if nodes > 2 and not served else (0, shape.size)
        if self.sends_picks(work.bucket):
            return ByBlock(shape, cuts, report, group_size(spec.density, spec.ramp or 0, sent_at))
        codec = (
            TopKCodec(1.0, "fp32") if work.bucket.dense else TopKCodec(spec.density, spec.values)
        )
        return ByCodec(shape, cuts, report, codec, work.scratch)

    def _step(self, lane: Lane) -> torch.Tensor:
        """Return the sample of the last step, which goes with the first lane."""
        assert self._lanes
        if lane is not self._lanes.all[0]:
            return torch.zeros(0, device=lane.bucket.device)
        before, now, self._lanes.before = self._lanes.before, self._lanes.read_sample(), None
        return now - (now if before is None else before)

    def _take_agreement(self, new: float, nodes: int, steps: int) -> None:
        """Nodes that pull apart get no more than nodes that are merely independent."""
        old = self.scalars.agreement or new
        self.scalars.agreement = min(max(new + MEMORY**steps * (old - new), 1 / nodes), 1)

    def _rows(self, lane: Lane, age: int) -> torch.Tensor:
        if not self.timetable.shares_rows(age):
            return torch.zeros(0, device=lane.bucket.device)
        return lane.rows.means(self._second_moments(lane), lane.bucket.device)

    def _take_rows(self, lane: Lane, by_node: torch.Tensor, node: int) -> None:
        """Give each row of the optimizer's second moment the nodes' mean.

        A row below it gets a term and no factor, which would inflate a gradient that came since.
        """
        own, common = by_node[node], by_node.mean(0)
        table = (common / own).where(own > common, 1), (common - own).clamp(min=0)
        lane.rows.adjust(self._second_moments(lane), torch.stack(table, 1))

    def _second_moments(self, lane: Lane) -> list[torch.Tensor | None]:
        found = second_moments(self.optimizers, [piece.parameter for piece in lane.with_rows])
        return [v if v is None else p.of(v) for p, v in zip(lane.with_rows, found, strict=True)]

    def _see_optimizers(self) -> None:
        members = self.optimizers.members
        groups = [(family_of(member), g) for member in members for g in member.param_groups]
        self._divides = [
            family in (Family.ADAPTIVE, Family.SCALING) or group.get("use_muon") is False
            for family, group in groups
        ]
        self._is_linear = families_of(self.optimizers) == {Family.SGD}
        # Weights in 16 bits would round the shorter steps away.
        wide = all(p.element_size() >= 4 for member in members for p in held_by(member))
        rated = all(group.get("lr") is not None for _, group in groups)
        self._is_paced = self._is_measured and wide and rated and not self._is_linear


def _moving(bucket: Bucket, frozen: Collection[str]) -> np.ndarray:
    return np.array([float(piece.parameter.name not in frozen) for piece in bucket.pieces])
