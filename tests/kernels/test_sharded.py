"""The CPU's kernels for shards equal the reference, on hard inputs and on forged messages."""

import math
import threading
from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from slimgrad import kernels
from slimgrad.kernels import cpu, reference, reports, selfcheck
from slimgrad.kernels.operands import Exchange, Sparse, SparseRows, Vector
from slimgrad.kernels.shards import CHECK_TOTAL, VALUES, Messages, Shard, Shards, SignShards
from tests.kernels.test_kernels import PATTERNS, cases, sources, vectors
from tests.models import assert_same, seeded

densities = st.floats(0, 1) | st.sampled_from([0.001, 0.01, 0.04])
formats = st.sampled_from(VALUES)


def cut(cuts, density, values, filled=False):
    shards = []
    for start, stop in pairwise(cuts):
        picks = math.ceil(density * (stop - start))
        picks = max(picks, min(stop - start, 1))
        shards.append(Shard(start, stop - start, picks, stop - start if filled else picks))
    return Shards(shards, values)


def outcome(backend, case, kind, cuts, *setting):
    """Use each kernel once."""
    memory, (g, e, r) = vectors(*case)
    shards, report = cut(cuts, *setting), reports.blank(g.device)
    first, own = backend.encode_shards(sources(g, e, r)[kind], shards)
    second = backend.extract_shards(sources(g, e, r)[kind], shards, e)
    both = backend.receive(torch.cat([first, second]), shards.of(2), report)
    backend.assign(r, r + both * 0.3)
    swapped = replace(both.between(0, 1), values=both.between(1, 2))
    backend.assign(e, e + g + swapped * 0.7 - own)
    found = {"memory": memory, "messages": both.data, "own": vars(own), "report": report}
    return found | {"sketch": backend.sketch(e, kind), "signs": own.values.signbit()}


def sign_outcome(backend, case, kind, cuts, *setting):
    memory, (g, e, r) = vectors(*case)
    layout, report = SignShards(g.sizes, cuts, *setting), reports.blank(g.device)
    sent = [backend.encode_signs(source, layout) for source in (sources(g, e, r)[kind], r)]
    both = backend.receive(torch.cat(sent), layout.of(2), report)
    backend.assign(e, e * np.linspace(1, 2, len(e.parts)) + both * 0.3 - Messages(sent[0], layout))
    backend.assign(g, both.between(1, 2))
    return {"memory": memory, "messages": both.data, "report": report}


@given(
    cases,
    st.integers(0, 4),
    st.lists(st.floats(0, 1), max_size=4),
    st.tuples(st.sampled_from([64, 192, 4096]), st.sampled_from(VALUES[:3]), st.booleans()),
)
def test_shards_of_signs(case, kind, shares, setting):
    cuts = [int(share * sum(case[0])) for share in (0, *sorted(shares), 1)]
    assert_same(*(sign_outcome(b, case, kind, cuts, *setting) for b in (reference, cpu)))


@given(
    cases,
    st.integers(0, 4),
    st.lists(st.floats(0, 1), max_size=4),
    densities,
    formats,
    st.booleans(),
)
def test_shards(case, kind, shares, density, values, filled):
    cuts = [int(share * sum(case[0])) for share in (0, *sorted(shares), 1)]
    assert_same(*(outcome(b, case, kind, cuts, density, values, filled) for b in (reference, cpu)))


@pytest.mark.parametrize("pattern", PATTERNS)
def test_large_shards_with_any_number_of_threads(pattern):
    case, cuts = ([500_001, 3, 300_000], pattern, 0), (0, 30_000, 30_000, 600_000, 800_004)
    arguments = case, 3, cuts, 0.04 if len(pattern) % 2 else 0.01, "sign", False
    wanted = outcome(reference, *arguments)
    try:
        for threads in (1, 3):
            torch.set_num_threads(threads)
            assert_same(outcome(cpu, *arguments), wanted)
    finally:
        torch.set_num_threads(1)


