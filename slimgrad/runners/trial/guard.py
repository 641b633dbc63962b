"""Noticing that a script is about to save, or to destroy a file from before the trial."""

import os
import re
import shutil
import sys
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from io import BytesIO
from pathlib import Path
from typing import Any

from slimgrad.checkpoint.saves import intercept_writers
from slimgrad.patching import Undo, intercept

# These write other files of a checkpoint before the weights.
_FRAMEWORKS = {
    ("transformers.trainer", "Trainer"): ("_save_checkpoint", "save_model"),
    ("transformers.modeling_utils", "PreTrainedModel"): ("save_pretrained",),
    ("peft.peft_model", "PeftModel"): ("save_pretrained",),
    ("accelerate.accelerator", "Accelerator"): ("save_state", "save_model"),
    ("lightning.pytorch", "Trainer"): ("save_checkpoint",),
    ("pytorch_lightning", "Trainer"): ("save_checkpoint",),
    ("deepspeed.runtime.engine", "DeepSpeedEngine"): ("save_checkpoint", "save_16bit_model"),
}
_COMPILERS = "numba.", "triton.", "torch._inductor.", "importlib."  # They renew their caches.
_LOGS = ".log", ".txt", ".csv", ".json", ".jsonl", ".yaml"  # Begun anew before training.
# Python's audit events, and where their paths or their command are.
_DESTROYING = {"os.remove": [0], "os.rename": [0, 1], "os.truncate": [0], "shutil.rmtree": [0]}
_COMMANDS = {"os.system": 0, "subprocess.Popen": 1}


class Guard:
    """`stop` is told what the script was about to do, and never returns."""

    def __init__(self, stop: Callable[[str], None]) -> None:
        self._stop, self._began = stop, time.time()
        self._process: int | None = None  # A loader's workers are copies of it, and no ranks.
        self._is_training = False
        self._made: list[Path] = []  # In this step.
        self._remover: int | None = None  # The thread that removes those. The script may run on.

    def install(self) -> Undo:
        """Call it before the script imports any of the writers by name."""
        return intercept_writers(self._on_save)

    @property
    def is_armed(self) -> bool:
        return self._process == os.getpid()

    def arm(self, training: bool) -> None:
        """Until it has an optimizer, the script may prepare its data and its folders."""
        if self._process is None:
            sys.addaudithook(self._on_event)
        self._process, self._is_training = os.getpid(), training
        for (module, kind), names in _FRAMEWORKS.items():
            for name in names if module in sys.modules else ():
                intercept(getattr(sys.modules[module], kind), name, self._on_save)

    def see_step(self) -> None:
        self._made = []

    def remove_unfinished(self) -> None:
        """A later run would resume from the folder or the empty file of a save that was stopped."""
        self._remover = threading.get_ident()
        for path in self._made:
            with suppress(OSError):
                shutil.rmtree(path) if path.is_dir() else path.unlink()

    def _on_save(self, stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        # To pickle a tensor is to save it in memory.
        if self.is_armed and not any(isinstance(x, BytesIO) for x in (*args, *kwargs.values())):
            self._stop("the script was about to save")
        return stock(*args, **kwargs)

    def _on_event(self, event: str, args: tuple[Any, ...]) -> None:
        if event in _DESTROYING:
            for path in self._paths(*(args[i] for i in _DESTROYING[event])):
                self._protect(path)
        elif event == "os.mkdir" or (event == "open" and args[2] & os.O_CREAT):
            for path in self._paths(args[0]):
                is_log = path.suffix in _LOGS and not self._is_training
                if self._remover:
                    self._stop("another rank was about to save")
                elif not os.path.lexists(path):
                    self._made.append(path)
                elif event == "open" and args[2] & os.O_TRUNC and not is_log:
                    self._protect(path)
        elif event in _COMMANDS:
            command = str(args[_COMMANDS[event]])
            if re.search(r"\b(rm|mv)\b", command) and self._is_the_script():
                self._stop("the script was about to run rm or mv")

    def _paths(self, *names: Any) -> list[Path]:
        given = (name for name in names if not isinstance(name, int))
        return [Path(os.fsdecode(name)).absolute() for name in given] * self._is_the_script()

    def _is_the_script(self) -> bool:
        callers = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(None))
        is_watched = self.is_armed and threading.get_ident() != self._remover
        return is_watched and not any(name.startswith(_COMPILERS) for name in callers)

    def _protect(self, path: Path) -> None:
        inside = (Path(folder, name) for folder, _, names in os.walk(path) for name in names)
        if any(map(self._is_precious, (path, *inside))):
            self._stop(f"the script was about to replace or remove {path}")

    def _is_precious(self, path: Path) -> bool:
        with suppress(OSError):
            found = path.stat()
            return path.is_file() and found.st_size > 0 and found.st_mtime < self._began
        return False
