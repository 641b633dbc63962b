"""--state, through each runner."""

import re

import pytest
import torch

from tests.launch import FULL, launcher
from tests.models import assert_same
from tests.runners.running import HERE, saving, succeed, train, weights

pytestmark = pytest.mark.slow

USUAL = [("ddp", "auto", 3), ("fsdp", "auto:node_size=1", 2), ("horovod", "drift", 2)]
USUAL += [("deepspeed", "auto", 2), ("ddp", "local_steps", 2)]
USUAL += [("horovod", "auto", 3), ("horovod", "local_steps", 2)]  # They hear of a save in step().
MORE = [("ddp", spec, 2) for spec in ("topk", "liec:period=5", "cser", "auto:node_size=1")]
MORE += [("fsdp", "auto:node_size=2", 4), ("ddp", "auto:node_size=2", 4)]
MORE += [("horovod", "liec", 2), ("deepspeed", "drift", 2)]
MORE += [("deepspeed", "local_steps", 2)]


def entries(folder):
    return sorted(str(path.relative_to(folder)) for path in folder.glob("**/run-*"))


@pytest.mark.parametrize(("engine", "spec", "ranks"), USUAL + MORE * FULL)
def test_a_restart_is_exact_and_old_state_is_pruned(engine, spec, ranks, tmp_path):
    flags = ["--compression", spec, "--dropit", "0.5", "--state", state := tmp_path / "state"]
    # Under local steps, ranks hear of a save too late for that.
    reading, method = ["--all-read"] * (spec == "local_steps"), spec.split(":")[0]
    advice = f"|{method} measured badly with Adam" * (method in ("topk", "liec", "cser"))
    unexpected = f"warning: (?!each compressed step|--compression{advice})"
    log = train(engine, flags, tmp_path, "--name", "whole", *reading, ranks=ranks)
    assert saving(log) > (1 if method == "liec" else 5)  # Each save averages its replicas.
    dense = re.search(r"in place of \S+", log)[0]
    assert "2 layers drop inputs" in log
    assert not re.search(unexpected, log)
    assert ("overrides the configuration's fp16" in log) == (engine == "deepspeed")
    assert entries(state) == [f"model-0/run-1-step-{step}" for step in (12, 16, 20)]
    log = train(engine, flags, tmp_path, "--resume", "12", *reading, ranks=ranks)
    assert "resumed with the state in" in log
    assert dense in log
    assert not re.search(unexpected, log)
    assert_same(weights(tmp_path), weights(tmp_path, "whole"))


def test_under_local_steps_a_rank_that_hears_of_a_save_late_writes_the_same_state(tmp_path):
    def saved(name, *options):
        flags = ["--compression", "local_steps:ramp=0", "--state", tmp_path / name]
        train("ddp", [*flags, "--state-keep", "5"], tmp_path, *options)
        entry = torch.load(tmp_path / name / "model-0/run-1-step-4/rank-1-of-2.pt")
        return entry | {"state": entry["state"] | {"stats": entry["state"]["stats"]["steps"]}}

    assert_same(saved("late"), saved("at once", "--all-read"))


@pytest.mark.parametrize("spec", ["auto", *["drift"] * FULL])
def test_a_restart_is_exact_whatever_the_loop_does(spec, tmp_path):
    runner = ["-m", "slimgrad", "--compression", spec, "--state", "state"]
    log = succeed([*launcher("ddp", 2), *runner, HERE / "loops.py"], cwd=tmp_path)
    assert log.count("resumed with the state") == 5
    assert {mark.parent.name for mark in tmp_path.glob("**/weights-*")} == {"run-1-step-3"}
    assert log.count("saves from another thread") == 2
    assert "in the middle of a step" not in log


def test_a_job_that_is_killed_in_a_barrier_restarts_exactly_or_says_what_it_lost(tmp_path):
    compression = ["--compression", "auto"]
    flags = [*compression, "--state", state := tmp_path / "state", "--state-keep", "2"]
    train("ddp", compression, tmp_path, "--sgd", "--name", "whole")
    train("ddp", flags, tmp_path, "--sgd", "--kill-after", "12", status=1)
    assert entries(state) == ["model-0/run-1-step-12", "model-0/run-1-step-8"]
    train("ddp", flags, tmp_path, "--sgd", "--resume", "12")
    assert_same(weights(tmp_path), weights(tmp_path, "whole"))

    log = train("ddp", compression, tmp_path, "--sgd", "--resume", "12")
    assert log.count("has lost what the ranks had not sent yet and each rank's own optimizer") == 1
    assert not torch.equal(weights(tmp_path)["0.weight"], weights(tmp_path, "whole")["0.weight"])
