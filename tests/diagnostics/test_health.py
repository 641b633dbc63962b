"""What stats() says beyond bytes, and the limits."""

import time
from types import SimpleNamespace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from slimgrad import ConfigError, parse_spec
from slimgrad.checkpoint.saver import Saver
from slimgrad.layout.buckets import Parameter
from slimgrad.plan.timing import Echo, Rank
from slimgrad.synchronizer import Synchronizer
from tests.models import seeded


def noise(step, size=2000):
    return torch.randn(size, generator=seeded(step))


def test_the_figures_are_the_true_ones():
    class Slow(Echo):
        def all_gather(self, name, message, sizes):
            return lambda: time.sleep(0.002) or message.repeat(self.size)

    rank = Rank("topk:density=0.05,exclude=1,warmup_steps=2", Slow(2), [2000, 100])
    for step in range(23):
        rank.step(noise(step, 2100))
        if step == 9:
            rank.step(noise(0, 2100) / 0)
    stats, residual = (
        rank.synchronizer.stats(),
        Saver(rank.synchronizer).state_dict()["state"]["residual"]["0"],
    )
    assert (stats["steps"], stats["skipped_steps"], stats["density"]) == (23, 1, 0.05)
    assert stats["residual_ratio"] == pytest.approx(residual.norm() / noise(22, 2100)[:2000].norm())
    assert stats["wait_seconds"] >= 22 * 0.002
    assert min(stats["encode_seconds"], stats["decode_seconds"]) > 0


@pytest.mark.parametrize(
    ("spec", "warnings"), [("threshold:threshold=1e9", 1), ("topk", 0), ("topk:density=0.001", 0)]
)
def test_a_residual_that_never_levels_off_gives_one_warning(spec, warnings, caplog):
    rank = Rank(spec, Echo(2), [2000])
    for step in range(1200):
        rank.step(noise(step) + noise(-5))
    assert caplog.text.count("raise the density, lower the threshold") == warnings


@pytest.mark.parametrize(
    "spec", ["topk:", "threshold:", "momentum_delta:", "liec:", "drift:lead=0,"]
)
def test_a_step_allocates_nothing_of_the_models_size(spec):
    class Allocations(TorchDispatchMode):
        total = 0

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            if isinstance(result, torch.Tensor) and function._schema.returns[0].alias_info is None:
                self.total += result.nbytes
            return result

    rank, gradient = Rank(spec + "bucket_size=250000", Echo(2), [10**6]), noise(0, 10**6)
    for step in range(1, 15):
        rank.step(noise(step, 10**6))
    with Allocations() as allocations:
        rank.step(gradient)
    assert (
        0 < allocations.total < gradient.nbytes * (1 / 4 + 1 / 32)
    )  # With a sketch's partial sums.


def test_past_the_limits_the_refusal_names_the_fix():
    for spec in ("topk:exclude=" + "a," * 10**6, {"method": "topk", "density": 10**5000}):
        with pytest.raises(ConfigError, match="at most 10,000 characters"):
            parse_spec(spec)
    huge = [Parameter("huge", torch.empty(2**40, device="meta"))]
    for ranks, message in (2, "Raise it to at least 16,777,216"), (5000, "more than the 4,096"):
        transport, optimizer = SimpleNamespace(rank=0, size=ranks), torch.optim.SGD([huge[0].held])
        with pytest.raises(ConfigError, match=message):
            Synchronizer(parse_spec("topk"), transport, optimizer, huge)
