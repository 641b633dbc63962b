"""The checker itself, and the code that orders streams, with no engine."""

from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from slimgrad import kernels
from slimgrad.comm.streams import HomeStreams, from_default_stream
from slimgrad.kernels import cpu, halting, reports
from slimgrad.kernels.operands import Exchange, Vector
from slimgrad.kernels.readback import Readback
from slimgrad.kernels.shards import Shard, Shards
from slimgrad.layout.scratch import Scratch
from tests.streams.device import Device
from tests.streams.kernels import kernels_on

CPU = torch.device("cpu")
SHARDS = Shards([Shard(0, 64, 4, 4)], "fp32")


def races(script, *without):
    device = Device(without)
    with device.installed(), kernels_on(device, cpu):
        device.begin()
        script(device, device.default, device.new_stream("a side stream"))
    assert bool(device.left_out) == bool(without)
    return {race.kind for race in device.races}


def read_after_a_stream(device, main, side):
    x = torch.ones(4)
    side.wait_stream(main)
    with device.stream(side):
        x.sum()


def write_after_an_event(device, main, side):
    x = torch.ones(4)
    device.synchronize()
    with device.stream(side):
        x.sum()
        done = side.record_event()
    main.wait_event(done)
    x.zero_()


def read_after_the_host(device, main, side):
    x = torch.ones(4)
    x[0].item()
    with device.stream(side):
        x.sum()


def free_a_recorded_tensor(device, main, side):
    x = torch.ones(4)
    side.wait_stream(main)
    with device.stream(side):
        x.sum()
    x.record_stream(side)
    del x
    torch.ones(4)


def write_to_memory_of_another_stream(device, main, side):
    x = torch.empty(4)
    side.wait_stream(main)
    with device.stream(side):
        x.zero_()


def read_what_was_offloaded(device, main, side):
    device.offload(pinned := torch.empty(4))
    pinned.copy_(torch.ones(4), non_blocking=True)
    main.synchronize()
    pinned.sum()


def work_at_home(device, main, side):
    home = HomeStreams([CPU])
    with device.stream(side):
        gradient = torch.ones(4)
        with home.entered():
            assert device.current is main
            gradient.mul_(2)
        gradient.sum()


def outgrow_the_scratch_of_another_stream(device, main, side):
    scratch = Scratch()
    scratch.take(4, CPU)
    side.wait_stream(main)
    with device.stream(side):
        scratch.take(4, CPU).zero_()
        scratch.take(8, CPU)
    torch.ones(4)


def take_from_the_default_stream(device, main, side):
    result = torch.ones(4)
    with device.stream(side):
        from_default_stream(result).sum()
    del result
    torch.ones(4)


def read_back(device, main, side):
    assert Readback(torch.ones(1)).get() == [1]


def halt_a_kernel(device, main, side):
    flag = torch.zeros(1, dtype=torch.int32)
    side.wait_stream(main)
    with device.stream(side), halting.unless(flag):
        vector = Vector([torch.ones(64)])
        kernels.assign(vector, vector * 2)


def read_a_report(device, main, side):
    message, _ = kernels.encode_shards(Vector([torch.ones(64)]), SHARDS)
    report = reports.blank(CPU)
    side.wait_stream(main)
    with device.stream(side):
        kernels.receive(message, SHARDS, report)
    main.wait_stream(side)
    assert reports.read(report) == [(1, False)]


def read_what_a_kernel_has_exchanged(device, main, side):
    gradient, state = torch.ones(64), torch.ones(64)
    side.wait_stream(main)
    with device.stream(side):
        kernels.top_k(Exchange(Vector([gradient]), Vector([state]), 1.0), 4)
    main.wait_stream(side)
    assert state.sum() == 128


@pytest.mark.parametrize(
    ("script", "wait", "kind"),
    [
        (read_after_a_stream, "side.wait_stream", "read after write"),
        (write_after_an_event, "main.wait_event", "write after read"),
        (read_after_the_host, ".item()", "read after write"),
        (free_a_recorded_tensor, "x.record_stream", "freed in use"),
        (write_to_memory_of_another_stream, "side.wait_stream", "write after write"),
        (read_what_was_offloaded, "main.synchronize", "read after write"),
        (work_at_home, "home.wait_stream", "write after write"),
        (work_at_home, "caller.wait_stream", "read after write"),
        (outgrow_the_scratch_of_another_stream, "owner.wait_stream", "freed in use"),
        (take_from_the_default_stream, "stream.wait_stream", "read after write"),
        (take_from_the_default_stream, "tensor.record_stream", "freed in use"),
        (read_back, "_copied.synchronize", "read after write"),
        (halt_a_kernel, "side.wait_stream", "read after write"),
        (read_a_report, "main.wait_stream", "read after write"),
        (read_what_a_kernel_has_exchanged, "main.wait_stream", "read after write"),
    ],
)
def test_a_race_appears_when_the_wait_is_left_out(script, wait, kind):
    assert races(script) == set()
    assert races(script, wait) == {kind}


def test_an_event_orders_only_what_came_before_it():
    def script(device, main, side):
        x = torch.ones(4)
        side.wait_event(main.record_event())
        x.zero_()
        with device.stream(side):
            x.sum()

    assert races(script) == {"read after write"}


def test_the_host_waits_only_for_the_current_stream():
    def script(device, main, side):
        with device.stream(side):
            x = torch.ones(4)
        torch.ones(4).tolist()
        x.sum()

    assert races(script) == {"read after write"}


def test_streams_may_write_different_ranges():
    def script(device, main, side):
        x = torch.ones(4)
        side.wait_stream(main)
        x[:2].zero_()
        with device.stream(side):
            x[2:].zero_()

    assert races(script) == set()


def test_a_kernel_that_writes_where_it_should_only_read_is_noticed():
    device, backend = Device(), SimpleNamespace(sketch=lambda vector, _: vector.parts[0].zero_())
    with device.installed(), kernels_on(device, backend), pytest.raises(AssertionError) as error:
        kernels.sketch(Vector([torch.ones(4)]), 0)
    assert "sketch wrote unseen" in str(error.value)


@pytest.mark.parametrize("by_stream", [True, False])
def test_the_tables_of_the_triton_kernels_are_not_shared_between_streams(by_stream):
    from slimgrad.kernels import cuda
    from slimgrad.kernels.cuda import launch

    device, shards = Device(), Shards([Shard(0, 64, 4, 4)], "fp32")
    patches = mock.patch.multiple(
        launch,
        queue_of=lambda _: launch.Queue(CPU, device.current if by_stream else device),
        upload=lambda table, _: torch.from_numpy(table).clone(),
        run=lambda *args, **_: device.run([a for a in args if torch.is_tensor(a)], [], []),
    )
    vector = Vector([torch.ones(64)])
    with device.installed(), patches:
        for stream in device.default, device.new_stream():
            with device.stream(stream):
                message = cuda.extract_shards(vector, shards, vector)
                cuda.assign(vector, cuda.receive(message, shards, reports.blank(CPU)))
    assert bool(device.races) != by_stream, device.report()


def test_a_device_without_streams_needs_no_order():
    meta = torch.device("meta")
    with HomeStreams([CPU, meta]).entered():
        assert Scratch().take(4, meta).is_meta
