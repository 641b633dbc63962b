"""`sgd_residual`, over ranks in one process."""

from functools import partial

import pytest
import torch
from torch import nn, optim

from benchmarks.in_process import Compressed, run_ranks
from slimgrad import ConfigError, parse_spec
from tests.contract import blockwise
from tests.engines import start
from tests.models import Stream, adam, assert_same, flat, seeded, sgd, train

SHAPES = [(19, 23), (1,), (1700,)]


@pytest.mark.parametrize("ranks", [2, 3])
@pytest.mark.parametrize("way", [{"foreach": False}, {"foreach": True}, {"fused": True}], ids=str)
@pytest.mark.parametrize(("beta", "nesterov"), [(0.9, False), (0.5, True), (0, False)])
def test_each_of_torchs_ways_follows_the_equations(beta, nesterov, way, ranks):
    text, rates = "sgd_residual:ramp=6", [0.01 * (1 + t % 3) for t in range(9)]

    def rank(transport):
        make = partial(sgd, momentum=beta, nesterov=nesterov, weight_decay=0.1, **way)
        model, wrapped = start(text, transport, make, Stream(SHAPES))
        for step, rate in enumerate(rates):
            wrapped.optimizer.param_groups[0]["lr"] = rate
            train(wrapped, model, transport.rank, [step])
        assert wrapped.optimizer.param_groups[0]["momentum"] == beta
        assert not wrapped.state_dict()["state"]
        return flat(model.parameters())

    model = Stream(SHAPES)
    every = [[flat(model.gradients(r, step)) for r in range(ranks)] for step in range(9)]
    before = parse_spec(text), SHAPES[::-1], flat(model.parameters())
    expected = blockwise.simulate_sgd(*before, every, rates, beta, 0.1)
    torch.testing.assert_close(run_ranks(ranks, rank)[0], expected, rtol=0, atol=1e-5)


def _groups(model):
    first, *rest = model.parameters()
    return optim.SGD([{"params": [first], "momentum": 0.5}, {"params": rest}], 0.05, 0.9, 0.3)


@pytest.mark.parametrize("spec", ["sgd_residual", "sgd_residual:node_size=2,exclude=p0"])
def test_in_the_end_the_weights_have_gone_as_far_as_in_dense_training(spec):
    def rank(spec, transport):
        model, wrapped = start(spec, transport, _groups, Stream(SHAPES))
        for step in range(150):
            model.zero_grad()
            model.backward([g * (0 < step < 6) for g in model.gradients(transport.rank, step)])
            wrapped.step()
        return flat(model.parameters()) - flat(Stream(SHAPES).parameters())

    ours, dense = (run_ranks(4, partial(rank, each))[0] for each in (spec, "none"))
    assert (ours - dense).norm() < 0.02 * dense.norm()


def test_the_rows_of_a_nodes_other_ranks_stay_a_momentum():
    """A script saves rank 0's optimizer, and may resume from it with or without slimgrad."""

    def rank(transport):
        model, wrapped = start("sgd_residual:node_size=2", transport, sgd, Stream([(4096,)]))
        for _ in range(100):
            model.zero_grad()
            model.backward([torch.ones(4096)])
            wrapped.step()
        return wrapped.optimizer.state[model.p0]["momentum_buffer"]

    own, others = run_ranks(4, rank)[0].chunk(2)
    assert others.tolist() == pytest.approx([10] * 2048, rel=1e-3)
    assert own.max() < 50  # Of equal entries, a message takes a smaller share.


@pytest.mark.parametrize("ranks", [2, 4])
def test_momentum_still_damps_a_steep_direction(ranks):
    """Dense momentum is at half of its limit. Without momentum, it would be at 10 times that."""
    steep = nn.functional.normalize(torch.randn(4096, generator=seeded(0)), dim=0)

    def rank(spec, transport):
        model, wrapped = start(spec, transport, partial(sgd, lr=1.0), Stream([(4096,)]))
        for step in range(200):
            w, noise = model.p0.detach(), torch.randn(4096, generator=seeded(transport.rank, step))
            model.zero_grad()
            model.backward([0.002 * w + 1.9 * (w @ steep) * steep + 0.003 * noise])
            wrapped.step()
        return model.p0.norm().item()

    ours, dense = (run_ranks(ranks, partial(rank, each))[0] for each in ("auto", "none"))
    assert ours < 1.2 * dense < 12  # It starts at 64.


@pytest.mark.parametrize(
    ("spiking", "steps", "least", "most"),
    [({0}, 1, 0.49, 0.51), ({0, 1}, 1, 0, 0.01), ({0, 1}, 60, 40, 60)],
)
def test_only_a_rise_on_all_ranks_is_braked_and_not_for_long(spiking, steps, least, most):
    """It is a thousandfold, and so many steps of it count."""

    def rank(transport):
        model, wrapped = start("auto:ramp=0", transport, sgd, Stream([(4096,)]))
        for step in range(300):
            noise = torch.randn(4096, generator=seeded(transport.rank, step))
            model.zero_grad()
            risen = 0 <= step - 20 < steps and transport.rank in spiking
            model.backward([0.1 * noise + 100 * risen])
            wrapped.step()
        return model.p0.mean().item()

    assert least < run_ranks(2, rank)[0] / (-0.05 * 10 * 100) < most


@pytest.mark.parametrize("nesterov", [False, True])
def test_sparse_gradients_train(nesterov):
    def rank(transport):
        table = nn.Embedding.from_pretrained(torch.ones(40, 64), freeze=False, sparse=True)
        optimizer = sgd(table, nesterov=nesterov)
        wrapped = Compressed("auto", transport, optimizer, table.named_parameters())
        for step in range(40):
            table.zero_grad()
            table(torch.arange(20 + step % 2)).square().sum().backward()
            wrapped.synchronizer.step.submit("weight", table.weight.grad.to_dense())
            wrapped.synchronizer.step.finish()
            wrapped.optimizer.step()
        return table.weight.detach()

    first, second = run_ranks(2, rank)
    assert_same(first, second)
    assert first[:20].abs().mean() < 0.5 < first[21:].min()


def test_another_optimizer_is_refused():
    with pytest.raises(ConfigError, match=r"AdamW is not torch's SGD. Use auto"):
        run_ranks(2, lambda transport: start("sgd_residual", transport, adam))
