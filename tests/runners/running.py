"""Launching a script through one of the three runners."""

import json
import re
import signal
import sys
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


class Ending:
    def __init__(self, folder, scenario):
        self.folder = folder / scenario.replace("/", "-")
        self.log = (self.folder / "log").read_text()
        vars(self).update(json.loads((self.folder / "end").read_text()))

    def assert_trained(self):
        assert self.statuses == [0, 0], self.log
        assert (self.folder / "weights0").read_text() == (self.folder / "weights1").read_text()

    def assert_prompt(self):
        died = [float(path.read_text()) for path in self.folder.glob("died*")]
        assert -signal.SIGKILL in self.statuses, self.log
        assert all(self.statuses), (self.statuses, self.log)  # None hung, and none ended well.
        assert self.time - min(died) < 20


def fork(script, spec, folder, scenarios, keeps_state=False):
    """Run the scenarios of a script like faults.py, and give a function to each one's ending."""
    env = {"STATE": str(folder / "state")} if keeps_state else {}
    runner = [sys.executable, "-m", "slimgrad", "--compression", spec]
    runner += ["--state", env["STATE"]] if keeps_state else []
    succeed([*runner, HERE / script, *scenarios], cwd=folder, timeout=580, **env)
    return lambda scenario: Ending(folder, scenario)
