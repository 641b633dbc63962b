"""One rank: it joins the others, with whom it may share a GPU, and runs cases until one fails."""

import faulthandler
import gc
import importlib
import json
import logging
import os
import signal
import sys
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from slimgrad import kernels

READY = "ready"
_HANG = 120  # Seconds for a case of several ranks.


class Case(NamedTuple):
    part: str
    name: str

    def __str__(self) -> str:
        return f"{self.part}: {self.name}"


class Job(NamedTuple):
    """What a case is called with. It returns a Finding or just its line, or it raises."""

    device: torch.device
    rank: int
    ranks: int
    small: bool


class Finding(NamedTuple):
    line: str
    seconds: float | None = None  # If it times something.


def cases_of(part: str) -> dict[str, Callable[[Job], Finding | str]]:
    """The most telling come first. No part imports its engine until a case runs."""
    return importlib.import_module(f"benchmarks.gpu.{part}").CASES


def assert_identical(tensors: list[torch.Tensor], group: dist.ProcessGroup | None = None) -> None:
    own = torch.cat([tensor.detach().flatten() for tensor in tensors])
    first = own.clone()
    dist.broadcast(first, dist.get_global_rank(group, 0) if group else 0, group)
    differences = int((own != first).sum())
    assert not differences, f"the replicas differ in {differences} entries"


def _job(horovod: bool, small: bool) -> Job:
    names = ("HOROVOD_RANK", "HOROVOD_SIZE") if horovod else ("RANK", "WORLD_SIZE")
    device, (rank, ranks) = torch.device("cpu"), (int(os.environ[name]) for name in names)
    if gpus := torch.cuda.device_count():
        torch.cuda.set_device(device := torch.device("cuda", rank % gpus))
        if gpus < ranks:
            # NCCL refuses two ranks of one host on one GPU. As two hosts, they talk over sockets.
            os.environ |= {"NCCL_HOSTID": f"rank{rank}", "NCCL_NET": "Socket"}
            os.environ |= {"LOCAL_RANK": str(device.index), "LOCAL_WORLD_SIZE": "1"}
    return Job(device, rank, ranks, small)


def _join(job: Job, horovod: bool, backend: str) -> Callable[[], object]:
    """Return a barrier."""
    if horovod:
        import horovod.torch as hvd

        hvd.init()
        return hvd.barrier
    if job.ranks == 1:
        return lambda: None
    dist.init_process_group(backend)

    def barrier() -> float:
        dist.all_reduce(token := torch.zeros(1, device=job.device))
        return token.item()

    return barrier


def _run(folder: Path) -> int:
    def record(case: object, **outcome: Any) -> None:
        with (folder / f"rank{job.rank}").open("a") as file:
            print(json.dumps({"case": str(case), "time": time.time(), **outcome}), file=file)

    logging.getLogger("slimgrad").setLevel(logging.ERROR)
    orders = json.loads((folder / "orders").read_text())
    job = _job(orders["horovod"], orders["small"])
    faulthandler.enable(stacks := (folder / f"stack{job.rank}").open("w"))
    faulthandler.register(signal.SIGTERM, stacks, chain=True)
    if job.ranks > 1:
        kernels._backend(job.device)  # Compiling may take longer than a hang is given.
        faulthandler.dump_traceback_later(_HANG, file=stacks, exit=True)
    barrier = _join(job, orders["horovod"], orders["backend"])
    barrier()
    record(READY)
    for case in map(Case._make, orders["cases"]):
        barrier()  # So that a failure is that of the first case which some rank has not recorded.
        if job.ranks > 1:
            faulthandler.dump_traceback_later(_HANG, file=stacks, exit=True)
        if job.rank == 0:
            with (folder / "progress").open("a") as file:
                print(case, file=file)
        try:
            found = cases_of(case.part)[case.name](job)
            if job.device.type == "cuda":
                torch.cuda.synchronize()  # A kernel's fault shows only now.
        except Exception:
            record(case, error=f"on rank {job.rank}: {traceback.format_exc()}")
            return 1
        record(case, found=Finding(found) if isinstance(found, str) else found)
        gc.collect()
        gc.freeze()  # Or each collection would go through all of torch.
    barrier()
    return 0


if __name__ == "__main__":
    os._exit(_run(Path(sys.argv[1])))  # An orderly exit would wait for ranks that may be stuck.
