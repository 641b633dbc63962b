"""One job, under a trial and then for real under each row of its table."""

import importlib
import math
import os
import sys
import time
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import slimgrad
from benchmarks.convergence.tasks import GPT, ByteGPT
from benchmarks.link import network
from benchmarks.nodes.jobs import KINDS, STOCK, Job, plain
from slimgrad.runners.command import Flags, start

STEPS = 20
HYBRID = "stock with hybrid sharding"
_RUNNERS = {"Horovod": "hvd_compress.runner", "ZeRO": "ds_plugins.__main__"}
_SECONDS = 4  # For which a row is timed, at least.


def _node_size() -> int:
    return int(os.environ.get("HOROVOD_SIZE") or os.environ["WORLD_SIZE"]) // 2


@cache
def _mesh(hybrid: bool) -> Any:
    if hybrid:
        return init_device_mesh("cpu", (2, _node_size()), mesh_dim_names=("replicate", "shard"))
    return init_device_mesh("cpu", (2 * _node_size(),))


def _fsdp(model: Any, make_optimizer: Any, way: str, _: str) -> Job:
    """Stock shards over all ranks, as most scripts do."""
    for module in (*model.blocks, model):
        fully_shard(module, mesh=_mesh(way != STOCK))
    optimizer, is_spec = make_optimizer(model), way not in (STOCK, HYBRID)
    return plain(model, optimizer, is_spec and slimgrad.register_fsdp_hook(model, optimizer, way))


def _start(kind: str, way: str, rank: int) -> Callable[[], None]:
    torch.manual_seed(0)
    task, generator = GPT(), torch.Generator().manual_seed(rank)
    task.batch, model = 16, ByteGPT(width=256, layers=4, heads=4, context=GPT.context)
    optimizer = partial(task.optimizer, rate=1e-3, momentum=0.9)
    job = (KINDS | {"FSDP2": _fsdp})[kind](model, optimizer, way, "fp32")

    def step() -> None:
        job.backward(task.loss(job.model, generator))
        job.step()

    return step


def _shape(engine: Any, rank: int, bits: float | None) -> None:
    if rank % _node_size() == 0:
        network.shape(bits)
    engine.barrier()


def trial(engine: Any, rank: int, kind: str, bits: float) -> None:
    """The result is in the log."""
    Path(sys.argv[2]).write_text("null")
    _shape(engine, rank, bits)
    runner = importlib.import_module(_RUNNERS.get(kind.split()[0], "slimgrad.runners.torchrun"))
    spec = slimgrad.parse_spec(f"auto:node_size={_node_size()}")
    start(runner.RUNNER, Flags(spec, None, None, 0, STEPS))
    step = _start(kind, STOCK, rank)
    while True:
        step()


def steps(engine: Any, rank: int, kind: str, links: list[float], rows: list[str]) -> dict[str, Any]:
    """Return each row's seconds on each link."""

    def timed(count: int) -> float:
        began = time.perf_counter()
        for _ in range(count):
            step()
        return engine.of_rank_0((time.perf_counter() - began) / count)

    found = {}
    for row in rows:
        _shape(engine, rank, None)
        ramps = row.startswith(("auto", "local_steps"))
        step = _start(kind, row + f"{',' if ':' in row else ':'}ramp=0" * ramps, rank)
        timed(10 if ramps else 2)
        found[row] = []
        for bits in links:
            _shape(engine, rank, bits)
            if row.startswith("local_steps"):
                timed(10)
                found[row].append(timed(20))
            else:
                first = timed(1)
                found[row].append(first if first > _SECONDS else timed(math.ceil(_SECONDS / first)))
    return found
