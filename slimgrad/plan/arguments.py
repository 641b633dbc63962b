"""The planner's command line."""

import argparse
import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

from slimgrad.config.settings import Spec, fold
from slimgrad.errors import ConfigError
from slimgrad.methods.registry import parse_spec
from slimgrad.plan.job import WIDTHS, Job
from slimgrad.plan.optimizers import OPTIMIZERS
from slimgrad.plan.prediction import Setting
from slimgrad.synchronizer import MOST_RANKS

_PREFIXES = {"k": 1e3, "m": 1e6, "g": 1e9, "t": 1e12}
_MOST_THREADS = 1024


class Request(NamedTuple):
    jobs: list[Job]
    setting: Setting
    specs: dict[str, Spec]  # By their text. With none, the usual ones are meant.
    threads: int | None


def parse(words: Sequence[str]) -> Request:
    """Return what is asked for, or exit with a message that names the fix."""
    parser = _parser()
    args = parser.parse_args(words)
    try:
        if args.threads is not None and not 1 <= args.threads <= _MOST_THREADS:
            raise ConfigError(
                f"--threads must be at least 1 and at most {_MOST_THREADS}: the cores of one rank"
            )
        counts, node_size = _nodes(args.ranks, args.nodes, args.node_size)
        specs = {text: _spec(text, node_size) for text in args.spec or ()}
    except ConfigError as error:
        parser.error(str(error))
    rest = node_size, args.stage, args.precision, args.optimizer
    jobs = [Job(round(args.parameters), nodes, *rest) for nodes in counts]
    setting = Setting(args.step_time, args.bandwidth, args.latency, not args.no_overlap)
    return Request(jobs, setting, specs, args.threads)


def _nodes(
    ranks: list[int] | None, nodes: list[int] | None, size: int | None
) -> tuple[list[int], int]:
    """Return each table's number of nodes, and their size."""
    either = (
        "--ranks 8 if each rank has its own link, or --nodes 4 --node-size 8 if ranks share one"
    )
    if ranks:
        if nodes or size is not None:
            raise ConfigError(f"--ranks cannot go with --nodes or --node-size. Give {either}")
        if not all(2 <= count <= MOST_RANKS for count in ranks):
            raise ConfigError(f"--ranks must be from 2 to {MOST_RANKS}")
        return ranks, 1
    if not nodes:
        raise ConfigError(f"--ranks or --nodes is required. Give {either}")
    if size is None or size < 1:
        raise ConfigError("--nodes needs a --node-size of at least 1: the ranks on each node")
    if min(nodes) < 2:
        raise ConfigError(
            "--nodes must be at least 2, since nothing is compressed inside a node. If the links "
            "between one host's ranks are slow, give --ranks instead"
        )
    if max(nodes) * size > MOST_RANKS:
        raise ConfigError(f"--nodes times --node-size must be at most {MOST_RANKS}. Lower one")
    return nodes, size


def _spec(text: str, node_size: int) -> Spec:
    spec = parse_spec(text)
    # The parsed spec does not tell a node_size of 1 from none.
    if "nodesize=" in fold(text) and spec.node_size != node_size:
        raise ConfigError(
            f"--spec {text} disagrees with the {node_size} rank(s) that share a link. Remove its "
            f"node_size, or give --nodes with --node-size {spec.node_size}"
        )
    return spec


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


def _name(text: str) -> str:
    """As in a spec, letter case, hyphens and underscores do not matter."""
    return next((name for name in OPTIMIZERS if fold(name) == fold(text)), text)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "python -m slimgrad.plan",
        description="Predict the step time and memory of stock and of each method, from this "
        "machine's kernels, and recommend one.",
    )
    add, times = parser.add_argument, {"": 1.0, "s": 1.0, "ms": 1e-3, "us": 1e-6}
    rates = {p + u: f for p, f in _PREFIXES.items() for u in ("bit", "bit/s", "bps", "b/s")}
    count = _quantity({"": 1, "b": 1e9, **_PREFIXES}, "25M", 1)
    time, rate = _quantity(times, "0.3s or 300ms", 1e-6), _quantity(rates, "100Mbit or 1Gbit", 1e3)
    add("--parameters", type=count, required=True, help="such as 25M or 1.3B")
    add("--step-time", type=time, required=True, help="of one rank, or one node, alone: 300ms")
    add("--bandwidth", type=rate, required=True, help="of a rank's or a node's link: 1Gbit")
    add("--ranks", type=int, nargs="+", help="that have a link each; one table for each number")
    add("--nodes", type=int, nargs="+", help="in place of --ranks; one table for each number")
    add("--node-size", type=int, help="the ranks that share a node's link")
    add("--stage", type=int, choices=range(4), default=0, help="of ZeRO; default: 0, as in DDP")
    add("--precision", type=str.lower, choices=WIDTHS, default="fp32", help="default: fp32")
    add("--optimizer", type=_name, choices=OPTIMIZERS, default="adamw", help="default: adamw")
    add("--latency", type=_quantity(times, "50us", 0), default="50us", help="of one hop")
    add("--no-overlap", action="store_true", help="as in DeepSpeed at stage 0")
    add("--spec", action="append", help="in place of the usual specs")
    add("--threads", type=int, help="of one rank; default: torch's")
    return parser
