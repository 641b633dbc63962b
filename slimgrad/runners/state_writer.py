"""Writing every rank's state when any one rank's script saves.

That a rank has saved is a flag of the next summary, until which no rank's state changes. Methods
that change theirs sooner send the flag by itself. Under local steps it travels during the forward
and the backward pass. In case the job ends first, a rank also writes as it exits or is
terminated, and looks for a save when its next step is overdue.
"""

import atexit
import os
import statistics
import threading
import time
import weakref
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import pairwise
from pathlib import Path

import torch

from slimgrad import termination
from slimgrad.checkpoint import saves
from slimgrad.checkpoint.resuming import fingerprint, resume
from slimgrad.checkpoint.saver import Saver
from slimgrad.checkpoint.state_folder import StateFolder, entry_name, order_of
from slimgrad.comm.agreement import gather_json
from slimgrad.comm.side_channel import repeat
from slimgrad.comm.transport import Pending
from slimgrad.drivers.step import Observer
from slimgrad.drivers.summary import Summary
from slimgrad.layout.gradients import Gradients
from slimgrad.logs import log
from slimgrad.synchronizer import Synchronizer

_WITHIN = "in the middle of a step", "Save after step(), or after zero_grad() on a skip."
_SOONEST = 0.25  # Seconds after which a step can be overdue, and between two looks.
_MOST_LOOKS = 1000  # In a second, by all ranks together. One thread of the store answers them.


