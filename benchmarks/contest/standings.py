"""From the journal to the runs that are still to be made, and to the table."""

from collections.abc import Mapping
from statistics import mean, stdev
from typing import NamedTuple

from benchmarks.contest.entrants import REFERENCES, TASK, Entrant
from benchmarks.contest.search import Search, Setting, search
from benchmarks.convergence.report import gap_closed
from benchmarks.convergence.training import ALONE, Run, spelled_out
from benchmarks.harness import markdown
from benchmarks.journal import Result


def scores(found: Mapping[str, list[Result]]) -> dict[str, list[str]]:
    """Start a row for each, from its seeds' results. There are none without both references."""
    if not REFERENCES.keys() <= found.keys():
        return {}
    losses = {name: [result["test"] for result in results] for name, results in found.items()}
    dense, alone = (mean(losses[name]) for name in REFERENCES)
    rows = {}
    for name, own in losses.items():
        loss, first = mean(own), found[name][0]
        # After any ramp, and over the whole run for a peer, whose periods may be long.
        counted = first.get("later", first) if name.startswith(("auto", "local")) else first
        sent = counted["bytes_sent"]
        rows[name] = [
            name,
            f"{counted['dense_bytes'] / sent:,.0f}x" if sent else "",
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
        spec = spelled_out(",".join([entrant.spec, *keys]))
        ranks = 1 if spec == ALONE else self.ranks
        beta = setting.get("beta", 0.9)
        return Run(TASK, spec, setting["rate"], beta, seed, self.steps, ranks)

    def search(self, entrant: Entrant) -> Search:
        def loss(setting: Setting) -> float | None:
            return self.results.get(self.run(entrant, setting), {}).get("tune")

        return search(entrant.knobs, loss, self.budget)

    def wanted(self, entrant: Entrant) -> list[Run]:
        """Return the next run of its tuning, or else those of its row."""
        found = self.search(entrant)
        if found.next and found.tried < self.budget:
            return [self.run(entrant, found.next)]
        return [self.run(entrant, found.best, seed) for seed in range(self.seeds)]

    def finals(self, entrant: Entrant) -> list[Run]:
        """Return each seed's run at the tuned setting, or nothing while one is missing."""
        runs = self.wanted(entrant)
        return runs if set(runs) <= set(self.results) else []

    def table(self, entrants: Mapping[str, Entrant]) -> str:
        """It leaves out those whose runs are not all there."""
        everyone = REFERENCES | dict(entrants)
        finals = {name: self.finals(each) for name, each in everyone.items()}
        rows = scores(
            {n: [self.results[run] for run in runs] for n, runs in finals.items() if runs}
        )
        for name, row in rows.items():
            tuning = self.search(everyone[name])
            row += [", ".join(f"{key} {x:g}" for key, x in tuning.best.items())]
            row += [f"{tuning.tried}{', unfinished' if tuning.next else ''}"]
        head = ["method", "fewer bytes", "test loss", "gap closed", "setting", "runs of tuning"]
        return markdown(head, rows.values())
