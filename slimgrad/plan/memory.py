"""What a rank holds for the model, apart from activations."""

from typing import NamedTuple

from slimgrad.plan.job import Job
from slimgrad.plan.optimizers import OPTIMIZERS


class Memory(NamedTuple):
    """Bytes."""

    weights: float
    gradients: float
    master: float
    optimizer: float


def of_engine(job: Job, ranks: int) -> Memory:
    """When the job's stage shards over so many ranks."""

    def held(width: float, from_stage: int) -> float:
        return width * job.parameters / (ranks if job.stage >= from_stage else 1)

    master, moments = 0 if job.precision == "fp32" else 4, OPTIMIZERS[job.optimizer].state
    return Memory(held(job.width, 3), held(job.width, 2), held(master, 1), held(moments, 1))


def under_slimgrad(job: Job) -> Memory:
    """Without the method's state."""
    if not job.sharded:
        return of_engine(job, job.node_size)
    memory = of_engine(job, job.ranks)
    if job.stage < 2:
        return memory
    # Stock frees local gradients as they come, and ds_plugins holds them until they are sent.
    return memory._replace(gradients=memory.gradients + job.width * job.parameters)
