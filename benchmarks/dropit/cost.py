"""Peak memory, saved bytes and step time of whole models, at `auto` and for peers, on one thread.

The peak is the process's, above the weights, their gradients and the batch. The step holds the
model's output to its end, as ``output = model(**batch); output.loss.backward()`` does.
"""

import copy
import ctypes
import multiprocessing
import statistics
import sys
from concurrent.futures import ProcessPoolExecutor
from contextlib import nullcontext
from functools import partial
from pathlib import Path

import torch
from torch import nn
from torch._inductor.compile_fx import compile_fx
from tqdm import tqdm

import slimgrad
from benchmarks import records
from benchmarks.dropit.models import SHAPES
from benchmarks.harness import markdown
from benchmarks.memory import resident
from slimgrad.dropit.checkpointing import checkpoint_blocks
from slimgrad.plan.timing import seconds

Found = dict[str, float | None]  # By kind of figure and variant, as in "peak auto".

RECORD = "dropit/cost"
DTYPES = "fp32", "bf16"
# The first of each is what the others' times are relative to.
GROUPS = {
    "eager": ("stock", "auto", "checkpointing", "auto + checkpointing"),
    "compiled": ("stock", "compile", "compile + auto", "compile + budget 0.1"),
    "levels": ("stock", "0.7", "0.7,other_layers=quantize", "auto,bits=3", "auto,bits=8"),
}
_TITLES = {"peak": "peak, lower by", "saved": "saved, smaller by", "time": "forward and backward"}
_TRIM, _MMAP_THRESHOLD, _MMAP_MAX = -1, -3, -4  # Of glibc's mallopt.


def variant(name: str, model: nn.Module) -> nn.Module:
    """Return a twin that shares the weights."""
    twin = copy.deepcopy(model, {id(p): p for p in model.parameters()})
    for part in name.split(" + "):
        if part == "checkpointing":
            checkpoint_blocks(twin)
        elif part.startswith(("auto", "0.")):
            slimgrad.apply_dropit(twin, part)
    if "budget" in name:
        return torch.compile(twin, fullgraph=True, backend=partial(_budgeted, name.split()[-1]))
    return torch.compile(twin, fullgraph=True) if name.startswith("compile") else twin


def _budgeted(budget: str, graph: torch.fx.GraphModule, inputs: list) -> object:
    """As a backend of its own, so that Dynamo does not reuse the code of another budget."""
    with torch._functorch.config.patch(activation_memory_budget=float(budget)):
        return compile_fx(graph, inputs)


def step(model: nn.Module, batch: dict, dtype: str, saved: dict | None = None) -> None:
    def note(x: torch.Tensor) -> torch.Tensor:
        saved[torch._C._data_address(x)] = x.untyped_storage().nbytes()
        return x.detach()

    hooks = torch.autograd.graph.saved_tensors_hooks(note, lambda x: x)
    with torch.autocast("cpu", enabled=dtype == "bf16"), nullcontext() if saved is None else hooks:
        output = model(**batch)
    for held in (*model.parameters(), *batch.values(), output.logits) if saved else ():
        saved.pop(torch._C._data_address(held), None)  # The script holds these anyway.
    output.loss.backward()


def measure(shape: str, dtype: str, group: str, rounds: int) -> Found:
    libc = ctypes.CDLL(None)
    libc.mallopt(_MMAP_THRESHOLD, 1 << 16)  # Freed tensors then leave the process.
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    torch.manual_seed(0)
    model, batch = SHAPES[shape]()
    for weights in model.parameters():
        weights.grad = torch.zeros_like(weights)
    steps, found = {}, {}
    for name in GROUPS[group]:
        steps[name], saved = partial(step, variant(name, model.train()), batch, dtype), {}
        if rounds or "compile" in name:  # Compiling and loading kernels must not count.
            steps[name]()
        else:
            small, few = SHAPES[shape](small=True)
            step(variant(name, small), few, dtype)
        libc.malloc_trim(0)
        before = resident("VmRSS")
        Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
        steps[name](saved)
        found |= {f"peak {name}": resident("VmHWM") - before, f"saved {name}": sum(saved.values())}
    if not rounds:  # So that no recorded time outlives its run.
        return found | {f"time {name}": None for name in steps}
    # Page faults would flatter whoever uses less.
    libc.mallopt(_MMAP_MAX, 0)
    libc.mallopt(_TRIM, -1)
    table = [[seconds(each) for each in steps.values()] for _ in range(rounds + 1)][1:]
    ratios = zip(*([row[0], *(time / row[0] for time in row[1:])] for row in table), strict=True)
    return found | {f"time {k}": statistics.median(v) for k, v in zip(steps, ratios, strict=False)}


