"""Jobs that get SIGTERM just after rank 0 has saved: ``endings.py SCENARIO...``, as faults.py."""

import os
import signal
import time
from pathlib import Path

import torch
import torch.distributed as dist

from slimgrad import kernels
from slimgrad.checkpoint import files
from slimgrad.patching import intercept
from slimgrad.runners import state_writer
from tests.runners import faults

STEPS, QUIET = 3, 5
POINTS = "update", "idle", "evaluation", "forward", "backward", "collective", "writing", "loader"


def terminate(*_):
    signal.raise_signal(signal.SIGTERM)


def terminate_after(owner, name):
    def around(stock, *args, **kwargs):
        undo()
        result = stock(*args, **kwargs)
        terminate()
        return result

    undo = intercept(owner, name, around)


def kill_a_worker_in_the_write():
    """torchrun signals a rank's whole process group."""
    batches = iter(torch.utils.data.DataLoader(range(9), num_workers=1))

    def around(stock, *args):
        batches._workers[0].kill()
        time.sleep(0.2)
        return stock(*args)

    intercept(files, "write", around)


def trained(rank, steps=STEPS):
    state_writer._SOONEST = faults.LIMIT  # Or a slow rank would find the save by itself.
    (job := faults.Job(rank)).train(steps)
    return job


def save(job):
    torch.save(job.model.state_dict(), f"model{dist.get_rank()}.pt")


def all_save(rank):
    save(trained(rank))
    dist.barrier()


def saves_every_step(rank):
    job = trained(rank, 0)
    for _ in range(QUIET):
        job.train(1)
        save(job)


def terminated(rank, point):
    job = trained(rank, STEPS - 1)
    job.backward()
    if rank and point == "update":
        job.optimizer.register_step_pre_hook(terminate)
    job.optimizer.step()
    if rank == 0:
        save(job)
    if point != "update":
        dist.barrier()
    if rank == 0:
        time.sleep(0.5)  # The others are at their points by then.
        terminate()
    if point == "evaluation":
        terminate_after(kernels, "assign")
        job.model.eval()
    elif point == "forward":
        job.model[1].register_forward_hook(terminate)
    elif point == "backward":
        job.model[0].weight.register_hook(terminate)
    elif point == "collective":
        os.spawnlp(os.P_NOWAIT, "sh", "sh", "-c", f"sleep 0.1; kill {os.getpid()}")
        dist.barrier()
    elif point == "writing":
        terminate_after(os, "fsync")
        save(job)
    elif point == "loader":
        kill_a_worker_in_the_write()
    if point in ("forward", "backward"):
        job.backward()
    terminate()


def terminated_while_behind(rank):
    """Rank 1 is slow in a step in which no message of local steps' leaves or lands."""
    if rank:
        Path("pid").write_text(str(os.getpid()))
    job = trained(rank, QUIET - 1)
    if rank:
        job.model[1].register_forward_hook(lambda *_: time.sleep(1))
    job.train(1)
    if rank == 0:
        save(job)
        os.kill(int(Path("pid").read_text()), signal.SIGTERM)
        terminate()
    time.sleep(faults.LIMIT)


def runs_a_pass_without_backward(rank):
    trained(rank).model(torch.ones(24))
    dist.barrier()
    signal.raise_signal(signal.SIGHUP)


def hands_the_signal_on(rank):
    def handler(number, frame):
        if callable(former):
            return former(number, frame)
        signal.signal(number, former)
        return terminate()

    _job = trained(rank)
    former = signal.signal(signal.SIGTERM, handler)
    dist.barrier()
    terminate()


def has_its_own_handler(rank):
    """It calls a former one too, as Lightning's does."""
    job = trained(rank)
    former = signal.getsignal(signal.SIGTERM)
    signal.signal(signal.SIGTERM, lambda *args: callable(former) and former(*args))
    terminate()
    job.train(2)


def had_one_before(rank):
    signal.signal(signal.SIGTERM, lambda *_: None)
    job = trained(rank)
    terminate()
    job.train(2)


def ends_a_child(rank):
    job = trained(rank)
    if not (child := os.fork()):
        terminate()
        os._exit(0)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGTERM
    assert not any(Path(os.environ["STATE"]).iterdir())
    job.train(2)


if __name__ == "__main__":
    faults.run_all(globals())
