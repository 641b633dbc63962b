"""Starting ranks for a limited time, and starting them anew after a case that fails."""

import contextlib
import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.gpu.ranks import READY, Case, Finding

_STOPPED = "stopped, as its time ran out"
_STALL = 30  # Seconds after which a case that is stopped may have hung.
_ROOT = Path(__file__).parents[2]
_TAIL, _FRAMES = 40, 10  # Lines of a failure, and of a thread's stack.


@dataclass
class Results:
    planned: dict[str, tuple[int, list[Case]]] = field(default_factory=dict)  # With the ranks.
    absent: dict[str, str] = field(default_factory=dict)  # Parts, and why.
    findings: dict[Case, Finding] = field(default_factory=dict)
    failures: dict[Case, str] = field(default_factory=dict)
    not_run: dict[Case, str] = field(default_factory=dict)  # Why, unless time had run out before.
    stalls: dict[Case, str] = field(default_factory=dict)  # Where those were that may have hung.

    @property
    def is_success(self) -> bool:
        """Whether something has passed, and nothing has failed or may have hung."""
        return bool(self.findings) and not self.failures and not any(map(self.is_open, self.stalls))

    def is_open(self, case: Case) -> bool:
        """Whether only time is lacking for it."""
        settled = case in self.findings or case in self.failures
        return not settled and self.not_run.get(case, _STOPPED) == _STOPPED


class Settings(NamedTuple):
    backend: str
    small: bool


class Launch(NamedTuple):
    ranks: int
    horovod: bool

    def run(self, cases: list[Case], settings: Settings, seconds: float, results: Results) -> None:
        """A failure may leave CUDA unusable, or ranks waiting, so the other cases get new ones."""
        deadline, ends = time.monotonic() + seconds, time.time() + seconds
        while cases and time.monotonic() < deadline:
            with tempfile.TemporaryDirectory() as name:
                orders = {"cases": cases, "horovod": self.horovod, **settings._asdict()}
                (folder := Path(name)).joinpath("orders").write_text(json.dumps(orders))
                began = time.time()
                try:
                    self._attempt(folder, deadline)
                finally:  # Also after Ctrl-C.
                    records = [_records(folder / f"rank{rank}") for rank in range(self.ranks)]
                    done = [case for case in cases if all(_passed(r, str(case)) for r in records)]
                    results.findings |= {c: Finding(*records[0][str(c)]["found"]) for c in done}
                last_words = _last_words(folder)
            if len(done) == len(cases):
                return
            culprit, *cases = cases[len(done) :]
            errors = [each for own in records for each in own.values() if "error" in each]
            errors = [each for each in errors if each["time"] < ends]  # Later, we were the cause.
            if not errors and time.monotonic() >= deadline:
                results.not_run[culprit] = _STOPPED
                taken = time.time() - max([began, *(each["time"] for each in records[0].values())])
                if taken > _STALL:
                    results.stalls[culprit] = f"It had run for {taken:.0f} s.\n{last_words}"
                return
            first = min(errors, key=lambda each: each["time"], default=None)
            results.failures[culprit] = (
                _tail(first["error"]) if first else f"A rank ended or hung.\n{last_words}"
            )
            if not all(READY in own for own in records):
                results.not_run |= dict.fromkeys(cases, "not run, as the ranks did not start")
                return
            cases.sort(key=lambda case: case.part == culprit.part)  # It may fail again and again.

    def _attempt(self, folder: Path, deadline: float) -> None:
        """Return at the deadline, or when a rank ends: it has failed, or all are done."""
        processes: list[subprocess.Popen] = []
        with (folder / "log").open("w") as log, (folder / "progress").open("w+") as progress:
            try:
                for command, own in self._commands(folder):
                    env = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"} | own
                    processes.append(
                        subprocess.Popen(command, cwd=_ROOT, env=env, stdout=log, stderr=log)
                    )
                while time.monotonic() < deadline and all(p.poll() is None for p in processes):
                    time.sleep(0.1)
                    print(progress.read(), end="", file=sys.stderr, flush=True)
                if all(process.poll() is None for process in processes):
                    _ask_for_stacks(processes[0])
            finally:
                for process in processes:
                    process.kill()  # Horovod's ranks end with their launcher.
                for process in processes:
                    process.wait()

    def _commands(self, folder: Path) -> list[tuple[list[str], dict[str, str]]]:
        command, size = [sys.executable, "-m", "benchmarks.gpu.ranks", str(folder)], str(self.ranks)
        if self.horovod:
            launcher = [sys.executable, "-m", "horovod.runner.launch", "-np", size, "--gloo"]
            return [
                ([*launcher, "-H", f"127.0.0.1:{size}", "--network-interface", "lo", *command], {})
            ]
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            job = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(probe.getsockname()[1])}
        job |= {"WORLD_SIZE": size, "LOCAL_WORLD_SIZE": size, "NCCL_SOCKET_IFNAME": "lo"}
        return [(command, job | {"RANK": str(r), "LOCAL_RANK": str(r)}) for r in range(self.ranks)]


def _ask_for_stacks(process: subprocess.Popen) -> None:
    process.terminate()
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(2)


def _tail(text: str) -> str:
    return "\n".join(text.splitlines()[-_TAIL:])


def _last_words(folder: Path) -> str:
    """Return the output of ranks that hung or crashed, and where the first two then were."""
    blocks = [_tail((folder / "log").read_text(errors="replace"))]
    for file in [file for file in sorted(folder.glob("stack*")) if file.stat().st_size][:2]:
        threads = file.read_text(errors="replace").split("\n\n")
        blocks += [f"{file.name}:", *("\n".join(t.splitlines()[:_FRAMES]) for t in threads)]
    return "\n".join(filter(None, blocks))


def _records(file: Path) -> dict[str, dict[str, Any]]:
    lines = file.read_text().split("\n")[:-1] if file.exists() else []  # Whole ones.
    return {record["case"]: record for record in map(json.loads, lines)}


def _passed(records: dict[str, dict[str, Any]], name: str) -> bool:
    return "found" in records.get(name, ())
