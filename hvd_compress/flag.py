"""The --compression flag, in a script's own parser."""

import argparse
import functools
from typing import Any

from hvd_compress.compression import Override
from slimgrad import logs
from slimgrad.patching import Undo
from slimgrad.runners.command import add_compression
from slimgrad.runners.idle import warn_if_idle

_UNUSED = "the script never built an hvd.DistributedOptimizer, so slimgrad's flags had no effect"


def add_argument(parser: argparse.ArgumentParser) -> argparse.Action:
    """Add ``--compression SPEC``. When given, it applies to every later DistributedOptimizer.

    ``args.compression`` holds the parsed spec, ``none`` by default, for `from_spec`.
    """
    return add_compression(parser, action=_Apply, default="none")


class _Apply(argparse.Action):
    def __call__(self, parser: Any, namespace: Any, values: Any, option_string: Any = None) -> None:
        if Override.spec not in (None, values):
            parser.error(f"--compression is given twice, as {Override.spec} and as {values}")
        expect_an_optimizer()
        Override.set(values)
        setattr(namespace, self.dest, values)


@functools.cache
def expect_an_optimizer() -> Undo:
    logs.show()
    return warn_if_idle(lambda: None if Override.used else _UNUSED)
