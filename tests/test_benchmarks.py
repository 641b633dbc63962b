"""The benchmarks run, and their in-process ranks equal real ones. Nothing here is timed."""

import re
import sys
import time
from argparse import Namespace
from contextlib import nullcontext
from functools import partial

import pytest
import torch

from benchmarks import predictors
from benchmarks.convergence import training
from benchmarks.gpu import __main__ as gpu
from benchmarks.gpu import gpt, kernels, launching, report, steps
from benchmarks.gpu.launching import Launch, Results, Settings
from benchmarks.gpu.ranks import Case, Finding
from benchmarks.in_process import Compressed, run_ranks
from benchmarks.peers.powersgd import PowerSGD
from tests import launch
from tests.models import Stream, assert_same, flat, sgd, train, unscaled

pytestmark = pytest.mark.slow


def equals_real_ranks(spec, engine):
    # A ring adds the sketches in another order, and a selection magnifies the last bit.
    with unscaled() if engine.size > 2 else nullcontext():
        assert_equals_real_ranks(spec, engine)


def assert_equals_real_ranks(spec, engine):
    run = training.Run("gpt", spec, 0.003, 0.5, seed=1, steps=8, ranks=engine.size)
    model, optimizer = training.prepare(run)
    wrapped = engine.wrap(spec, model, optimizer)
    training.fit(run, engine.rank, model, wrapped.optimizer, wrapped.step)
    wrapped.average_parameters()
    if engine.rank == 0:
        simulated, stats = training.train(run)
        assert stats.items() <= wrapped.stats().items()
        if spec.startswith("liec"):  # A ring adds the final weights in another order.
            torch.testing.assert_close(
                simulated.state_dict(), model.state_dict(), rtol=0, atol=1e-6
            )
        else:
            assert_same(dict(simulated.state_dict()), dict(model.state_dict()))


CASES = {
    spec: partial(equals_real_ranks, spec)
    for spec in (
        "drift",
        "drift:lead=0,outer_rate=measured",
        "auto",
        "local_steps",
        "topk:two_way=true,values=int8",
        "threshold",
        "liec",
    )
}


# On more ranks a ring adds auto's second moments in another order, and Adam magnifies that.
PLAN = launch.plan(["auto"], {("horovod", 2): launch.ALL}) + launch.plan(
    [spec for spec in CASES if spec != "auto"], {("horovod", training.RANKS): launch.ALL}
)


@pytest.mark.parametrize(("engine", "ranks", "case"), PLAN)
def test_in_process_ranks_equal_horovod(engine, ranks, case):
    launch.check(__name__, case, engine, ranks)


def test_powersgd_at_full_rank_equals_dense_training():
    def rank(make, transport):
        model = Stream([(9, 4), (5,)])
        optimizer = sgd(model)
        wrapped = make(transport, optimizer, model)
        wrapped.optimizer = optimizer
        train(wrapped, model, transport.rank, range(4))
        return flat(model.parameters())

    def dense(transport, optimizer, model):
        return Compressed("none", transport, optimizer, model.named_parameters())

    makers = dense, lambda transport, optimizer, _: PowerSGD(transport, optimizer, rank=4)
    torch.testing.assert_close(*(run_ranks(2, partial(rank, make))[0] for make in makers))


def test_predictors_reduce_the_error_on_a_stream_of_known_correlation():
    unfed, linear, fed, estk = (
        predictors.on_stream(f"density=0.1,predictor={predictor}", 0.99, steps=400, size=2000)
        for predictor in ("none,error_feedback=false", "linear", "none", "estk")
    )
    assert linear[0] < unfed[0] / 2
    assert estk[1] < fed[1] / 2
    assert estk[2].miss < 0.5


def test_the_convergence_benchmark_reports_and_resumes(tmp_path):
    command = [sys.executable, "-m", "benchmarks.convergence", "--study", "gpt", "--spec", "topk"]
    command += ["--steps", "2", "--workers", "1", "--out", tmp_path]
    command += ["--journal", journal := tmp_path / "runs.jsonl"]
    status, log = launch.run(command)
    assert status == 0, log
    table = (tmp_path / "table.md").read_text("utf-8")
    assert all(name in table for name in ("| dense |", "| one rank alone |", "| `topk` |"))
    assert (tmp_path / "convergence.png").stat().st_size > 10_000

    complete = journal.read_text()
    journal.write_text(complete[:-20])  # As if it were killed while writing.
    assert launch.run(command)[0] == 0
    assert journal.read_text().splitlines()[:-1] == complete.splitlines()[:-1]
    untimed = partial(re.sub, r'"core_seconds": \d+', "")  # The last run was timed anew.
    assert untimed(journal.read_text()) == untimed(complete)
    assert (tmp_path / "table.md").read_text("utf-8") == table


