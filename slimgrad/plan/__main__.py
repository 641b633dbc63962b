"""Predict the step time of dense training, fp16 and each method, from this machine's kernels."""

import argparse
import math
import re
from collections.abc import Callable

import torch

from slimgrad.errors import ConfigError
from slimgrad.methods.registry import parse_spec
from slimgrad.plan import prediction
from slimgrad.plan.prediction import Setting, break_even, step_time
from slimgrad.synchronizer import MOST_RANKS

_SPECS = [
    "topk:density=0.01",
    "topk:density=0.001",
    "topk:density=0.01,two_way=true",
    "drift:lead=0",
    "drift",
    "threshold",
    "liec",
    "momentum_delta",
]
_PREFIXES = {"k": 1e3, "m": 1e6, "g": 1e9, "t": 1e12}


def _quantity(units: dict[str, float], example: str, least: float) -> Callable[[str], float]:
    def parse(text: str) -> float:
        found = re.fullmatch(
            r"\s*(\d*\.?\d+(?:e[+-]?\d+)?)\s*(\S*)\s*", text.replace("_", ""), re.I
        )
        # A capital B before /s or ps means bytes, so it must not pass for bits.
        unit = re.sub(r"B(?=/s|ps)", "bytes", found[2]).lower() if found else None
        if found and unit in units and least <= (value := float(found[1]) * units[unit]) < 1e15:
            return value
        raise argparse.ArgumentTypeError(f"'{text}' is not understood; write it like {example}")

    return parse


def _rate(bits: float) -> str:
    if bits in (0, math.inf):
        return "always" if bits else "never"
    return f"{bits / 1e9:,.1f} Gbit/s" if bits >= 1e9 else f"{bits / 1e6:,.1f} Mbit/s"


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m slimgrad.plan", description=__doc__)
    times = {"": 1.0, "s": 1.0, "ms": 1e-3, "us": 1e-6}
    rates = {p + u: f for p, f in _PREFIXES.items() for u in ("bit", "bit/s", "bps", "b/s")}
    for flag, kind, meaning in [
        (
            "--parameters",
            _quantity({"": 1, "b": 1e9, **_PREFIXES}, "25M", 1),
            "such as 25M or 1.3B",
        ),
        ("--step-time", _quantity(times, "0.3s or 300ms", 1e-6), "without communication: 300ms"),
        ("--bandwidth", _quantity(rates, "100Mbit or 1Gbit", 1e3), "of one rank, each way: 1Gbit"),
    ]:
        parser.add_argument(flag, type=kind, required=True, help=meaning)
    parser.add_argument("--ranks", type=int, nargs="+", required=True, help="one table for each")
    parser.add_argument("--latency", type=_quantity(times, "50us", 0), default="50us")
    parser.add_argument("--no-overlap", action="store_true", help="as at ZeRO stage 0")
    parser.add_argument("--spec", action="append", help="in place of the usual specs")
    parser.add_argument("--threads", type=int, help="of one rank; default: torch's")
    return parser


def main() -> None:
    parser = _parser()
    args = parser.parse_args()
    if not all(2 <= ranks <= MOST_RANKS for ranks in args.ranks):
        parser.error(f"--ranks must be from 2 to {MOST_RANKS}")
    if args.threads is not None:
        if args.threads < 1:
            parser.error("--threads must be at least 1")
        torch.set_num_threads(args.threads)
    setting = Setting(args.step_time, args.bandwidth, args.latency, not args.no_overlap)
    size, device = round(args.parameters), "cuda" if torch.cuda.is_available() else "cpu"
    try:
        specs = {text: parse_spec(text) for text in args.spec or _SPECS}
        for ranks in args.ranks:
            dense, half = (prediction.dense(size, ranks, half, device) for half in (False, True))
            costs = {"dense": dense, "fp16": half}
            costs |= {t: prediction.compressed(s, size, ranks, device) for t, s in specs.items()}
            print(f"Predicted for {ranks} ranks at {_rate(args.bandwidth)}, with {device} kernels:")
            _print_table(costs, setting)
    except ConfigError as error:
        parser.error(str(error))


def _print_table(costs: dict[str, prediction.Cost], setting: Setting) -> None:
    rows = [["", "MB sent", "own work", "step", "speed-up", "beats dense below", "fp16 below"]]
    for name, cost in costs.items():
        time, peers = step_time(cost, setting), (costs["dense"], costs["fp16"])
        figures = f"{cost.sent / 1e6:,.2f}", f"{cost.work * 1e3:,.0f} ms", f"{time:,.3f} s"
        limits = [
            "" if name == "dense" or cost is p else _rate(break_even(cost, p, setting))
            for p in peers
        ]
        rows.append([name, *figures, f"{step_time(peers[0], setting) / time:.2f}x", *limits])
    widths = [max(map(len, column)) + 2 for column in zip(*rows, strict=True)]
    for first, *rest in rows:
        print(first.ljust(widths[0]) + "".join(map(str.rjust, rest, widths[1:])))
    print()


if __name__ == "__main__":
    main()
