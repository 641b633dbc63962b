"""Behaviour that needs no real network, over ranks in one process."""

import logging

import pytest
import torch

from benchmarks.in_process import run_ranks
from slimgrad import ConfigError
from tests.engines import OverTransport
from tests.models import Stream, assert_same, flat, seeded, sgd, train


def on_ranks(size, spec, body, model=Stream):
    def rank(transport):
        own = model()
        return body(OverTransport(transport).wrap(spec, own, sgd(own)), own, transport.rank)

    return run_ranks(size, rank)


def test_each_bucket_selects_for_itself_and_excluded_parameters_travel_dense():
    def body(wrapped, model, rank):
        train(wrapped, model, 0, [0])  # Both ranks have one gradient, so both pick the same.
        return [p.grad for p in model.parameters()], model.gradients(0, 0)

    spec = "topk:density=0.1,bucket_size=400,exclude=p4"
    (reduced, dense), _ = on_ranks(2, spec, body)
    assert_same(reduced[4], dense[4])
    first, rest = reduced[0].flatten().split(400)
    assert [x.count_nonzero() for x in (flat([*reduced[1:4], reduced[5]]), first, rest)] == [
        32,
        40,
        4,
    ]


def test_the_order_of_submission_does_not_matter():
    def run(shuffled):
        def body(wrapped, model, rank):
            for step in range(3):
                pairs = list(
                    zip(dict(model.named_parameters()), model.gradients(rank, step), strict=True)
                )
                order = torch.randperm(6, generator=seeded(rank, step)) if shuffled else range(6)
                for i in order:
                    wrapped.synchronizer.step.submit(*pairs[i])
                wrapped.synchronizer.step.finish()
            return dict(pairs)

        return on_ranks(3, "topk:bucket_size=140", body)[0]

    assert_same(run(shuffled=True), run(shuffled=False))


@pytest.mark.parametrize("density", [0.01, 0.002])
def test_a_calibrated_threshold_meets_its_density_as_the_scale_moves(density):
    def body(wrapped, model, rank):
        counts = []
        for step in range(800):
            scale = (step >= 5) * 0.997**step * (30 if step >= 500 else 1)
            gradient = scale * torch.randn(20_000, generator=seeded(step))
            wrapped.synchronizer.step.submit("p0", gradient)
            wrapped.synchronizer.step.finish()
            counts.append(gradient.count_nonzero().item() / 20_000)
        return counts

    (counts,) = on_ranks(1, f"threshold:density={density}", body, lambda: Stream([(20_000,)]))
    assert sum(counts[:500]) / 500 == pytest.approx(density, rel=0.1)
    assert len(set(counts)) > 20
    # A leap in scale costs one large message, and no more.
    assert sum(counts[501:]) / 299 < density


def test_liec_bytes_stay_flat_as_ranks_are_added():
    def body(wrapped, model, rank):
        train(wrapped, model, rank, range(2))
        return wrapped.stats()["bytes_sent"]

    two, sixteen = (max(on_ranks(n, "liec", body, lambda: Stream([(200_000,)]))) for n in (2, 16))
    assert sixteen / two < 2.0


def test_momentum_delta_state_does_not_grow_with_the_ranks():
    def body(wrapped, model, rank):
        train(wrapped, model, rank, range(2))
        return sum(
            t.numel() for held in wrapped.state_dict()["state"].values() for t in held.values()
        )

    sizes = [on_ranks(n, "momentum_delta:predictor=estk", body)[0] for n in (2, 7)]
    assert sizes == [5 * len(flat(Stream().parameters()))] * 2


@pytest.mark.parametrize("nesterov", [False, True])
def test_momentum_delta_survives_a_warm_restart(nesterov):
    def rank(transport):
        model = Stream([(2000,)])
        optimizer = sgd(model, lr=0.01, nesterov=nesterov)
        wrapped = OverTransport(transport).wrap("momentum_delta:density=0.05", model, optimizer)
        schedule = torch.optim.lr_scheduler.CosineAnnealingWarmRestarts(optimizer, 200)
        norms = []
        for step in range(210):
            model.p0.grad = model.p0.detach() + torch.randn(2000, generator=seeded(step))
            wrapped.step()
            schedule.step()
            norms.append(model.p0.norm().item())
        return norms

    (norms,) = run_ranks(1, rank)
    assert max(norms[200:]) < 2 * norms[199]


def test_complex_parameters_are_refused():
    with pytest.raises(ConfigError, match=r"'weight' is torch\.complex64"):
        on_ranks(1, "topk", None, lambda: torch.nn.Linear(2, 2, dtype=torch.complex64))


def test_only_rank_0_logs(caplog):
    caplog.set_level(logging.INFO, "slimgrad")
    on_ranks(3, "topk:exclude=p4", lambda *_: None)
    (record,) = [record for record in caplog.records if "fewer bytes" not in record.getMessage()]
    assert "on 3 ranks: 885 entries in 2 bucket(s), 131 excluded" in record.getMessage()
