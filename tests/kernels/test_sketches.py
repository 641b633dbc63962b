"""Count sketches add up, keep a norm whatever the gradient's structure, and miss no entry."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from slimgrad.kernels import cpu, reference
from slimgrad.kernels.operands import Vector
from slimgrad.kernels.sketches import SPAN
from tests.kernels.test_kernels import cases, vectors
from tests.models import assert_same, seeded


def noise(*shape):
    return torch.randn(shape, generator=seeded(*shape))


GRADIENTS = {
    "gaussian": lambda: noise(1 << 18),
    "constant": lambda: torch.ones(1 << 18),
    "rank one": lambda: noise(256, 1) * noise(1, 1024),
    "a few heavy columns": lambda: noise(256, 1024) * (1 + 1000 * (torch.arange(1024) % 256 == 0)),
    "one row": lambda: noise(256, 1024) * (torch.arange(256) == 9)[:, None],
    "heavy tails": lambda: noise(1 << 18) ** 5,
}


def counters(x, seed):
    return cpu.sketch(Vector([x.view(-1)]), seed)[:, 0].sum(0)


@given(cases, st.integers(0, 2**31 - 1))
def test_the_cpu_equals_the_reference(case, seed):
    vector = vectors(*case)[1][0]
    assert_same(cpu.sketch(vector, seed), reference.sketch(vector, seed))


def test_so_it_does_on_parts_of_several_spans():
    vector = Vector(noise(3 * SPAN + 1100).split([SPAN, 0, 2 * SPAN + 1025, 75]))
    assert_same(cpu.sketch(vector, 7), reference.sketch(vector, 7))


def test_the_sum_of_sketches_is_the_sketch_of_the_sum():
    a, b = noise(2, 5000).mul(100).round()
    assert_same(counters(a, 3) + counters(b, 3), counters(a + b, 3))


@pytest.mark.parametrize("name", GRADIENTS)
def test_the_norm_is_kept_with_no_bias(name):
    x = GRADIENTS[name]()
    ratios = torch.stack([counters(x, seed).norm() / x.norm() for seed in range(100)])
    assert ratios.square().mean() == pytest.approx(1, abs=0.02)
    assert ratios.std() < 0.03


@pytest.mark.parametrize("backend", [reference, cpu])
@given(st.sampled_from([math.nan, -math.inf]), st.integers(0, 20_069))
def test_no_entry_is_missed(backend, odd, place):
    x = torch.ones(20_070)
    assert backend.sketch(Vector(x.split([70, 0, 20_000])), 0)[:, 1].sum() == 20_070
    x[place] = odd
    assert not backend.sketch(Vector(x.split([70, 0, 20_000])), 0)[:, 0].isfinite().all()
