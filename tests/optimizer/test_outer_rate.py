"""The measured outer rate, and the weight decay that goes with it."""

import copy

import pytest
import torch
from torch import optim

from slimgrad import ConfigError, parse_spec
from slimgrad.optimizer.weight_decay import DecayScaling
from tests.comm.strict import run_strictly
from tests.engines import start
from tests.models import Stream, adam, assert_same, flat, seeded, train

MEASURING = (
    "auto",
    "drift:lead=0,outer_rate=measured",
    "drift:lead=0,blocks=true,outer_rate=measured",
)


@pytest.fixture(params=MEASURING)
def spec(request):
    return request.param


def outer_rate(wrapped):
    return wrapped.state_dict()["scalars"]["outer.rate"]


@pytest.mark.parametrize(("signal", "noise"), [(1, 0), (1, 1), (1, 2), (0, 1)])
def test_it_gives_the_mean_step_the_length_of_dense_adams(signal, noise, spec):
    """Adam divides by sqrt(signal² + noise²) on one rank, and on 8 by sqrt(signal² + noise²/8)."""

    def rank(transport):
        model, wrapped = start(spec, transport, adam, Stream([(20, 30), (400,)]))
        model.p0.data = model.p0.data.T.contiguous().T
        for step in range(150):
            own, common = seeded(transport.rank, step), seeded(step)
            for p in model.parameters():
                p.grad = signal * torch.randn(p.shape, generator=common)
                p.grad += noise * torch.randn(p.shape, generator=own)
            wrapped.step()
        assert wrapped.optimizer.param_groups[0]["weight_decay"] == 0.01
        return outer_rate(wrapped)

    (measured,) = set(run_strictly(8, rank))
    expected = ((signal**2 + noise**2) / (signal**2 + noise**2 / 8)) ** 0.5
    assert measured == pytest.approx(expected, rel=0.12)


def test_it_is_measured_over_all_optimizers(spec):
    def both(model):
        return [optim.AdamW([p]) for p in model.parameters()]

    def rank(transport):
        model, wrapped = start(spec, transport, both, Stream([(70,), (5000,)]))
        for step in range(41):
            model.p0.grad = torch.ones(70)
            model.p1.grad = torch.randn(5000, generator=seeded(transport.rank, step))
            wrapped.step()
        return outer_rate(wrapped)

    # By block, a tensor is sampled by the root of its size, which gives p0 an eighth.
    expected = 2 if spec == MEASURING[1] else (1 / 8 + 7 / 8 / 4) ** -0.5
    assert run_strictly(4, rank) == pytest.approx([expected] * 4, rel=0.1)


def test_a_run_resumes_exactly_with_it(spec):
    def rank(transport):
        (model, wrapped), (other, resumed) = (start(spec, transport, adam) for _ in range(2))
        train(wrapped, model, transport.rank, range(12))
        assert outer_rate(wrapped) > 1
        for old, new in (model, other), (wrapped.optimizer, resumed.optimizer), (wrapped, resumed):
            new.load_state_dict(copy.deepcopy(old.state_dict()))
        for pair in (wrapped, model), (resumed, other):
            train(*pair, transport.rank, range(12, 24))
        assert_same(flat(other.parameters()), flat(model.parameters()))

    run_strictly(3, rank)


@pytest.mark.parametrize(
    ("kind", "during"), [(optim.AdamW, 0.05), (optim.Adafactor, 0.05), (optim.Adam, 0.1)]
)
def test_only_decoupled_decay_is_lowered_and_only_once(kind, during):
    optimizer = kind([torch.zeros(2)], weight_decay=0.1)
    scalings = DecayScaling(), DecayScaling()
    for scaling in scalings:
        scaling.lower(optimizer, 1.9)
    assert optimizer.param_groups[0]["weight_decay"] == during
    for scaling in scalings:
        scaling.put_back()
    assert optimizer.param_groups[0]["weight_decay"] == 0.1


@pytest.mark.parametrize(
    ("text", "complaint"),
    [("drift:outer_rate=2", "needs lead=0"), ("auto:outer_rate=0", "from 1 to 64, or measured")],
)
def test_a_wrong_key_is_refused(text, complaint):
    with pytest.raises(ConfigError, match=complaint):
        parse_spec(text)
