"""The `slimgrad` logger. What all ranks would say alike, only the first one says."""

import logging
import os
from typing import Any

log = logging.getLogger("slimgrad")
log.addFilter(lambda record: getattr(record, "group_rank", 0) == 0)


def on_first(rank: int) -> "logging.LoggerAdapter[Any]":
    """Return a logger that is silent unless this is rank 0."""
    return logging.LoggerAdapter(log, {"group_rank": rank})


def on_each_host() -> "logging.LoggerAdapter[Any]":
    """Return a logger that is silent unless the launcher has put this rank first on its host."""
    names = "LOCAL_RANK", "HOROVOD_LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_RANK", "SLURM_LOCALID"
    return on_first(int(next(filter(None, map(os.environ.get, names)), 0)))


def show() -> None:
    """Send the log to stderr, unless the program has given it a handler."""
    if not log.handlers:
        handler = logging.StreamHandler()
        handler.setFormatter(_Formatter())
        log.addHandler(handler)
        log.setLevel(logging.INFO)
        log.propagate = False


class _Formatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        level = f"{record.levelname.lower()}: " if record.levelno >= logging.WARNING else ""
        return f"slimgrad: {level}{super().format(record)}"
