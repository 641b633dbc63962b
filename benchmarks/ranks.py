"""What `auto` with AdamW sends and costs as ranks are added, with the network taken out."""

from typing import Any

import torch

from benchmarks import records
from benchmarks.convergence.tasks import ByteGPT
from benchmarks.harness import STEPS, markdown, paired_ratio, streams
from slimgrad.plan.timing import Echo, Rank, seconds

FEWER_BYTES, FEWER_AT_FIRST, OWN_WORK = 100, 25, 4  # The targets: at least, and at most.
_FIRST, _SETTLED = 60, 100  # Steps: of a short run, and before the messages have their last size.
_CYCLE = 20  # Steps, within which every periodic cost falls due.


def fewer_bytes(ranks: int) -> tuple[float, float]:
    """Against a ring all-reduce in fp32, for a GPT of 10M parameters: at first, and later."""
    shapes = [p.shape for p in ByteGPT(368, layers=6, heads=4, context=128).parameters()]
    rank = Rank("auto", Echo(ranks), shapes, optimizer="adamw")
    gradient, counts = torch.randn_like(rank.gradient), []
    for _ in range(2 * _SETTLED):
        rank.step(gradient)
        counts.append(
            [rank.synchronizer.meter.counts[key] for key in ("dense_bytes", "bytes_sent")]
        )
    first, settled, last = torch.tensor([counts[n - 1] for n in (_FIRST, _SETTLED, 0)]).double()
    return float(torch.div(*first)), float(torch.div(*(last - settled)))


def own_work(ranks: int, sizes: list[int], gradients: list[torch.Tensor]) -> float:
    """The mean time of a step over that of ``e += g``, once the residual has settled."""
    rank, (e, g) = Rank("auto", Echo(ranks), sizes, optimizer="adamw"), torch.zeros(2, sum(sizes))

    def steps(_: int) -> float:
        return sum(sum(rank.step(gradients[i % STEPS])) for i in range(_CYCLE))

    def additions(_: int) -> float:
        copies = (g.copy_(gradients[i % STEPS]) for i in range(_CYCLE))
        return sum(seconds(lambda: e.add_(g)) for _ in copies)

    return paired_ratio(steps, additions, pairs=3, warm=(_SETTLED + ranks) // _CYCLE + 1)


def draw(found: dict[str, dict[str, Any]]) -> dict[str, str]:
    saved, work = found["fewer bytes"], found["own work"]
    spans = (f"the first {_FIRST}", FEWER_AT_FIRST), (f"after the first {_SETTLED}", FEWER_BYTES)
    savings = [
        [
            f"times fewer bytes, {span} steps",
            f"≥ {target}",
            *(f"{x[i]:.1f}" for x in saved.values()),
        ]
        for i, (span, target) in enumerate(spans)
    ]
    rows = [[n, f"≤ {OWN_WORK}", *(f"{x:.1f}" for x in own.values())] for n, own in work.items()]
    return {
        "bytes": markdown(["ranks", "target", *saved], savings),
        "work": markdown(["own work over `e += g`", "target", *next(iter(work.values()))], rows),
    }


def main() -> None:
    args = records.parser("benchmarks.ranks", __doc__).parse_args()
    torch.set_num_threads(1)
    data = streams()
    found = {
        "fewer bytes": {str(ranks): fewer_bytes(ranks) for ranks in (2, 4, 8, 16, 64)},
        "own work": {
            f"{ranks} ranks": {name: own_work(ranks, *stream) for name, stream in data.items()}
            for ranks in (4, 64)
        },
    }
    print(*draw(records.save(args.records, "ranks", found)).values(), sep="\n")


if __name__ == "__main__":
    main()
