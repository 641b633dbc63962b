"""The kernel that scales many tensors by a number on the device."""

import pytest
import torch

from slimgrad.kernels import cpu, reference
from slimgrad.kernels.operands import Ranges, Vector
from tests.models import assert_same, seeded


def outcome(backend, divide, device="cpu"):
    """Parts of both types, aligned or not, with memory between them that must stay."""
    wide = torch.randn(20_000, generator=seeded(0)).to(device)
    wide[[3, 4, 5]] = torch.tensor([torch.inf, torch.nan, -0.0], device=device)
    narrow = wide.bfloat16()
    spans = slice(0, 8200), slice(8201, 8201), slice(8203, 12_400), slice(12_500, 12_501)
    parts = [memory[span] for span in spans for memory in (wide, narrow)]
    backend.scale(Vector(parts), torch.tensor(0.3, device=device), divide)
    return {"wide": wide, "narrow": narrow}


@pytest.mark.parametrize("divide", [False, True])
def test_the_vector_kernel_equals_the_reference(divide):
    assert_same(outcome(cpu, divide), outcome(reference, divide))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_it_rounds_as_torch_does_on_any_number_of_threads(dtype):
    x, factor = torch.randn(1001, 999, generator=seeded(1)).to(dtype), torch.tensor(0.71).to(dtype)
    threads = torch.get_num_threads()
    torch.set_num_threads(3)
    cpu.scale(Ranges([ours := x.clone()]), factor.float(), False)
    torch.set_num_threads(threads)
    assert_same(ours, x * factor)
    cpu.scale(Ranges([ours]), factor.float(), True)
    assert_same(ours, x * factor / factor)


def test_operands_that_do_not_fit_are_refused():
    with pytest.raises(ValueError, match="one fp32 number"):
        cpu.scale(Vector([torch.ones(3)]), torch.ones(2), False)
    for tensor in torch.ones(3).half(), torch.ones(3, 3).t():
        with pytest.raises(TypeError, match="contiguous fp32 or bf16"):
            cpu.scale(Ranges([tensor]), torch.tensor(2.0), False)
    halves = Ranges([torch.ones(3).bfloat16()])
    with pytest.raises(TypeError, match="contiguous fp32 tensors"):
        cpu.assign(halves, halves * 2)
