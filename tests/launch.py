"""Starting real ranks, and running many cases in one launch.

A module lists its cases in `CASES`, a dict of functions that each rank calls with its engine,
and says in `PLAN` which run where. A case also fails if it would on NCCL, as tests/comm/ judges.
"""

import base64
import contextlib
import faulthandler
import functools
import gc
import importlib
import json
import os
import pickle
import re
import socket
import subprocess
import sys
import tempfile
import traceback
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


def run(command, timeout=300, cwd=ROOT, **env):
    """Return the exit status and all output. A hang is ended, with its children, and fails."""
    env = {
        **os.environ,
        "OMP_NUM_THREADS": "1",
        "GLOO_SOCKET_IFNAME": "lo",
        "DS_ACCELERATOR": "cpu",
    } | env
    paths = env.get("PYTHONPATH"), str(ROOT / "tests/startup")
    env["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        process = subprocess.Popen(command, cwd=cwd, env=env, stdout=log, stderr=log)
        try:
            process.wait(timeout)
        except BaseException:
            for victim in [*psutil.Process(process.pid).children(recursive=True), process]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    victim.kill()
            process.wait()
            log.seek(0)
            print(log.read()[-6000:])
            raise
        log.seek(0)
        return process.returncode, log.read()


def _starter(engine, ranks):
    """The words before a module. `deepspeed` would import itself once more, only to run these."""
    if engine != "deepspeed":
        return [*launcher(engine, ranks), "-m"]
    world = base64.urlsafe_b64encode(json.dumps({"localhost": [*range(ranks)]}).encode()).decode()
    flags = f"--world_info={world}", f"--master_port={free_port()}", "--no_local_rank", "--module"
    return [sys.executable, "-u", "-m", "deepspeed.launcher.launch", *flags]


@functools.cache
def _results(module, engine, ranks, timeout=500):
    with tempfile.TemporaryDirectory() as folder:
        command = [*_starter(engine, ranks), "tests.launch", module, engine, folder]
        try:
            status, log = run(command, timeout)
        except subprocess.TimeoutExpired:
            status, log = 1, "the launch timed out"
        reports = [json.loads(file.read_text()) for file in Path(folder).glob("*.json")]
        return status, log, reports, _faults(sorted(Path(folder).glob("*.calls")))


def _faults(files):
    """Replay the collectives of each case that all ranks have finished."""

    def cases(file):
        with file.open("rb") as stream, contextlib.suppress(EOFError, pickle.UnpicklingError):
            while True:
                yield pickle.load(stream)

    by_case = zip(*map(cases, files), strict=False)
    return {ranks[0][0]: order.fault([calls for _, calls in ranks]) for ranks in by_case}


def register(cases, *variants):
    """Decorate a function as one case for each tuple of leading arguments."""

    def decorate(function):
        for variant in variants or [()]:
            cases[f"{function.__name__}{list(variant)}"] = functools.partial(function, *variant)
        return function

    return decorate


def plan(cases, launches):
    """Return the triples of engine, ranks and case that run.

    `launches` maps an engine and a number of ranks to a pattern for the cases that run by default,
    or to None. SLIMGRAD_FULL=1 runs every case in every launch.
    """
    only = os.environ.get("SLIMGRAD_CASES", "")
    return [
        (engine, ranks, case)
        for (engine, ranks), usual in launches.items()
        for case in cases
        if re.search(only, case) and (FULL or (usual is not None and re.search(usual, case)))
    ]


def joined(*modules):
    """Return one `CASES` and one `PLAN`, so that these modules share their launches."""
    cases, triples = {}, []
    for module in modules:
        prefix = module.__name__.rpartition(".")[2]
        cases |= {f"{prefix}.{name}": case for name, case in module.CASES.items()}
        triples += [(engine, ranks, f"{prefix}.{name}") for engine, ranks, name in module.PLAN]
    return cases, triples


def check(module, case, engine, ranks, **options):
    """Assert that a case passed on every rank, and that the launch ended cleanly."""
    status, log, reports, faults = _results(module, engine, ranks, **options)
    failures = [report[case] for report in reports if report.get(case)]
    assert not failures, failures[0]
    assert sum(case in report for report in reports) == ranks, log[-6000:]
    assert status == 0, log[-6000:]
    assert not faults[case], faults[case]


def keep_alive(seconds=90):
    """A rank that goes on for long without this call is taken to hang."""
    faulthandler.dump_traceback_later(seconds, exit=True)


def _run_cases(module, engine_name, folder):
    gc.disable()  # Collecting takes half the time of these imports.
    from tests.comm import journal
    from tests.engines import ENGINES

    for name in "torch._dynamo", *["ds_plugins"] * (engine_name == "deepspeed"):
        importlib.import_module(name)
    module = importlib.import_module(module)
    gc.enable()
    if engine_name != "horovod":  # It matches collectives by name, and puts them in order itself.
        journal.record()
    engine, report = ENGINES[engine_name](), {}
    engine.folder = Path(folder)
    calls = Path(folder, f"{engine.rank:03}.calls")
    calls.touch()
    for name, case in module.CASES.items():
        if (engine_name, engine.size, name) not in module.PLAN:
            continue
        keep_alive()
        if engine_name == "deepspeed":  # It collects often, and keeps much of each engine alive.
            gc.collect()
            gc.freeze()
        try:
            case(engine)
            report[name] = ""
        except BaseException:
            report[name] = f"rank {engine.rank}: {traceback.format_exc()}"
            print(report[name], file=sys.stderr, flush=True)  # The others may now hang.
        with calls.open("ab") as stream:
            pickle.dump((name, journal.CALLS), stream)
        journal.CALLS.clear()
        Path(folder, f"{engine.rank}.json").write_text(json.dumps(report))
    if engine_name == "deepspeed":
        gc.unfreeze()
    engine.close()
    gc.freeze()  # Python would collect several times more as it ends.


if __name__ == "__main__":
    _run_cases(*sys.argv[1:])
