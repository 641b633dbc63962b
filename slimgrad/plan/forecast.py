"""The step times of stock and of each fitting spec, for a job that is running."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from slimgrad.methods import auto
from slimgrad.methods.adam_residual import AdamResidual
from slimgrad.methods.registry import parse_spec
from slimgrad.optimizer.ensemble import Optimizers, held_by
from slimgrad.optimizer.families import Family, families_of, why_not_plain_adam
from slimgrad.plan import stock
from slimgrad.plan.comparison import Comparison, Row
from slimgrad.plan.job import Job
from slimgrad.plan.link import Link
from slimgrad.plan.prediction import Cost, Setting, step_time
from slimgrad.plan.printing import shortest
from slimgrad.plan.recommendation import candidates, recommend
from slimgrad.synchronizer import Synchronizer

_OTHERS = "fp16", "topk", "liec", "momentum_delta"  # They are shown where they fit.
_PRECISIONS = {torch.bfloat16: "bf16", torch.half: "fp16"}
_STAND_INS = {
    Family.SGD: "sgd",
    Family.SIGN: "lion",
    Family.MUON: "muon",
    Family.ANCHORED: "schedule_free",
}


class Pace(NamedTuple):
    """One rank's usual step, under the spec that ran."""

    seconds: float
    computing: float  # Without slimgrad's encoding, waiting and decoding.
    inside: float  # Waiting for the node's mean gradient. In stock, that is part of the ring.
    passes: float  # Backward ones.
    sent: float  # Bytes.
    stock_sent: float
    stock_passes: float  # Of a ring.


class Line(NamedTuple):
    name: str
    sent: float  # Bytes over one link.
    seconds: float
    is_stock: bool = False
    is_measured: bool = False


def job_of(synchronizers: Sequence[Synchronizer]) -> Job:
    first, context = synchronizers[0], synchronizers[0].context
    entries = sum(b.size for s in synchronizers for b in s.context.buckets + s.context.unoptimized)
    size, (parameter, *_) = context.everyone.size // context.meter.size, context.trained
    dtype = (parameter.weights if parameter.model is None else parameter.model).dtype
    rest = context.engine.stage, _PRECISIONS.get(dtype, "fp32"), _stand_in(first.optimizers)
    return Job(entries * size, context.meter.size, size, *rest, context.engine.sharded, crossings=1)


def job_alone(optimizer: Optimizer) -> Job:
    held = list(held_by(optimizer))
    trained = [p for p in held if p.requires_grad] or held  # DeepSpeed's master copies need none.
    stage, precision = (
        3 * isinstance(trained[0], DTensor),
        _PRECISIONS.get(trained[0].dtype, "fp32"),
    )
    name = _stand_in(Optimizers(optimizer))
    return Job(sum(p.numel() for p in trained), 1, 1, stage, precision, name)


def _stand_in(optimizers: Optimizers) -> str:
    if not why_not_plain_adam(optimizers):
        return "adamw"
    families = families_of(optimizers)
    return next((name for kind, name in _STAND_INS.items() if kind in families), "adafactor")


