import re
from pathlib import Path

from benchmarks import records
from benchmarks.link import network
from benchmarks.link.launching import launch_ranks
from benchmarks.trial import __doc__ as description
from benchmarks.trial.report import draw

# The kind of job, and the ranks on its two hosts.
JOBS = {
    **{kind: (kind, 4) for kind in ("DDP", "FSDP2", "ZeRO 2", "ZeRO 3", "Horovod")},
    **{f"{kind}, no nodes": (kind, 2) for kind in ("DDP", "ZeRO 2")},
}
LINKS = {"near": {"100 Mbit/s": 100e6, "1 Gbit/s": 1e9}, "far": {"20 Mbit/s, 50 ms": 20e6}}
_ROW = re.compile(r"^(?:\[0\]<stdout>:)?(\S.*?)  +[\d.,]+ +([\d.,]+) s +[\d.]+x ", re.MULTILINE)


def measure(kind: str, ranks: int, links: dict[str, float], out: Path) -> dict[str, dict]:
    """Return, for each link and row, the trial's seconds and those of the real run."""
    engine = {"ZeRO": "DeepSpeed", "FSDP2": "DDP"}.get(kind.split()[0], kind)

    def launch(*arguments: object) -> dict[str, list[float]]:
        return launch_ranks("benchmarks.trial.rank", ranks, engine, out, *arguments)

    said = {}
    for link, bits in links.items():
        launch("trial", kind, bits)
        log = (out / f"trial.{engine}.{kind}.{bits}.log").read_text()
        said[link] = {name: float(seconds) for name, seconds in _ROW.findall(log)}
    real = launch("steps", kind, [*links.values()], [*said[link]])
    return {
        link: {name: [seconds, real[name][i]] for name, seconds in said[link].items()}
        for i, link in enumerate(links)
    }


def main() -> None:
    parser = records.parser("benchmarks.trial", description)
    parser.add_argument("--job", choices=JOBS, action="append", help="default: all")
    parser.add_argument("--links", choices=LINKS, action="append", help="default: both")
    parser.add_argument("--out", type=Path, default=Path("benchmarks/results/trial"))
    args = parser.parse_args()
    for links in args.links or LINKS:
        with network.namespaces(latency=network.LATENCY * (links == "far")):
            for job in args.job or JOBS:
                (out := args.out / job).mkdir(parents=True, exist_ok=True)
                found = {job: measure(*JOBS[job], LINKS[links], out)}
                records.save(args.records, "trial", found, partial=True)
                print(draw(found)["errors"], flush=True)


if __name__ == "__main__":
    main()
