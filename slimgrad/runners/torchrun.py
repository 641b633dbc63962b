"""The runner for DDP and FSDP2. It also follows a script into the ranks that it starts itself."""

import multiprocessing.spawn
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch.multiprocessing

from slimgrad.patching import Undo, intercept, together
from slimgrad.runners.command import Flags, Runner, start
from slimgrad.runners.discovery import Discovery
from slimgrad.runners.idle import warn_if_idle


class _Process:
    def __init__(self, flags: Flags) -> None:
        self._flags, self._discovery, self._has_spawned = flags, Discovery(flags), False
        modules = torch.multiprocessing, sys.modules["torch.multiprocessing.spawn"]
        self.remove = together(
            [
                self._discovery.remove,
                *(intercept(module, "start_processes", self._on_spawn) for module in modules),
                intercept(subprocess.Popen, "__init__", self._on_command),
                warn_if_idle(self._why_idle),
            ]
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return start, (RUNNER, self._flags)

    def _why_idle(self) -> str | None:
        is_alone = self._flags.trial and not torch.distributed.is_initialized()
        return None if self._has_spawned or is_alone else self._discovery.why_idle()

    def _on_spawn(self, stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """A new process unpickles this data before it imports the script."""
        self._has_spawned = True
        undo = intercept(
            multiprocessing.spawn,
            "get_preparation_data",
            lambda prepare, name: prepare(name) | {"slimgrad": self},
        )
        try:
            return stock(*args, **kwargs)
        finally:
            undo()

    def _on_command(
        self, stock: Callable[..., None], process: Any, /, args: Any, *rest: Any, **options: Any
    ) -> None:
        """Lightning runs the script again for each further rank."""
        main = sys.modules["__main__"]
        script, module = getattr(main, "__file__", None), getattr(main, "__spec__", None)
        python = isinstance(args, list | tuple) and len(args) > 1 and args[0] == sys.executable
        if python and (
            (module and list(args[1:3]) == ["-m", module.name])
            or (script and Path(str(args[1])).resolve() == Path(script).resolve())
        ):
            args = [args[0], "-m", "slimgrad", *self._flags.as_arguments(), *args[1:]]
        stock(process, args, *rest, **options)


def _switch_on(flags: Flags) -> Undo:
    return _Process(flags).remove  # Its exit handler keeps it alive.


RUNNER = Runner("slimgrad", "DDP or FSDP2", "torchrun --nproc-per-node 4 -m", _switch_on)
