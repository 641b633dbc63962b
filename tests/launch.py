"""Starting real ranks, and running many cases in one launch.

A module lists its cases in `CASES`, a dict of functions that each rank calls with its engine,
and says in `PLAN` which run where. `check` hands a case to the ranks that are up, and conftest.py
puts the tests of one engine and number of ranks in a row. So all modules share their launches,
and a case must undo what it patches. It also fails if it would on NCCL, as tests/comm/ judges.
"""

import atexit
import base64
import contextlib
import faulthandler
import functools
import gc
import json
import os
import pickle
import re
import shutil
import socket
import subprocess
import sys
import tempfile
import time
import traceback
from importlib import import_module
from pathlib import Path

import psutil

from tests.comm import order

ROOT = Path(__file__).parents[1]
BIN = Path(sys.executable).parent
ALL = ""
FULL = os.environ.get("SLIMGRAD_FULL") == "1"


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return str(probe.getsockname()[1])


def launcher(engine, ranks):
    if engine == "horovod":
        hosts = ["-np", str(ranks), "-H", f"127.0.0.1:{ranks}"]
        return [BIN / "horovodrun", *hosts, "--gloo", "--network-interface", "lo", sys.executable]
    if engine == "deepspeed":
        return [BIN / "deepspeed", "--num_accelerators", str(ranks), "--master_port", free_port()]
    rendezvous = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    return [BIN / "torchrun", *rendezvous, f"--nproc-per-node={ranks}"]


