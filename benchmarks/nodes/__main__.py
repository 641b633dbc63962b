from argparse import Namespace
from pathlib import Path
from typing import Any

from benchmarks import records
from benchmarks.link import network
from benchmarks.link.launching import launch_ranks
from benchmarks.nodes import __doc__ as description
from benchmarks.nodes.jobs import DTYPES, KINDS
from benchmarks.nodes.report import TABLES

_RATE = 0.0025  # Dense's best, in `benchmarks.convergence --study nodes`.
_CAN_BE_APART = [kind for kind in KINDS if kind != "Horovod"]
_KINDS = {
    "bytes": list(KINDS),
    "memory": _CAN_BE_APART,
    "steps": _CAN_BE_APART,
    "far": ["ZeRO 2", "FSDP2", "DDP"],
    "loss": ["ZeRO 2", "FSDP2"],  # The two ways to shard.
}


def measure(part: str, kind: str, args: Namespace) -> Any:
    def launch(trial: str, *arguments: object) -> Any:
        engine = {"ZeRO": "DeepSpeed", "FSDP2": "DDP"}.get(kind.split()[0], kind)
        return launch_ranks("benchmarks.nodes.rank", 4, engine, args.out, trial, kind, *arguments)

    dtypes = args.dtype or list(DTYPES)
    if part == "bytes":  # Stock Horovod has no bf16.
        return launch("traffic", [each for each in dtypes if (kind, each) != ("Horovod", "bf16")])
    if part == "far":
        return launch("far_steps", args.rounds)
    if part == "steps":
        return {dtype: launch("step_times", dtype, args.rounds) for dtype in dtypes}
    return launch("memory") if part == "memory" else launch("final_losses", _RATE, 3)


def main() -> None:
    parser = records.parser("benchmarks.nodes", description)
    parser.add_argument("--part", choices=TABLES, action="append", help="default: all")
    parser.add_argument("--engine", choices=KINDS, action="append", help="default: all")
    parser.add_argument("--dtype", choices=DTYPES, action="append", help="default: both")
    parser.add_argument("--rounds", type=int, default=7, help="of a few steps for each contender")
    parser.add_argument("--out", type=Path, default=Path("benchmarks/results/nodes"))
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)
    for part in args.part or TABLES:
        kinds = [kind for kind in _KINDS[part] if kind in (args.engine or KINDS)]
        with network.namespaces(latency=network.LATENCY * (part == "far")):
            found = {kind: measure(part, kind, args) for kind in kinds}
        records.save(args.records, f"nodes.{part}", found, bool(args.engine or args.dtype))
        print(TABLES[part](found), flush=True)


if __name__ == "__main__":
    main()
