"""What `auto` with AdamW sends and costs as ranks are added, with the network taken out."""

import argparse

import torch

from benchmarks.convergence.tasks import ByteGPT
from benchmarks.harness import STEPS, paired_ratio, streams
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


def main() -> None:
    argparse.ArgumentParser(prog="python -m benchmarks.ranks", description=__doc__).parse_args()
    torch.set_num_threads(1)
    print("| ranks | target | times fewer bytes |\n|---|---|---|")
    for ranks in (2, 4, 8, 16, 64):
        print(f"| {ranks} | ≥ {FEWER_BYTES} | {fewer_bytes(ranks):.1f} |", flush=True)
    data = streams()
    print(f"\n| own work over `e += g` | target | {' | '.join(data)} |\n|---|---|---|---|---|")
    for ranks in (4, 64):
        figures = (f"{own_work(ranks, *stream):.1f}" for stream in data.values())
        print(f"| {ranks} ranks | ≤ {OWN_WORK} | {' | '.join(figures)} |", flush=True)


if __name__ == "__main__":
    main()
