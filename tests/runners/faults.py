"""Jobs that go wrong, on two hosts: ``faults.py SCENARIO...``. Each leaves a folder.

Each job's ranks are forked from this process, which saves their imports. No launcher watches
them, so a rank that is left alone must end by itself.
"""

import gc
import json
import os
import signal
import sys
import time
from pathlib import Path

import torch
import torch._dynamo
import torch.distributed as dist
import torch.distributed._functional_collectives as funcol
import torch.distributed.fsdp
from torch import nn
from torch.distributed.device_mesh import init_device_mesh

import slimgrad.kernels.cpu  # noqa: F401
from slimgrad.comm import watchdog
from slimgrad.work.pipeline import Pipeline
from tests.launch import free_port

LIMIT = 60  # Seconds, after which ranks are taken to hang.
POINTS = "forward", "backward", "before step", "update", "exchange", "after step", "save"


class Job:
    def __init__(self, rank, meeting="env://", sharded=False):
        if not dist.is_initialized():
            size = int(os.environ["WORLD_SIZE"])
            dist.init_process_group("gloo", meeting, rank=rank, world_size=size)
        torch.manual_seed(0)
        self.model = nn.Sequential(nn.Linear(24, 96), nn.Tanh(), nn.Linear(96, 6))
        if sharded:
            mesh = init_device_mesh("cpu", (dist.get_world_size(),))
            self.front = dist.fsdp.fully_shard(self.model, mesh=mesh)
        else:
            self.front = nn.parallel.DistributedDataParallel(self.model)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), 0.01)
        torch.manual_seed(rank)

    def backward(self):
        self.optimizer.zero_grad()
        x = torch.randn(8, 24)
        (self.front(x) - x[:, :6]).square().mean().backward()

    def train(self, steps):
        for _ in range(steps):
            self.backward()
            self.optimizer.step()

    def report(self):
        weights = nn.utils.parameters_to_vector(self.model.parameters())
        Path(f"weights{dist.get_rank()}").write_text(repr(weights.tolist()))


def host_dies(rank, point, host):
    def reach(here):
        if armed and here == point:
            Path(f"died{rank}").write_text(str(time.time()))
            os.kill(os.getpid(), signal.SIGKILL)

    job, armed, finish = Job(rank), False, Pipeline.finish
    job.model.register_forward_hook(lambda *_: reach("forward"))
    job.model[0].weight.register_hook(lambda _: reach("backward"))
    Pipeline.finish = lambda pipeline: (reach("exchange"), finish(pipeline))[1]
    job.train(1)
    job.optimizer.register_step_pre_hook(lambda *_: reach("update"))
    for step in range(8):
        armed = step == 3 and os.environ["GROUP_RANK"] == host
        job.backward()
        reach("before step")
        job.optimizer.step()
        reach("after step")
        if rank == 0:
            torch.save(job.model.state_dict(), "model.pt")
        reach("save")


def skipped_by_rank_1(rank, sharded=False):
    job = Job(rank, sharded=sharded)
    job.train(3)
    job.backward()
    if rank != 1:
        job.optimizer.step()
    return job


def skips_into_a_collective(rank, where, engine="ddp"):
    watchdog._PERIOD = 0.2
    job = skipped_by_rank_1(rank, sharded=engine == "fsdp")
    if rank == 1 and where == "leaves one out":
        job.train(1)
    if where == "functional":
        funcol.all_reduce(torch.ones(1), "sum", dist.group.WORLD).sum().item()
    elif rank != 1 or where == "before zero_grad":
        dist.all_reduce(torch.ones(1))
    job.train(2)


def deadlocks_and_cleans_up(rank):
    try:
        skips_into_a_collective(rank, "before zero_grad")
    except RuntimeError as error:
        print(error, file=sys.stderr)
    gc.collect()
    dist.destroy_process_group()
    sys.exit(1)


def clears_in_another_order(rank):
    watchdog._PERIOD = 0.2
    jobs = Job(rank), Job(rank)
    for job in jobs:
        job.train(3)
    for job in jobs:
        job.backward()
    for job in reversed(jobs) if rank == 1 else jobs:
        job.optimizer.zero_grad() if rank == 1 else job.optimizer.step()


def skips_the_last_step(rank, ending):
    _job = skipped_by_rank_1(rank)
    if ending == "destroys the group":
        dist.destroy_process_group()


def raises_and_cleans_up(rank):
    """The other rank is in a collective of the script's, and would never take the step."""
    try:
        (job := Job(rank)).train(3)
        job.backward()
        if rank == 1:
            raise ValueError("a bad batch")
        dist.all_reduce(torch.ones(1))
    finally:
        dist.destroy_process_group()


def meets_through_a_file(rank):
    job = Job(rank, f"file://{Path('meeting').absolute()}")
    job.train(5)
    job.report()


def first_pass_inside_step(rank):
    job = Job(rank)
    job.optimizer.step(job.backward)
    job.report()


def disk_is_full(rank):
    job = Job(rank)
    job.train(2)
    (Path(os.environ["STATE"]) / "model-0").touch()  # No folder can be made in its place.
    if rank == 0:
        torch.save(job.model.state_dict(), "model.pt")
    job.train(2)
    job.report()


def run(scenario, jobs):
    """Only a rank returns False."""
    name, ranks, *arguments = scenario.split("/")
    (folder := Path(scenario.replace("/", "-"))).mkdir()
    port, local, children = free_port(), int(ranks) // 2, {}
    for rank in range(int(ranks)):
        if not (child := os.fork()):
            os.chdir(folder)
            os.dup2(os.open("log", os.O_WRONLY | os.O_CREAT | os.O_APPEND), 2)
            places = {"RANK": rank, "GROUP_RANK": rank // local, "LOCAL_RANK": rank % local}
            os.environ.update({key: str(value) for key, value in places.items()})
            os.environ.update(WORLD_SIZE=ranks, LOCAL_WORLD_SIZE=str(local))
            os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=port)
            jobs[name](rank, *arguments)
            return False
        children[child] = rank
    statuses, deadline = [None] * len(children), time.monotonic() + LIMIT
    while children and time.monotonic() < deadline:
        child, status = os.waitpid(-1, os.WNOHANG)
        if child:
            statuses[children.pop(child)] = os.waitstatus_to_exitcode(status)
        time.sleep(0.02)
    for child in children:
        os.kill(child, signal.SIGKILL)
        os.waitpid(child, 0)
    (folder / "end").write_text(json.dumps({"statuses": statuses, "time": time.time()}))
    if state := os.environ.get("STATE"):
        Path(state).rename(folder / "state")
        Path(state).mkdir()
    return True


def run_all(jobs):
    all(run(scenario, jobs) for scenario in sys.argv[1:])


if __name__ == "__main__":
    run_all(globals())
