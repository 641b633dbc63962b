"""What waiting ranks ask of the store does not grow with their number."""

import json
from types import SimpleNamespace

import pytest

from slimgrad.comm import watchdog


class Channel:
    """One rank is in a collective that the others lack."""

    def __init__(self, ahead):
        self.ahead, self.reads = ahead, 0

    def read(self, key):
        self.reads += 1
        return json.dumps([self.reads, {"group": int(key == f"started.{self.ahead}")}])

    def collectives(self):
        return {"group": 0}

    def abandon(self):
        pass


@pytest.mark.parametrize(("rank", "ahead", "most"), [(1023, 0, 17), (5, 30, 41)])
def test_of_many_ranks_a_neighbour_finds_a_deadlock_soon_and_others_in_the_end(
    rank, ahead, most, monkeypatch
):
    channel = Channel(ahead)
    waiting = watchdog.Watchdog(channel, SimpleNamespace(rank=rank, size=1024))
    waiting.stop()
    monkeypatch.setattr(watchdog, "_PERIOD", 0.0)
    with pytest.raises(RuntimeError, match=f"rank {ahead} is in a collective"):
        waiting.wait(lambda: channel.reads > 2000)
    assert channel.reads <= most
