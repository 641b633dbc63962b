"""The contest as the docs show it."""

import json
from pathlib import Path

from benchmarks.contest import larger, race
from benchmarks.contest.entrants import ENTRANTS
from benchmarks.contest.standings import Contest
from benchmarks.convergence.training import RANKS
from benchmarks.journal import Journal
from benchmarks.records import PUBLISHED

JOURNAL, TIMES = PUBLISHED / "contest.jsonl", PUBLISHED / "contest.times.json"
STEPS, BUDGET, SEEDS = 3000, 24, 3
RACES = {"race": race.racers, "larger-race": larger.racers}


def draw(figures: Path) -> dict[str, str]:
    contest = Contest(Journal(JOURNAL).results, STEPS, RANKS, BUDGET, SEEDS)
    tables = {name: contest.table(ENTRANTS, name == "tuned") for name in ("tuned", "untuned")}
    timed = json.loads(TIMES.read_bytes())
    for name, racers in RACES.items():
        field, times = racers(contest, ENTRANTS), timed[f"{name}, {RANKS} ranks"]
        race.plot(field, times, figures / f"{name}.png")
        tables[name] = race.table(field, times)
    return tables | {"larger": larger.table(contest, ENTRANTS)}
