"""Launching a script through one of the three runners."""

import re
from pathlib import Path

import torch

from tests.launch import ROOT, launcher, run

HERE = Path(__file__).parent
RUNNERS = {"horovod": ["-m", "hvd_compress"], "deepspeed": ["--module", "ds_plugins"]}


def succeed(command, status=0, **options):
    found, log = run(command, PYTHONPATH=str(ROOT), **options)
    assert (found == 0) == (status == 0), log[-6000:]
    return log


def train(engine, flags, folder, *arguments, ranks=2, status=0):
    runner = RUNNERS.get(engine, ["-m", "slimgrad"])
    script = [HERE / "script.py", engine, folder, *arguments]
    return succeed([*launcher(engine, ranks), *runner, *flags, *script], status)


def weights(folder, name="end"):
    return dict(torch.load(folder / f"{name}.pt"))


def saving(log):
    (found,) = re.findall(r"([\d.]+)x fewer bytes", log)
    return float(found)
