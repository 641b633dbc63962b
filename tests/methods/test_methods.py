"""What is particular to one method, over ranks in one process."""

import math

import pytest
import torch

import slimgrad
from benchmarks.in_process import run_ranks
from slimgrad import ConfigError, parse_spec
from slimgrad.errors import MessageError
from slimgrad.kernels.operands import Vector
from slimgrad.methods.registry import METHODS
from tests.engines import start
from tests.models import Stream, assert_same, flat, seeded, sgd, train


@pytest.mark.parametrize("beta", [0, 0.9])
@pytest.mark.parametrize("zero", [0.0, -0.0])
def test_under_signsgd_a_weight_without_gradients_stays_where_it_is(beta, zero):
    def rank(transport):
        model, wrapped = start(f"signsgd:beta={beta}", transport, model=Stream([(70,)]))
        votes = []
        for _ in range(4):
            model.p0.grad = torch.full((70,), zero)
            wrapped.synchronize()
            votes += model.p0.grad.unique().tolist()
            wrapped.optimizer.step()
        assert votes == [1, -1, 1, -1]

    run_ranks(2, rank)


@pytest.mark.parametrize("values", ["fp4", "fp8"])
@pytest.mark.parametrize("shape", [lambda x: x, lambda x: x**5, lambda x: x * (x > 1.5)])
def test_co3s_messages_are_within_5_percent_of_their_entropy(values, shape):
    x = Vector([shape(torch.randn(2**19, generator=seeded(0)))])
    method = METHODS["co3"](parse_spec(f"co3:values={values}"), None)
    data, rounded = method.compress(x)
    assert_same(method.expand(data, x), rounded)
    scales = x.parts[0].view(-1, 1024).abs().mean(1, keepdim=True).bfloat16()
    counts = (rounded.view(-1, 1024) / scales).unique(return_counts=True)[1].tolist()
    entropy = sum(count * math.log2(x.size / count) for count in counts)
    assert entropy < 8 * len(data) < 1.05 * entropy
    for damaged in (data[:-1], data[:10], data.flip(0)):
        with pytest.raises(MessageError):
            method.expand(damaged, x)


def test_a_method_of_ones_own_gets_keys_feedback_and_checks():
    def encode(x, step):
        return (x / step).round().char().view(torch.uint8)

    def decode(message, size, step):
        return message.view(torch.int8) * step

    slimgrad.register_method("grid", encode, decode, step=1.0)
    assert parse_spec(str(parse_spec("Grid:step=0.5"))).step == 0.5

    def rank(transport):
        model, wrapped = start("grid:step=0.5", transport, lambda m: sgd(m, lr=1, momentum=0))
        initial = flat(model.parameters())
        train(wrapped, model, transport.rank, range(20))
        owed = sum(flat(model.gradients(r, step)) for r in range(2) for step in range(20)) / 2
        assert 0.2 < (initial - flat(model.parameters()) - owed).abs().max() <= 0.2501
        wrapped.method._codec = encode, lambda message, size, step: message
        with pytest.raises(ConfigError, match=r"decode must return a torch\.float32 tensor"):
            train(wrapped, model, transport.rank, [0])

    run_ranks(2, rank)
    with pytest.raises(ConfigError, match="is taken"):
        slimgrad.register_method("top_k", encode, decode)
    with pytest.raises(ConfigError, match="cannot be a key"):
        slimgrad.register_method("other", encode, decode, exclude=3)
