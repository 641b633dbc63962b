"""Telling a deadlock from a rank that is only late. It never changes a result.

A rank that has been out of touch for long posts how many collectives it has started. If that is
more than a waiting rank has started, in two posts running, each is waiting for the other.
"""

import json
import time
from collections import deque
from collections.abc import Callable, Iterable
from itertools import islice

from slimgrad.comm.side_channel import SideChannel, repeat
from slimgrad.comm.transport import Transport

_PERIOD = 5.0  # Seconds between posts, and between looks at them.
_PATIENCE = 4  # Periods before the first.
_MOST_READ = (
    8  # Posts in one look. If all read all, 1,024 ranks would ask the store a million times.
)

_DEADLOCK = (
    "rank {} is in a collective of the script's, and this rank waits for it to step or to skip, "
    "so the job would hang. The ranks have disagreed on skipping a step. Decide by the gradient's "
    "norm, which all ranks share, or by an all-reduced number. A rank that does skip alone must "
    "call optimizer.zero_grad() at once, for each optimizer in the order of their steps, and must "
    "still join every collective."
)


class Watchdog:
    def __init__(self, channel: SideChannel, transport: Transport) -> None:
        self._channel, self._rank = channel, transport.rank
        self._others = deque([*range(self._rank + 1, transport.size), *range(self._rank)])
        self._origin: dict[str, int] = {}
        self._expected_since: float | None = None
        self.stop = repeat(self._post, _PERIOD)

    def start_counting(self) -> None:
        """Call it where all ranks have started the same collectives."""
        self._origin = self._channel.collectives()

    def expect(self, expected: bool) -> None:
        """Say whether other ranks may be waiting for this one from now on."""
        self._expected_since = time.monotonic() if expected else None

    def wait(self, is_ready: Callable[[], bool]) -> None:
        """Wait for as long as it takes, or raise."""
        began = time.monotonic()
        look, ahead = began + _PATIENCE * _PERIOD, dict[int, float]()
        while not is_ready():
            time.sleep(min(((now := time.monotonic()) - began) / 32, 0.01))
            if now > look:
                look, before, ahead = now + _PERIOD, ahead, self._ranks_ahead(ahead)
                for rank in ahead.keys() & before.keys():
                    if ahead[rank] != before[rank]:
                        self._channel.abandon()
                        raise RuntimeError(_DEADLOCK.format(rank))

    def _started(self) -> dict[str, int]:
        return {k: n - self._origin.get(k, 0) for k, n in self._channel.collectives().items()}

    def _post(self) -> None:
        since, now = self._expected_since, time.monotonic()
        overdue = since is not None and now - since > _PATIENCE * _PERIOD
        if overdue and self._channel.may_be_waiting():
            self._channel.post(f"started.{self._rank}", json.dumps([now, self._started()]))

    def _ranks_ahead(self, before: Iterable[int]) -> dict[int, float]:
        """Look at these and at the next few. Give each that is ahead with the time of its post."""
        own, found = self._started(), {}
        ranks = {*before, *islice(self._others, _MOST_READ)}
        self._others.rotate(-_MOST_READ)
        for rank in ranks:
            when, started = json.loads(self._channel.read(f"started.{rank}") or "[0, {}]")
            if any(count > own.get(group, count) for group, count in started.items()):
                found[rank] = when
        return found
