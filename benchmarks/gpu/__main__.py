"""Checks and times slimgrad on this machine's GPUs, and prints a report to paste into a bug."""

import argparse
import contextlib
import re
import sys
import time
from importlib.util import find_spec
from itertools import chain, zip_longest

import torch

from benchmarks.gpu import report
from benchmarks.gpu.launching import Launch, Results, Settings
from benchmarks.gpu.ranks import Case, cases_of
from benchmarks.harness import pattern

# Each part's share of the time. The first compiles the kernels, into a cache that all others read.
SHARES = {"kernels": 7, "steps": 4, "scaling": 2, "ddp": 3, "fsdp": 1, "deepspeed": 3, "horovod": 2}
OPTIONAL = "deepspeed", "horovod"


def parse(gpus: int) -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks.gpu", description=__doc__)
    add = parser.add_argument
    add("--only", choices=SHARES, nargs="+", action="extend", help="default: all")
    add("--cases", type=pattern, default="", help="a regular expression, as in 'ddp: topk'")
    add("--minutes", type=float, default=9, help="after which it stops and reports; default: 9")
    add("--ranks", type=int, help="for the engines; default: one for each GPU, and at least 4")
    add("--small", action="store_true", help="tiny sizes, which suit a CPU too")
    add("--backend", choices=["nccl", "gloo"], default="nccl" if gpus else "gloo")
    args = parser.parse_args()
    if not (gpus or args.small):
        parser.error("torch sees no GPU. With --small, this runs on the CPU.")
    if args.backend == "nccl" and not gpus:
        parser.error("NCCL needs a GPU, and torch sees none. Leave --backend out.")
    if not args.minutes > 0:
        parser.error(f"--minutes {args.minutes:g} leaves no time. Give more than 0.")
    if args.ranks is None:
        args.ranks = max(4, gpus + gpus % 2)
    if args.ranks < 2 or args.ranks % 2:
        parser.error(f"--ranks {args.ranks} cannot form two nodes. Give 2, 4, 6 or so on.")
    return args


def plan(args: argparse.Namespace, gpus: int, results: Results) -> dict[Launch, list[list[Case]]]:
    """Return each launch's cases, by part. Parts share a launch if they can, since one is slow."""
    launches: dict[Launch, list[list[Case]]] = {}
    for part in (part for part in SHARES if part in (args.only or SHARES)):
        ranks = {"kernels": 1, "steps": 1, "scaling": gpus or args.ranks}.get(part, args.ranks)
        cases = [Case(part, name) for name in cases_of(part)]
        if not (cases := [case for case in cases if re.search(args.cases, str(case))]):
            continue
        if part in OPTIONAL and not find_spec(part):
            results.absent[part] = "not installed"
        elif part == "scaling" and ranks == 1:
            results.absent[part] = "needs several GPUs"
        else:
            launches.setdefault(Launch(ranks, part == "horovod"), []).append(cases)
            results.planned[part] = ranks, cases
    return launches


def run(
    launches: dict[Launch, list[list[Case]]], settings: Settings, deadline: float, results: Results
) -> None:
    """Give each launch its share of the time that is left, for the cases that are left."""
    left = {
        # In turns, so that each part has had its first cases if time runs out.
        launch: [case for case in chain(*zip_longest(*parts)) if case and results.is_open(case)]
        for launch, parts in launches.items()
    }
    shares = [sum(SHARES[part] for part in {case.part for case in each}) for each in left.values()]
    for index, (launch, cases) in enumerate(left.items()):
        if cases:
            seconds = (deadline - time.monotonic()) * shares[index] / sum(shares[index:])
            launch.run(cases, settings, seconds, results)


def main() -> None:
    began, gpus, results = time.monotonic(), torch.cuda.device_count(), Results()
    args = parse(gpus)
    launches = plan(args, gpus, results)
    if not (results.planned or results.absent):
        names = (str(Case(part, name)) for part in args.only or SHARES for name in cases_of(part))
        sys.exit("\n".join(["--cases matches none of these:", *names]))
    machine = report.machine() | {"backend": args.backend}
    if not gpus:
        machine["kernels"] = "the CPU's, so no row tests Triton or streams"
    with contextlib.suppress(KeyboardInterrupt):
        for _ in range(2):  # The second time, with what later launches did not need.
            run(launches, Settings(args.backend, args.small), began + 60 * args.minutes, results)
    print(report.write(machine, results, gpus > 0 and not args.small, time.monotonic() - began))
    sys.exit(not results.is_success)


if __name__ == "__main__":
    main()