class StateWriter(Observer):
    def __init__(self, synchronizer: Synchronizer, folder: StateFolder) -> None:
        self._synchronizer, self._folder = weakref.proxy(synchronizer), folder
        self._channel = synchronizer.context.engine.side_channel
        self._run: int | None = None  # Its number, from the first reduction on.
        self._name: str | None = None  # Of the entry for the state, while that is at rest.
        self._asked = self._read = self._written = False  # Since the last reduction.
        self._marks: list[Path] = []  # Likewise.
        self._anyone_saved, self._warns = False, True
        self._answer: Pending[bool] | None = None
        self._all_reduced: Pending[torch.Tensor] | None = None
        self._writing = threading.RLock()
        self._trainer = 0, 0  # The process and the thread that last took a step.
        self._times: deque[float] = deque(maxlen=6)  # Of the latest reductions.
        self._steps_of: dict[str, int] = {}  # By fingerprint: the step at which it was first saved.
        self._untold: dict[str, int] = {}  # The part of that which other ranks may not know.
        self._installed = undo = ExitStack()
        if synchronizer.method.traits.own_weights:
            # Writing gives the rank the shared weights, which the next forward pass must find.
            hook = torch.compiler.disable(self._before_forward)
            undo.callback(torch.nn.modules.module.register_module_forward_pre_hook(hook).remove)
        elif self._channel:
            period = max(_SOONEST, synchronizer.meter.size / _MOST_LOOKS)
            undo.callback(repeat(self._look_for_a_save, period))
        undo.callback(atexit.unregister, atexit.register(self.write_last))
        weakref.finalize(synchronizer, self.close).atexit = False

    def before_reduction(self) -> None:
        synchronizer = self._synchronizer
        if self._run is None:
            counts = synchronizer.meter.counts
            early = {key: counts[key] for key in ("dense_bytes", "bytes_inside_node")}
            counts.update(dict.fromkeys(early, 0))
            with saves.unnoticed():
                self._run = resume(synchronizer, self._folder)
            for key, size in early.items():  # FSDP2 has counted this step's passes already.
                counts[key] += size
            synchronizer.before_reduction()  # The state may have brought another method.
            for name, entry in self._folder.entries().items():
                self._untold |= dict.fromkeys(self._folder.marks(entry), order_of(name)[1])
            self._asked = self._anyone_saved = True
        if self._marks:  # The loop may edit the weights before a restart gets to look at them.
            self._mark()
        if not synchronizer.step.current.shares_weights:
            self._ask()
        if self._name is None:  # A quicker rank may finish this step, and save it.
            termination.hold(self)

    def after_summary(self, summary: Summary) -> None:
        if not self._asked:
            self._hear(summary.someone_saved)

    def before_commit(self) -> None:
        self._listen()
        termination.hold(self)

    def after_reduction(self, gradients: Gradients | None) -> None:
        self._listen()
        if self._anyone_saved:
            self._compare_marks()
        self._asked = self._read = self._written = self._anyone_saved = False
        self._marks = []
        if self._synchronizer.step.reducer.keeps_own_time:
            self._tell_of_reduction()
        self._times.append(time.monotonic())
        self._rest()  # No step may follow, as for a GAN's discriminator.

    def before_update(self, last: bool) -> None:
        self._trainer = os.getpid(), threading.get_ident()
        step, context = self._synchronizer.step, self._synchronizer.context
        reduces = context.engine.reduces_in_step and step.updating is context.optimizers.members[0]
        if reduces and not step.reduced:  # It has yet to hear of a save. Another call follows.
            return
        if self._marks and step.reduced:
            self._warn(*_WITHIN)
            step.summarizer.saved = False
            while self._marks:
                self._marks.pop().unlink(missing_ok=True)
        with self._writing:
            termination.hold(self)
            self._name, self._written = None, False

    def after_update(self, exchanged: bool) -> None:
        self._rest()

    def end_step(self, dropped: bool) -> None:
        self._rest()

    def before_switch(self) -> None:
        self._ask()
        self._listen()

    def close(self) -> None:
        self._name, self._read, self._run = None, False, None
        self._installed.close()
        self._await_reductions()
        termination.release(self)

    def write_last(self) -> None:
        """Another rank may have saved, or may do so after this one has gone."""
        with suppress(RuntimeError):  # It needs a rank that has died.
            self._write(prune=False)

    def see_read(self, tensors: Iterable[torch.Tensor]) -> None:
        if self._run is not None and not self._read:
            self._read = self._holds_ours(tensors)

    def see_write(self) -> None:
        if not self._read or os.getpid() != self._trainer[0]:
            return None
        if threading.get_ident() != self._trainer[1]:  # Training has moved on, or does so now.
            return self._warn("from another thread", "Use torch.distributed.checkpoint.async_save.")
        if self._name is None or self._answer or self._synchronizer.step.in_flight:
            return self._warn(*_WITHIN)
        self._synchronizer.average_parameters()
        self._mark()
        if self._marks:
            self._synchronizer.step.summarizer.saved = True
            with self._sparing_the_script():
                if self._channel:
                    self._channel.post("saved", self._name)
            self._write()
        return None

    def _rest(self) -> None:
        """Local gradients that no optimizer has used count as a step only once one has."""
        synchronizer, step = self._synchronizer, self._synchronizer.step
        if self._run is not None and not (
            self._asked or self._answer or step.in_flight or step.updating
        ):
            unused = step.is_unstepped and synchronizer.method.traits.local
            self._steps = synchronizer.meter.counts["steps"] - unused
            self._name = entry_name(self._run, self._steps)
        if not (step.in_flight or step.updating):
            termination.release(self)

    def _tell_of_reduction(self) -> None:
        """No step waits for the slowest rank, but a save must, or that one has no state for it."""
        self._await_reductions()
        transport, device = self._synchronizer.meter.transport, self._synchronizer.context.device
        own = torch.zeros(1, dtype=torch.uint8, device=device)
        self._all_reduced = transport.all_gather("reduced", own, [1] * transport.size)

    def _await_reductions(self) -> None:
        told, self._all_reduced = self._all_reduced, None
        if told:
            with suppress(RuntimeError, ValueError):  # A lost host is the engine's to report.
                told().tolist()

    def _before_forward(self, module: torch.nn.Module, _: object) -> None:
        training = self._name and module.training and torch.is_grad_enabled()
        if training and os.getpid() == self._trainer[0] and self._holds_ours(module.parameters()):
            self._synchronizer.step.before_forward()  # This rank may have skipped a step.
            if not self._synchronizer.step.reduced:
                self._ask()

    def _ask(self) -> None:
        step = self._synchronizer.step
        if not (self._asked or self._answer):
            self._answer = step.summarizer.exchange_saved()
            if not step.current.keeps_own_time:
                self._listen()

    def _listen(self) -> None:
        answer, self._answer = self._answer, None
        if answer:
            self._hear(answer())

    def _hear(self, anyone_saved: bool) -> None:
        with self._writing:
            if anyone_saved:
                self._follow_the_save()
            self._asked, self._anyone_saved, self._name = True, anyone_saved, None

    def _look_for_a_save(self) -> None:
        """In a thread. The script may be in a barrier, or wait for a rank that evaluates."""
        times, name = list(self._times), self._name
        if not (self._channel and name and times) or self._written:
            return
        usual = statistics.median([b - a for a, b in pairwise(times)] or [0])
        overdue = time.monotonic() - times[-1] > max(2 * usual, _SOONEST)
        if overdue and self._channel.read("saved") == name:
            with self._writing:
                if self._name == name:
                    self._follow_the_save()

    def _follow_the_save(self) -> None:
        self._write()
        if self._name and not self._marks:  # The saver's host may go, and take its mark along.
            self._mark()

    @termination.held_off()
    def _write(self, prune: bool = True) -> None:
        with self._writing, saves.unnoticed(), self._sparing_the_script():
            if self._name and not self._written:
                self._await_reductions()
                self._written, entry = True, Saver(self._synchronizer).entry()
                entry["state"]["stats"]["steps"] = self._steps
                self._folder.write(self._name, entry)
                if prune:
                    self._folder.prune()

    def _mark(self) -> None:
        """Scripts go back to their best weights and save those again, which is no checkpoint."""
        weights = fingerprint(self._synchronizer)
        first = self._steps_of.setdefault(weights, self._steps)
        if self._synchronizer.step.driver.still_since <= first or first == self._steps:
            self._untold[weights] = first
            with self._sparing_the_script():
                name = entry_name(self._run or 0, self._steps)
                self._marks.append(self._folder.mark(name, weights))

    def _compare_marks(self) -> None:
        """Weights that one rank has saved may be saved again by any other."""
        transport, device = self._synchronizer.meter.transport, self._synchronizer.context.device
        own, self._untold = self._untold, {}
        for told in gather_json(transport, "marks", own, device):
            self._steps_of = told | self._steps_of

    @contextmanager
    def _sparing_the_script(self) -> Iterator[None]:
        """Its own checkpoint, and its training, matter more than the state."""
        try:
            yield
        except (OSError, torch.distributed.DistError) as error:
            log.warning(
                f"rank {self._synchronizer.meter.rank} cannot keep its state for this "
                f"checkpoint ({error}). Training goes on. Check the disk of --state."
            )

    def _holds_ours(self, tensors: Iterable[torch.Tensor]) -> bool:
        ours = {
            id(tensor) for p in self._synchronizer.context.trained for tensor in (p.held, p.model)
        }
        return any(id(tensor) in ours for tensor in tensors)

    def _warn(self, when: str, advice: str) -> None:
        if self._warns:
            self._warns = False
            log.warning(
                f"the script saves {when}, so --state cannot keep the state for that "
                f"checkpoint. {advice}"
            )
