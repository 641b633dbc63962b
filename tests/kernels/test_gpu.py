"""The Triton kernels on a GPU, against the reference on the CPU."""

import pytest
import torch

from slimgrad import kernels
from slimgrad.kernels import reference, reports, selfcheck
from slimgrad.kernels.operands import IndexCode, Vector
from slimgrad.kernels.shards import VALUES, Shard, Shards
from slimgrad.plan.timing import Echo, Rank
from tests.kernels import test_picks, test_scaling
from tests.kernels.test_kernels import PATTERNS, assign_all, moves, packings, sources, vectors
from tests.kernels.test_sharded import forge, outcome, receive, sign_outcome
from tests.kernels.test_softmax import assert_follows_the_equations
from tests.kernels.test_thinning import SHAPES, case, round_trip
from tests.models import assert_same, seeded

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="torch sees no GPU")

GPU = torch.device("cuda", 0)
DTYPES = torch.float32, torch.bfloat16, torch.half, torch.double
SIZES = [130, 1, 65], [4096, 9001, 64], [500_001, 3, 300_000]


def on_host(found):
    if isinstance(found, dict):
        return {key: on_host(value) for key, value in found.items()}
    return found.cpu() if isinstance(found, torch.Tensor) else found


def assert_agrees(action):
    assert_same(on_host(action(kernels._backend(GPU), GPU)), action(reference, "cpu"))


def test_the_self_check_keeps_the_triton_kernels():
    assert kernels._backend(GPU).__name__ == "slimgrad.kernels.cuda"


@pytest.mark.parametrize("sizes", [(3,), (64,), (1_000_003, 5, 300_000), (7,) * 300])
def test_every_kernel_on_another_stream(sizes):
    with torch.cuda.stream(torch.cuda.Stream()):
        selfcheck.compare(kernels._backend(GPU), GPU, sizes, DTYPES)


@pytest.mark.parametrize("divide", [False, True])
def test_scaling_of_both_types(divide):
    assert_agrees(lambda backend, device: test_scaling.outcome(backend, divide, device))


@pytest.mark.parametrize("seed", range(45))
def test_picks_of_each_group(seed):
    assert_agrees(lambda backend, device: test_picks.outcome(backend, seed, 300_000, device))


@pytest.mark.parametrize("pattern", PATTERNS)
@pytest.mark.parametrize("sizes", SIZES, ids=sum)
def test_selection_and_arithmetic(sizes, pattern):
    def action(backend, device):
        memory, made = vectors(sizes, pattern, 0, device)
        results = []
        for i, source in enumerate(sources(*made)):
            results.append(
                backend.top_k(source, 1 + int((0, 0.01, 0.1, 0.6, 0.99)[i] * sum(sizes)))
            )
            results += [backend.at_least(source, 1.0), backend.signs(source, 64 * (1 + i % 3))]
        assign_all(backend, sources(*made)[2], *made)
        return {"memory": memory} | dict(enumerate(map(vars, results)))

    assert_agrees(action)


@pytest.mark.parametrize("pattern", PATTERNS)
@pytest.mark.parametrize("sizes", SIZES, ids=sum)
def test_shards(sizes, pattern):
    cuts = 0, 0, 41, sum(sizes) * 2 // 3, sum(sizes)
    for i in range(5):
        setting = i, cuts, (0.001, 0.04, 0.6)[i % 3], VALUES[i % 4], i == 2
        assert_agrees(lambda b, device, s=setting: outcome(b, (sizes, pattern, 0, device), *s))
        setting = i, cuts, (64, 192, 4096)[i % 3], VALUES[i % 3], i == 2
        assert_agrees(lambda b, device, s=setting: sign_outcome(b, (sizes, pattern, 0, device), *s))


@pytest.mark.parametrize("pattern", PATTERNS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.half], ids=str)
def test_moving_16_bit_weights(dtype, pattern):
    assert_agrees(lambda backend, device: moves(backend, dtype, SIZES[-1], pattern, device))


