"""The kernels for picks, against the reference and against what the format promises."""

import random

import pytest
import torch

from slimgrad.errors import MessageError
from slimgrad.kernels import cpu, reference, reports
from slimgrad.kernels.operands import Vector
from slimgrad.kernels.picks import LARGEST_GROUP, Part, Picks, Units
from tests.kernels.test_kernels import PATTERNS, vectors
from tests.models import assert_same, seeded

GROUPS = 1, 2, 3, 7, 19, 20, 127, 128, LARGEST_GROUP
PLAIN = torch.tensor([[1.0, 0.0]])


def narrowed(vector, draw):
    return Vector([part.bfloat16() if draw.random() < 0.7 else part for part in vector.parts])


def outcome(backend, seed, most=5000, device="cpu"):
    """Two senders' messages of a random layout, and all that the kernels write."""
    draw = random.Random(seed)
    sizes = [draw.choice([0, 1, 64, draw.randrange(most)]) for _ in range(draw.randint(1, 4))]
    memory, (a, b, out) = vectors(sizes, list(PATTERNS)[seed % len(PATTERNS)], seed, device)
    widths = [draw.choice([1, 5, 64, 100, 9000]) for _ in sizes]
    parts = [
        Part(size, draw.randrange(3), draw.randrange(9), draw.randrange(width), width)
        for size, width in zip(sizes, widths, strict=True)
    ]
    cuts = [0, *sorted(draw.randint(0, sum(sizes)) for _ in range(seed % 4)), sum(sizes)]
    picks = Picks(parts, cuts, GROUPS[seed % len(GROUPS)])
    slots, rows = (torch.rand(n, 2, generator=seeded(seed, n)) for n in (3, picks.rows))
    slots[2, 1] = torch.inf
    second = torch.rand(sum(sizes), generator=seeded(seed)).pow(8).to(device)
    units = Units(
        *[slots.to(device), rows.to(device), Vector(second.split(sizes))][: 3 - seed % 5 % 3]
    )
    if seed % 3 == 2:  # Any part may be in bf16.
        a, out = (narrowed(each, draw) for each in (a, out))
        units = units._replace(second=units.second and narrowed(units.second, draw))
    if seed % 7 == 0 and a.size:
        next(part for part in a.parts if len(part))[0] = torch.nan if seed % 2 else -torch.inf
    both = torch.cat([backend.extract_picks(x, picks, units, draw.random()) for x in (a, b)])
    backend.check_picks(both, picks, report := reports.blank(device))
    backend.add_picks(out, both, picks, slots.clamp(max=2).to(device), report)
    return {
        "messages": both,
        "memory": memory,
        "a": a.joined(),
        "out": out.joined(),
        "report": report,
    }


def sent(backend, x, group):
    picks, left, out = Picks([Part(len(x))], (0, len(x)), group), x.clone(), torch.zeros_like(x)
    message = backend.extract_picks(Vector([left]), picks, Units(PLAIN), 1.0)
    backend.add_picks(Vector([out]), message, picks, torch.ones(1, 2), reports.blank("cpu"))
    assert_same(left, x - out)
    return out, message, picks


@pytest.mark.parametrize("seed", range(90))
def test_the_vector_kernels_equal_the_reference(seed):
    found = outcome(cpu, seed)
    assert_same(found, outcome(reference, seed))
    assert not found["report"].any()


@pytest.mark.parametrize("backend", [cpu, reference])
def test_parts_in_bf16_end_as_their_copies_in_fp32_would(backend):
    def run(dtype):
        m, v, w = torch.randn(3, 5000, generator=seeded(0)).bfloat16().to(dtype)
        picks = Picks([Part(5000)], (0, 5000), 19)
        units = Units(PLAIN, None, Vector([v.abs()]))
        message = backend.extract_picks(Vector([m]), picks, units, 0.9)
        backend.add_picks(
            Vector([w]), message, picks, torch.full((1, 2), 0.9), reports.blank("cpu")
        )
        sketch = backend.sketch(Vector(w.bfloat16().to(dtype).split([77, 4923])), 5)
        return {"message": message, "m": m.bfloat16(), "w": w.bfloat16(), "sketch": sketch}

    assert_same(run(torch.bfloat16), run(torch.float32))


