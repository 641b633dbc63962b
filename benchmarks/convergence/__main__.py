import argparse
import os
from pathlib import Path

from benchmarks.convergence import __doc__ as description
from benchmarks.convergence import report
from benchmarks.convergence.published import JOURNAL
from benchmarks.convergence.studies import GROUPS, REFERENCES, STUDIES
from benchmarks.convergence.sweep import Sweep
from benchmarks.convergence.tasks import FASHION
from benchmarks.convergence.training import measure
from benchmarks.journal import Journal
from slimgrad import ConfigError, parse_spec


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.convergence", description=description
    )
    parser.add_argument(
        "--study", choices=[*STUDIES, *GROUPS], action="append", help="default: all"
    )
    parser.add_argument("--seeds", type=int, help="default: each study's own")
    parser.add_argument("--spec", action="append", help="compare these with the references")
    parser.add_argument("--steps", type=int, help="default: each task's own")
    parser.add_argument("--workers", type=int, default=os.cpu_count())
    parser.add_argument(
        "--journal",
        type=Path,
        help="default: the published one, or with --spec or --steps one in --out",
    )
    parser.add_argument("--out", type=Path, default=Path("benchmarks/results/convergence"))
    args = parser.parse_args()

    names = [name for given in args.study or STUDIES for name in GROUPS.get(given, [given])]
    studies = [STUDIES[name]._replace(seeds=args.seeds or STUDIES[name].seeds) for name in names]
    if args.spec:
        try:
            for spec in args.spec:
                parse_spec(spec)
        except ConfigError as error:
            parser.error(str(error))
        specs = list(dict.fromkeys([*REFERENCES, *args.spec]))
        studies = [study._replace(specs=specs) for study in studies]
    if any(study.task == "cnn" for study in studies) and not FASHION.is_dir():
        parser.error(
            f"Fashion-MNIST is not in {FASHION}. Run apt install dataset-fashion-mnist, "
            "or set FASHION_MNIST to a folder with its four .gz files."
        )

    journal = args.journal or (args.out / "runs.jsonl" if args.spec or args.steps else JOURNAL)
    sweep = Sweep(Journal(journal, measure, args.workers), args.steps)
    outcomes = list(zip(studies, sweep.run(studies), strict=True))
    tables = "\n".join(
        f"### {report.title(study)}\n\n{report.table(report.rows(study, outcome))}"
        for study, outcome in outcomes
    )
    args.out.mkdir(parents=True, exist_ok=True)
    (args.out / "table.md").write_text(tables, encoding="utf-8")
    report.plot(outcomes, args.out / "convergence.png")
    print(f"{tables}\nThe table and the plot are in {args.out}")


if __name__ == "__main__":
    main()
