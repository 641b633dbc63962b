"""The contest as the docs show it."""

import json
from pathlib import Path

from benchmarks.contest import larger, race
from benchmarks.contest.entrants import ENTRANTS
from benchmarks.contest.standings import Contest
from benchmarks.convergence.training import RANKS
from benchmarks.journal import Journal
from benchmarks.link import network
from benchmarks.records import PUBLISHED

JOURNAL, TIMES = PUBLISHED / "contest.jsonl", PUBLISHED / "contest.times.json"
STEPS, BUDGET, SEEDS = 600, 10, 3
# Each takes the contest and the entrants.
LOSSES = {"tuned": Contest.table, "larger": larger.table}
RACES = {"race": race.racers, "larger-race": larger.racers}
LINKS: dict[str, race.Links] = {
    "race": {0.0: {"100 Mbit/s": 100e6}, network.LATENCY: {"20 Mbit/s and 50 ms": 20e6}},
    "larger-race": {0.0: network.SLOW_LINKS},
}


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
