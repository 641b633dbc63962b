"""What an engine costs by itself."""

import torch

from slimgrad.kernels.operands import ceil_div
from slimgrad.plan.job import Job
from slimgrad.plan.prediction import Cost
from slimgrad.plan.timing import TIMED, seconds

# Of a ring, by stage. At stages 1 and 2 DeepSpeed all-reduces, though a reduce-scatter would do.
_GRADIENT_PASSES = 2, 2, 2, 1
_WEIGHT_PASSES = 0, 1, 1, 2
_DDP_BUCKET = 25 * 2**20 // 4  # Entries.
_ZERO_BUCKET = 500_000_000


def dense(job: Job, device: str, half: bool = False) -> Cost:
    """Rings over all ranks. With `half`, gradients travel in 16 bits."""
    width, passes = 2 if half else job.width, _GRADIENT_PASSES[job.stage]
    buckets = ceil_div(job.parameters, _ZERO_BUCKET if job.stage else _DDP_BUCKET)
    # A node's own step has such copies in it already, under slimgrad as under stock.
    work = _copying(job.parameters, width, device) if job.node_size == 1 else 0.0
    sent, hops = passes * _ring_pass(job, width), passes * buckets * (job.nodes - 1)
    return with_weights(Cost(work, sent, 1.0, buckets, hops), job)


def hybrid(job: Job) -> Cost:
    """Sharding inside each node, and a dense all-reduce of each shard between the nodes."""
    sent = 2 * job.parameters * job.width * (job.nodes - 1) / job.nodes
    buckets = ceil_div(job.parameters, _ZERO_BUCKET if job.stage else _DDP_BUCKET)
    return Cost(0.0, sent, 1.0, buckets, 2 * buckets * (job.nodes - 1))


def with_weights(gradients: Cost, job: Job) -> Cost:
    """Add the weights that ZeRO gathers when it shards over all ranks."""
    passes = _WEIGHT_PASSES[job.stage]
    sent = gradients.sent + passes * _ring_pass(job, job.width)
    hops = gradients.hops + passes * ceil_div(job.parameters, _ZERO_BUCKET) * (job.nodes - 1)
    if job.stage == 3:  # It fetches layers ahead of their use, in the forward pass too.
        return gradients._replace(sent=sent, hops=hops, early=1.0, cover=1.0)
    return gradients._replace(sent=sent, hops=hops, early=gradients.early * gradients.sent / sent)


def _ring_pass(job: Job, width: int) -> float:
    return job.parameters * width * (job.ranks - 1) / job.ranks


def _copying(parameters: int, width: int, device: str) -> float:
    """Seconds to copy the gradients into buckets and back."""
    wide = torch.zeros(min(parameters, TIMED), device=device)
    narrow = wide.half() if width == 2 else torch.zeros_like(wide)
    there_and_back = min(seconds(lambda: wide.copy_(narrow.copy_(wide))) for _ in range(3))
    return there_and_back * parameters / len(wide)
