"""The Triton kernels without a GPU: interpreted against the reference, and compiled.

Triton chooses between the two when it is imported, so each runs in a process of its own.
"""

import functools
import os
import sys
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch

from slimgrad import kernels
from slimgrad.checkpoint.saver import Saver
from slimgrad.kernels import cpu, halting, readback, reference, selfcheck
from slimgrad.kernels.operands import Exchange, IndexCode, Vector
from slimgrad.kernels.shards import VALUES, Shard, Shards
from slimgrad.kernels.windows import Windows
from slimgrad.plan.timing import Echo, Rank
from tests.kernels import test_picks, test_scaling
from tests.kernels.test_kernels import (
    PATTERNS,
    assert_refuses_unknown_operands,
    assign_all,
    moves,
    packings,
    sources,
    vectors,
)
from tests.kernels.test_sharded import (
    assert_refuses_wrong_indices,
    cut,
    forge,
    outcome,
    receive,
    sign_outcome,
)
from tests.kernels.test_softmax import assert_follows_the_equations
from tests.kernels.test_thinning import assert_equal_over_chunks, case, round_trip
from tests.launch import run
from tests.models import assert_same, seeded

pytestmark = pytest.mark.slow

CPU = torch.device("cpu")


def interpret_kernels():
    from slimgrad.kernels import cuda

    # The interpreter cuts fp32 down to bf16 where a GPU rounds, so bf16 is only compiled.
    selfcheck.compare(cuda, CPU, dtypes=(torch.float32, torch.half, torch.double))
    selfcheck.compare(cuda, CPU, sizes=(3,))
    assert_refuses_unknown_operands(cuda)
    for i, pattern in enumerate(PATTERNS):
        outcomes = []
        for backend in (reference, cuda):
            memory, made = vectors([130, 1, 64 * i + 1], pattern, i)
            source = sources(*made)[i % 5]
            results = [backend.top_k(source, 1 + 13 * i), backend.at_least(source, 1.0)]
            results.append(backend.signs(source, 64 * (1 + i % 3)))
            if i < 3:
                assign_all(backend, source, *made)
            outcomes.append({"memory": memory} | dict(enumerate(map(vars, results))))
        assert_same(*outcomes)

    x = torch.randn(300, generator=seeded(0))
    x[7], x[200] = torch.nan, -torch.inf
    assert cuda.top_k(Vector([x]), 2).indices.tolist() == [7, 200]
    for seed in (0, 3):
        assert_same(packings(cuda, x, seed), packings(reference, x, seed))
    assert_same(cuda.unpack_mask(cuda.pack_mask(x > 0), 1.0, 300, torch.bool), x > 0)

    for seed in range(8):
        arguments = case(seed, dtypes=(torch.float32, torch.half))
        assert_same(round_trip(cuda, *arguments), round_trip(reference, *arguments))
    assert_equal_over_chunks(cuda)

    for size, count in [(2**28, 3), (5000, 700), (100, 99), (70_000, 40)]:
        code = IndexCode.smallest(size, count)
        indices = torch.arange(count, dtype=torch.int32) * (size // count) + size % count
        assert_same(cuda.pack_indices(indices, code), reference.pack_indices(indices, code))


def interpret_shards():
    from slimgrad.kernels import cuda

    for i, pattern in enumerate(PATTERNS):
        case, cuts = ([130, 1, 2500], pattern, i), (0, 0, 1 + 40 * i, 2631)
        arguments = case, i % 5, cuts, (0.001, 0.04, 0.6)[i % 3], VALUES[i % 4], i % 5 == 2
        assert_same(outcome(cuda, *arguments), outcome(reference, *arguments))
    x = torch.randn(300, generator=seeded(0))
    x[7], x[8], x[299] = torch.nan, -torch.inf, 3.4e38
    for values in VALUES:
        shards = Shards([Shard(0, 300, 100, 100)], values)
        assert_same(
            *(backend.encode_shards(Vector([x]), shards)[0] for backend in (cuda, reference))
        )
    assert cuda.sketch(Vector([x]), 0).isnan().any()


def on_cuda_and_reference(action):
    from slimgrad.kernels import cuda

    assert_same(*(action(backend) for backend in (cuda, reference)))


def interpret_softmax():
    from slimgrad.kernels import cuda

    for dtype, columns in (torch.float32, 2500), (torch.half, 63):
        assert_follows_the_equations(cuda, dtype, columns)


def interpret_signs():
    for i, pattern in enumerate(["gaussian", "zeros", "ties", "denormal"]):
        case, cuts = ([130, 1, 2500], pattern, i), (0, 0, 1 + 43 * i, 2631)
        setting = (64, 192, 4096)[i % 3], VALUES[i % 3], i == 2
        on_cuda_and_reference(lambda b: sign_outcome(b, case, 1 + i, cuts, *setting))  # noqa: B023


def interpret_scaling():
    for divide in False, True:
        on_cuda_and_reference(functools.partial(test_scaling.outcome, divide=divide))


def interpret_picks():
    for seed in range(18):
        on_cuda_and_reference(functools.partial(test_picks.outcome, seed=seed, most=2500))


def interpret_halves():
    for dtype in torch.bfloat16, torch.half:
        for pattern in "heavy tails", "ties", "denormal":
            case = {"dtype": dtype, "sizes": [130, 1, 4500], "pattern": pattern}
            on_cuda_and_reference(functools.partial(moves, **case))


def interpret_selection():
    """Several programs to a shard, with samples that mislead in both directions."""
    from slimgrad.kernels.cuda import selection

    def extract(backend, pattern, density):
        memory, (g, e, r) = vectors([20_000, 3, 9000], pattern, 0)
        source, shards = Exchange(g, e, 0.9, r * 0.5), cut((0, 27_001, 29_003), density, "bf16")
        return {"message": backend.extract_shards(source, shards, e), "memory": memory}

    for pattern, density in ("gaussian", 0.1), ("ties", 0.01), ("mostly zero", 0.01):
        on_cuda_and_reference(functools.partial(extract, pattern=pattern, density=density))
    for key in 0, 0x7F000000:
        with patch.object(selection, "_ranked", lambda keys, rank, key=key: rank * 0 + key):
            on_cuda_and_reference(functools.partial(extract, pattern="gaussian", density=0.01))


def interpret_forgeries():
    from slimgrad.kernels import cuda

    fates = set()
    for seed in range(int(os.environ.get("FORGERIES", 48))):
        size, density = (3, 200, 9000)[seed % 3], (0.04, 0.6, 0.002, 1)[seed // 12 % 4]
        forged = forge(size, density, VALUES[seed % 4], seed + seed // 12)
        assert_same(fate := receive(cuda, *forged), receive(reference, *forged))
        fates |= set(fate)
    assert {"accepted", "refused"} <= fates
    assert_refuses_wrong_indices(cuda)


def interpret_training():
    """The steps of a rank, of which the last is halted on the device or undone."""

    def train(spec):
        rank = Rank(spec, Echo(3), [700, 300], optimizer="adamw" if spec == "auto" else "sgd")
        for step in range(3):
            gradient = torch.randn(1000, generator=seeded(step))
            gradient[7] = torch.inf if step == 2 else 0
            rank.step(gradient)
        state = Saver(rank.synchronizer).state_dict()
        assert state.pop("stats")["steps"] == 2
        return state | {"gradient": rank.gradient}

    for spec in "auto", "topk:two_way=true,values=int8", "liec", "momentum_delta":
        with patch.object(readback, "runs_ahead", lambda _: True):
            found = train(spec)
        with patch.object(kernels, "_backend", lambda _: cpu):
            assert_same(found, train(spec))


def compile_for_gpus():
    """Tensors on the meta device have no values, so reading one on the host would raise."""
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.runtime.jit import mangle_type

    from slimgrad.kernels import cuda
    from slimgrad.kernels.cuda import launch

    compiled = set()

    @functools.cache
    def build(function, signature, constants):
        source = triton.compiler.ASTSource(function, dict(signature), dict(constants))
        for capability in (80, 90):
            target = GPUTarget("cuda", capability, 32)
            assert triton.compile(source, target, {"enable_fp_fusion": False}).asm["cubin"]
        compiled.add(function)

    def record(function, programs, *args, **options):
        pairs = list(zip(function.params, args, strict=True))
        kinds = (
            "constexpr" if p.is_constexpr else p.annotation_type or mangle_type(x) for p, x in pairs
        )
        constants = tuple((p.name, x) for p, x in pairs if p.is_constexpr)
        assert all(abs(x) < 2**31 for p, x in pairs if p.annotation_type == "i32"), function
        build(function, tuple(zip(function.arg_names, kinds, strict=True)), constants)

    launch.run, kernels._backend = record, lambda device: cuda
    data = torch.empty(3, 5000, device="meta")
    assert list(selfcheck.exercise(cuda, data, (4000, 1000), (torch.bfloat16,)))
    huge = torch.empty(2**22, 1024, 1, dtype=torch.bfloat16, device="meta")
    cuda.unpack_mask(cuda.pack_mask(huge.view(-1)), 1.0, huge.numel(), huge.dtype)
    cuda.pack_places(huge.long(), Windows(0, (1, 1, 1024), (1, 1, 2), (1, 1, 2), (1, 1, 1)))
    modules = [module for name, module in sys.modules.items() if name.startswith(cuda.__name__)]
    everything = (f for module in modules for f in vars(module).values())
    assert compiled == {f for f in everything if getattr(f, "do_not_specialize", None)}


def interpret_all(only=""):
    from benchmarks.launches.interpreting import interpreting

    with interpreting():
        for name, job in globals().items():
            if name.startswith(f"interpret_{only}") and job is not interpret_all:
                job()


@pytest.mark.parametrize(
    ("job", "interpreted"), [("interpret_all", "1"), ("compile_for_gpus", "0")]
)
def test_without_a_gpu(job, interpreted, tmp_path):
    command = [sys.executable, "-m", __name__, job]
    status, log = run(command, TRITON_INTERPRET=interpreted, TRITON_CACHE_DIR=str(tmp_path))
    assert status == 0, log[-6000:]


def test_kernels_that_fail_their_self_check_give_way_to_torch_with_a_warning(monkeypatch, caplog):
    def wrong(source, k):
        return cpu.top_k(source * 1.5, k)

    backend = SimpleNamespace(**{name: getattr(cpu, name) for name in cpu.__all__})
    backend.assign = lambda *operands: halting.is_halted() or cpu.assign(*operands)  # As on a GPU.
    monkeypatch.setitem(sys.modules, "slimgrad.kernels.cuda", backend)
    with halting.unless(torch.ones(1)):
        assert kernels._triton(CPU) is backend
    assert not caplog.text
    backend.top_k = wrong
    assert kernels._triton(CPU) is reference
    assert "top_k differs from the reference" in caplog.text


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
