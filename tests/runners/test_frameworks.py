"""Trainer, Accelerate and Lightning: under the runner, and with a callback."""

import json
import re
import sys

import pytest
import torch

from tests.launch import BIN, ROOT, free_port, launcher
from tests.runners.running import HERE, saving, succeed

pytestmark = pytest.mark.slow

SCRIPT = HERE / "frameworks.py"
RUNNER = ["-m", "slimgrad", "--compression", "auto:ramp=0"]  # The runs have only 8 steps.


def finish(command, folder):
    """Return the log, and rank 0's runs. All runs on both ranks must end with the same weights."""
    log = succeed(command, cwd=folder)
    first, second = (json.loads((folder / f"rank{rank}.json").read_text()) for rank in (0, 1))
    assert all(each == first["weights"][0] for each in first["weights"] + second["weights"])
    assert "slimgrad: warning" not in log
    return log, first


@pytest.mark.parametrize("framework", ["trainer", "lightning"])
def test_a_callback_resumes_exactly_and_logs_its_figures(framework, tmp_path):
    start = launcher("ddp", 2) if framework == "trainer" else [sys.executable]
    _, result = finish([*start, SCRIPT, framework, "callback"], tmp_path)
    for logs in result["logs"]:
        assert logs["slimgrad/steps"] == 8
        assert logs["slimgrad/saving"] > 10
        assert logs["slimgrad/dense_bytes"] > 10 * logs["slimgrad/bytes_sent"]


@pytest.mark.parametrize("framework", ["trainer", "lightning"])
def test_the_runner_finds_a_frameworks_model_and_its_checkpoints(framework, tmp_path):
    # Lightning starts its second rank itself.
    start = launcher("ddp", 2) if framework == "trainer" else [sys.executable]
    log, result = finish([*start, *RUNNER, "--state", "state", SCRIPT, framework], tmp_path)
    assert "resumed with the state in" in log
    assert len(re.findall(r"8 steps sent", log)) == 2
    whole, resumed = (logs["slimgrad/saving"] for logs in result["logs"])
    assert resumed == pytest.approx(whole, rel=0.01)  # A start sends a few bytes more.
    assert whole > 10
    for logs in result["logs"]:
        assert 0 < logs["slimgrad/wait_share"] < 1
        assert min(logs["slimgrad/progress"], logs["slimgrad/alignment"]) > 0


def test_accelerate_launches_the_runner(tmp_path):
    # Its launcher for several GPUs is torchrun, and also starts ranks on CPUs.
    options = ["--multi_gpu", "--num_processes", "2", "--main_process_port", free_port()]
    log, _ = finish(
        [BIN / "accelerate", "launch", *options, *RUNNER, SCRIPT, "accelerate"], tmp_path
    )
    assert "8 steps sent" in log
    assert saving(log) > 10


def test_an_unchanged_trainer_script_trains_its_adapters_in_adams_moments(tmp_path):
    script = ROOT / "examples/lora/finetune.py"
    log = succeed([*launcher("ddp", 2), *RUNNER, script, "--steps", "20"], cwd=tmp_path)
    assert "adam_residual:" in log
    assert "20 steps sent" in log
    assert "slimgrad: warning" not in log
    assert float(re.search(r"held-out loss ([\d.]+)", log)[1]) < 4.1  # It starts at 4.3.


def test_under_local_steps_no_step_of_trainer_asks_another_node(tmp_path):
    """By default it counts tokens, looks for unused parameters and broadcasts buffers."""
    runner = ["-m", "slimgrad", "--compression", "local_steps:ramp=0,period=8"]
    script = HERE / "far_trainer.py"
    succeed([*launcher("ddp", 2), *runner, script], cwd=tmp_path)
    for rank in range(2):
        calls, losses = json.loads((tmp_path / f"rank{rank}.json").read_text())
        assert calls[1:] == [0] * 6 + [2]  # A message and its notes.
        torch.testing.assert_close(*torch.tensor(losses).unbind(1))
