"""The runner and the flag, launched as a user would launch them."""

import json
import re
import sys
import textwrap

import pytest
import torch

from tests.launch import ROOT, launcher, run

pytestmark = pytest.mark.slow

RUNNER = ["-m", "hvd_compress", "--compression"]

TRAINING = """
import horovod.torch as hvd, torch
from horovod.torch import DistributedOptimizer
hvd.init()
torch.manual_seed(0)
model = torch.nn.Linear(100, 10)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

def train(compression):
    wrapped = DistributedOptimizer(optimizer, model.named_parameters(), compression=compression)
    torch.manual_seed(hvd.rank())
    for _ in range(5):
        wrapped.zero_grad()
        model(torch.randn(4, 100)).square().mean().backward()
        wrapped.step()
"""


def script(folder, text, head=TRAINING):
    (folder / "train.py").write_text(head + textwrap.dedent(text))
    return str(folder / "train.py")


def test_an_unchanged_script_keeps_its_argv_and_main_and_loses_its_own_compression(tmp_path):
    (tmp_path / "neighbour.py").write_text("")
    path = script(
        tmp_path,
        """
        import json, pickle, sys, neighbour
        class Own: pass
        if __name__ == "__main__":
            train(hvd.Compression.fp16)
            pickle.loads(pickle.dumps(Own()))
            nonzero = int(model.weight.grad.count_nonzero())
            print("RESULT", json.dumps([sys.argv, __file__, nonzero]))
            x = torch.randn(1, 100)
            print("KEPT", torch.autograd.grad(model(x).sum(), model.weight)[0][0].count_nonzero())
        """,
    )
    arguments = ["--compression", "x", "-h", "--", "two"]
    flags = ["Top-K:density=1%", "--dropit", "0.9"]
    status, log = run([*launcher("horovod", 2), *RUNNER, *flags, path, *arguments])
    assert status == 0, log
    results = [json.loads(found) for found in re.findall("RESULT (.*)", log)]
    assert len(results) == 2
    for argv, file, nonzero in results:
        assert (argv, file) == ([path, *arguments], path)
        assert 0 < nonzero <= 20
    assert log.count("KEPT tensor(10)") == 2
    assert log.count("overrides the script's compression=FP16Compressor") == 1
    assert log.count("x fewer bytes") == 1
    assert "never built" not in log


def test_liec_saves_the_mean_from_rank_0_after_the_others_have_left(tmp_path):
    path = script(
        tmp_path,
        """
        import time
        train(hvd.Compression.none)
        replicas = hvd.allgather(model.weight.detach()[None])
        if hvd.rank() == 0:
            time.sleep(2)
            torch.save([replicas, model.state_dict()], "saved.pt")
        elif hvd.rank() == 1:
            hvd.shutdown()
        """,
    )
    status, log = run([*launcher("horovod", 3), *RUNNER, "liec", path], cwd=tmp_path)
    assert status == 0, log
    replicas, saved = torch.load(tmp_path / "saved.pt")
    assert (replicas[0] - replicas[1]).abs().max() > 1e-3
    torch.testing.assert_close(saved["weight"], replicas.mean(0), rtol=0, atol=1e-7)
    assert "warning" not in log


def test_a_rank_that_crashes_under_liec_ends_the_job(tmp_path):
    path = script(
        tmp_path,
        """
        calls = []
        def crash(gradient):
            calls.append(1)
            assert (hvd.rank(), len(calls)) != (1, 4), "the script's own bug"
        model.weight.register_hook(crash)
        train(hvd.Compression.none)
        """,
    )
    status, log = run([*launcher("horovod", 2), *RUNNER, "liec", path], timeout=100)
    assert status != 0
    assert "the script's own bug" in log


def test_add_argument_applies_the_flag_and_the_scripts_object_reports_it(tmp_path):
    path = script(
        tmp_path,
        """
        import argparse, hvd_compress
        parser = argparse.ArgumentParser()
        hvd_compress.add_argument(parser)
        assert parser.parse_args([]).compression.method == "none"
        assert parser.parse_args().compression.density == 0.1
        compression = hvd_compress.from_spec("fp16", optimizer)
        train(compression)
        print("RESULT", compression.state_dict()["method"], compression.stats()["steps"])
        """,
    )
    status, log = run([*launcher("horovod", 2), path, "--compression", "topk:density=0.1"])
    assert status == 0, log
    assert log.count("RESULT topk 5") == 2
    assert "overrides the script's compression=fp16" in log


def test_ranks_that_the_script_starts_get_the_flags(tmp_path):
    text = f"""
        import horovod
        def main():
            exec({TRAINING + "train(hvd.Compression.none)"!r}, {{}})
        if __name__ == "__main__":
            horovod.run(main, np=2, hosts="127.0.0.1:2", use_gloo=True, network_interfaces=["lo"])
        """
    status, log = run([sys.executable, *RUNNER, "topk", script(tmp_path, text, head="")])
    assert status == 0, log
    assert "5 steps sent" in log
    assert "warning" not in log


def test_one_rank_trains_and_says_that_nothing_is_sent(tmp_path):
    path = script(tmp_path, "train(hvd.Compression.none); assert model.weight.grad.all()")
    status, log = run([sys.executable, *RUNNER, "liec", path])
    assert status == 0, log
    assert "there is one rank" in log


def test_a_script_without_an_optimizer_gets_a_warning_and_keeps_its_status(tmp_path):
    status, log = run([sys.executable, *RUNNER, "topk", script(tmp_path, "exit(7)", head="")])
    assert status == 7
    assert "never built an hvd.DistributedOptimizer" in log


def test_bad_arguments_stop_before_the_script_runs(tmp_path):
    path = script(tmp_path, "print('RAN')", head="")
    for arguments, message in [
        (["topk:densty=0.1", path], "did you mean 'density'?"),
        (["topk", "--dropit", "9", path], "at least 0 and below 1"),
        (["topk", "missing.py"], "'missing.py' is not a file"),
    ]:
        status, log = run([sys.executable, *RUNNER, *arguments])
        assert status == 2
        assert message in log
        assert "RAN" not in log
        assert "never built" not in log


def test_the_readme_command_reports_accuracy_and_bytes():
    status, log = run([ROOT / "examples/horovod/run.sh"])
    assert status == 0, log
    assert float(re.findall(r"test accuracy ([\d.]+)%", log)[-1]) > 97
    assert "adam_residual:" in log
    # Of its 345 steps, the first 100 send more.
    assert float(re.search(r"([\d.]+)x fewer bytes", log)[1]) > 45