@pytest.mark.parametrize(
    ("pattern", "kind", "values", "filled"),
    [("gaussian", 3, "bf16", False), ("ties", 4, "sign", False), ("rising", 0, "int8", True)],
)
def test_threads_divide_a_single_shard(pattern, kind, values, filled):
    arguments = ([300_001, 3, 230_000], pattern, 0), kind, (0, 530_004), 0.01, values, filled
    wanted = outcome(cpu, *arguments)
    try:
        torch.set_num_threads(2)
        kernels.stop_threads()
        _, (g, _, _) = vectors(*arguments[0])
        cpu.extract_shards(g, cut(*arguments[2:]), g)
        assert any(thread.name.startswith("slimgrad") for thread in threading.enumerate())
        assert_same(outcome(cpu, *arguments), wanted)
    finally:
        torch.set_num_threads(1)


@pytest.mark.parametrize(
    ("density", "damaged", "threads"), [(0.01, False, 2), (0.01, True, 1), (0.4, False, 1)]
)
def test_assignments_in_turn_equal_separate_ones(density, damaged, threads):
    """Over several chunks. Each reads what the one before has written, or is about to lose."""
    sizes, outcomes = [300_001, 0, 3, 230_000], []
    shards = cut((0, 70_000, sum(sizes)), density, "bf16")
    torch.set_num_threads(threads)
    try:
        for together in (False, True):
            memory, (g, e, r) = vectors(sizes, "gaussian", 0)
            (first, own), (second, _) = (cpu.encode_shards(x, shards) for x in (g, e))
            second[-1] += damaged
            both = cpu.receive(torch.cat([first, second]), shards.of(2), reports.blank(g.device))
            assert both.report[reports.DAMAGED] == damaged
            swapped = replace(both.between(0, 1), values=both.between(1, 2))
            pairs = [(g, e * np.linspace(1, 2, 4) + both), (e, swapped - both), (g, g - own)]
            pairs.append((r, r + g + e * 0.3))
            if together:
                kernels.assign_in_turn(*pairs)
            else:
                for pair in pairs:
                    reference.assign(*pair)
            outcomes.append(memory)
    finally:
        torch.set_num_threads(1)
    assert_same(*outcomes)


