"""Count the work of the CUDA path, with no GPU, and exit with an error if a target is missed.

    python -m benchmarks.launches [--only PATTERN ...] [--verbose] [--shrink 8]

A bucket, like a saved tensor, has 4M entries. Three figures are for 2, 8 and 64 ranks. Only
the rows of Python's time depend on the machine.
"""

import argparse
import logging
import re
import sys

import numpy as np

from benchmarks.harness import pattern
from benchmarks.launches.rows import table


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.launches", description=__doc__)
    parser.add_argument(
        "--only", nargs="+", type=pattern, default=[""], help="regular expressions for the rows"
    )
    parser.add_argument("--verbose", "-v", action="store_true", help="list what was counted")
    parser.add_argument(
        "--shrink",
        type=int,
        choices=(1, 2, 4, 8),
        default=1,
        help="count bytes on so many times fewer entries, since the interpreter is slow",
    )
    arguments = parser.parse_args()
    every = table(arguments.shrink)
    rows = [row for row in every if any(re.search(each, row.what) for each in arguments.only)]
    if not rows:
        parser.error("--only matches none of these:\n" + "\n".join(row.what for row in every))
    logging.getLogger("slimgrad").setLevel(logging.ERROR)
    np.seterr(divide="ignore")  # The host reads zeros from the device.
    print("| what | target | measured |\n|---|---|---|")
    missed = 0
    for row in rows:
        result = row.measure()
        missed += (miss := bool(row.target) and not result.met)
        print(f"| {row.what} | {row.target} | {result.measured}{' MISSED' * miss} |", flush=True)
        for line in result.details if arguments.verbose else ():
            print(f"    {line}")
    sys.exit(f"{missed} of the targets missed" if missed else 0)


if __name__ == "__main__":
    main()