class Forecast:
    """It times each spec's kernels when it is made. Later it needs no device."""

    def __init__(self, synchronizers: Sequence[Synchronizer], link: Link) -> None:
        first, self.link, self.job = synchronizers[0], link, job_of(synchronizers)
        job, engine, self._given = self.job, first.context.engine, first.selection.given
        if self._given.finds_nodes:
            self._are_nodes_found = self._given.node_size is None
        else:  # Its default of 1 is what `auto` finds where there is one rank on each host.
            usual = self._given.node_size == 1
            self._are_nodes_found = usual and bool(engine.nodes or engine.hosts.node_size == 1)
        self._overlap, self._unsplit = engine.overlaps_backward, engine.unsplit
        self._buckets = engine.stock_buckets or len(first.context.trained)
        self.runs_adam = isinstance(first.method, AdamResidual)  # Then the gauge does too.
        self._comparison = Comparison(job, first.context.device.type)
        self.tried, self._trusted = shortest(self._given), [*map(self._name, candidates(job))]
        specs = {name: parse_spec(name) for name in self._trusted}
        # The plan's stand-in for the optimizers might get another choice.
        specs[self._name("auto")] = auto.choose(auto.AutoSpec(), first.optimizers, engine.sharded)
        for name in map(self._name, _OTHERS):
            if not auto.advice(spec := parse_spec(name), first.optimizers, engine.sharded):
                specs[name] = spec
        self._rows = self._comparison.price(specs)[0]

    def lines(self, pace: Pace) -> tuple[float, list[Line], Line]:
        """Return the seconds of computing, a line for each row, and the one that is recommended."""
        job, link = self.job, self.link
        ours = Setting(pace.computing, link.bandwidth, link.latency, self._overlap)
        more = 0.0  # Bytes of weights beyond the plan's, as when each pass gathers them.
        if job.sharded:  # The engine gathers the weights outside of slimgrad's timers.
            weights = stock.with_weights(Cost(0.0, 0.0, 0.0, 1, 0), job)
            if job.stage == 3:
                reduced = self._comparison.stock[0].cost.sent - weights.sent
                reduced *= 1 + (self._comparison.device == "cpu")  # Gloo all-reduces.
                more = max(pace.stock_sent - reduced * pace.passes, 0.0) - weights.sent
            weights = weights._replace(sent=weights.sent + more)
            gathering = step_time(weights, ours._replace(compute=0.0))
            ours = ours._replace(compute=max(pace.computing - gathering, 0.0))
        rings = ours._replace(bandwidth=link.ring_bandwidth, latency=link.ring_latency)

        def line(row: Row) -> Line:
            cost = row.cost
            if row.spec:
                cost = cost._replace(work=cost.work + pace.inside, sent=cost.sent + more)
            if not cost.streams:  # Only the last pass hides any bytes.
                cost = cost._replace(cover=cost.cover / (pace.passes if job.stage < 2 else 1))
            return Line(row.name, cost.sent, step_time(cost, ours if row.spec else rings))

        theirs = self._stock(pace)
        lines = {row.name: line(row)._replace(is_stock=True) for row in theirs}
        lines |= {row.name: line(row) for row in self._rows}
        sent = pace.sent * job.node_size
        lines[self.tried] = Line(self.tried, sent, pace.seconds, is_measured=True)
        trusted = [row for row in self._rows if row.name in self._trusted]
        best = recommend(theirs, trusted, lambda row: lines[row.name].seconds)
        return ours.compute, list(lines.values()), lines[best.name]

    def _stock(self, pace: Pace) -> list[Row]:
        """The plan's rows, with the bytes that were counted for them."""
        job, dense = self.job, self._comparison.stock[0]

        def row(name: str, cost: Cost, sent: float, passes: float) -> Row:
            hops = max(cost.hops, passes * (job.nodes - 1))
            return dense._replace(
                name=name, cost=cost._replace(sent=sent, buckets=self._buckets, hops=hops)
            )

        counted = pace.stock_sent * job.node_size, pace.stock_passes
        if self._unsplit is None:
            return [row("stock", dense.cost, *counted)]
        # Its rings have one rank from each node, and so less latency than one over all ranks.
        hybrid, shorter = stock.hybrid(job), self.link.latency / self.link.ring_latency
        counted = counted[0], counted[1] * shorter
        if not any(self._unsplit):
            return [row("stock", hybrid, *counted)]
        whole = row("stock", dense.cost, *(each * pace.passes for each in self._unsplit))
        return [whole, row("stock with hybrid sharding", hybrid, *counted)]

    def _name(self, text: str) -> str:
        """Spell the nodes out where the spec would not find those of the trial."""
        spec = parse_spec(text)
        found = spec.finds_nodes and self._are_nodes_found
        return text if found else shortest(replace(spec, node_size=self.job.node_size))
