"""The kernels' time on one large tensor, against their peers."""

import statistics
from collections.abc import Callable, Iterator
from functools import partial

import torch

from benchmarks.harness import ENTRIES
from benchmarks.speed import BUCKET, STEP_SPECS, torch_topk
from slimgrad import kernels
from slimgrad.dropit import forms
from slimgrad.plan.timing import Echo, Rank, seconds


def _timers(e: torch.Tensor, g: torch.Tensor) -> Iterator[tuple[str, Callable[[], float]]]:
    def timed(action: Callable[..., object], *arguments: object) -> Callable[[], float]:
        return partial(seconds, partial(action, *arguments))

    def phases(spec: str, count: int) -> Callable[[], float]:
        rank = Rank(spec, Echo(4), [len(g)], g.device.type, adam=spec.startswith("auto"))
        return lambda: sum(rank.step(torch.randn_like(g))[:count])

    def there_and_back(form: Callable[..., forms.Stored], *settings: object) -> None:
        form(narrow, *settings).restore()

    narrow = g[: len(g) // 1024 * 1024].bfloat16().view(-1, 1024)
    for name, bucket in ("by bucket", BUCKET), ("at once", len(g)):
        yield f"`torch.topk` at density 0.01, {name}", timed(torch_topk, e, g, 0.01, bucket)
    yield "add, select and encode, by bucket", phases("topk", 1)
    yield "add, select and encode, at once", phases(f"topk:bucket_size={len(g)}", 1)
    for spec in ("auto", f"auto:bucket_size={len(g)}", *STEP_SPECS):
        if spec != "co3":  # Its entropy coder runs on the host.
            yield f"whole step at 4 ranks, `{spec.removesuffix(',period=1e6')}`", phases(spec, 2)
    yield (
        "bf16, stored and restored: DropIT at 0.9",
        timed(there_and_back, forms.largest, -1, 0.9, narrow.dtype, True),
    )
    yield "bf16, stored and restored: a mask", timed(there_and_back, forms.mask, 1.0)
    yield "bf16, stored and restored: 4 bits", timed(there_and_back, forms.quantized, 4)


def report(device: torch.device, small: bool) -> None:
    assert kernels._backend(device) is not kernels.reference, "the self-check has failed"
    e, g = torch.randn(2, 10_000 if small else ENTRIES, device=device)

    def median(timer: Callable[[], float]) -> float:
        return statistics.median([timer() for _ in range(23)][8:])

    # Many in a row, since one is hardly longer than the wait for the device.
    addition = median(lambda: seconds(lambda: [e.add_(g) for _ in range(20)])) / 20
    print(f"\n| {len(g):,} entries | ms | over `e += g` |\n|---|---|---|")
    print(f"| `e += g` | {1e3 * addition:.2f} | 1 |")
    for name, timer in _timers(e, g):
        taken = median(timer)
        print(f"| {name} | {1e3 * taken:.2f} | {taken / addition:.1f} |", flush=True)
