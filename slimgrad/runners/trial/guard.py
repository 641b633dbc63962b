"""Noticing that a script is about to save, or to destroy a file from before the trial."""

import os
import stat
import sys
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from io import BytesIO
from typing import Any

from slimgrad.checkpoint.saves import intercept_writers
from slimgrad.patching import Undo, intercept

# These make a checkpoint's folder before they write to it. A later run would resume from that.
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


class Guard:
    """`stop` is told what the script was about to do, and never returns."""

    def __init__(self, stop: Callable[[str], None]) -> None:
        self._stop, self._began, self._is_armed = stop, time.time(), False

    def install(self) -> Undo:
        """Call it before the script imports any of the writers by name."""
        return intercept_writers(self._on_save)

    def watch_saves(self) -> None:
        """Until now, the script may cache its data."""
        self._is_armed = True
        for (module, kind), names in _FRAMEWORKS.items():
            for name in names if module in sys.modules else ():
                intercept(getattr(sys.modules[module], kind), name, self._on_save)

    def watch_files(self) -> None:
        """Until now, the script may start its logs anew."""
        sys.addaudithook(partial(Guard._on_event, self))

    def _on_save(self, stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        # To pickle a tensor is to save it in memory.
        if self._is_armed and not any(isinstance(x, BytesIO) for x in (*args, *kwargs.values())):
            self._stop("the script was about to save")
        return stock(*args, **kwargs)

    def _on_event(self, event: str, args: tuple[Any, ...]) -> None:
        if event in ("os.remove", "shutil.rmtree") or (event == "open" and args[2] & os.O_TRUNC):
            self._protect(args[0])
        elif event == "os.rename":
            self._protect(args[0])
            self._protect(args[1])

    def _protect(self, path: Any) -> None:
        with suppress(OSError):
            found = os.stat(path)
            holds = stat.S_ISDIR(found.st_mode) or (stat.S_ISREG(found.st_mode) and found.st_size)
            callers = (f.f_globals.get("__name__", "") for f, _ in traceback.walk_stack(None))
            is_old = holds and found.st_mtime < self._began
            if is_old and not any(name.startswith(_COMPILERS) for name in callers):
                self._stop(f"the script was about to replace or remove {path}")
