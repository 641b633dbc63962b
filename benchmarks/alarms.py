"""Whether the warning about falling behind comes when it should, on the quality benchmark's jobs.

It keeps the gauge's readings, so a change to the rule needs no new runs.
"""

import argparse
import os
from pathlib import Path

from tqdm import tqdm

from benchmarks.convergence import report, training
from benchmarks.convergence.published import JOURNAL as QUALITY
from benchmarks.convergence.studies import REFERENCES, STUDIES
from benchmarks.convergence.sweep import Sweep
from benchmarks.harness import markdown
from benchmarks.journal import Journal, Result
from benchmarks.records import PUBLISHED
from slimgrad.diagnostics.alarm import EVERY, Alarm
from slimgrad.synchronizer import Synchronizer

JOURNAL = PUBLISHED / "alarms.jsonl"
_STARVED = "bytes", "tied", "experts", "vit", "lora50"
_ALL_SEEDS = "sorted"  # Of the jobs with Adam, it reads lowest.
_DENSITIES = 0.01, 0.002
_ADAM = "adam_residual"
_GAUGED = {_ADAM: "Adam", "sgd_residual": "SGD", "drift": "other optimizers"}


def measure(run: training.Run) -> Result:
    readings = []

    def watch(step: int, synchronizer: Synchronizer) -> None:
        if step % EVERY == 0:
            gauge = synchronizer.method.calibration.gauge
            readings.append([round(x, 3) for x in (*gauge.stats().values(), gauge.likeness)])

    return {"test": training.measure(run, watch=watch)["test"], "readings": readings}


def _method(run: training.Run) -> str:
    return run.spec.partition(":")[0]


def warned_at(run: training.Run, result: Result) -> int | None:
    alarm, steps = Alarm(), enumerate(result["readings"] * (_method(run) == _ADAM), 1)
    return next((EVERY * i for i, reading in steps if alarm.see(*reading)), None)


def draw(journal: Journal) -> dict[str, str]:
    studies = {n: s for n, s in STUDIES.items() if any(x.startswith("auto") for x in s.specs)}
    outcomes = dict(zip(studies, Sweep(Journal(QUALITY)).run(studies.values()), strict=True))
    seeds = {
        name: [run for spec in outcome if spec.startswith("auto") for run in outcome[spec]]
        for name, outcome in outcomes.items()
    }
    usual = [
        run
        for name, runs in seeds.items()
        for run in (runs if name == _ALL_SEEDS else runs[:1])
        if _method(run) in _GAUGED
    ]
    usual = list(dict.fromkeys(usual))
    starved = {
        (name, density): run._replace(
            spec=str(training.chosen(run.task, f"auto:density={density}", run.momentum))
        )
        for name in _STARVED
        for density in _DENSITIES
        for run in seeds[name][:1]
    }
    with tqdm(total=len(usual) + len(starved), unit="run", delay=1) as bar:
        journal.complete([*usual, *starved.values()], bar)
    results = journal.results

    def defaults(method: str) -> list[str]:
        runs = [run for run in usual if _method(run) == method]
        settled = [x for run in runs for x in results[run]["readings"][4:]]
        spans = [f"{min(x):.2f} to {max(x):.2f}" for x in [*zip(*settled, strict=True)][:2]]
        warnings = sum(bool(warned_at(run, results[run])) for run in runs)
        return [_GAUGED[method], str(len(runs)), *spans, str(warnings) * (method == _ADAM)]

    def verdict(name: str, density: float) -> str:
        run = starved[name, density]
        dense, alone = (next(iter(outcomes[name][x].values()))["test"] for x in REFERENCES)
        step = warned_at(run, results[run])
        gap = report.gap_closed(results[run]["test"], dense, alone)
        return f"{gap}, " + (f"warned at step {step}" if step else "no warning")

    rows = ([report.title(studies[n]), *(verdict(n, d) for d in _DENSITIES)] for n in _STARVED)
    head = ["`auto` with", "runs", "`progress`", "`alignment`", "warnings"]
    return {
        "defaults": markdown(head, map(defaults, _GAUGED)),
        "starved": markdown(["job", *(f"gap closed at `density={d}`" for d in _DENSITIES)], rows),
    }


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.alarms", description=__doc__)
    parser.add_argument("--journal", type=Path, default=JOURNAL, help="default: the published one")
    parser.add_argument("--workers", type=int, default=os.cpu_count())
    args = parser.parse_args()
    print(*draw(Journal(args.journal, measure, args.workers)).values(), sep="\n")


if __name__ == "__main__":
    main()
