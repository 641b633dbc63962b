"""Keeping every rank's state when any one rank's script saves.

No rank starts a reduction until all are ready to, so none has moved on by the time of a save.
While the script is elsewhere, as in a barrier, a thread votes and writes for it.
"""

import atexit
import logging
import os
import sys
import threading
import weakref
from collections.abc import Iterable
from pathlib import Path

import torch

from slimgrad.checkpoint.shelf import Shelf, entry_name, order_of
from slimgrad.comm.agreement import gather_json
from slimgrad.comm.rounds import Rounds, wait_until
from slimgrad.drivers.driver import Observer
from slimgrad.methods.leading import Leading
from slimgrad.methods.method import Averaging, Local
from slimgrad.runners import saves
from slimgrad.runners.resuming import fingerprint, resume
from slimgrad.synchronizer import Synchronizer

log = logging.getLogger("slimgrad")

_GO, _ELSEWHERE, _SAVE, _LEFT = range(4)
_WITHIN = "in the middle of a step", "Save after step(), or after zero_grad() on a skip."
_BEAT, _PATIENCE = 0.5, 3.0  # Seconds between a thread's votes, and that a save waits for them.


class Keeper(Rounds, Observer):
    LAST = _LEFT

    def __init__(self, synchronizer: Synchronizer, shelf: Shelf) -> None:
        super().__init__(synchronizer.context.ballot("keeper"))
        self._synchronizer, self._shelf = weakref.proxy(synchronizer), shelf
        self._run: int | None = None  # Its number, from the first reduction on.
        self._open, self._warns = True, True
        self._at_rest = self._cleared = self._read = False
        self._wanted = self._due = self._written = self._saved = False
        self._writing = threading.RLock()
        self._trainer = 0, 0  # The process and the thread that last took a step.
        self._steps_of: dict[str, int] = {}  # By fingerprint: the step at which it was first saved.
        self._untold: dict[str, int] = {}  # The part of that which other ranks may not know.
        self._marks: list[Path] = []  # Since the last reduction.
        self._forward = None
        if isinstance(synchronizer.method, Leading | Averaging):
            # Writing gives the rank the shared weights, which the next forward pass must find.
            self._forward = torch.nn.modules.module.register_module_forward_pre_hook(
                torch.compiler.disable(self._before_forward)
            )
        atexit.register(self._on_exit)
        weakref.finalize(synchronizer, self._drop).atexit = False

    @property
    def is_open(self) -> bool:
        return self._open

    def before_reduction(self) -> None:
        if self._run is None:
            with saves.unnoticed():
                self._run = resume(self._synchronizer, self._shelf)
            for name, entry in self._shelf.entries().items():
                self._untold |= dict.fromkeys(self._shelf.marks(entry), order_of(name)[1])
            self._saved = True
        else:
            self._clear()
        if self._marks:  # The loop may edit the weights before a restart gets to look at them.
            self._mark()
        if self._saved and self._open:
            self._compare_marks()
        self._cleared = self._read = self._written = self._saved = False
        self._marks = []

    def after_reduction(self) -> None:
        """No step may follow, as for a GAN's discriminator. Most do, so no thread starts."""
        self._at_rest = self._run is not None

    def busy(self) -> None:
        self.stand_down()
        self._trainer = os.getpid(), threading.get_ident()
        if self._marks and self._synchronizer.step.reduced:
            self._warn(*_WITHIN)
            while self._marks:
                self._marks.pop().unlink(missing_ok=True)
        self._at_rest = self._written = False

    def idle(self) -> None:
        if self._run is not None and not (self._cleared or self._synchronizer.step.in_flight):
            self._at_rest = True
            self.stand_in()

    def close(self) -> None:
        self._clear()
        self._drop()

    def see_read(self, tensors: Iterable[torch.Tensor]) -> None:
        if self._run is not None and not self._read:
            self._read = self._holds_ours(tensors)

    def see_write(self) -> None:
        if not self._read or os.getpid() != self._trainer[0]:
            return
        if threading.get_ident() != self._trainer[1]:  # Training has moved on, or does so now.
            self._warn("from another thread", "Use torch.distributed.checkpoint.async_save.")
        elif not self._at_rest:
            self._warn(*_WITHIN)
        else:
            self._synchronizer.average_parameters()
            self._mark()
            if self._marks and not self._written:
                self._wanted = True
                self.stand_in()
                wait_until(lambda: not (self._wanted and self._open), _PATIENCE)
                self._write()

    @property
    def _steps(self) -> int:
        """Local gradients that no optimizer has used count only once one has."""
        synchronizer = self._synchronizer
        unused = synchronizer.step.stepping.is_unstepped and isinstance(synchronizer.method, Local)
        return int(synchronizer.stats()["steps"]) - unused

    @property
    def _name(self) -> str:
        return entry_name(self._run or 0, self._steps)

    def _mark(self) -> None:
        """Scripts go back to their best weights and save those again, which is no checkpoint."""
        weights = fingerprint(self._synchronizer)
        if self._steps_of.setdefault(weights, self._steps) == self._steps:
            self._untold[weights] = self._steps
            self._marks.append(self._shelf.mark(self._name, weights))

    def _compare_marks(self) -> None:
        """Weights that one rank has saved may be saved again by any other."""
        transport, device = self._synchronizer.meter.transport, self._synchronizer.context.device
        own, self._untold = self._untold, {}
        for told in gather_json(transport, "marks", own, device):
            self._steps_of = told | self._steps_of

    def _holds_ours(self, tensors: Iterable[torch.Tensor]) -> bool:
        ours = {
            id(tensor) for p in self._synchronizer.context.trained for tensor in (p.held, p.model)
        }
        return any(id(tensor) in ours for tensor in tensors)

    def _warn(self, when: str, advice: str) -> None:
        if self._warns:
            self._warns = False
            log.warning(
                f"warning: the script saves {when}, so --state cannot keep the state for that "
                f"checkpoint. {advice}"
            )

    def _before_forward(self, module: torch.nn.Module, _: object) -> None:
        training = self._at_rest and module.training and torch.is_grad_enabled()
        if training and os.getpid() == self._trainer[0] and self._holds_ours(module.parameters()):
            self._synchronizer.step.stepping.before_forward()  # This rank may have skipped a step.
            if not self._synchronizer.step.reduced:
                self._clear()

    def _clear(self) -> None:
        """Wait until no rank will save any more before the next reduction."""
        if self._cleared:
            return
        self._take_over()
        ready = False
        while not ready:
            if self._due:
                self._write()
            ready = not self._open or set(self._vote(_SAVE if self._wanted else _GO)) == {_GO}
        self._cleared, self._at_rest = True, False

    def _proxy_vote(self, idle: float) -> int | None:
        return _SAVE if self._wanted else _ELSEWHERE if idle > _BEAT else None

    def _count(self, votes: list[int]) -> None:
        self._open &= _LEFT not in votes
        if _SAVE in votes:
            self._wanted, self._due, self._saved = False, True, True
            if not self._forward:  # Otherwise only the script's own thread may touch the weights.
                self._write()

    def _write(self, prune: bool = True) -> None:
        with self._writing, saves.unnoticed():
            if not self._written:
                entry = self._synchronizer.entry()
                entry["state"]["stats"]["steps"] = self._steps
                self._shelf.write(self._name, entry)
            self._written, self._due = True, False
            if prune:
                self._shelf.prune()

    def _on_exit(self) -> None:
        """Another rank may save after this one has gone."""
        if self._at_rest and (self._due or not hasattr(sys, "last_value")):
            self._write(prune=self._due)

    def _drop(self) -> None:
        self._at_rest, self._read, self._run = False, False, None
        self.leave()
        atexit.unregister(self._on_exit)
        if self._forward:
            self._forward.remove()
