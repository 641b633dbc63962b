"""Handing figures to the loggers of Hugging Face's Trainer and of Lightning's."""

import sys
import traceback
import weakref
from collections.abc import Callable
from typing import Any

from slimgrad.diagnostics.window import Figures, Window
from slimgrad.patching import intercept_one

Stock = Callable[..., Any]

_feeds: "weakref.WeakKeyDictionary[Any, Feed]" = weakref.WeakKeyDictionary()  # By trainer.


class Feed:
    """Each call gives the health line's figures since the last, and with `counts`, all stats."""

    def __init__(self, stats: Callable[[], Figures], counts: bool) -> None:
        self._stats, self._counts, self._window = stats, counts, Window(stats())

    def __call__(self) -> Figures:
        stats = self._stats()
        figures, self._window = self._window.figures(stats), Window(stats)
        figures |= stats if self._counts else {}
        return {f"slimgrad/{key}": float(value) for key, value in figures.items()}


def feed_trainer(trainer: Any, feed: Feed) -> None:
    """Its loggers are callbacks that come before any of ours, so `on_log` would be too late."""

    def log(stock: Stock, /, logs: Figures, *args: Any, **kwargs: Any) -> None:
        stock(logs | _feeds[trainer]() if "loss" in logs else logs, *args, **kwargs)

    if _is_first(trainer, feed):
        intercept_one(trainer, "log", log)


def feed_lightning(trainer: Any, feed: Feed) -> None:
    connector, loop = trainer._logger_connector, trainer.fit_loop

    def update(stock: Stock) -> None:
        stock()
        # Lightning's own test, so that the figures come with its other metrics.
        if connector.should_update_logs and not loop._should_accumulate():
            figures = _feeds[trainer]()
            for logger in trainer.loggers:
                logger.log_metrics(figures, loop.epoch_loop._batches_that_stepped)

    if _is_first(trainer, feed):
        intercept_one(connector, "update_train_step_metrics", update)


def feed_caller(feed: Feed) -> None:
    """Serve the framework from whose training loop this is called, if any."""
    kinds = {
        "transformers.trainer": feed_trainer,
        "lightning.pytorch": feed_lightning,
        "pytorch_lightning": feed_lightning,
    }
    for frame, _ in traceback.walk_stack(None):
        package = frame.f_globals.get("__name__", "")
        for name, serve in kinds.items():
            if package.startswith(name) and isinstance(
                owner := frame.f_locals.get("self"), sys.modules[name].Trainer
            ):
                serve(owner, feed)
                return


def _is_first(trainer: Any, feed: Feed) -> bool:
    """The latest feed takes the place of any other, as a callback's does of the runner's."""
    is_first, _feeds[trainer] = trainer not in _feeds, feed
    return is_first