def test_threads_change_nothing():
    threads, results = torch.get_num_threads(), []
    for count in 1, 3:
        torch.set_num_threads(count)
        results.append(sent(cpu, torch.randn(1_000_003, generator=seeded(0)), 19)[0])
    torch.set_num_threads(threads)
    assert_same(*results)


@pytest.mark.parametrize("group", GROUPS[:-1])
def test_each_column_sends_at_most_its_largest_entry_and_zeros_stay(group):
    x = torch.randn(3, group, 64, generator=seeded(group))
    x[:, :, ::5] = 0
    out = sent(cpu, x.flatten(), group)[0].view_as(x)
    assert ((out != 0) <= (x.abs() == x.abs().amax(1, keepdim=True))).all()
    assert (out * x >= 0).all()
    assert not out[:, :, ::5].any()
    assert all(len(block.abs().unique()) == 2 for block in out)
    assert ((x - out).square().sum((1, 2)) < x.square().sum((1, 2))).all()


def test_groups_of_19_take_46_bytes_a_block_and_a_quarter_of_the_energy():
    x = torch.randn(100 * 19 * 64, generator=seeded(0))
    out, message, _ = sent(cpu, x, 19)
    assert len(message) == 4 + 100 * 46
    assert 0.23 < out.square().sum() / x.square().sum() < 0.26


@pytest.mark.parametrize("backend", [cpu, reference])
def test_any_flipped_bit_and_a_blank_message_are_damage_and_add_nothing(backend):
    _, message, picks = sent(backend, torch.randn(1500, generator=seeded(0)), 19)
    flips = torch.eye(len(message), dtype=torch.uint8) << torch.arange(len(message)).byte() % 8
    for wrong in [*(message ^ flips), torch.zeros_like(message)]:
        both, out = torch.cat([message, wrong]), torch.ones(1500)
        backend.check_picks(both, picks, report := reports.blank("cpu"))
        backend.add_picks(Vector([out]), both, picks, torch.full((1, 2), 0.5), report)
        assert report[reports.DAMAGED]
        assert (out == 1).all()


@pytest.mark.parametrize("group", GROUPS)
def test_any_bytes_decode_within_their_vector(group):
    picks, results = Picks([Part(70), Part(3000)], (0, 100, 3070), group), []
    noise = torch.randint(256, (picks.nbytes,), generator=seeded(group), dtype=torch.uint8)
    for backend in cpu, reference:
        results.append(memory := torch.zeros(3072))
        out = Vector(memory[1:-1].split([70, 3000]))
        backend.add_picks(out, noise, picks, torch.ones(1, 2), reports.blank("cpu"))
        assert memory[0] == memory[-1] == 0
    assert_same(*results)


def test_operands_that_do_not_fit_are_refused():
    x, report = Vector([torch.zeros(100)]), reports.blank("cpu")
    picks = Picks([Part(100, slot=1, width=10)], (0, 100), 3)
    pairs = torch.ones(10, 2)
    for units in Units(PLAIN), Units(pairs, pairs[:9]), Units(pairs, pairs, x.slice(0, 99)):
        with pytest.raises(ValueError, match=r"pairs in fp32|does not fit"):
            cpu.extract_picks(x, picks, units, 1.0)
    with pytest.raises(MessageError, match="has 8 bytes"):
        cpu.add_picks(x, torch.zeros(8, dtype=torch.uint8), picks, pairs, report)
    for arguments in ((0, 99), 3), ((0, 100), 0), ((0, 100), LARGEST_GROUP + 1):
        with pytest.raises(ValueError, match=r"must rise|cannot have"):
            Picks([Part(100)], *arguments)
    assert Picks([Part(1 << 29)] * 4, range(0, 5 << 29, 1 << 29), 19).size == 1 << 31
    with pytest.raises(ValueError, match="in int32"):
        Picks([Part(1 << 29)] * 2, (0, 1 << 30), 19)
