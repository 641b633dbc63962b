import argparse
import json
import os
from collections.abc import Callable, Collection, Iterable, Mapping
from functools import partial
from itertools import chain
from pathlib import Path

from tqdm import tqdm

from benchmarks.contest import __doc__ as description
from benchmarks.contest import larger, race
from benchmarks.contest.entrants import ENTRANTS, REFERENCES, Entrant
from benchmarks.contest.published import (
    BUDGET,
    JOURNAL,
    LINKS,
    LOSSES,
    RACES,
    SEEDS,
    STEPS,
    TIMES,
    times_key,
)
from benchmarks.contest.standings import Contest
from benchmarks.convergence.training import RANKS, Run, measure
from benchmarks.harness import pattern
from benchmarks.journal import Journal

POINTS = 12  # Of each run's curve.
_LARGER = "larger", "larger-race"
_TABLES = "tuned", "race", *_LARGER
_OUT = Path("benchmarks/results/contest")


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.contest", description=description)
    parser.add_argument("--journal", type=Path, default=JOURNAL)
    parser.add_argument("--times", type=Path, default=TIMES, help="of the steps")
    parser.add_argument("--train", action="store_true", help="make the runs that it lacks")
    parser.add_argument("--time", action="store_true", help="time the steps, and write --times")
    parser.add_argument("--turns", type=int, default=5, help="of each entrant on each link")
    parser.add_argument("--out", type=Path, default=_OUT, help="for the plots and the logs")
    parser.add_argument(
        "--only", type=pattern, default="", help="a pattern for the entrants, on the smaller model"
    )
    parser.add_argument("--table", choices=_TABLES, action="append", help="default: all")
    parser.add_argument(
        "--budget", type=int, default=BUDGET, help="runs of tuning for each entrant"
    )
    parser.add_argument("--seeds", type=int, default=SEEDS)
    parser.add_argument("--steps", type=int, default=STEPS)
    parser.add_argument("--ranks", type=int, default=RANKS)
    parser.add_argument("--workers", type=int, default=os.cpu_count())
    args = parser.parse_args()
    entrants = {name: each for name, each in ENTRANTS.items() if args.only.search(name)}
    if not entrants:
        parser.error(f"--only matches none of these: {'; '.join(ENTRANTS)}")
    if min(args.budget, args.seeds, args.steps, args.turns, args.workers, args.ranks - 1) < 1:
        parser.error("it takes 2 ranks or more, and 1 or more of all else")

    tables = args.table or _TABLES
    if args.time and not RACES.keys() & tables:
        parser.error(f"--time is for --table {' or '.join(RACES)}")
    if not (args.train or args.journal.is_file()):
        parser.error(f"there is no journal at {args.journal}. --train starts one")
    try:
        times = json.loads(args.times.read_bytes()) if args.times.exists() else {}
        times = {name: dict(own) for name, own in dict(times).items()}
    except (OSError, TypeError, ValueError) as error:
        parser.error(f"{args.times} has no times of steps ({error}). Name a new file, with --time")

    journal = Journal(args.journal, partial(measure, points=POINTS), args.workers)
    contest = Contest(journal.results, args.steps, args.ranks, args.budget, args.seeds)
    if args.train:
        train(journal, contest, entrants, tables)

    def draw(name: str) -> str:
        if name in RACES:
            return raced(name, RACES[name](contest, entrants), times, args)
        return LOSSES[name](contest, entrants)

    # All before any is printed, since timing starts this command again in a namespace.
    for name, text in {name: draw(name) for name in tables}.items():
        print(f"### {name.capitalize()}\n\n{text}")
    if not args.train:
        print("A row is left out until all its runs are in the journal. --train makes them.")


def train(
    journal: Journal, contest: Contest, entrants: Mapping[str, Entrant], tables: Collection[str]
) -> None:
    def complete(wanted: Callable[[], Iterable[list[Run]]]) -> None:
        while runs := [run for run in chain(*wanted()) if run not in journal.results]:
            journal.complete(runs, bar)

    with tqdm(unit="run") as bar:
        if set(tables) - set(_LARGER):
            complete(lambda: map(contest.wanted, (REFERENCES | dict(entrants)).values()))
        if "race" in tables:
            complete(lambda: race.lineup(contest, entrants).values())
        if set(tables) & set(_LARGER):
            journal.complete(list(larger.runs().values()), bar)


def raced(
    name: str, field: dict[str, race.Racer], times: dict[str, race.Times], args: argparse.Namespace
) -> str:
    if "dense" not in field:
        return "It needs dense's runs.\n"
    args.out.mkdir(parents=True, exist_ok=True)
    key, plot = times_key(name, args.ranks), args.out / f"{name}.png"
    if args.time:
        times[key] = race.time_steps(field, LINKS[name], args.turns, args.out)
        args.times.write_text(json.dumps(times, indent=1) + "\n")
    timed = set.intersection(*map(set, times.get(key, {}).values() or [()]))  # On every link.
    if missing := [method for method, racer in field.items() if racer.run.spec not in timed]:
        return f"{args.times} has no step of {'; '.join(missing)}. --time measures them.\n"
    race.plot(field, times[key], plot)
    return f"{race.table(field, times[key])}\nThe plot is {plot}.\n"


if __name__ == "__main__":
    main()
