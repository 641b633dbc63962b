"""Starting ranks that may share a GPU, and running a part's cases on them."""

import faulthandler
import gc
import importlib
import logging
import os
import re
import subprocess
import sys
import traceback
from datetime import timedelta
from typing import NamedTuple

import torch
import torch.distributed as dist

from slimgrad import kernels


class Job(NamedTuple):
    """What a case is called with. It returns a line for the report, or raises."""

    device: torch.device
    rank: int
    small: bool


def launch(part: str, ranks: int, backend: str, small: bool, cases: str) -> bool:
    command = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
    command += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    command += ["-m", __name__, part, backend, str(int(small)), cases or "."]
    loopback = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    print(f"\n{part}, on {ranks} ranks over {backend}", flush=True)
    return subprocess.run(command, env=os.environ | loopback, check=False).returncode == 0


def assert_identical(tensors: list[torch.Tensor], group: dist.ProcessGroup | None = None) -> None:
    own = torch.cat([tensor.detach().flatten() for tensor in tensors])
    first = own.clone()
    dist.broadcast(first, group=group, group_src=0)
    differences = (own != first).sum()
    dist.all_reduce(differences)  # So that all ranks raise, or none.
    assert not differences, f"the replicas differ in {differences} entries"


def _join(backend: str) -> torch.device:
    device, rank = torch.device("cpu"), int(os.environ["RANK"])
    if gpus := torch.cuda.device_count():
        torch.cuda.set_device(device := torch.device("cuda", rank % gpus))
        assert kernels._backend(device) is not kernels.reference, "the self-check has failed"
        if gpus < int(os.environ["WORLD_SIZE"]):
            # NCCL refuses two ranks of one host on one GPU. As two hosts, they talk over sockets.
            os.environ |= {"NCCL_HOSTID": f"rank{rank}", "LOCAL_RANK": str(device.index)}
    dist.init_process_group(backend, timeout=timedelta(minutes=2))
    return device


def _run(part: str, backend: str, small: str, pattern: str) -> bool:
    logging.getLogger("slimgrad").setLevel(logging.ERROR)
    job, passed = Job(_join(backend), dist.get_rank(), small == "1"), True
    for name, case in importlib.import_module(f"benchmarks.gpu.{part}").CASES.items():
        if not re.search(pattern, name):
            continue
        faulthandler.dump_traceback_later(300, exit=True)
        try:
            line = case(job)
        except Exception:
            line, passed = "FAILED", False
            print(f"rank {job.rank}, {name}: {traceback.format_exc()}", file=sys.stderr, flush=True)
        if job.rank == 0:
            print(f"{name}: {line}", flush=True)
        gc.collect()
    dist.barrier()
    dist.destroy_process_group()
    return passed


if __name__ == "__main__":
    sys.exit(not _run(*sys.argv[1:]))
