"""A last call before a signal ends the process. Launchers end ranks so, and atexit never runs.

Python handles a signal between any two lines, so code that changes state holds it off.
"""

import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from signal import SIG_DFL, getsignal
from signal import signal as set_handler  # As it is before `hide`.
from typing import Any

from slimgrad.patching import Undo, intercept, together

_SIGNALS = signal.SIGTERM, signal.SIGHUP  # torchrun passes both on. SIGINT ends in atexit.
_last_call: list[Callable[[], None]] = []
_holds: set[object] = set()
_received: list[int] = []


def catch(last_call: Callable[[], None]) -> None:
    """Call it from the thread that trains. A script that has a handler ends in its own way."""
    if threading.current_thread() is threading.main_thread():
        _last_call[:] = [last_call]
        _replace(SIG_DFL, _handle)


def hide() -> Undo:
    """Let ours pass for the default action. Scripts call a former handler, or put it back."""

    def shown(handler: object) -> object:
        return SIG_DFL if handler is _handle else handler

    def on_set(stock: Callable[..., Any], signalnum: int, handler: object) -> object:
        is_ours = _last_call and signalnum in _SIGNALS and handler == SIG_DFL
        return shown(stock(signalnum, _handle if is_ours else handler))

    on_get = intercept(signal, "getsignal", lambda stock, signalnum: shown(stock(signalnum)))
    return together([on_get, intercept(signal, "signal", on_set), _forget])


def hold(key: object) -> None:
    _holds.add(key)


def release(key: object) -> None:
    _holds.discard(key)
    if _received and not _holds:
        signal.raise_signal(_received[0])


@contextmanager
def held_off() -> Iterator[None]:
    hold(key := object())
    try:
        yield
    finally:
        release(key)


def _handle(number: int, _: object) -> None:
    # A DataLoader's workers get the signal too, and torch raises an error when they die.
    set_handler(signal.SIGCHLD, lambda *_: None)
    _received.append(number)
    if not _holds:
        hold(_handle)
        try:
            _last_call[0]()
        finally:
            set_handler(number, SIG_DFL)
            signal.raise_signal(number)


def _replace(old: object, new: Any) -> None:
    for number in _SIGNALS:
        if getsignal(number) is old:
            set_handler(number, new)


def _forget() -> None:
    _replace(_handle, SIG_DFL)
    for each in _last_call, _holds, _received:
        each.clear()


os.register_at_fork(after_in_child=_forget)
