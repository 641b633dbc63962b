"""The runner: ``python -m hvd_compress --compression SPEC script.py args...``."""

import argparse
import atexit
from pathlib import Path

from hvd_compress import dropit, flag
from hvd_compress.compression import Override
from slimgrad.dropit.options import parse_options
from slimgrad.integrations.script import run_script


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m hvd_compress",
        description="Run an unchanged Horovod script with compressed gradients or activations.",
        epilog="Example: horovodrun -np 4 python -m hvd_compress --compression topk train.py",
    )
    flag.add_argument(parser)
    parser.add_argument(
        "--dropit",
        metavar="DROP",
        type=flag.argument_type(parse_options),
        help="keep less for backward: a share such as 0.9, or 0.9,other_layers=quantize",
    )
    # One list, because argparse would drop a "--" that follows a positional argument.
    parser.add_argument(
        "command", metavar="script.py ...", nargs=argparse.REMAINDER, help="and its own arguments"
    )
    try:
        args = parser.parse_args()
        command = args.command
        if Override.spec is None and args.dropit is None:
            parser.error("give --compression SPEC, --dropit DROP or both, before the script")
        if not command or not Path(command[0]).is_file():
            problem = f"'{command[0]}' is not a file" if command else "the script is missing"
            parser.error(f"{problem}; give the path of a Python script after the spec")
    except SystemExit:
        atexit.unregister(flag.warn_if_unused)
        raise
    if args.dropit:
        flag.expect_an_optimizer()
        dropit.switch_on(args.dropit)
    run_script(command[0], command[1:])


if __name__ == "__main__":
    main()