def cell(kind: str, name: str, found: Found) -> str:
    if (own := found[f"{kind} {name}"]) is None:
        return ""
    if kind == "time":
        return f"{own:.2f} s" if name == "stock" else f"{round(100 * (own - 1)):+}%"
    return f"{own / 1e6:,.0f} MB" if name == "stock" else f"{found[f'{kind} stock'] / own:.1f}x"


def tables(group: str, results: dict[str, Found]) -> dict[str, str]:
    drawn, names = {}, GROUPS[group]
    for kind, title in _TITLES.items():
        rows = [[case, *(cell(kind, n, found) for n in names)] for case, found in results.items()]
        if rows := [row for row in rows if row[1]]:
            drawn[kind] = markdown([title, *names], rows)
    return drawn


def draw(groups: dict[str, dict[str, Found]]) -> dict[str, str]:
    if missing := {"eager", "compiled"} - groups.keys():
        sys.exit(f"Run python -m benchmarks.dropit.cost --publish --group {min(missing)}")
    rows = [
        [case, name, *(cell(kind, name, found) for kind in _TITLES)]
        for case, found in groups["compiled"].items()
        for name in GROUPS["compiled"][1:]
    ]
    compiled = markdown(["model", "against eager stock", *_TITLES.values()], rows)
    return tables("eager", groups["eager"]) | {"compiled": compiled}


def misses(shape: str, dtype: str, found: Found) -> list[str]:
    lower, peer = (found["peak stock"] / found[f"peak {k}"] for k in ("auto", "checkpointing"))
    together = found["peak stock"] / found["peak auto + checkpointing"]
    targets = {
        "peak 3x lower": lower >= 3 or shape not in ("Llama", "ResNet-50"),
        "peak at most checkpointing's": lower >= peer,
        "together lower than either": together > max(lower, peer),
        "saved 10x smaller": found["saved stock"] >= 10 * found["saved auto"] or dtype != "fp32",
    }
    if found["time auto"]:
        targets["time within +15%"] = found["time auto"] <= 1.15
        targets["faster than checkpointing"] = found["time auto"] < found["time checkpointing"]
    return [f"{shape}, {dtype}: {target}" for target, met in targets.items() if not met]


def main() -> None:
    parser = records.parser("benchmarks.dropit.cost", __doc__)
    parser.add_argument("--model", choices=SHAPES, action="append", help="default: all")
    parser.add_argument("--dtype", choices=DTYPES, action="append", help="default: both")
    parser.add_argument("--group", choices=GROUPS, default="eager")
    parser.add_argument("--rounds", type=int, default=5, help="of timing; 0 gives memory alone")
    args = parser.parse_args()
    if args.rounds < 0:
        parser.error("--rounds is 0 or more")
    cases = [(shape, dtype) for dtype in args.dtype or DTYPES for shape in args.model or SHAPES]
    results, missed = {}, []
    for shape, dtype in tqdm(cases, unit="model"):
        # In a new process, whose heap holds nothing of the last model.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            found = pool.submit(measure, shape, dtype, args.group, args.rounds).result()
        results[f"{shape}, {dtype}"] = found
        records.save(args.records, RECORD, {args.group: results}, partial=True)
        missed += misses(shape, dtype, found) if args.group == "eager" else []
    print(*tables(args.group, results).values(), sep="\n")
    sys.exit("\n".join(["Missed:", *missed]) if missed else 0)


if __name__ == "__main__":
    main()