@pytest.mark.parametrize("pattern", PATTERNS)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_packing_activations(dtype, pattern):
    x = PATTERNS[pattern](torch.randn(70_001, generator=seeded(0))).to(dtype)
    x[100], x[200], x[300] = -0.0, torch.nan, -torch.inf

    def action(backend, device):
        return packings(backend, x.to(device)[1:], 0)  # Not aligned.

    assert_agrees(action)


@pytest.mark.parametrize("columns", [1, 63, 2500, 70_000])
@pytest.mark.parametrize("dtype", kernels.FLOATS, ids=str)
def test_softmax(dtype, columns):
    assert_follows_the_equations(kernels._backend(GPU), dtype, columns, GPU)


@pytest.mark.parametrize("shape", [*SHAPES, (3000, 1, 768, 1), (8, 1, 64, 3136), (8, 784, 64, 1)])
def test_thinning_never_waits_for_the_device(shape):
    backend = kernels._backend(GPU)
    for seed in range(10):
        x, *settings = case(seed, [shape])
        there = x.to(GPU)
        torch.cuda.set_sync_debug_mode("error")
        try:
            found = round_trip(backend, there, *settings)
        finally:
            torch.cuda.set_sync_debug_mode("default")
        assert_same(on_host(found), round_trip(reference, x, *settings))


@pytest.mark.parametrize("values", VALUES)
def test_what_is_not_finite(values):
    x = torch.randn(300, generator=seeded(0))
    x[7], x[8], x[299] = torch.nan, -torch.inf, 3.4e38
    shards = Shards([Shard(0, 300, 100, 100)], values)

    def action(backend, device):
        vector = Vector([x.to(device)])
        found = {
            "message": backend.encode_shards(vector, shards)[0],
        }
        return found | vars(backend.top_k(vector, 2))

    assert_agrees(action)


@pytest.mark.parametrize("odd", [torch.nan, torch.inf, -torch.inf])
@pytest.mark.parametrize("place", [0, 69, 70, 300_069])
def test_a_sketch_shows_what_is_not_finite(place, odd):
    x = torch.ones(300_070, device=GPU)
    x[place] = odd
    assert not kernels.sketch(Vector(x.split([70, 0, 300_000])), 0)[:, 0].isfinite().all()


def test_forged_messages_meet_the_same_fate():
    for seed in range(200):
        message, shards = forge(200 + seed, (0.04, 0.6)[seed // 100], VALUES[seed % 4], seed)
        assert_agrees(lambda b, device, m=message, s=shards: receive(b, m.to(device), s))


@pytest.mark.parametrize("size", [2**28, 2**30])
def test_the_largest_bucket_and_slab(size):
    """The reference runs on the GPU here, and needs much of its memory."""
    if torch.cuda.mem_get_info()[0] < 50 * size:
        pytest.skip("too little memory")
    x, k = Vector([torch.randn(size, device=GPU)]), size // 100
    picked, code = kernels.top_k(x, k), IndexCode.smallest(size, k)
    assert_same(vars(picked), vars(reference.top_k(x, k)))
    words = kernels.pack_indices(picked.indices, code)
    assert_same(reference.unpack_indices(words, code), picked.indices)
    shards = Shards([Shard(0, size, k, k)], "fp32")
    message = kernels.encode_shards(x, shards)[0]
    out = Vector([torch.zeros_like(x.parts[0])])
    kernels.assign(out, out + kernels.receive(message, shards, reports.blank(GPU)))
    assert_same(out.parts[0][picked.indices], picked.values)
    assert out.parts[0].count_nonzero() == k
    torch.cuda.empty_cache()


@pytest.mark.parametrize(
    "spec", ["topk", "topk:two_way=true,values=int8", "liec", "momentum_delta"]
)
def test_encoding_never_waits_for_the_device(spec):
    rank = Rank(spec, Echo(4), [1 << 22, 100_000], "cuda")
    for _ in range(2):
        rank.step(torch.randn_like(rank.gradient))
    torch.cuda.set_sync_debug_mode("error")
    try:
        rank.send()
    finally:
        torch.cuda.set_sync_debug_mode("default")
