"""CO3's kernels equal their plain reference, and its decoder takes any bytes."""

import contextlib
import ctypes
import itertools
import math
import mmap

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from slimgrad.codecs.small_floats import pack, unpack
from slimgrad.errors import MessageError
from slimgrad.kernels import reference
from slimgrad.kernels.cpu import entropy
from slimgrad.kernels.cpu import small_floats as fused
from slimgrad.kernels.operands import Exchange, Vector
from slimgrad.kernels.small_floats import BLOCK, SmallFloat, expand, round_to
from tests.kernels.test_kernels import cases, vectors
from tests.models import assert_same, seeded

FP4, FP8 = FORMS = SmallFloat(2, 1), SmallFloat(5, 2)


def plain(form, x):
    return round_to(form, x, reference.signs(x, BLOCK).scales)


@given(cases, st.sampled_from(FORMS), st.sampled_from([1, 1e-31, 1e37]), st.booleans())
def test_the_kernels_equal_the_reference(case, form, factor, exchange):
    (memory, (g, e, out)), (wanted, (g2, e2, out2)) = vectors(*case), vectors(*case)
    for part in (*g.parts, *g2.parts):
        part.mul_(factor).clamp_(-3e38, 3e38)
    rounded, peak = fused.extract(form, Exchange(g, e, 0.7) if exchange else g + e * 0.7)
    total = Vector((g2.joined() + e2.joined() * 0.7).split(g.sizes))
    assert_same(rounded._asdict(), plain(form, total)._asdict())
    sent = expand(form, rounded, total)
    assert peak == sent.abs().max()
    fused.add(form, out, unpack(form, pack(form, rounded), g), 0.3, first=exchange)
    out2.copy_(sent * 0.3 if exchange else out2.joined() + sent * 0.3)
    if exchange:
        g2.copy_(e2.joined())
        e2.copy_(total.joined() - sent)
    assert_same(memory, wanted)


@pytest.mark.parametrize("form", FORMS)
def test_both_sides_of_every_boundary_between_levels(form):
    """Each block's mean is above the largest scale, so that all have that one."""
    scale = torch.tensor(1e33).bfloat16().float()
    sizes = torch.tensor([m / 8 * 2.0**e for e in range(-20, 18) for m in range(8, 16)]) * scale
    near = torch.cat([(sizes.view(torch.int32) + i).view(torch.float32) for i in (-1, 0, 1)])
    x = Vector([near, -near])
    rounded = fused.extract(form, x)[0]
    assert rounded.scales.tolist() == [scale] * 2
    assert len(rounded.codes.unique()) == (2 << sum(form)) - 1
    assert_same(rounded.codes, plain(form, x).codes)
    fused.add(form, x, rounded, 1.0, first=True)
    assert_same(x.joined(), expand(form, rounded, x))


@pytest.mark.parametrize("bad", [math.nan, -math.inf])
def test_what_is_not_finite_is_reported_and_can_be_undone(bad):
    _, (g, e, _) = vectors([3000, 70], "gaussian", 0)
    g.parts[0][1500], before = bad, e.joined()
    assert math.isnan(fused.extract(FP4, Exchange(g, e, 0.7))[1])
    assert_same(g.joined(), before)


@pytest.mark.parametrize("size", [2**17, 2**17 + 1, 2**17 + 15])
def test_codes_travel_in_pairs(size):
    x = Vector([torch.randn(size, generator=seeded(size))])
    rounded = fused.extract(FP4, x)[0]
    assert_same(unpack(FP4, pack(FP4, rounded), x)._asdict(), rounded._asdict())


@pytest.mark.parametrize("form", FORMS)
def test_blocks_of_zeros_cost_only_their_scales(form):
    x = torch.randn(4 * BLOCK, generator=seeded(0))
    vectors = Vector([x]), Vector([torch.zeros(50 * BLOCK), x[:0], x])
    short, long = (len(pack(form, fused.extract(form, vector)[0])) for vector in vectors)
    assert long == short + 2 * 50


