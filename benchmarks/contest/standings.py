"""From the journal to the runs that are still to be made, and to the table."""

from collections.abc import Mapping
from statistics import mean, stdev
from typing import NamedTuple

from benchmarks.contest.entrants import DENSE, REFERENCES, TASK, Entrant
from benchmarks.contest.search import Search, Setting, search
from benchmarks.convergence.report import gap_closed
from benchmarks.convergence.training import ALONE, Run, momentum_in_effect
from benchmarks.harness import markdown
from benchmarks.journal import Result
from benchmarks.peers import is_peer
from slimgrad import parse_spec


def scores(found: Mapping[str, list[Result]]) -> dict[str, list[str]]:
    """Start a row for each, from its seeds' results. There are none without both references."""
    if not REFERENCES.keys() <= found.keys():
        return {}
    losses = {name: [result["test"] for result in results] for name, results in found.items()}
    dense, alone = (mean(losses[name]) for name in REFERENCES)
    rows = {}
    for name, own in losses.items():
        loss, first = mean(own), found[name][0]
        sent = first.get("message_bytes", first["bytes_sent"])
        rows[name] = [
            name,
            f"{first['dense_bytes'] / sent:,.0f}x" if sent else "",
            f"{loss:.3f}" + (f" ± {stdev(own):.3f}" if own[1:] and loss == loss else ""),
            gap_closed(loss, dense, alone),
        ]
    return rows


class Contest(NamedTuple):
    results: Mapping[tuple, Result]
    steps: int
    ranks: int
    budget: int  # Runs of tuning, for each entrant.
    seeds: int

    def run(self, entrant: Entrant, setting: Setting, seed: int = 0) -> Run:
        keys = [f"{key}={x:g}" for key, x in setting.items() if key not in ("rate", "beta")]
        spec = ",".join([entrant.spec, *keys])
        if spec != ALONE and not is_peer(spec):  # In full, so that a new default is a new run.
            spec = str(parse_spec(spec))
        ranks = 1 if spec == ALONE else self.ranks
        beta = setting.get("beta", 0.9)
        return Run(TASK, spec, setting["rate"], beta, seed, self.steps, ranks)

    def search(self, entrant: Entrant) -> Search:
        def loss(setting: Setting) -> float | None:
            return self.results.get(self.run(entrant, setting), {}).get("tune")

        return search(entrant.knobs, loss, self.budget)

    def wanted(self, entrant: Entrant, tuned: bool) -> list[Run]:
        """Return the next run of its tuning, or else those of its row."""
        found = self.search(entrant)
        if tuned and found.next and found.tried < self.budget:
            return [self.run(entrant, found.next)]
        setting = found.best if tuned else self._untuned(entrant)
        return [self.run(entrant, setting, seed) for seed in range(self.seeds)]

    def finals(self, entrant: Entrant) -> list[Run]:
        """Return each seed's run at the tuned setting, or nothing while one is missing."""
        runs = self.wanted(entrant, tuned=True)
        return runs if set(runs) <= set(self.results) else []

    def table(self, entrants: Mapping[str, Entrant], tuned: bool) -> str:
        """It leaves out those whose runs are not all there."""
        everyone = REFERENCES | dict(entrants)
        found = {
            name: [self.results.get(run) for run in self.wanted(each, tuned or name in REFERENCES)]
            for name, each in everyone.items()
        }
        rows = scores({name: results for name, results in found.items() if all(results)})
        for name, row in rows.items():
            tuning = self.search(entrant := everyone[name])
            setting = tuning.best if tuned or name in REFERENCES else self._untuned(entrant)
            row += [", ".join(f"{key} {x:g}" for key, x in self._as_run(entrant, setting).items())]
            row += [f"{tuning.tried}{', unfinished' if tuning.next else ''}"] * tuned
        head = ["method", "fewer bytes", "test loss", "gap closed", "setting"]
        return markdown(head + ["runs of tuning"] * tuned, rows.values())

    def _as_run(self, entrant: Entrant, setting: Setting) -> Setting:
        run = self.run(entrant, setting)
        if run.spec.startswith("DeMo"):  # It has no Adam.
            return setting
        return setting | {"beta": momentum_in_effect(run.task, run.spec, run.momentum)}

    def _untuned(self, entrant: Entrant) -> Setting:
        """A user who changes nothing has the defaults, and dense's rate at the usual beta."""
        usual = DENSE._replace(knobs={"rate": DENSE.knobs["rate"]})
        return {key: knob.start for key, knob in entrant.knobs.items()} | self.search(usual).best
