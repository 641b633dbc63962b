from dataclasses import replace
from functools import partial

import pytest
import torch
from lion_pytorch import Lion
from prodigyopt import Prodigy
from schedulefree import AdamWScheduleFree

from benchmarks.in_process import Compressed, run_ranks
from slimgrad import parse_spec
from slimgrad.plan import compressed, memory, stock
from slimgrad.plan.job import Job
from slimgrad.plan.prediction import Setting, step_time
from slimgrad.plan.recommendation import candidates
from slimgrad.plan.timing import Rank

SIZE = 40_000


REAL = {
    "adamw": torch.optim.AdamW,
    "sgd": partial(torch.optim.SGD, lr=0.1, momentum=0.9),
    "muon": torch.optim.Muon,
    "lion": Lion,
    "adafactor": torch.optim.Adafactor,
    "schedule_free": AdamWScheduleFree,
    "prodigy": Prodigy,
}


def cost(spec, job):
    return compressed.cost(job.resolve(parse_spec(spec)), job, "cpu")


def real_run(spec, job, steps, first=1):
    """Return the bytes that each rank sends in a step after the `first`, and its state's."""

    def body(transport):
        weights = torch.nn.Parameter(torch.zeros(job.parameters).view(10, -1))
        optimizer = REAL[job.optimizer]([weights])
        getattr(optimizer, "train", lambda: None)()
        run = Compressed(spec, transport, optimizer, [("weights", weights)])
        generator, sent = torch.Generator().manual_seed(transport.rank), []
        for _ in range(first + steps):
            weights.grad = torch.randn(weights.shape, generator=generator)
            run.step()
            sent.append(run.stats()["bytes_sent"])
        return (sent[-1] - sent[first - 1]) / steps, run.state_bytes()

    return run_ranks(job.ranks, body)


def test_bytes_include_every_rank_and_the_dense_rounds():
    assert cost("topk", Job(SIZE, 9)).sent == 8 * cost("topk", Job(SIZE, 2)).sent
    liec = cost("liec:period=10,density=0.001", Job(100_000, 2))
    assert liec.sent == pytest.approx(80_000 + 4 * 256, rel=0.01)  # With the sketch.


@pytest.mark.parametrize("spec", ["threshold", "threshold:density=0.05,bucket_size=10000"])
def test_threshold_is_priced_as_a_settled_run(spec):
    job = Job(SIZE, 2, optimizer="sgd")
    (sent, _), _ = real_run(spec, job, 600)
    assert cost(spec, job).sent == pytest.approx(sent, rel=0.05)


@pytest.mark.parametrize(
    ("optimizer", "node_size"), [*((name, 1) for name in REAL), ("adamw", 2), ("sgd", 2)]
)
def test_auto_is_priced_as_it_runs(optimizer, node_size):
    job = Job(10 * SIZE, 3, node_size, optimizer=optimizer)
    sent, states = zip(*real_run(f"auto:node_size={node_size}", job, 10, 100), strict=True)
    found = cost("auto", job)
    assert found.sent == pytest.approx(sum(sent[:node_size]), rel=0.02)
    assert found.state == states[0]


def test_local_steps_are_priced_as_they_run_and_recommended_against_latency():
    job, spec = Job(10 * SIZE, 3), "local_steps:bucket_size=200000,ramp=0"
    (sent, state), *_ = real_run(spec, job, 80, 20)
    found = cost(spec, job)._replace(work=0)
    assert (found.sent, found.state) == (pytest.approx(sent, rel=0.02), pytest.approx(state, 1e-4))
    assert step_time(found, Setting(1.0, 1e9, latency=0.08, overlap=False)) == pytest.approx(1)
    assert step_time(found, Setting(1.0, 1e12, latency=0.2)) == pytest.approx(2)
    for other in job, Job(SIZE, 2, 2, stage=3):
        assert "local_steps" in candidates(other)
    for other in Job(SIZE, 2, stage=1), Job(SIZE, 64):
        assert candidates(other) == ["auto"]


