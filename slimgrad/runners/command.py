"""The command line of every runner: its flags, help and errors."""

import argparse
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from slimgrad import logs
from slimgrad.config.settings import Spec
from slimgrad.dropit.options import Options, parse_options
from slimgrad.errors import ConfigError
from slimgrad.methods.registry import METHODS, parse_spec
from slimgrad.patching import Undo, together
from slimgrad.runners import loggers, restarts
from slimgrad.runners.script import find_module, run_module, run_script
from slimgrad.runners.trial.ending import Ranks
from slimgrad.runners.trial.trial import FEWEST, Trial, has_failed, torch_ranks

_KEPT = 3


class Flags(NamedTuple):
    compression: Spec | None
    dropit: Options | None
    state: Path | None
    state_keep: int
    trial: int | None = None

    def as_arguments(self) -> list[str]:
        given = {name: value for name, value in self._asdict().items() if value is not None}
        if self.state is None:
            del given["state_keep"]
        return [f"--{name.replace('_', '-')}={value}" for name, value in given.items()]


class Runner(NamedTuple):
    package: str
    engine: str
    launcher: str  # What comes before the package's name in a command.
    switch_on: Callable[[Flags], Undo]  # It may raise ConfigError.
    needs_a_flag: bool = True  # Otherwise the script's own configuration may name a spec.
    ranks: Callable[[], Ranks] = torch_ranks


def run(runner: Runner) -> None:
    parser, arguments = _parser(runner), sys.argv[1:]
    # Launchers put this before the script's name, and the script expects it first.
    added = [arguments.pop(0)] if arguments and re.match("--local[-_]rank=", arguments[0]) else []
    args = parser.parse_args(arguments)
    command = args.command[args.command[:1] == ["--"] :]
    if runner.needs_a_flag and args.trial:
        args.compression = args.compression or parse_spec("auto")
    if runner.needs_a_flag and not (args.compression or args.dropit or args.state):
        parser.error("give --compression SPEC, --dropit DROP or both, before the script")
    if not command or not (args.module or Path(command[0]).is_file()):
        problem = f"'{command[0]}' is not a file" if command else "the script is missing"
        parser.error(f"{problem}; give the path of a Python script after the flags, or -m MODULE")
    if args.state_keep and not args.state:
        parser.error("--state-keep has no effect without --state DIR")
    state = None if args.trial else args.state  # A trial saves nothing.
    flags = Flags(args.compression, args.dropit, state, args.state_keep or _KEPT, args.trial)
    try:
        start(runner, flags)
    except ConfigError as error:
        parser.error(str(error))
    try:
        if not args.module:
            run_script(command[0], added + command[1:])
        elif module := find_module(command[0]):  # Only now: its package may import the engine.
            run_module(module, added + command[1:])
        else:
            parser.error(f"there is no module '{command[0]}' to run")
    except SystemExit as error:
        if args.trial and has_failed(error):
            sys.last_value = error  # As Python notes any other failure, for the exit handlers.
        raise


def start(runner: Runner, flags: Flags) -> Undo:
    logs.show()
    if flags.state:
        restarts.check_folder(flags.state)
    undos = [runner.switch_on(flags), loggers.switch_on()]
    if flags.trial:
        return together([*undos, Trial(flags.trial, runner.ranks).switch_on()])
    return together([*undos, restarts.switch_on(flags.state, flags.state_keep)])


def add_compression(parser: argparse.ArgumentParser, **options: Any) -> argparse.Action:
    return parser.add_argument(
        "--compression",
        metavar="SPEC",
        type=_argument_type(parse_spec),
        help=f"method[:key=value,...], such as topk:density=0.01; methods: {', '.join(METHODS)}",
        **options,
    )


def _parser(runner: Runner) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog=f"python -m {runner.package}",
        description=f"Run an unchanged {runner.engine} script with compressed gradients or "
        "activations.",
        epilog=f"Example: {runner.launcher} {runner.package} --compression auto train.py",
    )
    add_compression(parser, action=_Once)
    parser.add_argument(
        "--dropit",
        metavar="DROP",
        type=_argument_type(parse_options),
        help="keep less for backward: auto, a share such as 0.9, or either with keys: auto,bits=3",
    )
    parser.add_argument(
        "--state",
        metavar="DIR",
        type=_argument_type(_folder),
        help="keep every rank's state here whenever the script saves, for an exact restart",
    )
    parser.add_argument(
        "--state-keep",
        metavar="N",
        type=_argument_type(_count),
        help=f"for how many of the script's latest checkpoints; default: {_KEPT}",
    )
    parser.add_argument(
        "--trial",
        metavar="STEPS",
        type=_argument_type(_steps),
        help="take so many steps, such as 30, predict each spec's step time, and stop unsaved",
    )
    parser.add_argument("-m", dest="module", action="store_true", help="the script is a module")
    # One list, because argparse would drop a "--" that follows a positional argument.
    parser.add_argument(
        "command", metavar="script.py ...", nargs=argparse.REMAINDER, help="and its own arguments"
    )
    return parser


class _Once(argparse.Action):
    def __call__(self, parser: Any, namespace: Any, values: Any, option_string: Any = None) -> None:
        if (before := getattr(namespace, self.dest)) not in (None, values):
            parser.error(f"{option_string} is given twice, as {before} and as {values}")
        setattr(namespace, self.dest, values)


def _folder(text: str) -> Path:
    if not text or text.endswith(".py"):
        raise ConfigError(f"give a folder for the state, not '{text}'")
    return Path(text).expanduser().absolute()  # Scripts change their working folder.


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 2:
        raise ConfigError("give a whole number of at least 2: the latest save may be cut short")
    return int(text)


def _steps(text: str) -> int:
    if not text.isdecimal() or int(text) < FEWEST:
        raise ConfigError(f"give a whole number of at least {FEWEST} steps, such as 30")
    return int(text)


def _argument_type(parse: Callable[[str], object]) -> Callable[[str], object]:
    def parse_or_complain(text: str) -> object:
        try:
            return parse(text)
        except ConfigError as error:  # argparse would hide the message of a ValueError.
            raise argparse.ArgumentTypeError(str(error)) from None

    return parse_or_complain
