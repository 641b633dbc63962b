"""Stock and each spec, priced for one job."""

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from slimgrad.config.settings import Spec
from slimgrad.errors import ConfigError
from slimgrad.plan import compressed, memory, stock
from slimgrad.plan.job import Job
from slimgrad.plan.memory import Memory
from slimgrad.plan.prediction import Cost


class Row(NamedTuple):
    name: str
    cost: Cost
    memory: Memory
    spec: Spec | None = None  # Resolved. Stock has none.

    @property
    def held(self) -> float:
        """Bytes on a rank."""
        return sum(self.memory) + self.cost.state


class Comparison:
    def __init__(self, job: Job, device: str) -> None:
        self.job, self.device = job, device
        self._costs: dict[Spec, Cost] = {}  # So that two names for a spec get one timing.
        over_all = memory.of_engine(job, job.ranks)
        self.stock = [Row("dense", stock.dense(job, device), over_all)]
        if job.precision == "fp32":
            self.stock.append(Row("fp16", stock.dense(job, device, half=True), over_all))
        if job.node_size > 1:
            inside = memory.of_engine(job, job.node_size)
            self.stock.append(Row("hybrid", stock.hybrid(job), inside))

    def price(self, specs: Mapping[str, Spec]) -> tuple[list[Row], dict[str, str]]:
        """Return the rows of those that can run, and by name why the others cannot."""
        rows, refused = [], {}
        for name, spec in specs.items():
            try:
                rows.append(self._row(name, self.job.resolve(spec)))
            except ConfigError as error:
                refused[name] = str(error)
        return rows, refused

    def _row(self, name: str, spec: Spec) -> Row:
        if why_not := self.job.why_not(spec):
            raise ConfigError(why_not)
        timed = replace(spec, exclude=())  # The sample has no names to match.
        if timed not in self._costs:
            self._costs[timed] = compressed.cost(timed, self.job, self.device)
        return Row(name, self._costs[timed], memory.under_slimgrad(self.job), spec)
