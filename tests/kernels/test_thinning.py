"""`thin` keeps the paper's entries in like units, and starves no feature or sample in others."""

import math
import random

import pytest
import torch

from slimgrad import kernels
from slimgrad.errors import MessageError
from slimgrad.kernels import cpu, reference
from slimgrad.kernels.cpu import thinning
from slimgrad.kernels.operands import IndexCode, Vector
from slimgrad.kernels.ranking import CHUNK
from tests.compatibility.probe import X
from tests.kernels.test_kernels import PATTERNS
from tests.models import assert_same, seeded

DTYPES = torch.float32, torch.bfloat16, torch.half
SHAPES = (40, 1, 70, 1), (3, 1, 5, 131), (4, 75, 7, 1), (1, 1, 3, 1), (300, 1, 1, 1), (2, 3, 9, 4)


def code_for(x, drop):
    return IndexCode.smallest(x.numel(), min(max(round(x.numel() * (1 - drop)), 1), x.numel() - 1))


def case(seed, shapes=SHAPES, dtypes=DTYPES):
    """Return the arguments of `thin`."""
    pick, generator = random.Random(seed).choice, seeded(seed)
    shape = shapes[seed % len(shapes)]
    x = pick(list(PATTERNS.values()))(torch.randn(math.prod(shape), generator=generator))
    x = x.view(shape).clone()
    for lines in (shape[0], 1, 1, 1), (shape[2], 1):
        x *= pick([1, 2, 30]) ** torch.randn(lines, generator=generator)
    x.view(-1)[1::997] = pick([0.0, -0.0, 3.4e38, torch.nan, -torch.inf])
    return x.to(pick(dtypes)), code_for(x, pick([0.1, 0.7, 0.9, 0.999])), pick(dtypes), seed % 5 > 0


def round_trip(backend, x, code, dtype, fair):
    words, values = backend.thin(x, code, dtype, fair)
    return {"words": words, "values": values, "out": backend.unthin(words, values, code, x.dtype)}


def kept(x, drop, fair=True):
    x4 = x if x.dim() == 4 else x.view(len(x), 1, -1, 1)
    return round_trip(kernels, x4, code_for(x, drop), x.dtype, fair)["out"].view(x.shape) != 0


def assert_equal_over_chunks(backend):
    """Lines in unlike units, then nothing but ties, then too few entries for most chunks."""
    x = torch.randn(3, 1, 5, 1111, generator=seeded(8)).half()
    x[1] *= 50
    ties = torch.ones(130, 1, 128, 1).half()
    for y, drop, fair in (x, 0.9, True), (ties, 0.7, True), (x.round(), 0.9999, False):
        arguments = y, code_for(y, drop), y.dtype, fair
        assert_same(round_trip(backend, *arguments), round_trip(reference, *arguments))


def test_the_words_end_with_the_entries_that_are_kept_before_each_chunk():
    assert_equal_over_chunks(cpu)
    x = torch.arange(3.0 * CHUNK).view(1, 1, -1, 1)
    words, _ = kernels.thin(x, code := IndexCode.smallest(3 * CHUNK, CHUNK + 5), x.dtype, False)
    assert words[code.words :].tolist() == [0, 5]


def test_the_cpu_equals_the_reference():
    for seed in range(200):
        assert_same(round_trip(cpu, *case(seed)), round_trip(reference, *case(seed)))


def test_threads_and_long_runs(monkeypatch):
    monkeypatch.setattr("slimgrad.kernels.cpu.launch._GRAIN", 100)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    for seed in range(40):
        arguments = case(seed, [(900, 1, 13, 1), (5, 1, 50, 33), (1, 1, 2, 17_000), (3, 99, 65, 1)])
        assert_same(round_trip(cpu, *arguments), round_trip(reference, *arguments))


@pytest.mark.parametrize("rank", [0, 0x3F800000, 0x7F800000])
def test_a_misleading_sample_changes_no_result(monkeypatch, rank):
    sample = torch.full((9999,), rank, dtype=torch.int32).numpy()
    monkeypatch.setattr(thinning, "_sample", lambda *_: sample)
    for seed in range(12):
        assert_same(round_trip(cpu, *case(seed)), round_trip(reference, *case(seed)))


def test_the_papers_rule_is_top_k():
    for seed in range(30):
        x, code, dtype, _ = case(seed)
        picked = reference.top_k(Vector([x.float().view(-1)]), code.count)
        words, values = kernels.thin(x, code, dtype, False)
        assert_same(reference.unpack_indices(words[: code.words], code), picked.indices)
        assert_same(values, picked.values.to(dtype))


