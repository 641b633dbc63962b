"""Rounds of a ballot, in which a thread votes for a rank whose script is busy elsewhere."""

import contextlib
import threading
import time
from collections.abc import Callable

from slimgrad.comm.ballot import Ballot, Ticket

_GLANCE = 0.05  # Seconds.


class Rounds:
    """A subclass says what the thread votes, and takes in each result in either thread."""

    LAST: int  # The vote of a rank that will cast no other.

    def __init__(self, ballot: Ballot) -> None:
        self._ballot = ballot
        self._ticket: Ticket | None = None  # Of a vote that the thread has cast.
        self._thread: threading.Thread | None = None
        self._stop, self._leaving = threading.Event(), False
        self._failure: Exception | None = None

    @property
    def is_open(self) -> bool:
        """Whether other ranks may yet need this one's vote."""
        raise NotImplementedError

    def _proxy_vote(self, idle: float) -> int | None:
        """Return the thread's vote, if it is time for one after so many seconds."""
        raise NotImplementedError

    def _count(self, votes: list[int]) -> None:
        raise NotImplementedError

    def stand_in(self) -> None:
        if self._ballot.apart and self.is_open and not self._thread:
            self._stop.clear()
            # No daemon, so that it can take its leave when the script ends.
            self._thread = threading.Thread(target=self._attend, name="slimgrad", daemon=False)
            self._thread.start()

    def stand_down(self) -> None:
        if self._thread:
            self._stop.set()
            self._thread.join()
            self._thread = None

    def leave(self) -> None:
        """Have the thread cast the last vote. Any thread may call it."""
        self._leaving = True

    def _take_over(self) -> None:
        self.stand_down()
        if failure := self._failure:
            self._failure = None
            raise failure
        self._collect()

    def _vote(self, vote: int) -> list[int]:
        self._count(votes := self._ballot.cast(vote).votes())
        return votes

    def _collect(self) -> None:
        if ticket := self._ticket:
            self._ticket = None
            self._count(ticket.votes())

    def _attend(self) -> None:
        since = time.monotonic()
        try:
            while self.is_open and not self._stop.wait(_GLANCE):
                if self._ticket and self._ticket.ready():
                    self._collect()
                    since = time.monotonic()
                elif self._leaving or not threading.main_thread().is_alive():
                    return self._take_leave()
                elif not self._ticket:
                    vote = self._proxy_vote(time.monotonic() - since)
                    self._ticket = None if vote is None else self._ballot.cast(vote)
        except Exception as error:  # It is raised in the script's thread, if that goes on.
            self._failure = error

    def _take_leave(self) -> None:
        ticket = self._ballot.cast(self.LAST)
        # The store may live in this process, and those who wait must read it first.
        with contextlib.suppress(Exception):
            wait_until(ticket.ready, 1.0)


def wait_until(condition: Callable[[], bool], seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while not (met := condition()) and time.monotonic() < deadline:
        time.sleep(0.005)
    return met
