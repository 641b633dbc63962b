"""Giving the health line's figures to the loggers of the framework that a script trains with."""

from slimgrad.integrations.loggers import Feed, feed_caller
from slimgrad.patching import Undo, append
from slimgrad.synchronizer import Synchronizer


def switch_on() -> Undo:
    return append(Synchronizer.on_attach, _feed)


def _feed(synchronizer: Synchronizer) -> None:
    if synchronizer.context.engine.logs_health:
        feed_caller(Feed(synchronizer.stats, counts=False))
