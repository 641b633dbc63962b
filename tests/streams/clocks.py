"""Which accesses to memory are ordered, by vector clocks. Nothing here knows torch."""

from collections import Counter
from typing import NamedTuple


class Queue:
    """A stream, or the host. Its clock says how much of each queue's work comes before its next."""

    def __init__(self, name):
        self.name, self.clock = name, {}
        self.freed = []  # Blocks that its next allocation may be given.

    def join(self, clock):
        for queue, time in clock.items():
            if time > self.clock.get(queue, 0):
                self.clock[queue] = time

    def tick(self):
        self.clock[self] = self.clock.get(self, 0) + 1


class Access(NamedTuple):
    queue: Queue
    start: int
    stop: int
    writes: bool


class Block:
    """One allocation. Those of the host have no `owner`."""

    def __init__(self, owner):
        self.owner = owner
        self.accesses = {}  # The latest time and place of each.
        self.recorded = set()  # The streams given to record_stream.


class Race(NamedTuple):
    kind: str
    earlier: str
    later: str


class Memory:
    def __init__(self):
        self.races = Counter()

    def allocate(self, stream, size, place):
        """The caching allocator hands a freed block to its own stream again, without waiting."""
        while stream.freed:
            block, awaited = stream.freed.pop()
            for access, (time, earlier) in block.accesses.items():
                if all(time > clock.get(access.queue, 0) for clock in (stream.clock, *awaited)):
                    self._report("freed in use", access.queue, earlier, stream, place)
        block = Block(stream)
        # Whatever had the memory before may still be running.
        block.accesses[Access(stream, 0, size, True)] = stream.clock[stream], f"new in {place}"
        return block

    def free(self, block):
        """The allocator does wait for the work that the recorded streams have now."""
        if block.owner:
            block.owner.freed.append((block, [dict(each.clock) for each in block.recorded]))

    def touch(self, block, access, place, clock):
        for other, (time, earlier) in block.accesses.items():
            if (
                time > clock.get(other.queue, 0)
                and (access.writes or other.writes)
                and max(access.start, other.start) < min(access.stop, other.stop)
            ):
                kind = " after ".join("write" if a.writes else "read" for a in (access, other))
                self._report(kind, other.queue, earlier, access.queue, place)
        block.accesses[access] = access.queue.clock[access.queue], place

    def _report(self, kind, first, earlier, second, later):
        self.races[Race(kind, f"{earlier} on {first.name}", f"{later} on {second.name}")] += 1
