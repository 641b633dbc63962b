import time
from argparse import Namespace
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks import records
from benchmarks.link import __doc__ as description
from benchmarks.link import network
from benchmarks.link.launching import launch_ranks

ENGINES = ("Horovod", "DeepSpeed", "DDP")

launch = partial(launch_ranks, "benchmarks.link.rank", 2)


def steps(args: Namespace) -> dict[str, Any]:
    with network.namespaces():
        from benchmarks.link.predictions import predict

        rates = launch("DDP", args.out, "rates")
        found = {engine: launch(engine, args.out, "steps", args.rounds) for engine in args.engine}
    return {"rates": rates, "steps": found, "predicted": predict(found)}


def with_adamw(args: Namespace) -> dict[str, Any]:
    with network.namespaces():
        return {engine: launch(engine, args.out, "adamw", args.turns) for engine in args.engine}


def accuracy(args: Namespace) -> dict[str, Any]:
    with network.namespaces():
        return {task: launch("DDP", args.out, "accuracy", task) for task in ("cnn", "gpt")}


def start_up(args: Namespace) -> dict[str, Any]:
    def once(engine: str, contender: str) -> float:
        start = time.time()
        return launch(engine, args.out, "first_step", contender) - start

    with network.namespaces():
        from benchmarks.link.contenders import OURS

        return {e: [[once(e, n), once(e, n)] for n in ("dense", OURS[0])] for e in args.engine}


PARTS = {"steps": steps, "adamw": with_adamw, "accuracy": accuracy, "start-up": start_up}


def main() -> None:
    parser = records.parser("benchmarks.link", description)
    parser.add_argument("--part", choices=PARTS, action="append", help="default: all")
    parser.add_argument("--engine", choices=ENGINES, action="append", help="default: all")
    parser.add_argument("--rounds", type=int, default=7, help="steps of each contender on a link")
    parser.add_argument("--turns", type=int, default=8, help="of each contender with AdamW")
    parser.add_argument("--out", type=Path, default=Path("benchmarks/results/link"))
    args = parser.parse_args()
    some, args.engine = bool(args.engine), args.engine or ENGINES
    args.out.mkdir(parents=True, exist_ok=True)
    for part in args.part or PARTS:
        found = records.save(args.records, f"link.{part}", PARTS[part](args), partial=some)
        from benchmarks.link import report  # After the first part, which starts the process again.

        print(*report.draw(part, found, args.out).values(), sep="\n", flush=True)


if __name__ == "__main__":
    main()
