"""One training run."""

import logging
import time
from collections.abc import Callable
from itertools import count
from typing import Any, NamedTuple

import torch

from benchmarks import peers
from benchmarks.convergence.catalog import TASKS
from benchmarks.convergence.tasks import GPT, source
from benchmarks.in_process import Compressed, run_ranks
from slimgrad import parse_spec
from slimgrad.comm.transport import Transport
from slimgrad.config.settings import Spec
from slimgrad.diagnostics.meter import COUNTERS, ring_bytes
from slimgrad.methods.auto import choose
from slimgrad.methods.blockwise import RAMP
from slimgrad.optimizer.ensemble import Optimizers
from slimgrad.synchronizer import Synchronizer

RANKS = 4
ALONE = "alone"  # In place of a spec: one rank, or one node, that never communicates.
Watch = Callable[[int, Synchronizer], None] | None  # Is shown rank 0 after each step.


class Run(NamedTuple):
    task: str
    spec: str
    rate: float
    momentum: float
    seed: int
    steps: int
    ranks: int = RANKS


def prepare(run: Run) -> tuple[torch.nn.Module, torch.optim.Optimizer]:
    torch.manual_seed(run.seed)
    model = TASKS[run.task].model()
    optimizer = TASKS[run.task].optimizer(model, run.rate, run.momentum)

    def clip(*_: object) -> None:  # As a hook, it follows the reduction, whoever makes that.
        torch.nn.utils.clip_grad_norm_(model.parameters(), TASKS[run.task].clip, foreach=True)

    if TASKS[run.task].clip:
        optimizer.register_step_pre_hook(clip)
    return model, optimizer


def spelled_out(spec: str) -> str:
    """So that a change of default is not mistaken for a finished run."""
    return spec if spec == ALONE or peers.is_peer(spec) else str(parse_spec(spec))


def chosen(task: str, spec: str, momentum: float) -> Spec:
    """Return what `spec` means for the task's optimizer."""
    model = TASKS["llama" if TASKS[task].pretrained else task].model()  # This needs no download.
    optimizers = Optimizers(TASKS[task].optimizer(model, 0.1, momentum))
    return choose(parse_spec(spec), optimizers, sharded=False)


def momentum_in_effect(task: str, spec: str, momentum: float) -> float:
    """The script's, or the method's cap on it."""
    if spec == ALONE or peers.is_peer(spec):
        return momentum
    cap = chosen(task, spec, momentum).momentum
    return min(momentum, cap) if isinstance(cap, float) else momentum


def fit(
    run: Run,
    rank: int,
    model: torch.nn.Module,
    optimizer: torch.optim.Optimizer,
    step: Callable[[], Any],
    backward: Callable[[torch.Tensor], Any] = torch.Tensor.backward,
    batches: int = 1,
) -> None:
    """With several `batches`, it takes those of the next ranks too."""
    generators = [source(run.seed, rank + i) for i in range(batches)]
    peak = optimizer.param_groups[0]["lr"]
    lockstep = not (run.spec.startswith("local_steps") or peers.is_peer(run.spec))
    if schedule_free := "train_mode" in optimizer.param_groups[0]:
        optimizer.train()
    for done in range(run.steps):
        for group in optimizer.param_groups:
            group["lr"] = peak * TASKS[run.task].schedule(done, run.steps)
        optimizer.zero_grad()
        backward(TASKS[run.task].loss(model, *generators))
        step()
        if lockstep and next(model.parameters()).isnan().all():  # Then it is so on every rank.
            return
    if schedule_free:
        optimizer.eval()


def train(run: Run, points: int = 0, watch: Watch = None) -> tuple[torch.nn.Module, dict[str, Any]]:
    """Return the final model and rank 0's stats, with a `curve` of so many test scores."""
    if run.spec == ALONE:
        model, optimizer = prepare(run)
        fit(run, 0, model, optimizer, optimizer.step, batches=run.ranks)
        return model, {"bytes_sent": 0, "dense_bytes": 0}

    # The mean of the ranks' gradients is that of their joined batches, which is quicker to take.
    joined = run.ranks if isinstance(TASKS[run.task], GPT) and run.spec.startswith("none:") else 1

    def rank(transport: Transport) -> tuple[torch.nn.Module, dict[str, int]]:
        model, optimizer = prepare(run)
        if peers.is_peer(run.spec):
            compressed = peers.build(run.spec, transport, optimizer)
        else:
            trained = [(name, p) for name, p in model.named_parameters() if p.requires_grad]
            compressed = Compressed(run.spec, transport, optimizer, trained)
        curve, steps, early = [], count(1), {}

        def step() -> None:
            compressed.step()
            if (done := next(steps)) == RAMP:
                early.update(compressed.stats())
            if watch and transport.rank == 0:
                watch(done, compressed.synchronizer)
            if points and done % max(run.steps // points, 1) == 0:
                with compressed.evaluating():
                    if transport.rank == 0:
                        curve.append([done, round(TASKS[run.task].score(model, "test"), 4)])

        fit(run, transport.rank, model, optimizer, step, batches=joined)
        compressed.average_parameters()
        stats = {key: compressed.stats()[key] for key in COUNTERS}
        if early and run.steps > RAMP and joined == 1:
            stats["later"] = {key: stats[key] - early[key] for key in ("bytes_sent", "dense_bytes")}
        return model, stats | ({"curve": curve} if points else {})

    model, stats = run_ranks(run.ranks // joined, rank)[0]
    if joined > 1:
        trained = (p for p in model.parameters() if p.requires_grad)
        sent = run.steps * ring_bytes(sum(p.nbytes for p in trained), joined)
        stats |= dict.fromkeys(("bytes_sent", "bytes_received", "dense_bytes"), sent)
    return model, stats


def measure(run: Run, points: int = 0, watch: Watch = None) -> dict[str, Any]:
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    logging.getLogger("slimgrad").setLevel(logging.ERROR)
    start = time.process_time()
    model, stats = train(run, points, watch)
    stats["core_seconds"] = round(time.process_time() - start)
    with torch.no_grad():
        return {split: TASKS[run.task].score(model, split) for split in ("tune", "test")} | stats
