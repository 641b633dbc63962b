"""Choosing one row: the fastest of those that keep the accuracy."""

from collections.abc import Callable, Sequence

from slimgrad.plan.comparison import Row
from slimgrad.plan.job import Job

MARGIN = 0.05  # Of a step. A smaller gain is within the noise of the timings.
PATIENT = "local_steps:period=10,delay=3"  # For links on which a message takes several steps.
# At dense's rate, local_steps leaves a quarter of the gap to one rank, which has 4x less data.
MORE_STEPS = 1.5
_MEASURED_NODES = 4  # The most on which local_steps was compared with dense training.


def candidates(job: Job) -> list[str]:
    """Return the specs that measured close to dense with the job's optimizer, the closest first."""
    fits = job.adam and job.nodes <= _MEASURED_NODES and not job.sharded
    return ["auto", "local_steps", PATIENT] if fits else ["auto"]


def recommend(stock: Sequence[Row], ours: Sequence[Row], seconds: Callable[[Row], float]) -> Row:
    """Each step away from plain stock must gain the margin. `ours` are rows of the candidates."""

    def time(row: Row) -> float:
        return seconds(row) * (MORE_STEPS if row.cost.streams else 1)

    best, *others = (*stock, *ours)
    for row in others:
        if time(row) < (1 - MARGIN) * time(best):
            best = row
    return best


def to_paste(name: str, job: Job) -> str:
    """Spell the nodes out, since only auto finds them, and only if they are the hosts."""
    if job.node_size == 1:
        return name
    return f"{name}{',' if ':' in name else ':'}node_size={job.node_size}"