@pytest.mark.parametrize(
    ("job", "chosen"),
    [
        (Job(SIZE, 4), "adam_residual"),
        (Job(SIZE, 4, optimizer="adam"), "adam_residual"),
        (Job(SIZE, 4, 8, stage=3), "adam_residual"),
        (Job(SIZE, 4, stage=1), "topk:density=0.1,momentum=0.5"),
        (Job(SIZE, 4, 8, stage=2, optimizer="sgd"), "sgd_residual"),
        (Job(SIZE, 4, stage=2, optimizer="sgd"), "topk:density=0.2,values=int8"),
        (Job(SIZE, 4, optimizer="adamw8bit"), "drift:lead=0,blocks=true,outer_rate=measured"),
    ],
)
def test_auto_follows_the_optimizer_and_the_sharding(job, chosen):
    assert job.resolve(parse_spec("auto")) == parse_spec(chosen)


def test_a_node_shares_its_link_and_sends_nothing_during_backward():
    flat, nodes = cost("topk", Job(SIZE, 4)), cost("topk", Job(8 * SIZE, 4, 8, stage=3))
    assert (nodes.sent, nodes.state, nodes.hops) == (8 * flat.sent, flat.state, flat.hops)
    assert (flat.early, nodes.early) == (1, 0)


@pytest.mark.parametrize(("ranks", "stage", "passes"), [(2, 1, 1), (8, 2, 1), (8, 3, 2)])
def test_without_nodes_slices_go_to_their_owners_and_weights_stay_dense(ranks, stage, passes):
    def body(transport):
        rank = Rank("topk:density=0.1", transport, [SIZE], owners=True)
        for _ in range(2):
            rank.synchronizer.meter.counts["bytes_sent"] = 0
            rank.step(torch.randn(SIZE))
        return rank.synchronizer.stats()["bytes_sent"]

    weights = passes * 4 * SIZE * (ranks - 1) / ranks
    found = cost("topk:density=0.1", Job(SIZE, ranks, stage=stage))
    assert found.sent - weights == pytest.approx(run_ranks(ranks, body)[0], rel=0.02)


def test_a_large_model_is_timed_on_a_sample(monkeypatch):
    monkeypatch.setattr(compressed, "TIMED", SIZE)
    spec, times = f"topk:bucket_size={SIZE}", 25_000
    small, large = cost(spec, Job(SIZE, 2)), cost(spec, Job(times * SIZE, 2))
    assert (large.sent, large.state) == (times * small.sent, 4e9)


@pytest.mark.parametrize(("stage", "passes"), [(0, 2), (1, 3), (2, 3), (3, 3)])
def test_stocks_bytes_over_a_nodes_link(stage, passes):
    job = Job(32_000, 4, 8, stage, "bf16")
    assert stock.dense(job, "cpu").sent == passes * 2 * 31_000
    assert stock.hybrid(job).sent == 2 * 2 * 24_000


def test_fp16_halves_the_gradients_and_not_the_weights():
    assert stock.dense(Job(1000, 2, stage=2), "cpu", half=True).sent == 2 * 1000 + 2000


@pytest.mark.parametrize(
    ("stage", "over_all", "over_a_node"),
    [
        (0, (64, 64, 128, 256), (64, 64, 128, 256)),
        (1, (64, 64, 4, 8), (64, 64, 16, 32)),
        (2, (64, 2, 4, 8), (64, 8, 16, 32)),
        (3, (2, 2, 4, 8), (8, 8, 16, 32)),
    ],
)
def test_sharding_over_a_node_takes_more_memory(stage, over_all, over_a_node):
    job = Job(32, 4, 8, stage, "bf16")
    assert memory.of_engine(job, job.ranks) == over_all
    assert memory.under_slimgrad(job) == over_a_node


def test_memory_without_nodes_has_the_held_gradients():
    job = Job(8, 4, stage=2, optimizer="sgd")
    assert memory.under_slimgrad(job) == (32, 8 + 32, 0, 8)
    assert memory.under_slimgrad(replace(job, stage=1)) == (32, 32, 0, 8)