def plain_decode(message, count):
    """The format of `entropy`, one symbol at a time."""
    table = 1 + int(message[0])
    present = np.flatnonzero(np.unpackbits(message[1:table]))
    stream = table + 2 * len(present)
    frequencies = message[table:stream].view("<u2").astype(int) + 1
    starts, slots = frequencies.cumsum() - frequencies, np.arange(len(present)).repeat(frequencies)
    words, states = iter(message[stream:-32].view("<u4")), message[-32:].view("<u8").tolist()
    for i in range(count):
        turn = i // 2 % 4
        high, slot = divmod(states[turn], entropy.TOTAL)
        yield present[at := slots[slot]]
        states[turn] = int(frequencies[at]) * high + slot - int(starts[at])
        if i % 2 and states[turn] < 2**32:
            states[turn] = states[turn] << 32 | int(next(words))


def draw(kinds, skew, count, random):
    odds = random.random(kinds) ** skew + 1e-300
    return random.choice(random.permutation(256)[:kinds], count, p=odds / odds.sum()).astype("u1")


@pytest.mark.parametrize(("kinds", "skew"), [(1, 1), (2, 30), (15, 4), (256, 0), (256, 300)])
def test_the_entropy_code_is_lossless_and_near_the_entropy(kinds, skew):
    for count in (8, 2000, 400_000):
        symbols = draw(kinds, skew, count, np.random.default_rng(count))
        symbols[-kinds:] = np.arange(min(kinds, count)) if kinds > 2 else symbols[-kinds:]
        message = np.concatenate(entropy.encode(symbols))
        assert np.array_equal(entropy.decode(message, count), symbols)
        assert list(plain_decode(message, min(count, 2000))) == list(symbols[:2000])
        counts = np.unique(symbols, return_counts=True)[1]
        least = (counts * np.log2(count / counts)).sum() / 8
        assert len(message) <= 1.01 * least + 65 + 2 * len(counts)


@pytest.fixture
def fence():
    """Copy bytes to just before a page that cannot be read: no bounds check sees raw addresses."""
    size = 4 * mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, size + mmap.PAGESIZE), np.uint8)
    page = ctypes.c_void_p(memory.ctypes.data + size)
    assert ctypes.CDLL(None).mprotect(page, ctypes.c_size_t(mmap.PAGESIZE), 0) == 0

    def place(data):
        memory[size - len(data) : size] = data
        return torch.from_numpy(memory[size - len(data) : size])

    return place


def damage(data, random):
    data, kind = data.copy(), random.integers(5)
    at = random.integers(len(data) + 1)
    if kind == 0:
        return data[:at]
    if kind == 1:  # The table and the states stay, but the words run out.
        return np.concatenate([data[:at], data[-32:]])
    if kind == 2:
        return np.concatenate([data[:at], random.integers(256, size=at % 99, dtype="u1")])
    places = random.integers(len(data) if kind == 3 else min(len(data), 12), size=2)
    data[places] = random.integers(256, size=2)
    return data


def test_any_bytes_are_decoded_or_refused(fence):
    random, decoded = np.random.default_rng(0), 0
    for form, size, pattern in itertools.product(
        FORMS, (1, 63, 1025, 3000), ("gaussian", "zeros", "equal", "mostly zero")
    ):
        memory, (x, _, _) = vectors([size, 5], pattern, 0)
        data, guards = pack(form, fused.extract(form, x)[0]).numpy(), memory == 1e30
        for _ in range(100):
            with contextlib.suppress(MessageError):
                rounded = unpack(form, fence(damage(data, random)), x)
                rounded = rounded._replace(codes=fence(rounded.codes.numpy()))
                fused.add(form, x, rounded, 1.0, first=True)
                assert_same(x.joined(), expand(form, rounded, x))
                assert x.joined().isfinite().all()
                decoded += 1
        assert (memory[guards] == 1e30).all()
    assert 0 < decoded < 1000
