"""Peak memory, saved bytes and step time of whole models, at `auto` and for peers, on one thread.

The peak is the process's, above the weights, their gradients and the batch. The step holds the
model's output to its end, as ``output = model(**batch); output.loss.backward()`` does. Under
"Trainer" it is Hugging Face's own training step, with bf16 autocast.
"""

import copy
import ctypes
import multiprocessing
import statistics
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import torch
import transformers as hf
from torch import nn
from torch._inductor.compile_fx import compile_fx
from tqdm import tqdm

import slimgrad
from benchmarks import records
from benchmarks.dropit.chunked import chunk_loss
from benchmarks.dropit.models import LARGE_VOCABULARY, MORE_SHAPES, SHAPES
from benchmarks.harness import markdown
from benchmarks.memory import resident
from slimgrad.dropit.checkpointing import checkpoint_blocks
from slimgrad.dropit.internals import running_node
from slimgrad.dropit.logits import Logits
from slimgrad.plan.timing import seconds

Found = dict[str, float | None]  # By kind of figure and variant, as in "peak auto".

RECORD = "dropit/cost"
DTYPES = "fp32", "bf16"
MODELS = SHAPES | MORE_SHAPES
CASES = [(shape, dtype) for dtype in DTYPES for shape in SHAPES]
CASES += [("Llama", "Trainer"), (LARGE_VOCABULARY, "fp32"), (LARGE_VOCABULARY, "Trainer")]
CHUNKED = "checkpointing + chunked loss"
# The first of each is what the others' times are relative to.
GROUPS = {
    "eager": ("stock", "auto", "checkpointing", CHUNKED, "auto + checkpointing"),
    "compiled": ("stock", "auto", "compile", "compile + auto", "compile + budget 0.1"),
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
        elif part == "chunked loss":
            chunk_loss(twin)
        elif part.startswith(("auto", "0.")):
            slimgrad.apply_dropit(twin, part)
    if "budget" in name:
        return torch.compile(twin, fullgraph=True, backend=partial(_budgeted, name.split()[-1]))
    return torch.compile(twin, fullgraph=True) if name.startswith("compile") else twin


def _budgeted(budget: str, graph: torch.fx.GraphModule, inputs: list) -> object:
    """As a backend of its own, so that Dynamo does not reuse the code of another budget."""
    with torch._functorch.config.patch(activation_memory_budget=float(budget)):
        return compile_fx(graph, inputs)


def step(model: nn.Module, batch: dict, dtype: str) -> None:
    with torch.autocast("cpu", enabled=dtype == "bf16"):
        output = model(**batch)
    output.loss.backward()


def stepping(model: nn.Module, batch: dict, dtype: str) -> Callable[[], object]:
    if dtype != "Trainer":
        return partial(step, model, batch, dtype)
    with tempfile.TemporaryDirectory() as folder:
        trainer = hf.Trainer(model, hf.TrainingArguments(folder, use_cpu=True, bf16=True))
    trainer.current_gradient_accumulation_steps = 1
    return partial(trainer.training_step, trainer.accelerator.prepare(model), batch)


def saved_bytes(run: Callable[[], object], held: list[torch.Tensor]) -> int:
    """Run a step. What the script has `held` anyway does not count."""
    saved = {}

    def note(x: torch.Tensor) -> torch.Tensor:
        if type(x) is not Logits and running_node() is None:
            saved[torch._C._data_address(x)] = x.untyped_storage().nbytes()
        return x.detach()

    with torch.autograd.graph.saved_tensors_hooks(note, lambda x: x):
        run()
    for x in held:
        saved.pop(torch._C._data_address(x), None)
    return sum(saved.values())


def measure(shape: str, dtype: str, group: str, rounds: int) -> Found:
    libc = ctypes.CDLL(None)
    libc.mallopt(_MMAP_THRESHOLD, 1 << 16)  # Freed tensors then leave the process.
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    torch.manual_seed(0)
    model, batch = MODELS[shape]()
    for weights in model.parameters():
        weights.grad = torch.zeros_like(weights)
    steps, found = {}, {}
    for name in GROUPS[group]:
        steps[name] = stepping(variant(name, model.train()), batch, dtype)
        if rounds or "compile" in name:  # Compiling and loading kernels must not count.
            steps[name]()
        else:
            small, few = MODELS[shape](small=True)
            stepping(variant(name, small), few, dtype)()
        libc.malloc_trim(0)
        before = resident("VmRSS")
        Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
        saved = saved_bytes(steps[name], [*model.parameters(), *batch.values()])
        found |= {f"peak {name}": resident("VmHWM") - before, f"saved {name}": saved}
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


_LOWER = {("Llama", "fp32"): 6.5, ("Llama", "Trainer"): 6, (LARGE_VOCABULARY, "fp32"): 12}


def misses(group: str, shape: str, dtype: str, found: Found) -> list[str]:
    lower = {name: found["peak stock"] / found[f"peak {name}"] for name in GROUPS[group]}
    targets = {}
    if group == "compiled":
        targets["peak within 15% of eager"] = 1.15 * lower["compile + auto"] >= lower["auto"]
    elif group == "eager":
        least, peer = _LOWER.get((shape, dtype), 3), max(lower["checkpointing"], lower[CHUNKED])
        either = max(lower["auto"], lower["checkpointing"])
        targets[f"peak {least}x lower"] = lower["auto"] >= least
        targets["peak at most the peers'"] = lower["auto"] >= peer
        targets["together lower than either"] = lower["auto + checkpointing"] > either
        if dtype == "fp32":
            targets["saved 10x smaller"] = found["saved stock"] >= 10 * found["saved auto"]
        if found["time auto"]:
            targets["time within +12%"] = found["time auto"] <= 1.12
            targets["faster than checkpointing"] = found["time auto"] < found["time checkpointing"]
    return [f"{shape}, {dtype}: {target}" for target, met in targets.items() if not met]


def main() -> None:
    parser = records.parser("benchmarks.dropit.cost", __doc__)
    parser.add_argument("--model", choices=MODELS, action="append", help="default: all")
    parser.add_argument(
        "--dtype", choices=(*DTYPES, "Trainer"), action="append", help="default: all"
    )
    parser.add_argument("--group", choices=GROUPS, default="eager")
    parser.add_argument("--rounds", type=int, default=5, help="of timing; 0 gives memory alone")
    args = parser.parse_args()
    if args.rounds < 0:
        parser.error("--rounds is 0 or more")
    cases = [c for c in CASES if c[0] in (args.model or MODELS) and c[1] in (args.dtype or c)]
    if not cases:
        parser.error(f"the cases are {'; '.join(map(', '.join, CASES))}")
    results, missed = {}, []
    for shape, dtype in tqdm(cases, unit="model"):
        # In a new process, whose heap holds nothing of the last model.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            found = pool.submit(measure, shape, dtype, args.group, args.rounds).result()
        results[f"{shape}, {dtype}"] = found
        records.save(args.records, RECORD, {args.group: results}, partial=True)
        missed += misses(args.group, shape, dtype, found)
    print(*tables(args.group, results).values(), sep="\n")
    sys.exit("\n".join(["Missed:", *missed]) if missed else 0)


if __name__ == "__main__":
    main()
