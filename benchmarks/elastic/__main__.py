from pathlib import Path
from shutil import rmtree

from benchmarks import records
from benchmarks.elastic import __doc__ as description
from benchmarks.elastic import hosts, report
from benchmarks.link import network

SPECS = "auto", "local_steps"


def main() -> None:
    parser = records.parser("benchmarks.elastic", description)
    parser.add_argument("--engine", choices=hosts.RANKS, action="append", help="default: both")
    parser.add_argument("--spec", action="append", help=f"default: {' and '.join(SPECS)}")
    parser.add_argument("--seeds", type=int, default=3, help="of the unbroken run")
    parser.add_argument("--steps", type=int, default=400)
    parser.add_argument("--out", type=Path, default=Path("benchmarks/results/elastic"))
    args = parser.parse_args()
    if args.seeds < 0 or args.steps < 100:
        parser.error("it takes 0 seeds or more, and 100 steps or more")

    def loss(engine: str, spec: str, seed: int, broken: bool) -> float:
        folder = args.out.resolve() / f"{engine}-{spec}-{'broken' if broken else seed}"
        rmtree(folder, ignore_errors=True)  # Or the script would resume from there.
        return hosts.train(hosts.Job(engine, spec, seed, args.steps), folder, broken)

    with network.namespaces(hosts.HOSTS):
        found = {
            engine: {
                spec: {
                    "broken": loss(engine, spec, 0, broken=True),
                    "unbroken": [loss(engine, spec, s, broken=False) for s in range(args.seeds)],
                }
                for spec in args.spec or SPECS
            }
            for engine in args.engine or hosts.RANKS
        }
    records.save(args.records, "elastic", found, bool(args.engine or args.spec))
    print(report.draw(found)["loss"])


if __name__ == "__main__":
    main()
