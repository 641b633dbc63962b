"""The command lines."""

import re
import sys
from pathlib import Path

import pytest

from tests.compatibility.released import METHODS
from tests.compatibility.script import NAME
from tests.launch import launcher, run

pytestmark = pytest.mark.slow

SCRIPT = Path(__file__).with_name("script.py")
COMPRESSION = ["--compression", METHODS[NAME].spec]
DROPIT = ["--dropit", "0.9,other_layers=quantize,values=bf16"]


def succeed(command):
    status, log = run(command, PYTHONPATH=str(SCRIPT.parents[2]))
    assert status == 0, log
    return log


@pytest.mark.parametrize(
    ("engine", "ranks", "command"),
    [
        ("horovod", 2, ["-m", "hvd_compress", *COMPRESSION, *DROPIT, SCRIPT, "both"]),
        ("horovod", 1, ["-m", "hvd_compress", "--dropit", "0.5", SCRIPT, "dropit"]),
        ("horovod", 2, [SCRIPT, "flag", *COMPRESSION]),
        ("deepspeed", 2, ["--module", "ds_plugins", SCRIPT, "deepspeed"]),
    ],
    ids=["hvd_compress", "dropit_alone", "add_argument", "ds_plugins"],
)
def test_a_script_is_compressed(engine, ranks, command, tmp_path):
    succeed([*launcher(engine, ranks), *command, "--done", tmp_path])
    assert sorted(file.name for file in tmp_path.iterdir()) == list(map(str, range(ranks)))


def test_the_installer_keeps_its_flags():
    log = succeed([sys.executable, "-m", "hvd_compress.install", "--help"])
    assert {"--source", "--force"} <= set(re.findall(r"--\w+", log))


def plan(*flags):
    """Return, for each row's name, its megabytes and its step's seconds in each table."""
    log = succeed([sys.executable, "-m", "slimgrad.plan", "--parameters", "0.1M", *flags])
    rows = {}
    for name, sent, step in re.findall(r"^(\S+) +([\d.]+) .*? ([\d.]+) s\b", log, re.M):
        rows.setdefault(name, []).append((float(sent), float(step)))
    return rows


def test_the_plan_with_its_required_flags():
    rows = plan("--step-time", "300ms", "--bandwidth", "1Mbit", "--ranks", "2")
    (dense,), (half,) = rows["dense"], rows["fp16"]
    assert (dense[0], half[0]) == (0.4, 0.2)
    assert 0.3 + 3.2 <= dense[1] < 4
    assert min(step for ((_, step),) in rows.values()) < half[1] < dense[1]


def test_the_plan_with_every_flag():
    specs = "topk:density=0.5,bucket_size=10000", "none"
    flags = ["--step-time", "30s", "--bandwidth", "1Mbit/s", "--ranks", "2", "4", "--threads", "1"]
    flags += ["--latency", "1s", "--spec", specs[0], "--spec", specs[1]]
    rows, serial = plan(*flags), plan(*flags, "--no-overlap")
    assert rows.keys() == {"dense", "fp16", *specs}
    assert [sent for sent, _ in rows["dense"]] == [0.4, 0.6]
    assert 30 + 3.2 + 2 <= rows["dense"][0][1] < 36
    assert serial[specs[0]][0][1] > rows[specs[0]][0][1] + 1