def test_the_gpu_benchmark_trains_through_each_engine_and_judges_its_targets():
    rows = [
        r"kernels: (`e|`torch|the self-check$|add, select and encode$)",
        r"steps: (stock|`auto`|checkpointing|DropIT, `auto`)$",
        "scaling: `auto`|(ddp|horovod): auto trains$|fsdp: auto in bf16|deepspeed: stage 3, nodes",
    ]
    command = [sys.executable, "-m", "benchmarks.gpu", "--small", "--ranks", "2", "--minutes", "4"]
    status, log = launch.run([*command, "--cases", "|".join(rows)])
    assert status == 0, log
    assert "14 passed, 0 failed and 0 not run" in log, log
    assert len(re.findall(r"\d[x%] \| (met|missed) \|", log)) == 4
    assert len(re.findall(r"on 2 ranks\n\n.*\n.*\n.*\| loss \d", log)) == 4
    assert f"| torch | {torch.__version__}" in log


def test_a_case_that_fails_on_the_gpu_stops_no_other():
    cases, results = [Case("kernels", "absent"), Case("kernels", kernels.ADDITION)], Results()
    results.planned["kernels"] = 1, cases
    Launch(1, horovod=False).run(cases, Settings("gloo", small=True), 200, results)
    text = report.write({}, results, True, 1)
    assert "1 passed, 1 failed and 0 not run" in text
    assert re.search("FAILED kernels: absent.*KeyError: 'absent'", text, re.DOTALL)


def test_the_gpu_benchmark_reports_what_is_absent_or_out_of_time(monkeypatch):
    monkeypatch.setattr(gpu, "find_spec", lambda name: name != "horovod")
    monkeypatch.setattr(launching, "_STALL", 0)
    results = Results()
    launches = gpu.plan(Namespace(only=None, cases="", ranks=2), 1, results)
    gpu.run(launches, Settings("gloo", small=True), time.monotonic() + 0.2, results)
    text = report.write({}, results, True, 1)
    assert "0 passed, 0 failed" in text
    assert "### STOPPED kernels: `e += g`" in text
    assert "### horovod: not installed" in text
    assert "### scaling: needs several GPUs" in text
    assert text.count("not measured") == 4
    results.findings[Case("steps", steps.STOCK)] = Finding("", 1)
    assert not results.is_success
    results.stalls.clear()
    assert results.is_success
    assert not Results().is_success


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        ("--cases nosuch", "matches none of these"),
        ("--cases (", "no regular expression"),
        ("--minutes -1", "leaves no time"),
        ("--backend nccl", "needs a GPU"),
    ],
)
def test_the_gpu_benchmark_refuses_flags_that_check_nothing(flags, complaint, monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    monkeypatch.setattr(sys, "argv", ["gpu", "--small", "--only", "steps", "ddp", *flags.split()])
    with pytest.raises(SystemExit) as stopped:
        gpu.main()
    assert complaint in f"{stopped.value.code} {capsys.readouterr().err}"


@pytest.mark.parametrize(
    ("times", "verdict"),
    [((2.9, 1, 15, 20, 1.04, 1, 1.2, 1.3), "met"), ((3.1, 1, 20, 15, 1.06, 1, 1.3, 1.2), "missed")],
)
def test_the_targets_on_a_gpu(times, verdict):
    names = {
        "kernels": (kernels.ENCODING, kernels.ADDITION, *kernels.PEERS),
        "steps": (steps.AUTO, steps.STOCK, steps.DROPIT, steps.CHECKPOINTING),
    }
    cases = [Case(part, name) for part in names for name in names[part]]
    found = {case: Finding("", seconds) for case, seconds in zip(cases, times, strict=True)}
    assert [row[2] for row in report.targets(Results(findings=found))] == [verdict] * 4
    with torch.device("meta"):
        model = gpt.build(gpt.FULL, torch.device("meta"))
    assert round(sum(p.numel() for p in model.parameters()) / 1e6) == 124
