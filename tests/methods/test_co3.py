"""CO3 gives the same steps with the CPU's kernels as on the path that a GPU takes."""

import pytest
import torch

from benchmarks.in_process import run_ranks
from slimgrad.methods.co3 import CO3
from slimgrad.methods.opaque import Opaque
from tests.engines import start
from tests.models import Stream, assert_same, flat, train


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("spec", ["co3", "co3:values=fp8,bucket_size=1500"])
def test_fused_steps_equal_plain_ones(spec, dtype, monkeypatch):
    def rank(transport):
        model, wrapped = start(spec, transport, model=Stream([(70,), (50, 50)]).to(dtype))
        train(wrapped, model, transport.rank, range(3))
        return flat(model.parameters())

    fused = run_ranks(3, rank)
    monkeypatch.setattr(CO3, "extract", Opaque.extract)
    monkeypatch.setattr(CO3, "add", Opaque.add)
    assert_same(torch.stack(run_ranks(3, rank)), torch.stack(fused))
