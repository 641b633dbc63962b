"""The runner, Trainer and the examples, launched as a user would launch them."""

import json
import os
import re
import sys

import pytest
from safetensors.torch import load_file
from transformers import AutoTokenizer, GPT2Config, GPT2LMHeadModel

from tests.launch import BIN, ROOT, launcher, run
from tests.models import assert_same

pytestmark = pytest.mark.slow

EXAMPLES = ROOT / "examples/deepspeed"

# Runs each example file in one launch, without the compile of an op that training does not need.
EVERY_FILE = """
import deepspeed, gc, json, runpy, sys
deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
print("ARGV", json.dumps([__name__, sys.argv]))
local_rank, script, *configs = sys.argv[1:]
for config in configs:
    sys.argv[1:] = [local_rank, "--deepspeed_config", config, "--epochs", "6"]
    runpy.run_path(script, run_name="__main__")
    gc.collect()  # Or a forked worker of the next loader may crash as it collects this engine.
"""


def test_the_runner_trains_an_unchanged_script_with_every_example_file(tmp_path):
    (script := tmp_path / "every.py").write_text(EVERY_FILE)
    arguments = [
        str(path) for path in (EXAMPLES / "train.py", *sorted(EXAMPLES.glob("stage*.json")))
    ]
    status, log = run([*launcher("deepspeed", 2), "--module", "ds_plugins", script, *arguments])
    assert status == 0, log
    assert json.dumps(["__main__", [str(script), "--local_rank=1", *arguments]]) in log
    accuracies = [float(x) for x in re.findall(r"epoch 6: test accuracy ([\d.]+)%", log)]
    assert len(accuracies) == log.count("x fewer bytes") == len(arguments) - 1
    assert min(accuracies) > 85


def test_the_readme_command_reports_accuracy_and_bytes():
    status, log = run([EXAMPLES / "run.sh"])
    assert status == 0, log
    assert float(re.findall(r"test accuracy ([\d.]+)%", log)[-1]) > 94
    assert "adam_residual:" in log
    # Of its 345 steps, the first 100 send more.
    assert float(re.search(r"([\d.]+)x fewer bytes", log)[1]) > 45


@pytest.mark.parametrize(
    ("name", "status", "message"),
    [("idle.py", 0, "no engine was initialized, so nothing"), ("missing.py", 2, "is not a file")],
)
def test_the_runner_says_when_it_did_nothing(name, status, message, tmp_path):
    (tmp_path / "idle.py").write_text("")
    result = run([sys.executable, "-m", "ds_plugins", "--local_rank=0", tmp_path / name])
    assert result[0] == status
    assert message in result[1]


def test_trainer_fills_in_auto_values_and_resumes_exactly(tmp_path):
    small = GPT2Config(n_embd=16, n_layer=1, n_head=2, n_positions=64)
    GPT2LMHeadModel(small).save_pretrained(tmp_path / "model")
    AutoTokenizer.from_pretrained("distilbert/distilgpt2").save_pretrained(tmp_path / "model")

    def finetune(output, *more):
        options = ["--model", "model", "--steps", "6", "--output", output, *more]
        command = [*launcher("deepspeed", 2), EXAMPLES / "finetune.py", *options]
        status, log = run(command, cwd=tmp_path, PATH=f"{BIN}:{os.environ['PATH']}")
        assert status == 0, log
        assert "'steps': 6" in log
        return load_file(tmp_path / output / "checkpoint-6/model.safetensors")

    assert_same(finetune("whole"), finetune("resumed", "--resume", "whole/checkpoint-3"))
