"""The CPU kernels equal the reference bit for bit, and the reference equals a sort."""

import subprocess
import sys
import threading

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from slimgrad import kernels
from slimgrad.errors import MessageError
from slimgrad.kernels import cpu, reference
from slimgrad.kernels.cpu import selection
from slimgrad.kernels.operands import Exchange, IndexCode, Operand, Vector, mean
from slimgrad.kernels.shards import Shard, Shards, SignShards
from slimgrad.kernels.tiles import FOUND, Format
from tests.models import assert_same, seeded

PATTERNS = {
    "gaussian": lambda x: x,
    "heavy tails": lambda x: x / x.roll(1),
    "zeros": torch.zeros_like,
    "equal": lambda x: x.sign(),
    "ties": lambda x: x.round(),
    "mostly zero": lambda x: x * (x > 3),
    "rising": lambda x: x.abs().sort().values,
    "falling": lambda x: x.abs().sort(descending=True).values,
    "periodic": lambda x: x + 100 * (torch.arange(len(x)) % 1024 == 0),
    "one hot row": lambda x: x * torch.where(torch.arange(len(x)) // 100 == 3, 1e4, 1.0),
    "denormal": lambda x: x * 1e-41,
}

sizes = st.lists(st.integers(1, 200) | st.sampled_from([64, 4096, 9001]), min_size=1, max_size=5)
cases = st.tuples(sizes, st.sampled_from(sorted(PATTERNS)), st.integers(0, 99))


def vectors(sizes, pattern, seed, device="cpu"):
    """Three Vectors whose parts lie between guard entries, and the memory that holds them."""
    memory = torch.full((3, sum(sizes) + 65 * len(sizes)), 1e30, device=device)
    made = []
    for i, row in enumerate(memory):
        pieces = row.split([size + 65 for size in sizes])
        made.append(Vector([piece[1:-64] for piece in pieces]))
        made[-1].copy_(PATTERNS[pattern](torch.randn(sum(sizes), generator=seeded(seed, i))))
    return memory, made


def sources(g, e, r):
    decay = np.linspace(0.5, 1, len(g.parts))
    exchanges = Exchange(g, e, 1.0), Exchange(g, e, decay, r * 1.1, weight=-decay[::-1])
    return g, g + e, g + e * decay + r * 1.1, *exchanges


def assert_backends_agree(case, action):
    outcomes = []
    for backend in (reference, cpu):
        memory, made = vectors(*case)
        results = [action(backend, source, *made) for source in sources(*made)]
        outcomes.append({"memory": memory} | {i: vars(r) for i, r in enumerate(results) if r})
    assert_same(*outcomes)


def top_k_at(density):
    def action(backend, source, g, e, r):
        return backend.top_k(source, max(1, round(density * g.size)))

    return action


@given(cases, st.floats(0, 1) | st.floats(0, 0.02))
def test_top_k(case, density):
    assert_backends_agree(case, top_k_at(density))


@given(cases, st.sampled_from([1e-37, 0.5, 1.0, 3.0, 1e9]))
def test_at_least(case, threshold):
    assert_backends_agree(case, lambda backend, source, *_: backend.at_least(source, threshold))


@given(cases, st.sampled_from([64, 192, 1024]))
def test_signs(case, block):
    assert_backends_agree(case, lambda backend, source, *_: backend.signs(source, block))


def assign_all(backend, source, g, e, r):
    picked = [backend.top_k(v, v.size // 7 + 1) for v in (g, e, r)]
    signs = [backend.signs(v, 128) for v in (g, e, r)]
    if not isinstance(source, Exchange):
        backend.assign(e, source - picked[0])
        backend.assign(g, source + mean(signs))
    backend.assign(r, mean(picked))
    backend.assign(e, e - picked[1])
    backend.assign(r, r - signs[0] + signs[1])
    assert_same(backend.gather(e, picked[0].indices), e.joined()[picked[0].indices])


@given(cases)
def test_assign_and_gather(case):
    assert_backends_agree(case, assign_all)


@pytest.mark.parametrize("pattern", PATTERNS)
def test_top_k_is_a_stable_sort_with_any_number_of_threads(pattern):
    _, (g, _, _) = vectors([500_001, 3, 300_000], pattern, 0)
    order = g.joined().abs().argsort(descending=True, stable=True)
    try:
        for threads, k in [(1, 1), (1, 800), (3, 800), (2, 80_000)]:
            torch.set_num_threads(threads)
            for backend in (reference, cpu) if threads == 1 else (cpu,):
                assert torch.equal(backend.top_k(g, k).indices, order[:k].sort().values.int())
    finally:
        torch.set_num_threads(1)


def test_threads_follow_torch_and_change_no_result():
    def run():
        memory, (g, e, r) = vectors([500_001, 3, 300_000], "gaussian", 0)
        results = [cpu.at_least(Exchange(g, e, 0.9), 2.0), cpu.signs(Exchange(g, e, 0.9), 192)]
        assign_all(cpu, g + e, g, e, r)
        return {"memory": memory} | dict(enumerate(map(vars, results)))

    alone = run()
    torch.set_num_threads(3)
    try:
        assert_same(run(), alone)
    finally:
        torch.set_num_threads(1)
    assert any(thread.name.startswith("slimgrad") for thread in threading.enumerate())


def test_stopped_threads_come_back():
    def running():
        return any(thread.name.startswith("slimgrad") for thread in threading.enumerate())

    x = Vector([torch.ones(1 << 20)])
    try:
        for threads in (2, 3, 3):
            torch.set_num_threads(threads)
            kernels.assign(x, x * 2.0)
            assert running()
            if threads == 3:
                kernels.stop_threads()
                assert not running()
    finally:
        torch.set_num_threads(1)
    assert (x.joined() == 8).all()


def test_stopping_threads_does_not_import_numba():
    code = "import sys, slimgrad.kernels as k; k.stop_threads(); assert 'numba' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize("backend", [reference, cpu])
def test_an_exchange_weighs_its_gradient_and_keeps_the_old_state(backend):
    g, e = (Vector(torch.tensor(row).split(1)) for row in ([1.0, 2.0], [10.0, 20.0]))
    backend.assign(e, Exchange(g, e, 0.5, weight=np.array([-1.0, 3.0])))
    assert (g.joined().tolist(), e.joined().tolist()) == ([10, 20], [4, 16])


def assert_refuses_unknown_operands(backend):
    memory, (g, e, r) = vectors([70, 3], "gaussian", 0)
    before, shards = memory.clone(), Shards([Shard(0, 73, 5, 5)], "sign")
    unknown = [Operand(), g + Operand(), Exchange(g, e, 0.5, Operand()), g.parts[0]]
    unknown += [g + e + r + g, Exchange(g, e, 0.5, r + r)]
    coded = [reference.top_k(r, 5), reference.signs(r, 64)]
    message, report = reference.encode_shards(g, shards)[0], torch.zeros(2, dtype=torch.int32)
    received = backend.receive(message, shards, report)
    for source in [*unknown, Exchange(g, e, 0.5, received)]:
        with pytest.raises(TypeError):
            backend.assign(r, source)
    for vector in (Operand(), g + e, g.parts[0]):
        with pytest.raises(TypeError):
            backend.sketch(vector, 0)
        with pytest.raises(TypeError):
            backend.extract_shards(Exchange(g, e, 0.5), shards, vector)
        with pytest.raises(TypeError):
            backend.assign(vector, received)
    for source in unknown + coded + [Exchange(g, e, 0.5, term) for term in coded]:
        for name, argument in [("top_k", 0), ("top_k", 3), ("at_least", 1.0), ("signs", 64)]:
            with pytest.raises(TypeError):
                getattr(backend, name)(source, argument)
        with pytest.raises(TypeError):
            backend.encode_shards(source, shards)
        with pytest.raises(TypeError):
            backend.extract_shards(source, shards, e)
        with pytest.raises(TypeError):
            backend.encode_signs(source, SignShards(g.sizes, (0, 73), 64, "bf16"))
    assert_same(memory, before)


@pytest.mark.parametrize("backend", [reference, cpu, kernels])
def test_an_unknown_operand_is_refused_before_anything_is_written(backend):
    assert_refuses_unknown_operands(backend)


def test_a_misleading_sample_costs_a_retry_and_nothing_else(monkeypatch):
    monkeypatch.setattr(selection, "_sample", lambda *_: np.full(4096, 1e9, "f4").view("i4"))
    assert_backends_agree(([30_000], "gaussian", 0), top_k_at(0.01))


@pytest.mark.parametrize("backend", [reference, cpu])
@pytest.mark.parametrize("bad", [torch.nan, -torch.nan, torch.inf, -torch.inf])
def test_a_non_finite_entry_is_always_picked(backend, bad):
    x = torch.full((20_000,), 3e38)
    x[12_345] = bad
    assert backend.top_k(Vector([x]), 1).indices.tolist() == [12_345]
    assert backend.at_least(Vector([x]), 3.1e38).indices.tolist() == [12_345]


def test_kernels_release_the_gil_and_are_cached_on_disk():
    cpu.top_k(Vector([torch.randn(20_000)]), 5)
    assert selection._collect_largest.targetoptions["nogil"]
    assert selection._collect_largest.stats.cache_path


@given(
    st.integers(1, 300) | st.just(70_001),
    st.sampled_from(sorted(PATTERNS)),
    st.sampled_from([torch.float32, torch.bfloat16, torch.half, torch.double]),
    st.sampled_from([0.5, -0.0, torch.nan, -torch.inf]),
)
def test_packing_activations(size, pattern, dtype, odd):
    x = PATTERNS[pattern](torch.randn(size, generator=seeded(size))).to(dtype)
    x[size // 2] = odd
    assert_same(packings(cpu, x, size), packings(reference, x, size))


def moves(backend, dtype, sizes, pattern, device="cpu"):
    """A step of 16-bit weights. Some parts are not aligned, and one is empty."""
    memory, (g, e, r) = vectors([*sizes, 0], pattern, 0, device)
    held = memory[0].to(dtype)
    weights = [piece[1:-64] for piece in held.split([size + 65 for size in g.sizes])]
    weights[0][:3] = torch.tensor([torch.nan, -torch.inf, -0.0])
    r.parts[0][3:6] = torch.tensor([torch.nan, 3.4e38, 7e4])
    factor = np.linspace(0.25, 2, len(weights))
    backend.displace(weights, e, factor)
    found = {"displaced": held.clone()}
    torch._foreach_mul_(weights, 0.75)
    backend.take_back(weights, e, 1 / factor)
    found |= {"taken back": held.clone(), "residual": memory.clone()}
    backend.round_into(weights, e, r)
    return found | {"rounded": held, "memory": memory}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.half], ids=str)
def test_displacing_16_bit_weights_keeps_what_they_cannot_show(dtype):
    before = torch.randn(500, generator=seeded(0)).to(dtype)
    residual = 1e-5 * torch.randn(500, generator=seeded(1))
    weights, held = [before.clone()], Vector([residual.clone()])
    kernels.displace(weights, held, np.array([2.0]))
    assert_same(weights[0], (before.float() - 2 * residual).to(dtype))
    kernels.take_back(weights, held, np.array([0.5]))
    assert_same(weights[0], before)
    torch.testing.assert_close(held.parts[0], residual, rtol=2**-7, atol=2e-7)
    with pytest.raises(TypeError, match="all in bf16 or all in fp16"):
        kernels.displace([before.float()], held, np.array([2.0]))
    with pytest.raises(ValueError, match="same parts"):
        kernels.displace([before[1:]], held, np.array([2.0]))


def packings(backend, x, seed):
    """Pack and unpack in several forms. The matrices have gaps between their rows."""
    words = backend.pack_mask(x)
    found = {"words": words, "mask": backend.unpack_mask(words, 1.1, len(x), x.dtype)}
    found["flags"] = backend.unpack_mask(backend.pack_mask(x > 0), 1.0, len(x), torch.bool)
    for i, width in enumerate([1, 3, 64, 150], seed):
        stride, by_column = min(width + 1, len(x)), i % 3 > 0
        matrix = x[: len(x) // stride * stride].view(-1, stride)[:400, :width]
        means = torch.randn(matrix.shape[by_column], generator=seeded(i)).to(x.device)
        for centers in ("given" if i % 2 else None), ("typical" if i % 2 else "shared"):
            source = matrix + i % 3 if centers in FOUND else matrix
            form = Format.of(source, 2 + i % 7, by_column, i % 4 > 1, centers)
            given = means if centers == "given" else None
            packed = backend.quantize(source, form, given)
            back = backend.dequantize(packed, form, given, x.dtype)
            found[f"{width} {centers}"] = form.parts(packed) | {"x": back}
    return found


@pytest.mark.parametrize("backend", [reference, cpu], ids=["reference", "cpu"])
def test_the_bits_inside_a_nan_do_not_change_how_its_tile_is_packed(backend):
    """A CPU's subtraction keeps those bits, and a GPU's sets them all."""
    x, found = PATTERNS["heavy tails"](torch.randn(256, 64, generator=seeded(0))), []
    for bits in 0x7FC00000, 0x7FFFFFFF:
        x.view(torch.int32)[3, 5] = bits
        form = Format.of(x, 4, True, False, None)
        found.append(form.parts(backend.quantize(x, form, None)))
    assert_same(*found)


def rounded(x, *settings):
    form = Format.of(x, *settings)
    return cpu.dequantize(cpu.quantize(x, form, None), form, None, x.dtype)


@pytest.mark.parametrize("bits", [2, 3, 4, 5, 6, 8])
@pytest.mark.parametrize("units", ["of features", "of samples", "of both"])
def test_quantizing_serves_small_features_and_samples_alike_and_keeps_zeros(bits, units):
    sizes = torch.logspace(-3, 3, 192)[torch.randperm(192, generator=seeded(1))]
    size = {
        "of features": sizes**5,
        "of samples": sizes[:, None],
        "of both": sizes[:, None] * sizes,
    }
    x = torch.rand(192, 192, generator=seeded(0)).add(1) * size[units]
    x[::2, ::3] *= -1
    x[7, 5] = 0
    back = rounded(x, bits)
    # Scaled, a row spans 4 times its smallest entry each way, and a span rounds up by an eighth.
    assert ((back - x).abs() <= 4.5 / (2**bits - 1) * x.abs()).all()


@pytest.mark.parametrize("kind", ["tokens", "a few entries of tokens", "a feature", "padding"])
def test_huge_activations_do_not_distort_the_others(kind):
    """Trained language models have tokens that are a hundred times the size of the rest."""
    x, ordinary = torch.randn(256, 128, generator=seeded(0)), torch.ones(256, 128, dtype=torch.bool)
    huge = {
        "tokens": (slice(None, None, 50),),
        "a few entries of tokens": (slice(None, None, 50), slice(None, None, 9)),
        "a feature": (slice(None), 5),
        "padding": (slice(20, None),),
    }[kind]
    x[huge] *= 0 if kind == "padding" else 1000
    ordinary[huge if kind == "a feature" else huge[0]] = False
    errors = rounded(x, 4) - x
    assert (
        errors.where(ordinary, 0).square().sum(0).div(ordinary.sum(0).clamp(min=1)).max() < 0.3**2
    )
    assert errors[ordinary].square().mean() < 0.15**2


@pytest.mark.parametrize("bits", [2, 4])
def test_dithering_takes_the_bias_out_of_like_rows_and_adds_no_error(bits):
    rows = torch.randn(1024, 128, generator=seeded(0))
    x = rows[0] + 0.05 * rows
    plain, dithered = (rounded(x, bits, True, dithered) - x for dithered in (False, True))
    by_chance = dithered.norm() / len(x)
    assert dithered.mean(0).norm() < 1.5 * by_chance < plain.mean(0).norm() / 3
    assert dithered.norm() < 1.2 * plain.norm()


@pytest.mark.parametrize("backend", [cpu, reference])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.double])
@pytest.mark.parametrize("by_column", [False, True])
def test_a_tensor_without_gaps_is_quantized_as_its_memory(backend, dtype, by_column):
    matrix = torch.randn(41, 70, generator=seeded(0)).to(dtype)[1:]
    x, settings = matrix.view(5, 8, 7, 10).permute(2, 0, 3, 1), (4, by_column, False, "typical")
    form = Format((x.shape, x.stride()), (40, 70), *settings)
    back = backend.dequantize(backend.quantize(x, form, None), form, None, dtype)
    assert back.stride() == x.stride()
    assert_same(back.permute(1, 3, 0, 2).view(40, 70), rounded(matrix, *settings))


def test_tensors_that_do_not_fit_their_format_are_refused():
    x, means = torch.ones(20, 70), torch.ones(70)
    form = Format.of(x, 4, True, False, "given")
    packed = cpu.quantize(x, form, means)
    for source, centers in (x[1:], means), (x[:1].expand(20, -1), means), (x, None):
        with pytest.raises(ValueError, match="does not fit 20 rows of 70"):
            cpu.quantize(source, form, centers)
    for source, centers in (packed[1:], means), (packed, means[:20]), (packed, means.double()):
        with pytest.raises(ValueError, match="does not fit 20 rows of 70"):
            cpu.dequantize(source, form, centers, torch.float32)
    with pytest.raises(ValueError, match="does not fit 20 rows of 70"):
        cpu.dequantize(packed, Format.of(x, 8, True, False, "given"), means, torch.float32)
    with pytest.raises(ValueError, match="is no matrix"):
        Format(((2, 10, 70), (0, 70, 1)), (20, 70), 4)


@given(st.integers(2, 5000) | st.just(2**28), st.floats(0, 1), st.integers(0, 99), st.booleans())
def test_index_codes(size, share, seed, crowded):
    count = min(max(1, int(share * min(size, 5000))), size - 1)
    chosen = np.random.default_rng(seed).choice(size, count, replace=False)
    indices = torch.arange(size - count, size) if crowded else torch.from_numpy(np.sort(chosen))
    indices, code = indices.int(), IndexCode.smallest(size, count)
    words = reference.pack_indices(indices, code)
    assert_same(cpu.pack_indices(indices, code), words)
    damaged = words.clone()
    damaged[seed % len(words)] ^= 1 << seed % 63
    outcomes = []
    for backend in (reference, cpu):
        assert_same(backend.unpack_indices(words, code), indices)
        try:
            outcomes.append(backend.unpack_indices(damaged, code).tolist())
        except MessageError:
            outcomes.append(None)
    assert outcomes[0] == outcomes[1]
