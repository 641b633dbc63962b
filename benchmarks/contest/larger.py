"""Fewer methods on a Llama of 5.3M parameters, over bytes, with one seed and no tuning."""

from collections.abc import Mapping

from benchmarks.contest import race
from benchmarks.contest.entrants import REFERENCES, Entrant
from benchmarks.contest.standings import Contest, scores
from benchmarks.convergence.training import ALONE, RANKS, Run, spelled_out
from benchmarks.harness import markdown
from benchmarks.records import DRIFT

# Each takes about an hour. Ours have their defaults, and the others what suits the Llama of 115k
# parameters. Adam's best rate falls as the width grows (Yang et al., arXiv:2203.03466).
_SETTINGS = {
    "dense": ("none", 0.5),
    "one rank alone": (ALONE, 0.5),
    "auto": ("adam_residual", 0.9),
    "drift at 100x": (DRIFT, 0.9),
    "DiLoCo at 100x": ("DiLoCo:period=12,outer_momentum=0.8,outer_rate=0.7", 0.8),
    "SparseLoCo at 100x": ("SparseLoCo:saving=100,outer_rate=0.5,period=4,decay=0.95", 0.8),
    "DeMo at 100x": ("DeMo:saving=100,decay=1,bits=2", 0.9),
}


def runs() -> dict[str, Run]:
    def run(spec: str, beta: float) -> Run:
        rate, ranks = (0.0005, 1) if spec == ALONE else (0.001, RANKS)
        return Run("larger llama", spelled_out(spec), rate, beta, 0, 4500, ranks)

    return {name: run(*setting) for name, setting in _SETTINGS.items()}


def table(contest: Contest, _: Mapping[str, Entrant]) -> str:
    made = _made(contest)
    rows = scores({name: [contest.results[run]] for name, run in made.items()})
    for name, row in rows.items():
        row.append(f"{made[name].rate:g}")
    return markdown(["method", "fewer bytes", "test loss", "gap closed", "rate"], rows.values())


def racers(contest: Contest, _: Mapping[str, Entrant]) -> dict[str, race.Racer]:
    made = _made(contest)
    field = dict.fromkeys(race.STOCK, made["dense"]) if "dense" in made else {}
    field |= {name: run for name, run in made.items() if name not in REFERENCES}
    return {name: race.racer(contest, name, [run]) for name, run in field.items()}


def _made(contest: Contest) -> dict[str, Run]:
    return {name: run for name, run in runs().items() if run in contest.results}
