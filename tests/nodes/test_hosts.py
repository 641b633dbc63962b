"""Whole scripts, with one launcher for each host, as a user starts them."""

import json
import os
import re
import socket
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint
from safetensors.torch import load_file
from transformers import AutoTokenizer, GPT2Config, GPT2LMHeadModel

from tests.launch import BIN, ROOT, run
from tests.models import assert_same

pytestmark = pytest.mark.slow

EXAMPLES = ROOT / "examples"

# Runs a script without the compile of an op that training does not need.
QUICKLY = """
import deepspeed, runpy, sys
deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
sys.argv.pop(0)
runpy.run_path(sys.argv[0], run_name="__main__")
"""

KILLED = """
import os, signal, sys
from tests import engines
from tests.models import adam
from tests.nodes.jobs import start
kind = sys.argv[1]
ranks = engines.ENGINES["deepspeed" if "zero" in kind else "ddp"]()
job = start(kind, ranks, "auto", None, optimizer=adam)
job.train(range(2))
print("TRAINING", flush=True)
if ranks.rank == 3:
    os.kill(os.getpid(), signal.SIGKILL)
job.train(range(2, 10**6))
"""

TWO_HOROVOD_HOSTS = """
import horovod.torch as hvd, torch
hvd.init()
torch.manual_seed(0)
model = torch.nn.Linear(500, 500)
optimizer = torch.optim.AdamW(model.parameters())
optimizer = hvd.DistributedOptimizer(optimizer, model.named_parameters())
for step in range(10):
    optimizer.zero_grad()
    model(torch.randn(8, 500) + hvd.rank()).square().mean().backward()
    optimizer.step()
assert (hvd.allgather(model.weight.detach()[None]) == model.weight).all()
"""


def on_two_hosts(*arguments, timeout=300, **options):
    """Return the exit status of each host, and all their output."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    launcher = [BIN / "torchrun", "--nnodes=2", "--nproc-per-node=2", "--master-addr=127.0.0.1"]

    def host(index):
        command = [*launcher, f"--master-port={port}", f"--node-rank={index}", *arguments]
        return run(command, timeout, PATH=f"{BIN}:{os.environ['PATH']}", **options)

    with ThreadPoolExecutor(2) as pool:
        statuses, logs = zip(*pool.map(host, range(2)), strict=True)
    return statuses, "".join(logs)


def assert_compressed_between_two_nodes(log, least):
    assert log.count("2 nodes of 2 rank(s)") == 1, log
    assert float(re.search(r"to other nodes .* ([\d.]+)x fewer bytes", log)[1]) > least


@pytest.fixture
def quickly(tmp_path):
    (script := tmp_path / "quickly.py").write_text(QUICKLY)
    return script


def test_the_fsdp_example():
    statuses, log = on_two_hosts(EXAMPLES / "two_hosts/fsdp.py", "--steps", "60")
    assert statuses == (0, 0), log
    assert_compressed_between_two_nodes(log, 25)  # All 60 steps are in the ramp.
    assert float(re.findall(r"loss ([\d.]+)", log)[-1]) < 3


def test_the_deepspeed_example(quickly):
    script = EXAMPLES / "deepspeed/train.py", "--epochs", "4"
    config = "--deepspeed_config", EXAMPLES / "two_hosts/zero3.json"
    statuses, log = on_two_hosts("-m", "ds_plugins", quickly, *script, *config)
    assert statuses == (0, 0), log
    assert_compressed_between_two_nodes(log, 60)
    assert float(re.findall(r"test accuracy ([\d.]+)%", log)[-1]) > 90


def test_the_horovod_flag_finds_the_hosts(tmp_path):
    (script := tmp_path / "train.py").write_text(TWO_HOROVOD_HOSTS)
    hosts = ["-np", "4", "-H", "127.0.0.1:2,localhost:2", "--gloo", "--network-interface", "lo"]
    runner = [sys.executable, "-m", "hvd_compress", "--compression", "auto:ramp=0", script]
    status, log = run([BIN / "horovodrun", *hosts, *runner])
    assert status == 0, log
    assert_compressed_between_two_nodes(log, 100)


def test_trainer_at_stage_3_saves_the_shared_weights_and_resumes_exactly(tmp_path, quickly):
    small = GPT2Config(n_embd=16, n_layer=1, n_head=2, n_positions=64)
    (first := GPT2LMHeadModel(small)).save_pretrained(tmp_path / "model")
    AutoTokenizer.from_pretrained("distilbert/distilgpt2").save_pretrained(tmp_path / "model")
    config = json.loads((EXAMPLES / "deepspeed/trainer.json").read_text())
    config["zero_optimization"] = {"stage": 3, "stage3_gather_16bit_weights_on_model_save": True}
    config["compressed_communication"] = "auto"
    (tmp_path / "ds.json").write_text(json.dumps(config))

    def finetune(output, *more):
        options = ["--model", "model", "--steps", "4", "--deepspeed_config", "ds.json", *more]
        script = quickly, EXAMPLES / "deepspeed/finetune.py", "--output", output
        statuses, log = on_two_hosts(*script, *options, cwd=tmp_path)
        assert statuses == (0, 0), log
        assert "'steps': 4" in log
        return load_file(tmp_path / output / "checkpoint-4/model.safetensors")

    saved = finetune("whole")
    assert_same(saved, finetune("resumed", "--resume", "whole/checkpoint-2"))
    shared = get_fp32_state_dict_from_zero_checkpoint(tmp_path / "whole/checkpoint-4")
    for name, p in first.named_parameters():
        assert_same(saved[name], shared[name])
        assert (saved[name] - p).abs().max() < 0.01  # Every node began with the loaded weights.


@pytest.mark.parametrize("kind", ["fsdp", "zero3"])
def test_a_killed_rank_ends_the_job_on_both_hosts(kind, tmp_path):
    (script := tmp_path / "killed.py").write_text(KILLED)
    statuses, log = on_two_hosts(script, kind, timeout=120, PYTHONPATH=str(ROOT))
    assert "TRAINING" in log
    assert all(statuses), log
