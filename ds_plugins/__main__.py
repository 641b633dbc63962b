"""The runner: ``deepspeed --module ds_plugins script.py args...``."""

import atexit
import logging
import os
import sys
from pathlib import Path

from ds_plugins.config import DROPIT, ENTRY
from ds_plugins.entry import Seen, install
from slimgrad.integrations.script import run_script, show_log

USAGE = "usage: deepspeed --module ds_plugins script.py [its arguments]"


def _warn_if_unused() -> None:
    if not Seen.entry and os.environ.get("RANK", "0") == "0" and not hasattr(sys, "last_value"):
        missing = f'the configuration has neither "{ENTRY}" nor "{DROPIT}"'
        cause = missing if Seen.engine else "no engine was initialized"
        logging.getLogger("slimgrad").warning(f"warning: {cause}, so nothing was compressed")


def main() -> None:
    arguments = sys.argv[1:]
    # The launcher puts this before the script's name, and the script expects it first.
    added = [arguments.pop(0)] if arguments and arguments[0].startswith("--local_rank=") else []
    if arguments[:1] in (["-h"], ["--help"]):
        print(USAGE)
        return
    if not arguments or not Path(arguments[0]).is_file():
        problem = f"'{arguments[0]}' is not a file" if arguments else "the script is missing"
        sys.exit(f"{USAGE}\nds_plugins: error: {problem}")
    show_log()
    install()
    atexit.register(_warn_if_unused)
    run_script(arguments[0], added + arguments[1:])


if __name__ == "__main__":
    main()
