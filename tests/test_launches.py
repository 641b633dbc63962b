"""The CUDA path keeps to its counts, by instruments that give known counts for known work."""

import sys

import numpy as np
import pytest
import torch
import triton.language as tl

from benchmarks.launches import sass, steps, traffic, whole_steps
from benchmarks.launches.device import Device
from benchmarks.launches.llamas import JOBS
from benchmarks.launches.rank import Wire
from slimgrad.kernels.cuda import launch
from tests.launch import FULL, run

pytestmark = pytest.mark.slow


@launch.kernel
def copy(source, target, STEP: tl.constexpr, SIZE: tl.constexpr):
    at = tl.program_id(0) * SIZE + tl.arange(0, SIZE)
    tl.store(target + at, tl.load(source + at * STEP))


@launch.kernel
def count(source, total, size: tl.int32):
    at = tl.arange(0, 1024)
    tl.atomic_add(total, tl.sum(tl.load(source + at, at < size) + tl.load(source + at, at < size)))


@launch.kernel
def crowd(source):
    at = tl.arange(0, 16384)
    x = tl.load(source + at)
    tl.store(source + at, x - tl.max(x))


def test_what_a_gpu_would_queue_is_counted_once():
    x = torch.empty(4096, device="meta")
    with Device() as device:
        x.view(2, -1).t()[1:].detach().new_empty(5)
        x[:0].zero_()
        torch.ones(3).add_(1)
        launch.run(copy, 0, x, x, 1, 1024)
        assert not device.operations
        launch.run(copy, 4, x, x, 1, 1024)
        launch.upload(np.arange(3), x.device)
        x.new_zeros(3).add_(1)
        torch._foreach_zero_(x.split(32))
        assert len(Wire(device, 8).all_gather("", x, [4096] * 8)()) == 8 * 4096
    names = "test_launches.copy upload new_zeros add_ _foreach_zero_ _foreach_zero_ all_gather"
    assert [each.name for each in device.operations] == names.split()
    assert not device.waits


def test_each_way_to_block_the_host_is_a_wait():
    x = torch.empty(3, device="meta")
    with Device() as device:
        answers = x.tolist(), x[0].item(), bool(x[0]), len(x.nonzero()), len(x[x > 0])
        assert answers == ([0, 0, 0], 0, False, 0, 0)
        torch.ones(3).to("meta")
        torch.empty(3).copy_(x)
        x.new_tensor([1])
        torch.tensor([1], device="meta")
        assert len(device.waits) == 9
        x.to("cpu", non_blocking=True)
        x.copy_(torch.ones(3), non_blocking=True)
        assert len(device.waits) == 9


def test_memory_has_addresses_and_a_peak_without_messages():
    x = torch.empty(1024, device="meta")
    with Device() as device:
        y = x + 1
        address = y.data_ptr()
        assert (y[2:].data_ptr(), address % 512) == (address + 8, 0)
        assert x.data_ptr() != address
        del y
        assert (x + 1).data_ptr() == address
        device.memory.reset_peak()
        received = Wire(device, 8).all_gather("", x + 1, [1024] * 8)()
        for _ in range(3):
            len([received[:1024] + 1, x + 1])
        assert device.memory.peak(scratch=False) == 2 * 4096


def test_a_bucket_that_travels_dense_takes_one_collective():
    added, fixed = steps.operations("none", ranks=8)
    assert sum(n for each, n in added.items() if each.kind == "collective") == 1
    assert sum(n for each, n in fixed.items() if each.kind == "collective") == 0


def test_machine_code_shows_the_width_of_loads_and_spills():
    x, launches = torch.empty(1 << 15, device="meta"), []
    with Device(launches.append):
        launch.run(copy, 1, x, x, 1, 1024, warps=8)
        launch.run(copy, 1, x[1:], x, 1, 1024)
        launch.run(crowd, 1, x, warps=1)
    aligned, askew, crowded = (sass.examine(each, 80) for each in launches)
    assert (aligned.warps, aligned.wide_loads, aligned.other_loads, aligned.spills) == (8, 1, 0, 0)
    assert (askew.wide_loads, askew.other_loads) == (0, 8)
    assert crowded.spills
    assert aligned.registers < crowded.registers


def test_the_cuda_path_meets_its_targets():
    """Counts and machine code do not depend on the machine's speed. The other rows take minutes."""
    rows = "^(operations a bucket|host waits|launches|collectives)|held: auto|top-k's|, 4 bits$"
    command = [sys.executable, "-m", "benchmarks.launches", "--shrink", "8"]
    status, log = run([*command, "--only", "^(?!Python)" if FULL else rows], timeout=1800)
    assert status == 0, log[-6000:]
    assert log.count("|\n") >= 25


def test_a_foreach_operator_takes_a_launch_for_every_21_million_entries():
    x = torch.empty(3 * 320 << 16, device="meta")
    with Device() as device:
        torch._foreach_zero_([x])
    assert len(device.operations) == 3


@pytest.mark.parametrize(
    ("job", "dtype"), [*zip(JOBS, (torch.bfloat16, torch.float32), strict=True)]
)
@np.errstate(divide="ignore")  # The host reads zeros from the device.
def test_a_step_of_a_large_model_queues_little(job, dtype):
    """These 20 steps have the norms and the rows' means in their usual shares."""
    ours, dense = whole_steps.counted(job, dtype, steps=20)
    launches, collectives = whole_steps.totals(ours)
    assert 100 < launches <= 200
    assert 5 < collectives <= 40
    assert bool(dense) == job.startswith("DDP")
    assert "all_to_all" not in {each.name for each in ours}


def interpret():
    x, y = torch.ones(1 << 14), torch.ones(1024)

    def work():
        launch.run(copy, 4, x, y, 1, 256)
        launch.run(copy, 4, x, y, 16, 256)
        launch.run(count, 3, x, y, 80)
        y.add_(x[:1024]).new_zeros(8)

    assert [each[1:] for each in traffic.record(work)] == [
        (4096, 4096, 8192),
        (1024 * 32, 4096, 1024 * 32 + 4096),
        (320 + 32, 32, 3 * (2 * 320 + 64)),
        (8192, 4096, 12288),
        (0, 32, 32),
    ]


def test_traffic_is_counted_in_sectors():
    status, log = run([sys.executable, "-m", __name__], TRITON_INTERPRET="1")
    assert status == 0, log[-6000:]


if __name__ == "__main__":
    interpret()
