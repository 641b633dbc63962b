"""DeepSpeed on two real ranks: bytes at the network interface, and the GPT task's loss.

The ranks run in a network namespace of their own, so its loopback counter sees nothing else.
It needs Linux with `unshare` and `ip`.
"""

import argparse
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from benchmarks import records
from benchmarks.convergence.catalog import TASKS
from benchmarks.convergence.tasks import GPT, ByteGPT
from benchmarks.convergence.training import Run, fit, prepare
from benchmarks.harness import markdown

TOPK = "topk:density=0.01"
ENTRIES = {
    0: [TOPK, "auto:ramp=0"],
    1: [TOPK, f"{TOPK},weights=sign"],
    2: [TOPK, f"{TOPK},weights=sign", f"{TOPK},weights=topk", "auto:weights=sign"],
    3: [TOPK],
}
STEPS = 4


def engine_for(model: torch.nn.Module, optimizer: Any, stage: int, entry: str | None) -> Any:
    import ds_plugins

    config = {
        "train_micro_batch_size_per_gpu": 1,
        "gradient_clipping": 0.0,
        "zero_optimization": {"stage": stage, "reduce_bucket_size": 2**22},
        "compressed_communication": entry,
    }
    return ds_plugins.initialize(model=model, optimizer=optimizer, config=config)[0]


def on_the_link() -> float:
    """Return the bytes that each rank has sent so far, TCP and IP headers included."""
    dist.barrier()
    line = next(x for x in Path("/proc/net/dev").read_text().splitlines() if "lo:" in x)
    dist.barrier()
    return int(line.split(":")[1].split()[8]) / dist.get_world_size()


def bytes_of_a_step(stage: int, entry: str | None) -> tuple[float, float]:
    """Return the interface's count and that of stats()."""
    import ds_plugins

    torch.manual_seed(0)
    task, model = GPT(), ByteGPT(width=384, layers=6, heads=6, context=GPT.context)
    task.batch, generator = 1, torch.Generator().manual_seed(dist.get_rank())
    engine = engine_for(model, task.optimizer(model, 1e-3, 0.9), stage, entry)
    marks = []
    for steps in (2, STEPS):
        for _ in range(steps):
            engine.backward(task.loss(engine, generator))
            engine.step()
        marks.append((on_the_link(), ds_plugins.stats(engine)["bytes_sent"] if entry else 0))
    return (marks[1][0] - marks[0][0]) / STEPS, (marks[1][1] - marks[0][1]) / STEPS


def final_loss(entry: str | None) -> float:
    run = Run("gpt", "", 0.003, 0.5, seed=0, steps=GPT.steps)
    model, optimizer = prepare(run)
    engine = engine_for(model, optimizer, 2, entry)
    fit(run, dist.get_rank(), engine, optimizer, engine.step, engine.backward)
    with torch.no_grad():
        return TASKS["gpt"].score(model, "test")


def as_a_rank(folder: Path) -> None:
    import deepspeed

    # Otherwise ranks on one machine reduce through shared memory, which no interface counts.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    deepspeed.utils.logger.setLevel("ERROR")
    deepspeed.init_distributed("gloo")
    found = {
        "bytes": {
            str(stage): {entry or "stock": bytes_of_a_step(stage, entry) for entry in (None, *own)}
            for stage, own in ENTRIES.items()
        },
        "loss": {entry or "stock": final_loss(entry) for entry in (None, *ENTRIES[2])},
    }
    if dist.get_rank() == 0:
        print(*draw(records.save(folder, "deepspeed_link", found)).values(), sep="\n")


def draw(found: dict[str, dict[str, Any]]) -> dict[str, str]:
    rows = []
    for stage, entries in found["bytes"].items():
        (_, (stock, _)), *others = entries.items()
        rows.append([stage, "stock", f"{stock / 1e6:.1f}", "", ""])
        for entry, (link, counted) in others:
            figures = f"{link / 1e6:.2f}", f"{stock / link:.1f}x", f"{counted / link:.3f}"
            rows.append([stage, f"`{entry}`", *figures])
    head = ["stage", "entry", "MB a step", "fewer than stock", "`stats()` over the counter"]
    losses = [[e if e == "stock" else f"`{e}`", f"{x:.3f}"] for e, x in found["loss"].items()]
    return {
        "bytes": markdown(head, rows),
        "loss": markdown(["entry, at stage 2", "test loss"], losses),
    }


def main() -> None:
    parser = records.parser("benchmarks.deepspeed_link", __doc__)
    parser.add_argument("--local_rank", help=argparse.SUPPRESS)
    if (args := parser.parse_args()).local_rank is not None:
        as_a_rank(args.records)
        return
    isolated = ["unshare", "-rn", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
    launcher = [str(Path(sys.executable).with_name("deepspeed")), "--num_accelerators", "2"]
    env = os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo", "DS_ACCELERATOR": "cpu"}
    ranks = ["--module", "benchmarks.deepspeed_link", *sys.argv[1:]]
    sys.exit(subprocess.call([*isolated, *launcher, *ranks], env=env))


if __name__ == "__main__":
    main()
