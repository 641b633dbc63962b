"""Ending a trial on all ranks, when any one of them stops.

That one may be saving alone while the others wait in a collective. So each has a thread for this,
and they meet on the side channel. No code of the script's runs afterwards, since that too may save.
"""

import json
import multiprocessing
import os
import sys
import tempfile
import threading
import time
import traceback
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from torch.multiprocessing import ProcessContext

from slimgrad.comm.side_channel import SideChannel
from slimgrad.patching import Undo, intercept

_POLL = 0.1  # Seconds.
_SIGN = "SLIMGRAD_TRIAL_ENDED"  # It names a file by which ranks tell the script that started them.


class Ranks(NamedTuple):
    """All of the job's."""

    rank: int = 0
    size: int = 1
    channel: SideChannel | None = None


class Ending:
    """Rank 0 gives `conclude` the reason and each rank's `figures`. It returns the exit status."""

    def __init__(
        self, figures: Callable[[str], Any], conclude: Callable[[str, list[Any]], int]
    ) -> None:
        self._figures, self._conclude = figures, conclude
        self._channel: SideChannel | None = None

    def listen(self, ranks: Ranks) -> None:
        self._rank, self._size, self._channel = ranks
        if self._channel:
            threading.Thread(target=self._run, name="slimgrad", daemon=True).start()

    def stop(self, reason: str) -> NoReturn:
        if self._channel is None:
            leave(self._conclude(reason, [self._figures(reason)]))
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
            own = json.dumps(self._figures(reason))
            _expect_others_to_leave()
            self._channel.post(f"figures.{self._rank}", own)
            status = int(self._await("status"))
            self._channel.post(f"left.{self._rank}", "yes")
            return status
        figures = [self._figures(reason)]
        figures += (json.loads(self._await(f"figures.{rank}")) for rank in others)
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


def end_with_spawned_ranks() -> Undo:
    """They leave no result for the script to go on with. Its other processes end as usual."""
    if not multiprocessing.parent_process():
        os.environ[_SIGN] = str(Path(tempfile.gettempdir(), f"slimgrad-{uuid.uuid4().hex}"))

    def join(stock: Callable[..., bool], /, *args: Any, **kwargs: Any) -> bool:
        if (done := stock(*args, **kwargs)) and (sign := Path(os.environ[_SIGN])).exists():
            sign.unlink()
            leave(0)
        return done

    return intercept(ProcessContext, "join", join)


def leave(status: int) -> NoReturn:
    if status == 0 and multiprocessing.parent_process() and (sign := os.environ.get(_SIGN)):
        Path(sign).touch()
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
