"""A short run of a real engine on the pretend GPU."""

import os
from contextlib import ExitStack, nullcontext
from unittest import mock

import torch
from torch import nn

from tests.launch import keep_alive
from tests.models import seeded
from tests.nodes.jobs import start
from tests.streams.device import Device
from tests.streams.engines import deepspeed_on, hooks_on, horovod_on
from tests.streams.kernels import kernels_on


class Small(nn.Module):
    """Every operation passes through Python, so there are few."""

    def __init__(self):
        super().__init__()
        with torch.random.fork_rng():
            torch.manual_seed(0)
            self.first, self.last = nn.Linear(19, 16, bias=False), nn.Linear(16, 9)

    def forward(self, rank, step, poison=1.0):
        x = torch.randn(2, 19, generator=seeded(rank, step)).to(self.first.weight.dtype)
        return self.last(self.first(x)).float().square().mean() * poison


class Spare(Small):
    def __init__(self):
        super().__init__()
        self.unused = nn.Parameter(torch.ones(16, 16))


class Narrow(Small):
    def __init__(self):
        super().__init__()
        self.bfloat16()


class Sparse(nn.Module):
    def __init__(self):
        super().__init__()
        self.tables = nn.ModuleList(nn.Embedding(19, 16, sparse=True) for _ in range(3))

    def forward(self, rank, step):
        rows = torch.tensor([rank, step])
        return sum(table(rows).square().sum() for table in self.tables)


def run(
    kind, ranks, spec, hooks=0, aside=None, overflow=False, without=(), runs_ahead=True, **options
):
    """Take four steps, and return the device, with the `weights`.

    Args:
        spec: None for the stock engine.
        hooks: on how many side streams the parameters' hooks run.
        aside: "start" or "steps", to put that part of the script on a side stream.
        overflow: give one rank an inf after the second step.
    """
    keep_alive()
    device, options = Device(without), {"model": Small, "node_size": None} | options
    side = device.new_stream("the script's side stream")
    with ExitStack() as stack:
        if kind.startswith("zero"):
            stack.enter_context(deepspeed_on(device))
            # DeepSpeed would import all of torch's compiler, for an optimizer that is not used.
            stack.enter_context(mock.patch.dict(os.environ, TORCHDYNAMO_DISABLE="1"))
            options["timers"] = {"throughput": {"enabled": False}}  # They wait for the device.
        elif kind == "horovod":
            stack.enter_context(horovod_on(device))
        stack.enter_context(device.installed())
        stack.enter_context(kernels_on(device, runs_ahead=runs_ahead))
        with device.stream(side if aside == "start" else None):
            job = start(kind, ranks, spec, **options)
        if "offload_optimizer" in options.get("zero", {}):
            _offload(device, job.engine.optimizer)
        device.begin()
        if hooks:
            streams = [device.new_stream(f"side stream {i}") for i in range(hooks)]
            stack.enter_context(hooks_on(device, streams))
        with device.stream(side if aside == "steps" else None):
            job.train(range(2))
            if overflow:
                with nullcontext() if kind.startswith("zero") else _skipping(job.optimizer):
                    job.train([2], poison=1.0 if ranks.rank else torch.inf)
            job.train([3, 4])
    if spec:
        stats = job.stats()
        assert (stats["steps"], stats["skipped_steps"]) == (4, overflow)
        assert 0 < stats["density"] <= 1, "nothing was compressed"
    device.weights = job.weights()
    return device


def _skipping(optimizer):
    return mock.patch.object(optimizer, "step")  # As GradScaler would.


def _offload(device, optimizer):
    masters = getattr(optimizer, "single_partition_of_fp32_groups", None)
    for master in masters or optimizer.fp32_partitioned_groups_flat:
        device.offload(master)
        device.offload(master.grad)
