"""Ending a trial on all ranks, when any one of them stops.

That one may be saving alone while the others wait in a collective. So each has a thread for this,
and they meet on the side channel. No code of the script's runs afterwards, since that too may save.
"""

import json
import os
import sys
import threading
import time
import traceback
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

from slimgrad.comm.side_channel import SideChannel

_POLL = 0.1  # Seconds.


class Ranks(NamedTuple):
    """All of the job's."""

    rank: int = 0
    size: int = 1
    channel: SideChannel | None = None


class Ending:
    """Rank 0 gives `conclude` the reason and each rank's `figures`. It returns the exit status."""

    def __init__(
        self, figures: Callable[[], Any], conclude: Callable[[str, list[Any]], int]
    ) -> None:
        self._figures, self._conclude = figures, conclude
        self._channel: SideChannel | None = None

    def listen(self, ranks: Ranks) -> None:
        self._rank, self._size, self._channel = ranks
        if self._channel:
            threading.Thread(target=self._run, name="slimgrad", daemon=True).start()

    def stop(self, reason: str) -> NoReturn:
        if self._channel is None:
            leave(self._conclude(reason, [self._figures()]))
        self._channel.post("reason", reason)
        _stand_still()

    def _run(self) -> None:
        status = 1
        try:
            status = self._meet()
        except BaseException:
            traceback.print_exc()
        finally:
            leave(status)

    def _meet(self) -> int:
        assert self._channel
        reason, others = self._await("reason"), range(1, self._size)
        if self._rank:
            own = json.dumps(self._figures())
            _expect_others_to_leave()
            self._channel.post(f"figures.{self._rank}", own)
            status = int(self._await("status"))
            self._channel.post(f"left.{self._rank}", "yes")
            return status
        figures = [self._figures(), *(json.loads(self._await(f"figures.{r}")) for r in others)]
        status = self._conclude(reason, figures)
        _expect_others_to_leave()
        self._channel.post("status", str(status))
        for rank in others:  # The channel may end with this process.
            self._await(f"left.{rank}")
        return status

    def _await(self, key: str) -> str:
        assert self._channel
        while (text := self._channel.read(key)) is None:
            time.sleep(_POLL)
        return text


def leave(status: int) -> NoReturn:
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)


def _expect_others_to_leave() -> None:
    """This rank's collectives then fail, and the engine's own threads complain."""
    sys.excepthook = _stand_still
    sys.stderr.flush()
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)


def _stand_still(*_: object) -> NoReturn:
    while True:
        time.sleep(60)
