"""Tuning each spec over a grid, and repeating its best setting."""

from collections.abc import Iterable
from contextlib import suppress

from tqdm import tqdm

from benchmarks.convergence.catalog import TASKS
from benchmarks.convergence.studies import Study
from benchmarks.convergence.training import ALONE, Run, chosen, spelled_out
from benchmarks.journal import Journal, Result
from slimgrad import ConfigError

_WIDENINGS = 4


def _tuned(study: Study) -> list[str]:
    return [spec for spec in study.specs if study.tuned or spec.startswith(("none", ALONE))]


def _in_full(study: Study, spec: str, momentum: float) -> str:
    return spec if spec == ALONE else str(chosen(study.task, spec, momentum))


class Sweep:
    def __init__(self, journal: Journal, steps: int | None = None) -> None:
        self._journal, self._steps, self._results = journal, steps, journal.results
        for (task, spec, *rest), result in list(self._results.items()):
            # A key that the method has gained since then takes its default.
            with suppress(ConfigError):  # No study can ask for a spec that is gone.
                self._results.setdefault((task, spelled_out(spec), *rest), result)

    def run(self, studies: Iterable[Study]) -> list[dict[str, dict[Run, Result]]]:
        """For each study and spec, return the seeds' results at the best setting of the grid."""
        studies = list(studies)
        total = sum(len(_tuned(s)) * (len(s.grid) - 1) + len(s.specs) * s.seeds for s in studies)
        outcomes = []
        with tqdm(total=total, unit="run", smoothing=0.05, delay=1) as bar:
            for study in studies:
                grids = {spec: self._grid(study, spec) for spec in _tuned(study)}
                self._journal.complete([run for runs in grids.values() for run in runs], bar)
                for _ in range(_WIDENINGS if study.bracket else 0):
                    more = {spec: self._beyond(runs) for spec, runs in grids.items()}
                    bar.total += sum(map(len, more.values()))
                    self._journal.complete([run for runs in more.values() for run in runs], bar)
                    grids = {spec: runs + more[spec] for spec, runs in grids.items()}
                seeds = self._repeat(study, grids, bar)
                outcomes.append(
                    {spec: {r: self._results[r] for r in runs} for spec, runs in seeds.items()}
                )
        return outcomes

    def _repeat(self, study: Study, grids: dict[str, list[Run]], bar: tqdm) -> dict[str, list[Run]]:
        """Run the other seeds. A setting that diverges on one gives way to the next best."""
        best = {spec: self._best(runs) for spec, runs in grids.items()}
        untuned = [spec for spec in study.specs if spec not in grids]
        for spec in untuned:
            best[spec] = best["none"]._replace(spec=_in_full(study, spec, best["none"].momentum))
        seeds = {
            spec: [run._replace(seed=s) for s in range(study.seeds)] for spec, run in best.items()
        }
        repeats = [run for runs in seeds.values() for run in runs[1:]]
        self._journal.complete([best[spec] for spec in untuned] + repeats, bar)
        left = {
            spec: [run for run in runs if run != best[spec]]
            for spec, runs in grids.items()
            if len(runs) > 1 and any(map(self._diverged, seeds[spec]))
        }
        return self._repeat(study, grids | left, bar) if left else seeds

    def _diverged(self, run: Run) -> bool:
        return TASKS[run.task].diverged(self._results[run]["tune"])

    def _grid(self, study: Study, spec: str) -> list[Run]:
        steps = self._steps or TASKS[study.task].steps
        ranks = study.node_size if spec == ALONE else study.ranks
        task = (spec == ALONE and study.alone) or study.task
        return [Run(task, _in_full(study, spec, b), r, b, 0, steps, ranks) for r, b in study.grid]

    def _beyond(self, runs: list[Run]) -> list[Run]:
        """Return the runs at half and at twice the best rate, if they have yet to be tried."""
        best = self._best(runs)
        neighbours = (best._replace(rate=best.rate * factor) for factor in (0.5, 2))
        return [run for run in neighbours if run not in runs]

    def _best(self, runs: list[Run]) -> Run:
        stable = [run for run in runs if not self._diverged(run)] or runs
        return TASKS[runs[0].task].best(stable, key=lambda run: self._results[run]["tune"])