@pytest.mark.parametrize("drop", [0.5, 0.6, 0.7, 0.8, 0.9])
def test_like_units_get_the_papers_entries(drop):
    shapes = (24, 64), (32, 768), (512, 40), (4, 1, 16, 100), (4, 100, 16, 1)
    noise = [torch.randn(shape, generator=seeded(1)) for shape in shapes]
    for x in X, *noise, *map(torch.relu, noise):
        assert torch.equal(kept(x, drop), kept(x, drop, fair=False))


@pytest.mark.parametrize("drop", [0.7, 0.9])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("shape", [(256, 1, 256, 1), (16, 1, 16, 49), (16, 49, 16, 1)], ids=str)
@pytest.mark.parametrize("units", [(100, 1), (1, 100), (30, 30), (4, 4)], ids=str)
def test_small_features_and_samples_get_their_share(units, shape, dtype, drop):
    x = torch.randn(shape, generator=seeded(2))
    x[::2] *= units[0]
    x[:, :, : shape[2] // 2] *= units[1]
    flags = kept(x.to(dtype), drop).float() / (1 - drop)
    for shares in flags.mean((1, 2, 3)), flags.mean((0, 1, 3)):
        assert 0.3 < shares.min() <= shares.max() < 2


@pytest.mark.parametrize("drop", [0.7, 0.9])
def test_no_line_is_left_empty_whatever_its_distribution(drop):
    x = torch.randn(64, 64, generator=seeded(3))
    x[:, 0], x[:, 1], x[:, 2] = 1e-3, 0, x[:, 2].sign()
    x[5, 1], x[9] = 1e-4, x[9] * 1e-3
    x[:, 40] *= 1000
    flags = kept(x, drop)
    assert flags.any(0).all()
    assert flags.any(1).all()


@pytest.mark.parametrize("scale", [0.5, 0.35, 0.25, 0.01])
@pytest.mark.parametrize("rows", [32, 64])
def test_short_features_in_smaller_units_keep_something(rows, scale):
    x = torch.randn(rows, 64, generator=seeded(7))
    x[:, 32:] *= scale
    flags = kept(x, 0.9)
    assert flags.any(0).all()
    assert scale > 0.25 or flags[:, 32:].float().mean() > 0.05  # Half of their share.


def test_lines_of_zeros_take_nothing():
    x = torch.randn(64, 64, generator=seeded(4))
    x[::2], x[:, ::2] = 0, 0
    assert torch.equal(kept(x, 0.9), kept(x, 0.9, fair=False))


@pytest.mark.parametrize("drop", [0.5, 0.7, 0.75, 0.9])
@pytest.mark.parametrize("columns", [64, 100, 144])
def test_ties_are_spread(columns, drop):
    flags = kept(torch.ones(256, columns), drop).float()
    for shares in flags.mean(0), flags.mean(1):
        assert (shares - (1 - drop)).abs().max() < 0.1


@pytest.mark.parametrize("fair", [False, True])
def test_what_is_not_finite_ranks_first_and_fp64_is_exact(fair):
    x = torch.randn(20, 1, 30, 1, generator=seeded(5), dtype=torch.double)
    x[3, 0, 4], x[7, 0, 9] = torch.nan, -torch.inf
    assert torch.equal(kept(x, 1 - 2 / 600, fair), ~x.isfinite())
    for count in 0, 200, 600:
        out = round_trip(kernels, x, IndexCode.smallest(600, count), x.dtype, fair)["out"]
        assert (out != 0).sum() == count
        assert_same(out, x.view(-1).where(out != 0, 0))


@pytest.mark.parametrize("drop", [0.5, 0.9])
def test_what_does_not_fit_the_code_is_refused(drop):
    x = torch.randn(10, 1, 30, 1, generator=seeded(6))
    words, values = kernels.thin(x, code := code_for(x, drop), x.dtype, True)
    for wrong in x[1:], x.transpose(0, 2):
        with pytest.raises(ValueError, match="contiguous entries"):
            kernels.thin(wrong, code, x.dtype, True)
    with pytest.raises(ValueError, match="does not hold"):
        kernels.unthin(words, values[1:], code, x.dtype)
    with pytest.raises(MessageError):
        kernels.unthin(torch.full_like(words, -1), values, code, x.dtype)
