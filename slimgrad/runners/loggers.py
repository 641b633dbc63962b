"""Giving the health line's figures to the loggers of the framework that a script trains with."""

from slimgrad.drivers.step import Observer
from slimgrad.integrations.loggers import Feed, feed_caller
from slimgrad.patching import Undo, append
from slimgrad.synchronizer import Synchronizer


def switch_on() -> Undo:
    return append(Synchronizer.on_attach, _feed)


def _feed(synchronizer: Synchronizer) -> None:
    is_main = synchronizer.context.engine.logs_health
    if is_main and (feed := feed_caller(Feed(synchronizer.stats, counts=False))):
        synchronizer.step.observers.append(_Restart(feed))


class _Restart(Observer):
    """A loaded state brings the counts of earlier runs."""

    def __init__(self, feed: Feed) -> None:
        self._feed = feed

    def on_load(self) -> None:
        self._feed.restart()
