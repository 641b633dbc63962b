"""What the ranks measure, for one kind of job at a time."""

import ctypes
import gc
import re
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from benchmarks.convergence.catalog import TASKS
from benchmarks.convergence.tasks import GPT, ByteGPT, rate_factor
from benchmarks.link import network
from benchmarks.nodes.jobs import (
    APART,
    AUTO,
    CAN_BE_THRIFTY,
    KINDS,
    LOCAL,
    NODE_SIZE,
    OURS,
    STOCK,
    THRIFTY,
    Job,
)
from slimgrad import parse_spec

_CYCLE = 10  # Steps, within which each periodic message falls due.
_EARLY = 6  # More steps at the start, in which they fall due sooner.
_MMAP_THRESHOLD = -3  # mallopt's name for it.


def _model() -> ByteGPT:
    torch.manual_seed(0)
    return ByteGPT(width=384, layers=6, heads=6, context=GPT.context)


def _start(
    kind: str, way: str, dtype: str, rank: int, batch: int
) -> tuple[Job, Callable[[], None]]:
    task, generator = GPT(), torch.Generator().manual_seed(rank)
    task.batch = batch
    job = KINDS[kind](_model(), partial(task.optimizer, rate=1e-3, momentum=0.9), way, dtype)

    def step() -> None:
        job.backward(task.loss(job.model, generator))
        job.step()

    for _ in range(2):
        step()
    return job, step


def traffic(engine: Any, rank: int, kind: str, dtypes: list[str]) -> dict[str, dict[str, float]]:
    return {dtype: _traffic(engine, rank, kind, dtype) for dtype in dtypes}


def _traffic(engine: Any, rank: int, kind: str, dtype: str) -> dict[str, float]:
    """Return the bytes that the first host sends in a step, and what rank 0's stats() says."""
    found = {}
    for way, early, steps in ((STOCK, 0, 2), (OURS, _EARLY, _CYCLE)):
        job, step = _start(kind, way, dtype, rank, batch=1)
        for _ in range(early):
            step()
        engine.barrier()
        before, counted = network.bytes_sent(), job.stats() if job.stats else {}
        for _ in range(steps):
            step()
        engine.barrier()
        found[way] = (network.bytes_sent() - before) / steps
    for key in ("bytes_sent", "dense_bytes"):
        found[key] = NODE_SIZE * (job.stats()[key] - counted[key]) / _CYCLE
    return found


def memory(engine: Any, rank: int, kind: str) -> dict[str, float]:
    """Return how far the peak of resident memory rises for a job, and what slimgrad may add."""

    def resident(key: str) -> int:
        return 1024 * int(re.search(rf"{key}:\s+(\d+)", Path("/proc/self/status").read_text())[1])

    libc, found, kept = ctypes.CDLL("libc.so.6"), {}, []
    libc.mallopt(_MMAP_THRESHOLD, 1 << 16)  # So that freed tensors leave the process.
    for way in (OURS, APART, OURS):  # The first loads the code.
        gc.collect()
        libc.malloc_trim(0)
        before = resident("VmRSS")
        kept.append(started := _start(kind, way, "fp32", rank, batch=1))
        gc.collect()
        libc.malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")
        for _ in range(3):
            started[1]()
        found[way] = resident("VmHWM") - before
    added = torch.tensor(found[OURS] - found[APART])
    dist.all_reduce(added, dist.ReduceOp.MAX)
    return {"added": int(added), "allowed": 2 * 4 * parse_spec(OURS).bucket_size}


def step_times(engine: Any, rank: int, kind: str, dtype: str, rounds: int) -> dict[str, list]:
    """Time the contenders in turn, at 100 Mbit/s. The slow ones need few rounds."""
    steps = {way: _start(kind, way, dtype, rank, GPT.batch)[1] for way in (APART, OURS)}
    ways = (STOCK, THRIFTY) if kind in CAN_BE_THRIFTY else (STOCK,)
    slow = {way: _start(kind, way, dtype, rank, GPT.batch)[1] for way in ways}

    def timed(step: Callable[[], None], count: int) -> float:
        engine.barrier()
        start = time.perf_counter()
        for _ in range(count):
            step()
        engine.barrier()
        return (time.perf_counter() - start) / count

    if rank % NODE_SIZE == 0:
        network.shape(100e6)
    pairs = [[timed(step, 3) for step in steps.values()] for _ in range(rounds)]
    found = dict(zip(steps, map(list, zip(*pairs, strict=True)), strict=True))
    found |= {way: [timed(step, 1)] for way, step in slow.items()}
    if rank % NODE_SIZE == 0:
        network.shape(None)
    return found


def far_steps(engine: Any, rank: int, kind: str, rounds: int) -> dict[str, list]:
    """Time local steps and nodes apart in turn, at 20 Mbit/s."""
    steps = {way: _start(kind, way, "fp32", rank, GPT.batch)[1] for way in (APART, LOCAL)}
    period = parse_spec(LOCAL).period

    def timed(step: Callable[[], None], count: int) -> float:
        engine.barrier()
        start = time.perf_counter()
        for _ in range(count):
            step()
        dist.all_reduce(slowest := torch.tensor(time.perf_counter() - start), dist.ReduceOp.MAX)
        return slowest.item() / count

    timed(steps[LOCAL], 2 * period)  # Kernels are loaded at their first use.
    if rank % NODE_SIZE == 0:
        network.shape(20e6)
    pairs = [[timed(step, 2 * period) for step in steps.values()] for _ in range(rounds)]
    if rank % NODE_SIZE == 0:
        network.shape(None)
    return dict(zip(steps, map(list, zip(*pairs, strict=True)), strict=True))


def final_losses(engine: Any, rank: int, kind: str, rate: float, seeds: int) -> list[float]:
    return [_final_loss(rank, kind, rate, seed) for seed in range(seeds)]


def _final_loss(rank: int, kind: str, rate: float, seed: int) -> float:
    """The Llama task of `benchmarks.convergence`, with its batches and its schedule."""
    task, generator = TASKS["llama"], torch.Generator().manual_seed(1000 * seed + rank)
    torch.manual_seed(seed)
    model, made = task.model(), []

    def make_optimizer(model: torch.nn.Module) -> torch.optim.Optimizer:
        made.append(task.optimizer(model, rate, 0.9))
        return made[0]

    clips_itself = kind.startswith("ZeRO")
    job = KINDS[kind](model, make_optimizer, AUTO, "fp32", *[task.clip] * clips_itself)
    for done in range(task.steps):
        for group in made[0].param_groups:
            group["lr"] = rate * rate_factor(done, task.steps)
        job.backward(task.loss(job.model, generator))
        if not clips_itself:
            torch.nn.utils.clip_grad_norm_(model.parameters(), task.clip)
        job.step()
    with torch.no_grad():
        return task.score(job.model, "test")
