"""What a method costs, from a few of its steps on a sample of the model."""

import gc
import itertools
import statistics
from dataclasses import replace

import torch

from slimgrad.codecs.sparse import share_of
from slimgrad.config.settings import Spec
from slimgrad.kernels.operands import ceil_div
from slimgrad.methods.local_steps import LocalStepsSpec
from slimgrad.methods.method import UpdateMethod
from slimgrad.methods.opaque import Opaque
from slimgrad.methods.threshold import Threshold, ThresholdSpec
from slimgrad.optimizer.overrides import Overrides
from slimgrad.plan import stock
from slimgrad.plan.job import Job
from slimgrad.plan.prediction import Cost
from slimgrad.plan.timing import TIMED, Echo, Rank

# Each slice is encoded once and goes to one owner, so the work does not depend on how many there
# are. More of them would cut the sample into buckets far smaller than the model's.
_OWNERS = 4


def cost(spec: Spec, job: Job, device: str) -> Cost:
    """Price a spec that `job.resolve` has returned."""
    if isinstance(spec, LocalStepsSpec):
        found = _of_local_steps(spec, job, device)
    else:
        found = _of_one_rank(spec, job, device)
    gc.collect()  # A synchronizer has cycles, which would keep each spec's tensors alive.
    if job.sharded:
        return stock.with_weights(found, job)
    if job.node_size > 1:  # The ranks share a link, and use it only once the node has reduced.
        return found._replace(sent=found.sent * job.node_size, early=0.0)
    return found


def _of_local_steps(spec: LocalStepsSpec, job: Job, device: str) -> Cost:
    """Time a step that exchanges everything, and one that exchanges nothing."""
    full, idle = (
        _of_one_rank(replace(spec, period=period, delay=0), job, device) for period in (1, 10**9)
    )
    rounds = 2 if job.nodes > 2 else 1  # A message, and any reply.
    hops = rounds * min(full.buckets, spec.period) / spec.period
    return full._replace(
        work=idle.work + (full.work - idle.work) / spec.period,
        sent=full.sent / spec.period,
        early=1.0,
        hops=hops * (job.nodes - 1) * job.crossings,
        cover=min(hops * spec.delay, 1.0),
        streams=True,
        # A rank that holds the whole model keeps the shared weights for all of it.
        state=full.state + job.parameters * job.width * (job.node_size > 1 and job.stage < 3),
    )


def _of_one_rank(spec: Spec, job: Job, device: str) -> Cost:
    size = min(job.entries, max(TIMED, spec.bucket_size))
    echo, scale = Echo(min(job.nodes, _OWNERS) if job.sharded else job.nodes), job.entries / size
    spec, gradient = _settled(spec, size, device)
    rank, shifts = Rank(spec, echo, [size], device, job.optimizer, job.sharded), itertools.count()
    # Its optimizer only stands in for the script's, so what is changed in it is no news.
    rank.synchronizer.step.overrides = Overrides(rank.synchronizer.optimizers, warns=False)
    counts, method = rank.synchronizer.meter.counts, rank.synchronizer.method

    if job.sharded and isinstance(method, Threshold | Opaque):
        echo.memory = 1  # An owner gets each message in two parts, which must be of one step.
    first = spec.warmup_steps + (getattr(spec, "ramp", None) or 0)

    def measure(step: int) -> tuple[float, float]:
        counts.update(steps=first + step, bytes_sent=0)
        work = sum(rank.step(gradient.roll(1009 * next(shifts))))
        return work * scale, counts["bytes_sent"] * scale

    measure(0)  # It also compiles the kernels and touches the state's memory.
    period = getattr(spec, "period", None)
    plain = 0 if period else 1  # At step 0, ranks also share their optimizers' second moments.
    work, usual = map(statistics.median, zip(*(measure(plain) for _ in range(4)), strict=True))
    sent = usual
    if period and not isinstance(spec, LocalStepsSpec):  # Its last step costs more.
        more_work, more_sent = measure(period - 1)
        work, sent = work + (more_work - work) / period, usual + (more_sent - usual) / period
    rounds = 2 if echo.served and not job.sharded else 1
    late = isinstance(method, UpdateMethod)
    early = 0.0 if late else min(usual / sent / rounds, 1.0)
    if job.sharded:  # A rank sends all slices but its own.
        sent *= (1 - 1 / job.nodes) / (1 - 1 / echo.size)
    buckets, state = ceil_div(job.entries, spec.bucket_size), rank.synchronizer.state_bytes()
    # One more collective carries the verdict or the summary. Some methods need both, in turn.
    told = (not method.traits.linear) + (method.traits.local and not late)
    hops = (rounds * buckets + told) * (job.nodes - 1)
    return Cost(work, sent, early, buckets, hops, state=state * scale)


def _settled(spec: Spec, size: int, device: str) -> tuple[Spec, torch.Tensor]:
    """Return a spec and a gradient whose first steps cost what those of a settled run do."""
    generator = torch.Generator(device).manual_seed(0)
    gradient = torch.randn(size, generator=generator, device=device)
    if not (isinstance(spec, ThresholdSpec) and spec.density):
        return spec, gradient
    # A new residual outgrows the threshold, which takes hundreds of steps to catch up and meet
    # the density again. So fix the threshold, and put just that share of the entries above it.
    order = torch.randperm(size, generator=generator, device=device, dtype=torch.int32)
    gradient.sign_().mul_(order < share_of(size, spec.density))
    return ThresholdSpec(values=spec.values, bucket_size=spec.bucket_size, threshold=0.5), gradient
