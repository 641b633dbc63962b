"""Tests the Triton kernels on this machine's GPU, then times them against their peers."""

import argparse
import sys
from functools import partial

import torch

from benchmarks.harness import ENTRIES, paired_ratio
from benchmarks.speed import BUCKET, STEP_SPECS, torch_topk
from slimgrad import kernels
from slimgrad.dropit import forms
from slimgrad.kernels import selfcheck
from slimgrad.plan.timing import Echo, Rank, seconds

DTYPES = torch.float32, torch.bfloat16, torch.half, torch.double


def check(device: torch.device) -> None:
    from slimgrad.kernels import cuda

    for sizes in [(3,), (64,), (4500, 1, 70, 2100), (1_000_003, 5, 300_000), (7,) * 300]:
        with torch.cuda.stream(torch.cuda.Stream()):
            selfcheck.compare(cuda, device, sizes, DTYPES)
    print("The kernels equal the reference.")
    for spec in ("topk", "topk:two_way=true,values=int8", "liec", "momentum_delta"):
        rank = Rank(spec, Echo(4), [BUCKET, 100_000], "cuda")
        for _ in range(2):
            rank.step(torch.randn_like(rank.gradient))
        torch.cuda.set_sync_debug_mode("error")
        rank.send()
        torch.cuda.set_sync_debug_mode("default")
    print("Encoding never waits for the device.\n")


def time_them(device: torch.device) -> None:
    e, g = torch.randn(2, ENTRIES, device=device)
    work = {"`torch.topk`, density 0.01": partial(torch_topk, e, g, 0.01, BUCKET)}
    for name, form in {
        "DropIT at 0.9": partial(forms.largest, g, 0.9, g.dtype),
        "a mask": partial(forms.mask, g, 1.0),
        "4 bits": partial(forms.quantized, g, 4),
    }.items():
        work[f"{name}, stored and restored"] = lambda form=form: (s := form()).restore(*s.payload)
    timers = {name: lambda _, action=action: seconds(action) for name, action in work.items()}
    for spec in STEP_SPECS:
        rank = Rank(spec, Echo(4), [ENTRIES], "cuda")
        timers[f"a whole step at 4 ranks, `{spec}`"] = lambda _, rank=rank: sum(rank.step(g))
    print(f"| {torch.cuda.get_device_name()}, {ENTRIES:,} entries | over `e += g` |\n|---|---|")
    for name, timer in timers.items():
        print(f"| {name} | {paired_ratio(timer, lambda _: seconds(lambda: e.add_(g))):.1f} |")


def main() -> None:
    argparse.ArgumentParser("python -m benchmarks.gpu", description=__doc__).parse_args()
    if not torch.cuda.is_available():
        sys.exit(
            "torch sees no GPU. scripts/test tests/kernels interprets the kernels without one."
        )
    device = torch.device("cuda", torch.cuda.current_device())
    check(device)
    assert kernels._backend(device) is not kernels.reference
    time_them(device)


if __name__ == "__main__":
    main()
