"""The --compression flag."""

import argparse
import atexit
import functools
import logging
import os
import sys
from collections.abc import Callable
from typing import Any

from hvd_compress.compression import Override
from slimgrad.errors import ConfigError
from slimgrad.integrations.script import show_log
from slimgrad.methods.registry import METHODS, parse_spec

log = logging.getLogger("slimgrad")


def add_argument(parser: argparse.ArgumentParser) -> argparse.Action:
    """Add ``--compression SPEC``. When given, it applies to every later DistributedOptimizer.

    ``args.compression`` holds the parsed spec, ``none`` by default, for `from_spec`.
    """
    return parser.add_argument(
        "--compression",
        metavar="SPEC",
        type=argument_type(parse_spec),
        action=_Apply,
        default="none",
        help=f"method[:key=value,...], such as topk:density=0.01; methods: {', '.join(METHODS)}",
    )


def argument_type(parse: Callable[[str], object]) -> Callable[[str], object]:
    def parse_or_complain(text: str) -> object:
        try:
            return parse(text)
        except ConfigError as error:  # argparse would hide the message of a ValueError.
            raise argparse.ArgumentTypeError(str(error)) from None

    return parse_or_complain


class _Apply(argparse.Action):
    def __call__(self, parser: Any, namespace: Any, values: Any, option_string: Any = None) -> None:
        if Override.spec not in (None, values):
            parser.error(f"--compression is given twice, as {Override.spec} and as {values}")
        expect_an_optimizer()
        Override.set(values)
        setattr(namespace, self.dest, values)


@functools.cache
def expect_an_optimizer() -> None:
    show_log()
    atexit.register(warn_if_unused)


def warn_if_unused() -> None:
    # Horovod may never have been started, so the rank comes from the launcher.
    rank = os.environ.get("HOROVOD_RANK") or os.environ.get("OMPI_COMM_WORLD_RANK") or "0"
    if not Override.used and rank == "0" and not hasattr(sys, "last_value"):
        log.warning(
            "warning: the script never built an hvd.DistributedOptimizer, "
            "so slimgrad's flags had no effect"
        )
