"""Handing figures to the loggers of Hugging Face's Trainer and of Lightning's."""

import sys
import traceback
import weakref
from collections.abc import Callable
from typing import Any

from slimgrad.diagnostics.window import Figures, Window
from slimgrad.patching import intercept_one

Stock = Callable[..., Any]

# By the trainer's id. Only the trainer keeps its feed alive, since that may lead back to it.
_feeds: "weakref.WeakValueDictionary[int, Feed]" = weakref.WeakValueDictionary()


class Feed:
    """Each call gives the health line's figures since the last, and with `counts`, all stats."""

    def __init__(self, stats: Callable[[], Figures], counts: bool) -> None:
        self._stats, self._counts, self._window = stats, counts, Window(stats())

    def restart(self) -> None:
        self._window = Window(self._stats())

    def __call__(self) -> Figures:
        stats = self._stats()
        figures, self._window = self._window.figures(stats), Window(stats)
        figures |= stats if self._counts else {}
        return {f"slimgrad/{key}": float(value) for key, value in figures.items()}


def feed_trainer(trainer: Any, feed: Feed) -> None:
    """Its loggers are callbacks that come before any of ours, so `on_log` would be too late."""

    def log(stock: Stock, /, logs: Figures, *args: Any, **kwargs: Any) -> None:
        stock(logs | feed() if "loss" in logs else logs, *args, **kwargs)

    if _is_first(trainer, feed):
        intercept_one(trainer, "log", log)


def feed_lightning(trainer: Any, feed: Feed) -> None:
    connector, loop = trainer._logger_connector, trainer.fit_loop

    def update(stock: Stock) -> None:
        stock()
        # Lightning's own test, so that the figures come with its other metrics.
        if connector.should_update_logs and not loop._should_accumulate():
            figures = feed()
            for logger in trainer.loggers:
                logger.log_metrics(figures, loop.epoch_loop._batches_that_stepped)

    if _is_first(trainer, feed):
        intercept_one(connector, "update_train_step_metrics", update)


def feed_caller(feed: Feed) -> Feed | None:
    """Serve the framework from whose training loop this is called, and return its feed."""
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
                return _feeds[id(owner)]
    return None


def _is_first(trainer: Any, feed: Feed) -> bool:
    """The latest feed takes the place of any other, as a callback's does of the runner's."""
    first = _feeds.setdefault(id(trainer), feed)
    vars(first).update(vars(feed))
    return first is feed
