"""The example under torchrun's elastic rendezvous, with a network namespace for each host."""

import contextlib
import glob
import os
import re
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import psutil

from benchmarks.link import network

HOSTS = 4  # Three start. The second is killed, so the third gets other ranks, and the fourth joins.
RANKS = {"DDP": 1, "FSDP2": 2}  # On each host.
_EXAMPLE = Path(__file__).parents[2] / "examples/two_hosts/preemptible.py"
# It starts once its input is closed. So short a job would be over before torch was imported.
_TORCHRUN = "import sys; from torch.distributed import run; sys.stdin.read(); run.main()"
_PATIENCE = 300  # Seconds for each stage.


class Job(NamedTuple):
    engine: str
    spec: str
    seed: int
    steps: int


def train(job: Job, folder: Path, broken: bool) -> float:
    """Return the loss. Each host has its own disk for --state, and all share the checkpoints."""
    with contextlib.ExitStack() as stack:

        def start(host: int) -> subprocess.Popen[bytes]:
            process = _start(job, host, folder, "2:3" if broken else "3")
            stack.callback(_kill, process)
            return process

        def wait_for(what: str, is_there: Callable[[], object]) -> None:
            deadline = time.monotonic() + _PATIENCE
            while not is_there():
                if time.monotonic() > deadline or first.poll():
                    sys.exit(f"there was no {what}; see the logs in {folder}")
                time.sleep(0.05)

        def saved(hosts: list[int], ranks: int, least: int) -> bool:
            # Path.glob would raise if a rank pruned a folder meanwhile.
            patterns = (f"state{host}/*/*/rank-*-of-{ranks}.pt" for host in hosts)
            steps = [set(map(_step, glob.glob(each, root_dir=folder))) for each in patterns]
            return any(
                step >= least and (folder / f"checkpoint-{step}/trainer_state.json").exists()
                for step in set.intersection(*steps)
            )

        first, second, *others = hosts = [start(host) for host in range(3 + broken)]
        for process in hosts[:3]:
            process.stdin.close()
        if broken:
            ranks, at = RANKS[job.engine], 0.4 * job.steps
            wait_for("checkpoint of three hosts", lambda: saved([0, 1, 2], 3 * ranks, at))
            time.sleep(0.2)  # The rest of their ranks' files.
            _kill(second)
            wait_for("checkpoint of two hosts", lambda: saved([0, 2], 2 * ranks, at))
            others[-1].stdin.close()
        wait_for("end", lambda: first.poll() == 0)
    return float(re.findall(r"held-out loss (\S+)", (folder / "host0.log").read_text())[-1])


def _step(file: str) -> int:
    return int(Path(file).parent.name.rpartition("-")[2])


def _start(job: Job, host: int, folder: Path, hosts: str) -> subprocess.Popen[bytes]:
    meeting = f"--rdzv-backend=c10d --rdzv-endpoint={network.ADDRESSES[0]}:29400"
    launcher = f"--nnodes={hosts} --nproc-per-node={RANKS[job.engine]} --max-restarts=3 {meeting}"
    launcher += " --rdzv-conf=last_call_timeout=3"
    runner = ["-m", "slimgrad", "--compression", job.spec, "--state", folder / f"state{host}"]
    script = [_EXAMPLE, f"--output={folder}", f"--steps={job.steps}", f"--seed={job.seed}"]
    script += [f"--save-every={job.steps // 20}"]
    if job.engine == "FSDP2":
        script = [Path(__file__).with_name("on_cpus.py"), *script, "--fsdp"]
    env = {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": network.INTERFACE}
    env["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "1"
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / f"host{host}.log").open("w") as log:
        command = [
            *network.on_host(host),
            sys.executable,
            "-c",
            _TORCHRUN,
            *launcher.split(),
            *runner,
            *script,
        ]
        return subprocess.Popen(
            command, env=os.environ | env, stdin=subprocess.PIPE, stdout=log, stderr=log
        )


def _kill(process: subprocess.Popen[bytes]) -> None:
    with contextlib.suppress(psutil.NoSuchProcess):
        for each in [launcher := psutil.Process(process.pid), *launcher.children(recursive=True)]:
            with contextlib.suppress(psutil.NoSuchProcess):
                each.kill()
    process.wait()