def _start(command, log, cwd=ROOT, **env):
    env = {
        **os.environ,
        "OMP_NUM_THREADS": "1",
        "GLOO_SOCKET_IFNAME": "lo",
        "DS_ACCELERATOR": "cpu",
    } | env
    paths = env.get("PYTHONPATH"), str(ROOT / "tests/startup")
    env["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    return subprocess.Popen(command, cwd=cwd, env=env, stdout=log, stderr=log)


def _kill(process):
    if process.poll() is None:
        for victim in [*psutil.Process(process.pid).children(recursive=True), process]:
            with contextlib.suppress(psutil.NoSuchProcess):
                victim.kill()
    process.wait()


def run(command, timeout=300, cwd=ROOT, **env):
    """Return the exit status and all output. A hang is ended, with its children, and fails."""
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        process = _start(command, log, cwd, **env)
        try:
            process.wait(timeout)
        except BaseException:
            _kill(process)
            log.seek(0)
            print(log.read()[-6000:])
            raise
        log.seek(0)
        return process.returncode, log.read()


def starter(engine, ranks):
    """The words before a module. `deepspeed` would import itself once more, only to run these."""
    if engine != "deepspeed":
        return [*launcher(engine, ranks), "-m"]
    world = base64.urlsafe_b64encode(json.dumps({"localhost": [*range(ranks)]}).encode()).decode()
    flags = f"--world_info={world}", f"--master_port={free_port()}", "--no_local_rank", "--module"
    return [sys.executable, "-u", "-m", "deepspeed.launcher.launch", *flags]


class _Launch:
    """Ranks that run one case after another. Each reads them from a pipe, and answers in files."""

    def __init__(self, engine, ranks):
        self.pair, self.count, self.failed_in = (engine, ranks), 0, None
        self.folder = Path(tempfile.mkdtemp())
        self._pipes = []
        for rank in range(ranks):
            os.mkfifo(pipe := self.folder / f"{rank}.cases")
            self._pipes.append(pipe.open("r+b", buffering=0))  # To write alone would block.
        command = [*starter(engine, ranks), "tests.launch", engine, self.folder]
        with (self.folder / "log").open("w") as log:
            self._process = _start(command, log)

    def log(self):
        return (self.folder / "log").read_text(errors="replace")[-6000:]

    def has_started(self):
        return len([*self.folder.glob("*.started")]) == len(self._pipes)

    def run(self, module, case, timeout):
        """Return the failure and the collectives of each rank that got through, earliest first."""
        self.count += 1
        for pipe in self._pipes:
            pipe.write(f"{json.dumps([self.count, module, case])}\n".encode())
        files = {rank: self.folder / f"{rank}.{self.count}" for rank in range(len(self._pipes))}
        reports, deadline, waiting = {}, time.monotonic() + timeout, True
        while waiting and len(reports) < len(files):
            time.sleep(0.005)
            waiting = self._process.poll() is None and time.monotonic() < deadline
            for rank, file in files.items():
                if rank not in reports and file.exists():
                    reports[rank] = failure, _ = pickle.loads(file.read_bytes())
                    if failure:  # The others may now hang.
                        deadline = min(deadline, time.monotonic() + 3)
        return reports

    def close(self):
        for pipe in self._pipes:
            pipe.close()
        return self._process.wait(120)

    def kill(self):
        _kill(self._process)
        for pipe in self._pipes:
            pipe.close()
        shutil.rmtree(self.folder, ignore_errors=True)


_up = None
_unable = {}  # The logs of launches that did not start, so that each case need not try again.


def _abandon():
    global _up
    if _up:
        _up.kill()
    _up = None


@atexit.register
def finish():
    """End the ranks that are up, and assert that they end cleanly."""
    try:
        if _up and not _up.failed_in:
            assert _up.close() == 0, _up.log()
    finally:
        _abandon()


def check(module, case, engine, ranks, timeout=500):
    """Assert that a case passes on every rank."""
    global _up
    pair = engine, ranks
    assert pair not in _unable, _unable[pair]
    if _up and (_up.pair != pair or _up.failed_in not in (None, module)):
        finish()
    _up = _up or _Launch(engine, ranks)
    in_step = False
    try:
        reports = _up.run(module, case, timeout)
        failures = {rank: failure for rank, (failure, _) in reports.items() if failure}
        # Ranks that all fail alike may go on with their module, since a start takes long.
        places = {re.sub(r"(?m)^(?!  File ).*\n", "", failure) for failure, _ in reports.values()}
        in_step = len(reports) == ranks and len(places) == 1
        if failures:
            _up.failed_in = module
            rank = next(iter(failures))
            raise AssertionError(f"rank {rank}: {failures[rank]}")
        if not _up.has_started():
            _unable[pair] = f"the ranks did not start:\n{_up.log()}"
            raise AssertionError(_unable[pair])
        assert len(reports) == ranks, f"a rank hung or died:\n{_up.log()}"
    finally:
        if not in_step:
            _abandon()
    fault = order.fault([reports[rank][1] for rank in range(ranks)])
    assert not fault, fault


def register(cases, *variants):
    """Decorate a function as one case for each tuple of leading arguments."""

    def decorate(function):
        for variant in variants or [()]:
            cases[f"{function.__name__}{list(variant)}"] = functools.partial(function, *variant)
        return function

    return decorate


def matching(pattern, names):
    """Return the names that match. Each alternative must match one, or it has gone stale."""
    depth, alternatives = 0, [""]
    for token in re.findall(r"\\.|\[.+?\]|.", pattern):
        depth += (token == "(") - (token == ")")
        if token == "|" and not depth:
            alternatives.append("")
        else:
            alternatives[-1] += token
    for each in alternatives:
        assert any(re.search(each, name) for name in names), f"{each!r} selects no case"
    return [name for name in names if re.search(pattern, name)]


def plan(cases, launches):
    """Return the triples of engine, ranks and case that run.

    `launches` maps an engine and a number of ranks to a pattern for the cases that run by default,
    or to None. SLIMGRAD_FULL=1 runs every case in every launch.
    """
    triples = []
    for (engine, ranks), pattern in launches.items():
        usual = [] if pattern is None else matching(pattern, cases)
        triples += [(engine, ranks, case) for case in (cases if FULL else usual)]
    return triples


def joined(*modules):
    """Return one `CASES` and one `PLAN`, so that these modules share their launches."""
    cases, triples = {}, []
    for module in modules:
        prefix = module.__name__.rpartition(".")[2]
        cases |= {f"{prefix}.{name}": case for name, case in module.CASES.items()}
        triples += [(engine, ranks, f"{prefix}.{name}") for engine, ranks, name in module.PLAN]
    return cases, triples


def keep_alive(seconds=90):
    """A rank that goes on for long without this call is taken to hang."""
    faulthandler.dump_traceback_later(seconds, exit=True)


def _serve(engine_name, folder):
    journal, engines = import_module("tests.comm.journal"), import_module("tests.engines")
    for name in "torch._dynamo", *["ds_plugins"] * (engine_name == "deepspeed"):
        import_module(name)
    if engine_name != "horovod":  # It matches collectives by name, and puts them in order itself.
        journal.record()
    gc.callbacks.clear()  # That of tests/startup/ would freeze a case's objects too.
    engine = engines.ENGINES[engine_name]()
    clean_up = engines.cleaner(engine)
    Path(folder, f"{engine.rank}.started").touch()
    keep_alive()
    with Path(folder, f"{engine.rank}.cases").open() as pipe:
        for count, module, case in map(json.loads, pipe):
            keep_alive()
            engine.folder = Path(folder, module)
            engine.folder.mkdir(exist_ok=True)
            # DeepSpeed collects often, and keeps much of each engine alive.
            if engine_name == "deepspeed":
                gc.collect()
                gc.freeze()
            try:
                import_module(module).CASES[case](engine)
                failure = ""
            except BaseException:
                failure = traceback.format_exc()
            else:
                clean_up()
            draft = Path(folder, f"{engine.rank}.draft")
            draft.write_bytes(pickle.dumps((failure, journal.CALLS)))
            journal.CALLS.clear()
            draft.rename(draft.with_suffix(f".{count}"))
            faulthandler.cancel_dump_traceback_later()
    keep_alive()
    if engine_name == "deepspeed":
        gc.unfreeze()
    engine.close()
    gc.freeze()  # Python would collect several times more as it ends.


if __name__ == "__main__":
    _serve(*sys.argv[1:])
