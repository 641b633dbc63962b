"""What `auto` with AdamW sends and costs as ranks are added, with the network taken out."""

from typing import Any

import torch

from benchmarks import records
from benchmarks.convergence.tasks import ByteGPT
from benchmarks.harness import STEPS, markdown, paired_ratio, streams
from slimgrad.plan.timing import Echo, Rank, seconds

FEWER_BYTES, OWN_WORK = 100, 5  # The targets: at least, and at most.
_CYCLE = 20  # Steps, within which every periodic cost falls due.


def fewer_bytes(ranks: int) -> float:
    """Against a ring all-reduce in fp32, for a GPT of 10M parameters."""
    sizes = [p.numel() for p in ByteGPT(368, layers=6, heads=4, context=128).parameters()]
    rank, gradient = Rank("auto", Echo(ranks), sizes, adam=True), torch.randn(sum(sizes))
    for _ in range(_CYCLE):
        rank.step(gradient)
    stats = rank.synchronizer.stats()
    return stats["dense_bytes"] / stats["bytes_sent"]


def own_work(ranks: int, sizes: list[int], gradients: list[torch.Tensor]) -> float:
    """The mean time of a step over that of ``e += g``, once the residual has settled."""
    rank, (e, g) = Rank("auto", Echo(ranks), sizes, adam=True), torch.zeros(2, sum(sizes))

    def steps(_: int) -> float:
        return sum(sum(rank.step(gradients[i % STEPS])) for i in range(_CYCLE))

    def additions(_: int) -> float:
        copies = (g.copy_(gradients[i % STEPS]) for i in range(_CYCLE))
        return sum(seconds(lambda: e.add_(g)) for _ in copies)

    return paired_ratio(steps, additions, pairs=3, warm=max(2, ranks // _CYCLE + 1))


def draw(found: dict[str, dict[str, Any]]) -> dict[str, str]:
    saved, work = found["fewer bytes"], found["own work"]
    savings = ["times fewer bytes", f"≥ {FEWER_BYTES}", *(f"{x:.1f}" for x in saved.values())]
    rows = [[n, f"≤ {OWN_WORK}", *(f"{x:.1f}" for x in own.values())] for n, own in work.items()]
    return {
        "bytes": markdown(["ranks", "target", *saved], [savings]),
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
