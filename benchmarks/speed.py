"""Speed and byte targets, on one thread, each as a ratio to its peer in the same run."""

import statistics
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch

from benchmarks import records
from benchmarks.harness import ENTRIES, STEPS, markdown, paired_ratio, streams
from benchmarks.in_process import run_ranks
from slimgrad import kernels, parse_spec
from slimgrad.comm.transport import Transport
from slimgrad.layout.buckets import Parameter, plan
from slimgrad.plan.timing import Echo, Rank, seconds

Row = tuple[str, str, float]  # What, its target, and the figure.
Timer = Callable[[int], float]

BUCKET = parse_spec("topk").bucket_size
STEP_SPECS = [
    "drift",
    "cser",
    "signsgd",
    "co3",
    "liec:codec=sign,period=1e6",
    "liec:codec=topk,period=1e6",
    "momentum_delta:predictor=none",
    "momentum_delta:predictor=linear",
    "momentum_delta:predictor=estk",
    "momentum_delta:codec=sign,predictor=none",
    "threshold",
    "topk",
    "topk:two_way=true",
]
STEP_TARGETS = {"liec": "≤ 6", "momentum_delta": "≤ 5", "drift": "≤ 5", "co3": "≤ 30"}


def torch_topk(e: torch.Tensor, g: torch.Tensor, density: float, bucket: int) -> None:
    """The peer. It neither sorts nor packs its indices."""
    for residual, gradient in zip(e.split(bucket), g.split(bucket), strict=True):
        residual += gradient
        indices = residual.abs().topk(round(density * len(residual)), sorted=False).indices
        values = residual[indices].bfloat16()
        residual[indices] -= values
        torch.cat([indices.int().view(torch.uint8), values.view(torch.uint8)])


def sign_with_error(sizes: list[int], g: torch.Tensor) -> Callable[[], None]:
    """What a LIEC worker does: encode g, and leave g minus the decoded message in its place."""
    parts = {str(i): part for i, part in enumerate(g.split(sizes))}
    buckets = plan([Parameter(*item) for item in parts.items()], BUCKET, dense=())
    codec = parse_spec("liec:codec=sign").make_codec()

    def encode() -> None:
        for vector in (bucket.view(parts) for bucket in buckets):
            kernels.assign(vector, vector - codec.encode(vector).decoded)

    return encode


def on_data(sizes: list[int], gradients: list[torch.Tensor]) -> Iterator[Row]:
    e, g = torch.zeros(2, sum(sizes))

    def timer(action: Callable[[], object]) -> Timer:
        def timed(i: int) -> float:
            g.copy_(gradients[i % STEPS])
            return seconds(action)

        return timed

    def phases(spec: str, ranks: int, which: slice) -> Timer:
        rank = Rank(spec, Echo(ranks), sizes)
        return lambda i: sum(rank.step(gradients[i % STEPS])[which])

    add = timer(lambda: e.add_(g))
    for density, faster, fewer in [(0.01, 20, 120), (0.001, 12, 1000)]:
        spec, what = f"topk:density={density}", f"add, select and encode, density {density}"
        encode = phases(spec, 2, slice(1))
        peers = [timer(partial(torch_topk, e, g, density, size)) for size in (BUCKET, len(g))]
        speedup = min(1 / paired_ratio(encode, peer, pairs=3) for peer in peers)
        yield f"{what}: times faster than `torch.topk`", f"≥ {faster}", speedup
        yield f"{what}: over `e += g`", "≤ 2", paired_ratio(encode, add)
        rank = Rank(spec, Echo(2), sizes)
        rank.step(gradients[0])
        stats = rank.synchronizer.stats()
        ratio = stats["dense_bytes"] / stats["bytes_sent"]
        yield f"times fewer bytes at 2 ranks, density {density}", f"≥ {fewer}", ratio
    decode = phases("topk:density=0.01", 8, slice(1, 2))
    yield "decode 8 ranks into the mean: over `e += g`", "≤ 3", paired_ratio(decode, add)
    sign = timer(sign_with_error(sizes, g))
    yield "sign encode with its error: over `e += g`", "≤ 2", paired_ratio(sign, add)
    for spec in STEP_SPECS:
        what = f"whole step at 4 ranks, `{spec.removesuffix(',period=1e6')}`: over `e += g`"
        target = STEP_TARGETS.get(spec.split(":")[0], "")
        yield what, target, paired_ratio(phases(spec, 4, slice(2)), add)


