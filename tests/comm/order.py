"""Replaying the ranks' collectives under NCCL's rules, which are stricter than Gloo's.

NCCL matches a group's collectives by their order alone, and checks neither kind nor size. And a
GPU may run the kernels of two groups one after the other, so a rank cannot get past a collective
until all members have reached it, whatever groups it uses next.
"""

from collections import deque
from collections.abc import Sequence
from typing import NamedTuple


class Call(NamedTuple):
    group: str
    members: tuple[int, ...]
    form: tuple  # What all members must agree on: the kind, the type, sizes and the root.
    sent: Sequence[int] | None = None  # To each member, in an all-to-all.
    received: Sequence[int] | None = None
    in_main_thread: bool = True


def fault(journals):
    """Say what would go wrong with these calls, listed by rank, or return an empty string."""
    queues = [deque(journal) for journal in journals]
    while any(queues):
        heads = [queue[0] if queue else None for queue in queues]
        for call in filter(None, heads):
            calls = [heads[rank] for rank in call.members]
            if all(other and other[:2] == call[:2] for other in calls):
                break
        else:
            return _tell("deadlock, as the ranks wait in different groups", heads)
        if not all(other.in_main_thread for other in calls):
            return _tell("a thread's collective has no fixed place among the script's", heads)
        if any(other.form != call.form for other in calls):
            return _tell("unlike collectives meet", heads)
        if call.sent and [*zip(*(c.sent for c in calls), strict=True)] != [
            tuple(c.received) for c in calls
        ]:
            return _tell("the sizes of an all-to-all do not pair up", heads)
        for rank in call.members:
            queues[rank].popleft()
    return ""


def _tell(complaint, heads):
    lines = (f"rank {rank}: {call or 'no more calls'}" for rank, call in enumerate(heads))
    return "\n".join([f"on NCCL, {complaint}:", *lines])
