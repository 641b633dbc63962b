"""`auto` ends where dense training ends, on small jobs that are hard for each kind of optimizer."""

from functools import partial

import pytest
import torch
from lion_pytorch import Lion
from prodigyopt import Prodigy
from schedulefree import AdamWScheduleFree
from torch import nn, optim
from torch.nn import functional as F

from benchmarks.in_process import Compressed, run_ranks
from tests.models import assert_same, flat, seeded


def _seeded(make):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return make()


def perceptron(outputs):
    return nn.Sequential(nn.Linear(16, 96), nn.GELU(), nn.Linear(96, outputs))


def fit(spec, model, optimizer, loss, steps, ranks=3):
    """Return the model of rank 0, and its optimizer."""

    def rank(transport):
        own = _seeded(model)
        trained = {name: p for name, p in own.named_parameters() if p.requires_grad}
        made = optimizer(list(trained.values()))
        wrapped = Compressed(spec, transport, made, trained.items())
        getattr(made, "train", lambda: None)()
        for step in range(steps):
            made.zero_grad()
            loss(own, seeded(transport.rank, step), 16).backward()
            wrapped.step()
        getattr(made, "eval", lambda: None)()
        return own, made

    found = run_ranks(ranks, rank)
    assert_same(flat(found[0][0].parameters()), flat(found[-1][0].parameters()))
    return found[0]


def scores(model, optimizer, loss, steps):
    found = (fit(spec, model, optimizer, loss, steps)[0] for spec in ("auto:ramp=20", "none"))
    return [loss(each, seeded(-1), 1 << 14).item() for each in found]


def rare_labels(model, source, rows):
    """One label in 30 is positive. The loss is that above the best possible."""
    x = torch.randn(rows, 16, generator=source)
    truth = 1.5 * x[:, :1] - 4.4
    labels = torch.bernoulli(truth.sigmoid(), generator=source)
    ours, best = (F.binary_cross_entropy_with_logits(each, labels) for each in (model(x), truth))
    return ours - best


def regression(model, source, rows):
    x = torch.randn(rows, 16, generator=source)
    return (model(x) - x[:, :4] - x[:, 4:8].sin()).square().mean()


@pytest.mark.parametrize(
    "optimizer", [partial(Lion, lr=1e-3), partial(optim.SGD, lr=0.03, momentum=0.9)]
)
def test_rare_labels_are_learnt_and_not_their_median(optimizer):
    ours, dense = scores(partial(perceptron, 1), optimizer, rare_labels, 250)
    assert ours < dense + 0.004


def _bitsandbytes(name, parameters):
    import bitsandbytes

    return getattr(bitsandbytes.optim, name)(parameters, 0.003, min_8bit_size=256)


@pytest.mark.filterwarnings("ignore:Paged optimizers")
@pytest.mark.parametrize(
    "optimizer",
    [
        Prodigy,
        partial(AdamWScheduleFree, lr=0.01),
        partial(_bitsandbytes, "PagedAdamW8bit"),
        partial(_bitsandbytes, "Lion8bit"),
    ],
)
def test_other_libraries_end_near_dense(optimizer):
    start = regression(_seeded(partial(perceptron, 4)), seeded(-1), 1 << 14).item()
    ours, dense = scores(partial(perceptron, 4), optimizer, regression, 150)
    assert ours - dense < 0.02 * (start - dense)


def test_prodigy_finds_the_rate_of_dense_training():
    made = (fit(s, partial(perceptron, 4), Prodigy, regression, 150)[1] for s in ("auto", "none"))
    ours, dense = (each.param_groups[0]["d"] for each in made)
    assert ours == pytest.approx(dense, rel=0.05)


class Adapted(nn.Module):
    def __init__(self):
        super().__init__()
        self.frozen, self.head = nn.Linear(16, 64).requires_grad_(False), nn.Linear(64, 4)
        self.down, self.up = nn.Linear(16, 8, bias=False), nn.Linear(8, 64, bias=False)
        nn.init.zeros_(self.up.weight)

    def forward(self, x):
        return self.head((self.frozen(x) + self.up(self.down(x))).tanh())


def test_adafactor_moves_an_adapter_that_starts_at_zero_as_far_as_dense_does():
    ours, dense = (
        fit(spec, Adapted, optim.Adafactor, regression, 120)[0].up.weight.norm().item()
        for spec in ("auto:ramp=0", "none")
    )
    assert 0.5 * dense < ours < 2 * dense


class Muon(optim.Optimizer):
    """As in speed runs, each parameter has a factor on its weight decay."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.1, "momentum": 0.95, "weight_decay": 0.1})
        parameters[0].wd_mul = 0

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for p in group["params"]:
                p.mul_(1 - group["lr"] * group["weight_decay"] * getattr(p, "wd_mul", 1))


def test_a_muons_own_kind_of_weight_decay_holds():
    make = partial(perceptron, 4)
    before = [*_seeded(make).parameters()]
    ours, dense = ([*fit(s, make, Muon, regression, 60)[0].parameters()] for s in ("auto", "none"))
    assert_same(ours[0], before[0])
    # The outer rate is divided out only to a power of the root of 2.
    ours, dense = ((each[2].norm() / before[2].norm()).log().item() for each in (ours, dense))
    assert 2**-0.5 < ours / dense < 2**0.5
