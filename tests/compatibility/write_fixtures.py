"""Writes tests/fixtures/released_0_1: ``python -m tests.compatibility.write_fixtures``.

It must be run against commit bebb6b5, which is release 0.1. Committed fixtures are never
regenerated, since they stand for files that users hold. This writes only those that are missing.
"""

import argparse
import functools
import io
import itertools
import json
import os
import pickle
import subprocess
import tarfile
import tempfile
from pathlib import Path

import torch

import slimgrad
from tests import launch
from tests.compatibility.job import start
from tests.compatibility.released import AFTER, BEFORE, FIXTURES, METHODS, TOLERANCE, saved_runs

MODULE, RELEASE = "tests.compatibility.write_fixtures", "bebb6b5"
ENGINES = "ddp", "horovod", "deepspeed"
MISSING = [run for engine in ENGINES for run in saved_runs(engine) if not run.archive.exists()]


def record(saved, engine, name, reach):
    """Find gradients without a near-tie: a few ulps in them must not change the result."""
    case = saved.case
    # These round every entry, so some entry is always near a tie. Their inputs are exact.
    exact = case.dtype == "bf16" or case.method == "fp16" or "residual=bf16" in case.spec
    for seed in range(30):
        launch.keep_alive()
        weights = reach(seed, 0)
        errors = ((reach(seed, jitter) - weights).abs().max() for jitter in (1, 2, 3))
        if exact or all(max(engine.gather(error.view(1))) < TOLERANCE / 4 for error in errors):
            break
    else:
        raise AssertionError("every seed has a near-tie")
    assert all(torch.equal(weights, other) for other in engine.gather(weights))
    if engine.rank == 0:
        torch.save({"seed": seed, "weights": weights}, folder_of(saved) / f"{name}.pt")


def folder_of(saved):
    return Path(os.environ["STAGING"], saved.archive.name, saved.folder)


def write(saved, engine):
    assert Path(slimgrad.__file__).is_relative_to(launch.ROOT)
    case = saved.case

    def unbroken(seed, jitter):
        job = start(saved, engine.rank, case.spec)
        job.train(BEFORE, seed, jitter)
        job.save(engine.folder / "unused" / saved.folder if jitter else folder_of(saved))
        job.train(AFTER, seed, jitter)
        return job.weights()

    def resumed(seed, jitter):
        job = start(saved, engine.rank, case.resume_as or case.spec)
        job.load(folder_of(saved))
        job.train(AFTER, seed, jitter)
        return job.weights()

    if engine.size == 2:
        record(saved, engine, "unbroken", unbroken)
    if engine.size == 3 or case.changed:
        record(saved, engine, f"resumed_on_{engine.size}", resumed)


CASES = {f"{run.engine}-{run.folder}": functools.partial(write, run) for run in MISSING}
PLAN = [
    (run.engine, ranks, f"{run.engine}-{run.folder}")
    for ranks, run in itertools.product((2, 3), MISSING)
    if ranks == 2 or run.on_three
]


def pack(folder, archive):
    with tarfile.open(archive, "w:xz", preset=9) as tar:
        for file in sorted(folder.rglob("*")):
            # DeepSpeed copies this script of its own into each checkpoint, and never reads it.
            if file.is_file() and file.name != "zero_to_fp32.py":
                member = tarfile.TarInfo(str(file.relative_to(folder)))
                member.size = file.stat().st_size
                tar.addfile(member, io.BytesIO(file.read_bytes()))


def write_specs():
    texts = [c.spec for c in METHODS.values() if c.method != "grid" and not c.deepspeed_only]
    texts += ["auto:exclude=bias|norm*,warmup_steps=3,bucket_size=64", "liec:codec=topk"]
    texts += ["momentum_delta:codec=sign", "liec:density=0.05", "momentum_delta:block=64"]
    parsed = {text: slimgrad.parse_spec(text) for text in texts}
    if not (file := FIXTURES / "specs.json").exists():
        table = {text: {"full": str(spec), "keys": vars(spec)} for text, spec in parsed.items()}
        rows = (f" {json.dumps(text)}: {json.dumps(row)}" for text, row in table.items())
        file.write_text("{\n" + ",\n".join(rows) + "\n}\n")
    if not (file := FIXTURES / "args.pickle").exists():
        args = {text: argparse.Namespace(compression=spec) for text, spec in parsed.items()}
        file.write_bytes(pickle.dumps(args, protocol=2))  # That of torch.save.


def main():
    packages = "slimgrad", "hvd_compress", "ds_plugins"
    if subprocess.call(["git", "diff", "--quiet", RELEASE, "--", *packages], cwd=launch.ROOT):
        raise SystemExit(f"the packages here are not those of {RELEASE}")
    write_specs()
    for name in ENGINES:
        with tempfile.TemporaryDirectory() as staging:
            os.environ["STAGING"] = staging
            for engine, ranks, case in PLAN:
                if engine == name:
                    launch.check(MODULE, case, engine, ranks)
            for folder in Path(staging).iterdir():
                pack(folder, FIXTURES / folder.name)


if __name__ == "__main__":
    main()
