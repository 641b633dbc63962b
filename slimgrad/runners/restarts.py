"""The --state flag, and the warning for a run that resumes without it."""

import os
import tempfile
import weakref
from functools import partial
from itertools import count
from pathlib import Path

import torch

from slimgrad import termination
from slimgrad.checkpoint import saves
from slimgrad.checkpoint.saver import Saver
from slimgrad.checkpoint.state_folder import StateFolder
from slimgrad.comm.agreement import agree, gather_bytes
from slimgrad.drivers.step import Observer
from slimgrad.errors import ConfigError
from slimgrad.optimizer.state import has_history
from slimgrad.patching import Undo, append, together
from slimgrad.runners.state_writer import StateWriter
from slimgrad.synchronizer import Synchronizer

_numbers = count()
_writers: "weakref.WeakValueDictionary[int, StateWriter]" = weakref.WeakValueDictionary()


def check_folder(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise ConfigError(f"--state needs a folder that it can write to: {error}") from None


def switch_on(folder: Path | None, keep: int) -> Undo:
    undos = [saves.watch(lambda: list(_writers.values())), termination.hide()] if folder else []
    return together([*undos, append(Synchronizer.on_attach, partial(_follow, folder, keep))])


def _follow(folder: Path | None, keep: int, synchronizer: Synchronizer) -> None:
    context, transport = synchronizer.context, synchronizer.meter.transport
    agree(transport, ["--state" if folder else "no --state"], False, context.device)
    if not folder:
        synchronizer.step.observers.append(_Notice(synchronizer))
        return
    stand_ins = any(0 in p.weights.stride() and p.weights.numel() > 1 for p in context.trained)
    if stand_ins or (context.engine.steps_in_parts and synchronizer.method.traits.local):
        synchronizer.meter.log.warning(
            "--state has no effect here. Only save_checkpoint can save this engine "
            "whole, and its checkpoints carry the state."
        )
        return
    # Groups of ranks that train other parts of a model may share the folder.
    own = os.environ.get("RANK", "0").encode()
    first = int(gather_bytes(transport, "first", own, context.device)[0])
    number = next(_numbers)
    root = folder / (f"model-{number}" + (f"-from-rank-{first}" if first else ""))
    _writers[number] = writer = StateWriter(
        synchronizer, StateFolder(root, transport.rank, transport.size, keep)
    )
    synchronizer.step.observers.append(writer)
    termination.catch(torch.compiler.disable(_write_all))


def _write_all() -> None:
    for writer in list(_writers.values()):
        writer.write_last()


class _Notice(Observer):
    def __init__(self, synchronizer: Synchronizer) -> None:
        self._synchronizer: Synchronizer | None = weakref.proxy(synchronizer)

    def before_reduction(self) -> None:
        synchronizer, self._synchronizer = self._synchronizer, None
        if synchronizer and not synchronizer.restored and has_history(synchronizer.optimizers):
            Saver(synchronizer).tell_loss("Run with --state DIR to keep it.")
