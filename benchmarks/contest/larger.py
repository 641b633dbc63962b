"""The same settings on a model of 46 times the size, with nothing tuned again."""

from collections.abc import Mapping

from benchmarks.contest import race
from benchmarks.contest.entrants import REFERENCES, Entrant
from benchmarks.contest.standings import Contest, scores
from benchmarks.convergence.catalog import TASKS
from benchmarks.convergence.training import Run
from benchmarks.harness import markdown

_TASK, _LONGER = "larger llama", 1.5
# Each takes about an hour. True is for its tuned setting, and False for its defaults.
ENTRANTS = {
    "auto": False,
    "drift at 100x": False,
    "DiLoCo at 100x": True,
    "SparseLoCo at 100x": True,
    "DeMo at 100x": True,
}


def runs(contest: Contest, entrants: Mapping[str, Entrant]) -> dict[str, Run]:
    """Adam's best rate falls as the width grows (Yang et al., arXiv:2203.03466), for all alike."""
    chosen = {name: entrants[name] for name in ENTRANTS if name in entrants}
    found = {}
    for name, entrant in (chosen and REFERENCES | chosen).items():
        small = contest.wanted(entrant, ENTRANTS.get(name, True))[0]
        rate = round(small.rate * TASKS[small.task].width / TASKS[_TASK].width, 9)
        found[name] = small._replace(task=_TASK, rate=rate, steps=round(_LONGER * small.steps))
    return found


def table(contest: Contest, entrants: Mapping[str, Entrant]) -> str:
    made = _made(contest, entrants)
    rows = scores({name: [contest.results[run]] for name, run in made.items()})
    for name, row in rows.items():
        row.append(f"{made[name].rate:g}")
    return markdown(["method", "fewer bytes", "test loss", "gap closed", "rate"], rows.values())


def racers(contest: Contest, entrants: Mapping[str, Entrant]) -> dict[str, race.Racer]:
    made = _made(contest, entrants)
    field = dict.fromkeys(race.STOCK, made["dense"]) if "dense" in made else {}
    field |= {name: run for name, run in made.items() if name not in REFERENCES}
    return {name: race.racer(contest, name, [run]) for name, run in field.items()}


def _made(contest: Contest, entrants: Mapping[str, Entrant]) -> dict[str, Run]:
    return {name: run for name, run in runs(contest, entrants).items() if run in contest.results}