@pytest.mark.parametrize(("rest", "values"), [(False, "fp32"), (False, "bf16"), (True, "bf16")])
def test_a_misleading_sample_does_not_exchange_twice(rest, values):
    """Of so many shards with a few large rows, some have those rows in their sample."""
    size, outcomes = 200 * 2048, []
    shards = cut(range(0, size + 1, 2048), 0.1, values)
    large = torch.rand(size // 32, generator=seeded(0)).lt(0.1).repeat_interleave(32)
    for backend in (reference, cpu):
        memory, (g, e, r) = vectors([size], "gaussian", 0)
        g.parts[0][large] *= 100
        source = Exchange(g, e, 0.9, r * 0.5 if rest else None, weight=-0.7)
        outcomes.append({"message": backend.extract_shards(source, shards, e), "memory": memory})
    assert_same(*outcomes)


@pytest.mark.parametrize("kind", range(5))
def test_a_shard_unlike_those_before_it(kind):
    """After a few alike, a shard is scanned with their floor, which may be far too high or low."""
    scales = torch.tensor([1, 0.5, 30, 0, 1e-3, torch.inf, 1]).repeat_interleave(5 * 4000)
    shards, outcomes = cut(range(0, len(scales) + 1, 4000), 0.04, "bf16"), []
    for backend in (reference, cpu):
        memory, made = vectors([len(scales)], "gaussian", 0)
        for vector in made:
            vector.parts[0].mul_(scales if kind == 0 else scales.clamp(max=1e9))
        message = backend.extract_shards(sources(*made)[kind], shards, made[1])
        outcomes.append({"message": message, "memory": memory})
    assert_same(*outcomes)


def forge(size, density, values, seed):
    """Return a message with a few bits changed and a checksum to match, and its shards."""
    shards, random = cut((0, 5, 5 + size), density, values), np.random.default_rng(seed)
    x = Vector([torch.randn(shards.size, generator=seeded(seed))])
    message = reference.encode_shards(x, shards)[0]
    last = message[shards.sizes[0] :]
    bits = np.unpackbits(last.numpy())
    reach = 64 + 64 * shards.shards[1].code.words if seed % 4 else len(bits)
    a, b = random.integers(reach, size=2)
    # A swap keeps the number of indices, so it gets past the first check.
    bits[a], bits[b] = (bits[b], bits[a]) if seed % 3 else (1 - bits[a], 1)
    last.copy_(torch.from_numpy(np.packbits(bits)))
    last.view(torch.int32)[1] += CHECK_TOTAL - last.view(torch.int32).sum(dtype=torch.int32)
    return message, shards


def receive(backend, message, shards):
    memory, (out, _, _) = vectors([2, shards.size - 2], "gaussian", 0, message.device)
    before, report = memory.clone(), reports.blank(message.device)
    backend.assign(out, out + backend.receive(message, shards, report))
    if report[reports.DAMAGED]:
        assert_same(memory, before)
        return {"refused": memory}
    return {"accepted": memory, "peak": report.view(torch.float32)[reports.PEAK]}


@given(st.integers(1, 300) | st.just(5000), densities, formats, st.integers(0, 999))
def test_forged_messages_meet_the_same_fate(size, density, values, seed):
    for attempt in range(seed, seed + 4):
        forged = forge(size, density, values, attempt)
        assert_same(receive(cpu, *forged), receive(reference, *forged))


def assert_refuses_wrong_indices(backend):
    for size, indices in [(100, [3, 100]), (100, [7, 7]), (100, [9, 8]), (2**31 - 9, [2**31 - 2])]:
        shards = Shards([Shard(0, size, len(indices), len(indices))], "fp32")
        words = reference.pack_indices(torch.tensor(indices), shards.shards[0].code)
        message = torch.cat([torch.tensor([len(indices)]), words, torch.tensor([0])])
        halves = message.view(torch.int32)
        halves[1] = CHECK_TOTAL - halves.sum(dtype=torch.int32)
        backend.receive(message.view(torch.uint8), shards, report := reports.blank("cpu"))
        assert report[reports.DAMAGED]


@pytest.mark.parametrize("backend", [reference, cpu])
def test_indices_must_rise_and_stay_in_their_shard(backend):
    assert_refuses_wrong_indices(backend)


@given(cases)
def test_an_exchange_into_its_own_state(case):
    outcomes = []
    for backend in (reference, cpu):
        memory, (g, e, _) = vectors(*case)
        backend.assign(e, Exchange(g, e, 0.9, weight=np.linspace(-1, 2, len(g.parts))))
        outcomes.append(memory)
    assert_same(*outcomes)


@pytest.mark.parametrize("backend", [reference, cpu])
@pytest.mark.parametrize("shape", [(0, 3), (1, 3), (3, 0)])
def test_few_rows(backend, shape):
    rows = SparseRows(torch.arange(shape[1]).int().expand(shape).contiguous(), torch.ones(shape))
    x, single = Vector([torch.zeros(4)]), Sparse(torch.tensor([3]).int(), torch.ones(1))
    backend.assign(x, x + rows + single)
    assert x.joined().tolist() == [float(shape == (1, 3))] * 3 + [1]


@pytest.mark.parametrize(
    "shard",
    [(1, 5, 2, 2), (0, -1, 0, 0), (0, 5, 0, 5), (0, 5, 6, 6), (0, 5, 2, 3), (0, 2**31, 1, 1)],
)
def test_impossible_shards_are_refused(shard):
    with pytest.raises(ValueError, match="cannot send"):
        Shards([Shard(*shard)], "sign")


def test_the_cpu_passes_the_self_check():
    selfcheck.compare(cpu, torch.device("cpu"))
