"""How long each phase of a step holds up the training, on whichever clock the training runs by."""

import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch

_BATCH = 64  # Spans between two readings.


class _Span(NamedTuple):
    phase: str
    device: torch.device
    start: torch.cuda.Event
    end: torch.cuda.Event


class PhaseTimer:
    """On a GPU the host only queues work, and waits too, so events in the stream take the time."""

    def __init__(self, device: Callable[[], torch.device]) -> None:
        self._device = device
        self._seconds = dict.fromkeys(("encode", "wait", "decode", "inside"), 0.0)
        self._queued: deque[_Span] = deque()
        self._spare: dict[torch.device, list[torch.cuda.Event]] = defaultdict(list)
        self._spans = 0

    @contextmanager
    def timing(self, phase: str) -> Iterator[None]:
        device = self._device()
        if device.type != "cuda":
            began = time.perf_counter()
            yield
            self._seconds[phase] += time.perf_counter() - began
            return
        stream = torch.cuda.current_stream(device)
        span = _Span(phase, device, self._event(device), self._event(device))
        span.start.record(stream)
        yield
        span.end.record(stream)
        self._queued.append(span)
        self._spans += 1
        if self._spans % _BATCH == 0:
            self._read()

    def seconds(self) -> dict[str, float]:
        """Return the totals of what the device has finished. It never waits for the rest."""
        self._read()
        return dict(self._seconds)

    def _event(self, device: torch.device) -> torch.cuda.Event:
        spare = self._spare[device]
        return spare.pop() if spare else torch.cuda.Event(enable_timing=True)

    def _read(self) -> None:
        while self._queued:
            span = self._queued.popleft()  # First, so that another thread cannot count it too.
            if not span.end.query():
                self._queued.appendleft(span)
                return
            self._seconds[span.phase] += span.start.elapsed_time(span.end) / 1000
            self._spare[span.device] += span.start, span.end
