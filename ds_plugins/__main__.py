"""The runner: ``deepspeed --module ds_plugins script.py args...``."""

from ds_plugins.config import DROPIT, ENTRY
from ds_plugins.entry import Launch, install
from slimgrad.patching import Undo, replace, together
from slimgrad.runners.command import Flags, Runner, run
from slimgrad.runners.idle import warn_if_idle

_GIVEN = "compression", "dropit", "trial"


def _switch_on(flags: Flags) -> Undo:
    given = [replace(Launch, name, getattr(flags, name)) for name in _GIVEN]
    return together([*given, install(), warn_if_idle(_why_idle)])


def _why_idle() -> str | None:
    missing = f'there is no flag, and the configuration has neither "{ENTRY}" nor "{DROPIT}"'
    cause = missing if Launch.saw_engine else "no engine was initialized"
    return None if Launch.saw_entry else f"{cause}, so nothing was compressed"


RUNNER = Runner("ds_plugins", "DeepSpeed", "deepspeed --module", _switch_on, needs_a_flag=False)

if __name__ == "__main__":
    run(RUNNER)