def scaling() -> Iterator[Row]:
    def step(sizes: list[int]) -> Timer:
        rank, gradient = Rank("topk", Echo(2), sizes), torch.randn(sum(sizes))
        return lambda _: sum(rank.step(gradient))

    for what, large, small in [
        ("2.56M to 25.6M entries", [ENTRIES], [ENTRIES // 10]),
        ("25.6M to 256M entries", [ENTRIES * 10], [ENTRIES]),
        ("1,000 to 10,000 tensors of 2,560 entries", [2560] * 10_000, [2560] * 1000),
        ("1,000 to 10,000 tensors, 25.6M entries in all", [2560] * 10_000, [25_600] * 1000),
    ]:
        yield f"time of a step, from {what}", "≤ 12", paired_ratio(step(large), step(small), 7)


def hard_inputs() -> Iterator[Row]:
    rank, usual = Rank("topk", Echo(2), [ENTRIES]), torch.randn(ENTRIES)
    rank.step(torch.zeros(ENTRIES))

    def encode(gradient: torch.Tensor, _: int) -> float:
        rank.gradient.copy_(gradient)
        taken = seconds(rank.send)
        rank.synchronizer.step.abandon()  # The residual stays zero, so the input keeps its pattern.
        return taken

    position, rising = torch.arange(ENTRIES), usual.abs().sort().values
    inputs = {
        "all-equal": [torch.ones(ENTRIES)],
        "all-zero": [torch.zeros(ENTRIES)],
        "sorted": [rising, rising.flip(0)],
        "periodic": [(position % period).float() for period in (2, 64, 100, 3072, 65_536)],
    }
    for name, variants in inputs.items():
        worst = max(paired_ratio(partial(encode, x), partial(encode, usual), 7) for x in variants)
        yield f"encoding {name} input: over Gaussian", "≤ 4", worst


def liec_growth() -> Iterator[Row]:
    gradient = torch.randn(BUCKET)

    def sent(spec: str, transport: Transport) -> int:
        rank = Rank(spec, transport, [BUCKET])
        for _ in range(2):
            rank.step(gradient)
        return rank.synchronizer.stats()["bytes_sent"]

    for spec in ("liec:codec=sign", "liec:codec=topk"):
        two, many = (statistics.mean(run_ranks(n, partial(sent, spec))) for n in (2, 64))
        yield f"bytes of a rank's compressed steps, 2 to 64 ranks, `{spec}`", "< 2.1", many / two


def draw(found: dict[str, Any]) -> dict[str, str]:
    columns = found["on data"]
    rows = [
        [*row[0][:2], *(f"{figure:,.1f}" for *_, figure in row)]
        for row in zip(*columns.values(), strict=True)
    ]
    others = [[what, target, f"{figure:.2f}"] for what, target, figure in found["others"]]
    return {
        "data": markdown(["what", "target", *columns], rows),
        "scaling": markdown(["what", "target", "measured"], others),
    }


def main() -> None:
    args = records.parser("benchmarks.speed", __doc__).parse_args()
    torch.set_num_threads(1)
    found = {
        "on data": {name: list(on_data(*stream)) for name, stream in streams().items()},
        "others": [*scaling(), *hard_inputs(), *liec_growth()],
    }
    print(*draw(records.save(args.records, "speed", found)).values(), sep="\n")


if __name__ == "__main__":
    main()
