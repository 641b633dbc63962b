"""The plan for one job, as text."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress

from slimgrad.config.settings import Spec
from slimgrad.errors import ConfigError
from slimgrad.methods.registry import parse_spec
from slimgrad.plan import memory
from slimgrad.plan.comparison import Comparison, Row
from slimgrad.plan.job import Job
from slimgrad.plan.optimizers import OPTIMIZERS
from slimgrad.plan.prediction import Setting, break_even, step_time
from slimgrad.plan.recommendation import MARGIN, to_paste

_STOCK = {
    "dense": "stock",
    "fp16": "stock with fp16 gradients",
    "hybrid": "stock's hybrid sharding",
}


def times(comparison: Comparison, ours: Sequence[Row], setting: Setting) -> Iterator[str]:
    job, stock = comparison.job, comparison.stock
    who = f"{job.nodes} nodes of {job.node_size}" if job.node_size > 1 else job.ranks
    yield (
        f"Predicted for {who} ranks at {bits_a_second(setting.bandwidth)}, with "
        f"{comparison.device} kernels (stage {job.stage}, {job.precision}, "
        f"{OPTIMIZERS[job.optimizer].title}):"
    )
    header = ["", "MB sent", "own work", "step", "speed-up", "memory", "its state"]
    table = [[*header, "beats dense below", *(f"{peer.name} below" for peer in stock[1:])]]
    for place, row in enumerate([*stock, *ours]):
        cost, time = row.cost, step_time(row.cost, setting)
        cells = [row.name, f"{cost.sent / 1e6:,.2f}", f"{cost.work * 1e3:,.0f} ms"]
        cells += [f"{time:,.3f} s", f"{step_time(stock[0].cost, setting) / time:.2f}x"]
        cells += [_size(row.held, job), _size(cost.state, job) if row.spec else ""]
        limits = [bits_a_second(break_even(cost, peer.cost, setting)) for peer in stock[:place]]
        table.append(cells + limits + [""] * (len(stock) - len(limits)))
    yield from aligned(table)


def memory_parts(comparison: Comparison) -> Iterator[str]:
    job = comparison.job
    parts = {row.name: row.memory for row in comparison.stock}
    parts["each spec, before its state"] = memory.under_slimgrad(job)
    yield "Memory is that of one rank. Activations and buffers are left out."
    table = [[name, *(_size(part, job) for part in held)] for name, held in parts.items()]
    yield from aligned([["", "weights", "gradients", "master copy", "optimizer"], *table])


def notes(job: Job, ours: Sequence[Row], refused: Mapping[str, str]) -> Iterator[str]:
    yield f"dense is stock at stage {job.stage} over all {job.ranks} ranks."
    if job.node_size > 1:
        inside = "shards" if job.stage else "reduces"
        yield f"hybrid is stock that {inside} inside each node, and all-reduces between them."
        yield f"MB sent is a node's. Each spec is priced with node_size={job.node_size}."
    if job.sharded:
        shrink = " DeepSpeed's weights=sign would shrink them." if job.stage < 3 else ""
        yield f"MB sent includes the dense weights.{shrink}"
    specs = {row.name: row.spec for row in ours if row.spec}
    for name, spec in specs.items():
        if parse_spec(name).method == "auto":
            yield f"{name} is {shortest(spec)} here."
        if getattr(spec, "threshold", None):
            yield f"{name} is priced on gradients of size 1. For yours, give a density instead."
        if spec.exclude:
            yield f"{name} is priced without its exclude, whose parameters travel dense."
    if poor := [name for name, spec in specs.items() if job.measured_badly(spec)]:
        yield "These methods measured badly with Adam, however fast they are:"
        yield f"  {'  '.join(poor)}"
    if refused:
        yield "These cannot run here:"
        yield from (f"  {name}: {why}" for name, why in refused.items())


def verdict(comparison: Comparison, best: Row, setting: Setting) -> Iterator[str]:
    job, dense, time = comparison.job, comparison.stock[0], step_time(best.cost, setting)
    if best.spec is None:
        yield f"Recommended: stay with {_STOCK[best.name]}, at {time:,.3f} s a step."
        yield f"No spec that keeps the accuracy is {MARGIN:.0%} faster here."
        return
    peer = min(comparison.stock, key=lambda row: step_time(row.cost, setting))
    yield f"Recommended: {to_paste(best.name, job)}"
    yield (
        f"It takes {time:,.3f} s a step against {step_time(peer.cost, setting):,.3f} s for "
        f"{peer.name}, and {_size(best.held, job)} a rank against {_size(dense.held, job)} for "
        "dense."
    )
    if job.node_size > 1 and job.stage:
        yield "If that does not fit, offload or raise the stage, or plan with --ranks for no nodes."


def shortest(spec: Spec) -> str:
    """Spell a spec without the keys that it would fill in by itself."""
    items = [item.removesuffix(".0") for item in str(spec).partition(":")[2].split(",")]
    for item in list(items):
        rest = [other for other in items if other != item]
        with suppress(ConfigError):
            if parse_spec(f"{spec.method}:{','.join(rest)}") == spec:
                items = rest
    return f"{spec.method}:{','.join(items)}".rstrip(":")


def bits_a_second(bits: float) -> str:
    if bits in (0, math.inf):
        return "always" if bits else "never"
    return f"{bits / 1e9:,.1f} Gbit/s" if bits >= 1e9 else f"{bits / 1e6:,.1f} Mbit/s"


def _size(size: float, job: Job) -> str:
    """All of a job's sizes have one unit, so that a column can be compared at a glance."""
    return f"{size / 1e9:,.2f} GB" if job.parameters >= 5e8 else f"{size / 1e6:,.1f} MB"


def aligned(table: Sequence[Sequence[str]]) -> Iterator[str]:
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    for first, *rest in table:
        yield "  ".join([first.ljust(widths[0]), *map(str.rjust, rest, widths[1:])]).rstrip()
