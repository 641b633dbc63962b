"""The phases' times on a pretend GPU, whose stream runs behind the host."""

from types import SimpleNamespace

import pytest
import torch

from slimgrad.diagnostics.timing import PhaseTimer
from slimgrad.plan.timing import Echo, Rank

GPU = torch.device("cuda", 1)


@pytest.fixture
def stream(monkeypatch):
    """Its work is `queued` up to one time, in seconds, and `done` up to another."""
    stream = SimpleNamespace(queued=0.0, done=0.0, events=0)

    class Event:  # With no way to wait for it.
        def __init__(self, enable_timing):
            assert enable_timing
            stream.events += 1

        def record(self, where):
            self.time = where.queued

        def query(self):
            return self.time <= stream.done

        def elapsed_time(self, end):
            assert end.query()
            return 1000 * (end.time - self.time)

    monkeypatch.setattr(torch.cuda, "Event", Event)
    monkeypatch.setattr(torch.cuda, "current_stream", {GPU: stream}.__getitem__)
    return stream


def test_a_wait_that_stalls_only_the_stream_is_counted_once_it_is_over(stream, monkeypatch):
    class Slow(Echo):
        def all_gather(self, name, message, sizes):
            def wait():
                stream.queued += 3
                return message.repeat(self.size)

            return wait

    rank = Rank("topk:bucket_size=1000", Slow(2), [2000])
    health = rank.synchronizer.context.health
    monkeypatch.setattr(health, "_timer", PhaseTimer(lambda: GPU))
    for _ in range(5):
        stream.queued += 100  # The backward pass, which the host is far ahead of.
        rank.step(torch.randn(2000))
    assert rank.synchronizer.stats()["wait_seconds"] == 0
    stream.done = stream.queued
    for _ in range(2):
        assert rank.synchronizer.stats()["wait_seconds"] == pytest.approx(stream.done - 500)
    assert stream.done >= 500 + 5 * 2 * 3


def test_events_are_reused_though_nobody_asks_for_the_times(stream):
    timer, phases, made = PhaseTimer(lambda: GPU), {"encode": 1, "wait": 4, "decode": 2}, []
    for _ in range(10):
        for _ in range(500):
            for phase, seconds in phases.items():
                with timer.timing(phase):
                    stream.queued += seconds
            stream.done = stream.queued - 70  # Ten buckets behind.
        made.append(stream.events)
    assert made[0] == made[-1] < 300
    assert timer.seconds() == {"inside": 0} | {k: 4990 * seconds for k, seconds in phases.items()}


def test_the_clock_is_that_of_the_parameters_device(stream, monkeypatch):
    context = Rank("topk", Echo(2), [10]).synchronizer.context
    monkeypatch.setattr(type(context), "device", GPU)
    with context.health.timing("wait"):
        stream.done = stream.queued = 7
    assert context.health.stats()["wait_seconds"] == 7
