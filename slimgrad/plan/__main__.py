"""Predict the step time and memory of stock and of each method, and recommend one."""

import sys

import torch

from slimgrad import logs
from slimgrad.methods.registry import parse_spec
from slimgrad.plan import arguments, printing
from slimgrad.plan.comparison import Comparison
from slimgrad.plan.prediction import step_time
from slimgrad.plan.recommendation import candidates, recommend

_SPECS = [
    "topk:density=0.01",
    "topk:density=0.001",
    "topk:density=0.01,two_way=true",
    "local_steps",
    "drift:lead=0",
    "drift",
    "threshold",
    "liec",
    "momentum_delta",
]


def main() -> None:
    jobs, setting, given, threads = arguments.parse(sys.argv[1:])
    logs.show()
    if threads:
        torch.set_num_threads(threads)
    for job in jobs:
        comparison = Comparison(job, "cuda" if torch.cuda.is_available() else "cpu")
        trusted = {text: parse_spec(text) for text in candidates(job)}
        rows, refused = comparison.price(given or trusted | {t: parse_spec(t) for t in _SPECS})
        fitting = comparison.price(trusted)[0]
        best = recommend(comparison.stock, fitting, lambda row: step_time(row.cost, setting))
        for lines in (
            printing.times(comparison, rows, setting),
            printing.memory_parts(comparison),
            printing.notes(job, rows, refused),
            printing.verdict(comparison, best, setting),
        ):
            print(*lines, "", sep="\n")


if __name__ == "__main__":
    main()
