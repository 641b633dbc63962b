"""The benchmarks run, and their in-process ranks equal real ones. Nothing here is timed."""

import sys
from functools import partial

import pytest
import torch

from benchmarks import predictors
from benchmarks.convergence import training
from benchmarks.convergence.peers import Periodic, PowerSGD
from benchmarks.in_process import Compressed, run_ranks
from tests import launch
from tests.models import Stream, assert_same, flat, sgd, train


def equals_real_ranks(spec, engine):
    run = training.Run("gpt", spec, 0.003, 0.5, seed=1, steps=8)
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
    for spec in ("drift", "drift:lead=0", "topk:two_way=true,values=int8", "threshold", "liec")
}


PLAN = launch.plan(CASES, {("horovod", training.RANKS): launch.ALL})


@pytest.mark.parametrize(("engine", "ranks", "case"), PLAN)
def test_in_process_ranks_equal_horovod(engine, ranks, case):
    launch.check(__name__, case, engine, ranks)


@pytest.mark.parametrize("peer", [partial(PowerSGD, 4), partial(Periodic, 1)])
def test_a_peer_that_sends_everything_equals_dense_training(peer):
    def rank(make, transport):
        model = Stream([(9, 4), (5,)])
        optimizer = sgd(model)
        wrapped = make(transport, optimizer, model)
        wrapped.optimizer = optimizer
        train(wrapped, model, transport.rank, range(4))
        return flat(model.parameters())

    def dense(transport, optimizer, model):
        return Compressed("none", transport, optimizer, model.named_parameters())

    makers = dense, lambda transport, optimizer, _: peer(transport, optimizer)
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
    status, log = launch.run(command)
    assert status == 0, log
    journal, table = tmp_path / "runs.jsonl", (tmp_path / "table.md").read_text("utf-8")
    assert all(name in table for name in ("| dense |", "| one rank alone |", "| `topk` |"))
    assert (tmp_path / "convergence.png").stat().st_size > 10_000

    complete = journal.read_text()
    journal.write_text(complete[:-20])  # As if it were killed while writing.
    assert launch.run(command)[0] == 0
    assert journal.read_text() == complete
    assert (tmp_path / "table.md").read_text("utf-8") == table
