"""The contest as the docs show it."""

import json
from functools import partial
from pathlib import Path

from benchmarks.contest import larger, race
from benchmarks.contest.entrants import ENTRANTS
from benchmarks.contest.standings import Contest
from benchmarks.convergence.training import RANKS
from benchmarks.journal import Journal
from benchmarks.records import PUBLISHED

JOURNAL, TIMES = PUBLISHED / "contest.jsonl", PUBLISHED / "contest.times.json"
STEPS, BUDGET, SEEDS = 3000, 24, 3
# Each takes the contest and the entrants.
LOSSES = {
    "tuned": partial(Contest.table, tuned=True),
    "untuned": partial(Contest.table, tuned=False),
    "larger": larger.table,
}
RACES = {"race": race.racers, "larger-race": larger.racers}


def times_key(name: str, ranks: int) -> str:
    return f"{name}, {ranks} ranks"


def draw(figures: Path) -> dict[str, str]:
    contest = Contest(Journal(JOURNAL).results, STEPS, RANKS, BUDGET, SEEDS)
    tables = {name: table(contest, ENTRANTS) for name, table in LOSSES.items()}
    timed = json.loads(TIMES.read_bytes())
    for name, racers in RACES.items():
        field, times = racers(contest, ENTRANTS), timed[times_key(name, RANKS)]
        race.plot(field, times, figures / f"{name}.png")
        tables[name] = race.table(field, times)
    return tables
