"""A last call before a signal ends the process. Launchers end ranks so, and atexit never runs.

Python handles a signal between any two lines, so code that changes state holds it off.
"""

import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_SIGNALS = signal.SIGTERM, signal.SIGHUP  # torchrun passes both on. SIGINT ends in atexit.
_holds: set[object] = set()
_received: list[int] = []


class _Handler:
    def __init__(self, last_call: Callable[[], None]) -> None:
        self._last_call = last_call

    def __call__(self, number: int, _: object) -> None:
        if not _is_ours(number):  # The script's own handler has called it.
            return
        # A DataLoader's workers get the signal too, and torch raises an error when they die.
        signal.signal(signal.SIGCHLD, lambda *_: None)
        _received.append(number)
        if not _holds:
            _holds.add(self)
            try:
                self._last_call()
            finally:
                signal.signal(number, signal.SIG_DFL)
                signal.raise_signal(number)


def catch(last_call: Callable[[], None]) -> None:
    """Call it from the thread that trains. A script that has a handler ends in its own way."""
    for number in _SIGNALS if threading.current_thread() is threading.main_thread() else ():
        if signal.getsignal(number) == signal.SIG_DFL:
            signal.signal(number, _Handler(last_call))


def hold(key: object) -> None:
    """Until `release`. A later one than the signal does not count, or they might never all end."""
    if not _received:
        _holds.add(key)


def release(key: object) -> None:
    _holds.discard(key)
    if _received and not _holds:
        signal.raise_signal(_received[0])


@contextmanager
def held_off() -> Iterator[None]:
    _holds.add(key := object())
    try:
        yield
    finally:
        release(key)


def _is_ours(number: int) -> bool:
    return isinstance(signal.getsignal(number), _Handler)


def _forget() -> None:
    _received.clear()
    _holds.clear()
    for number in filter(_is_ours, _SIGNALS):
        signal.signal(number, signal.SIG_DFL)


os.register_at_fork(after_in_child=_forget)
