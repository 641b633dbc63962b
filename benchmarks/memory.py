"""Peak memory of training a GPT of 25M parameters, beyond the same with no reduction at all."""

import multiprocessing
import os
import re
from pathlib import Path

import torch

from benchmarks import records
from benchmarks.convergence.tasks import GPT, ByteGPT
from benchmarks.harness import markdown
from benchmarks.in_process import Compressed
from slimgrad import parse_spec
from slimgrad.plan.timing import Echo

MB = 1e6


def resident(field: str) -> int:
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def train(spec: str | None, width: int, dtype: torch.dtype) -> int:
    # A short text keeps activations from hiding what the reduction itself needs.
    task, model = GPT(), ByteGPT(width, layers=8, heads=8, context=8).to(dtype)
    task.batch, task.context = 1, 8
    stepper = optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
    if spec:
        stepper = Compressed(spec, Echo(2), optimizer, model.named_parameters())
    for _ in range(3):
        optimizer.zero_grad()
        task.loss(model, torch.Generator()).backward()
        stepper.step()
    return sum(p.numel() for p in model.parameters())


def measure(spec: str | None, dtype: torch.dtype) -> dict[str, int]:
    """Return the memory with all code loaded, the peak above that, and the model's entries."""
    torch.set_num_threads(1)
    train(spec, 16, dtype)
    loaded = resident("VmRSS")
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    entries = train(spec, 512, dtype)
    return {"loaded": loaded, "peak": resident("VmHWM") - loaded, "entries": entries}


def draw(found: dict[str, dict[str, dict[str, int]]]) -> dict[str, str]:
    bucket, rows = 4 * parse_spec("topk").bucket_size, []
    for dtype, runs in found.items():
        extra, code = (runs["topk"][key] - runs["stock"][key] for key in ("peak", "loaded"))
        residual = 4 * runs["topk"]["entries"]
        sizes = (f"{size / MB:.0f} MB" for size in (code, extra, residual))
        rows.append([dtype, *sizes, f"{(extra - residual) / bucket:.2f}", "≤ 2"])
    head = ["gradients", "loaded code", "extra peak", "residual", "the rest, in buckets", "target"]
    return {"peak": markdown(head, rows)}


def main() -> None:
    args = records.parser("benchmarks.memory", __doc__).parse_args()
    os.environ["MALLOC_MMAP_THRESHOLD_"] = "65536"  # Freed tensors then leave the process at once.
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        found = {
            name: {spec or "stock": pool.apply(measure, (spec, dtype)) for spec in (None, "topk")}
            for name, dtype in (("float32", torch.float32), ("bfloat16", torch.bfloat16))
        }
    print(*draw(records.save(args.records, "memory", found)).values())


if __name__ == "__main__":
    main()
