"""The line that rank 0 logs during a run, and the warning about falling behind."""

import re
from types import SimpleNamespace

import pytest
import torch

from benchmarks import alarms
from benchmarks.convergence import training
from benchmarks.in_process import Compressed, run_ranks
from benchmarks.journal import Journal
from slimgrad.diagnostics import window
from slimgrad.drivers.health_line import Told, slowest
from tests.models import seeded
from tests.runners import running


def train(spec, steps, ranks=2, noise=1.0, each_step=lambda rank: None):
    """The loss is a bowl whose centre moves."""

    def body(transport):
        weights, generator = torch.nn.Parameter(torch.zeros(40, 100)), seeded(transport.rank)
        optimizer = torch.optim.AdamW([weights], 0.001)
        compressed = Compressed(spec, transport, optimizer, [("w", weights)])
        for step in range(steps):
            centre = torch.randn(40, 100, generator=seeded(1000 + step // 40))
            weights.grad = weights.data - centre + noise * torch.randn(40, 100, generator=generator)
            each_step(transport.rank)
            compressed.step()

    run_ranks(ranks, body)


def test_a_line_comes_early_and_then_by_the_clock_of_rank_0(monkeypatch, caplog):
    clock = SimpleNamespace(now=0)

    def tick(rank):
        clock.now += 4 * (rank == 0)

    monkeypatch.setattr(window, "time", SimpleNamespace(monotonic=lambda: clock.now))
    caplog.set_level("INFO", "slimgrad")
    train("auto:ramp=30", 115, 3, each_step=tick)
    lines = [line for line in caplog.messages if line.startswith("step ")]
    assert [line.split(":")[0] for line in lines] == ["step 20", "step 65", "step 110"]
    assert ["first 30 steps send more" in line for line in lines] == [True, True, False]
    pattern = r"step 110: 4 s a step, (\d+)x less traffic, 0% waiting, progress \S+, alignment \S+"
    assert int(re.fullmatch(pattern, lines[-1])[1]) > 10


@pytest.mark.parametrize(
    ("hosts", "shares", "rank"),
    [
        ("aabb", (0.5, 0.5, 0.45, 0.05), 3),
        ("aabbcc", (0.1, 0.1, 0.5, 0.5, 0.5, 0.5), 0),
        ("aaa", (0.5, 0.1, 0.5), 1),
        ("aabb", (0.6, 0.62, 0.55, 0.58), None),  # All wait for the link.
        ("a", (0.3,), None),
    ],
)
def test_the_slow_rank_is_the_one_that_does_not_wait(hosts, shares, rank):
    assert slowest([Told(h, 1.0, share) for h, share in zip(hosts, shares, strict=True)]) == rank


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["ddp", "horovod"])
def test_a_real_rank_that_is_slow_is_named(engine, tmp_path):
    log = running.train(engine, ["--compression", "auto"], tmp_path, "--slow-rank", "2", ranks=3)
    (line,) = re.findall(r"slimgrad: step 20: .*", log)
    assert re.search(r"; rank 2 on \S+ keeps the others waiting", line)


def warnings(caplog):
    return [line for line in caplog.messages if "falling behind" in line]


def test_steps_that_are_too_short_get_one_warning_that_names_the_outer_rate(caplog):
    train("auto", 120, ranks=8, noise=5.0)
    assert not warnings(caplog)
    train("auto:outer_rate=1", 120, ranks=8, noise=5.0)
    (warning,) = warnings(caplog)
    assert "Write outer_rate=measured in the spec" in warning


@pytest.mark.slow
def test_too_little_traffic_gets_one_warning_that_names_the_density(caplog):
    training.train(training.Run("llama", "auto:density=0.002", 0.0025, 0.9, 0, 250, 2))
    (warning,) = warnings(caplog)
    assert "Write density=0.052 in the spec, in place of 0.002" in warning


@pytest.mark.slow
def test_no_recorded_run_of_the_quality_benchmark_raises_a_false_alarm():
    row = alarms.draw(Journal(alarms.JOURNAL))["defaults"].splitlines()[2]
    assert re.fullmatch(r"\| Adam \| \d\d \|.*\| 0 \|", row)
