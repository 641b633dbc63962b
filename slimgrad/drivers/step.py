"""One training step, under any method, from the first gradient to the next forward pass.

    submit, for each gradient   full buckets leave, if the method sends gradients
    finish                      ranks agree on a verdict. Local gradients get the mean's norm
    (the script clips, logs or skips)
    before_update               the optimizer gets the rank's own gradient, and the method's rates
    after_update                updates are exchanged, if the method sends those
    before_zero_grad, or        a rank that has skipped the step alone joins that exchange. Ranks
    before_forward              know who has stepped from `Participation`
    before_accumulating         a further backward pass adds to the rank's own gradient

Several reductions before one update count as one step. A driver does what is particular to a kind
of method, and observers guard against what scripts do.
"""

import sys
import weakref
from collections.abc import Callable, Collection
from contextlib import suppress
from enum import Enum
from itertools import count
from typing import Any

import torch
from torch.optim import Optimizer

from slimgrad.comm.agreement import agree
from slimgrad.diagnostics.meter import ring_bytes
from slimgrad.drivers.averaging import AveragingDriver
from slimgrad.drivers.common_norm import CommonNorm
from slimgrad.drivers.driver import Context, Driver
from slimgrad.drivers.gradient import GradientDriver
from slimgrad.drivers.lead import LeadDriver
from slimgrad.drivers.participation import NOT_YET, SKIP_ALL, UNKNOWN, Participation, skip
from slimgrad.drivers.streaming import StreamingDriver
from slimgrad.drivers.summary import Summarizer, Summary
from slimgrad.drivers.update import UpdateDriver
from slimgrad.drivers.verdict import Outstanding, Verdict, worst
from slimgrad.kernels import readback
from slimgrad.kernels.capture import refuse_capture
from slimgrad.layout.buckets import Bucket, parameters_in
from slimgrad.layout.gradients import Gradients, LocalGradients
from slimgrad.methods.dense import Dense
from slimgrad.methods.leading import Leading
from slimgrad.methods.local_steps import LocalSteps
from slimgrad.methods.method import (
    Averaging,
    GradientMethod,
    Method,
    UpdateMethod,
)
from slimgrad.optimizer.ensemble import held_by
from slimgrad.optimizer.overrides import Overrides
from slimgrad.optimizer.stepper import Stepper
from slimgrad.work.replica import Replica

# The first that fits a method drives it.
_DRIVERS: list[tuple[type, type[Driver[Any]]]] = [
    (LocalSteps, StreamingDriver),
    (Leading, LeadDriver),
    (UpdateMethod, UpdateDriver),
    (Averaging, AveragingDriver),
    (GradientMethod, GradientDriver),
]
_PASS, _STEP = "a compressed model's pass", "the step of a compressed model's optimizer"
_numbers = count()
_steps: "weakref.WeakValueDictionary[int, Step]" = weakref.WeakValueDictionary()


class Phase(Enum):
    """A closure runs through all three while its optimizer is stepping."""

    IDLE = "there are no gradients, or none that can be used"
    BACKWARD = "gradients are being handed over"
    REDUCED = "finite gradients are waiting for an optimizer"


class Observer:
    """Is told how each step goes. All ranks reach the calls of a reduction together."""

    def before_reduction(self) -> None: ...
    def after_summary(self, summary: Summary) -> None: ...

    def before_commit(self) -> None:
        """The reduction is about to change the method's state."""

    def after_reduction(self, gradients: Gradients | None) -> None:
        """They are None if they were not finite."""

    def before_update(self, last: bool) -> None:
        """The weights are about to change. After the `last` call, no gradient does."""

    def after_update(self, exchanged: bool) -> None:
        """`exchanged` says that a driver has taken part in it."""

    def end_step(self, dropped: bool) -> None:
        """The gradients are gone. `dropped` says that they were never used."""

    def reset(self) -> None:
        """The buckets, the state or the ranks have changed."""

    def on_load(self) -> None: ...

    def before_switch(self) -> None:
        """All ranks are about to drop the method's state."""

    def close(self) -> None: ...


class Step:
    """`adopt` is told of an optimizer that is not followed yet, and whether all ranks are here."""

    def __init__(
        self, method: Method[Any, Any], context: Context, adopt: Callable[[Optimizer, bool], None]
    ) -> None:
        self._context, self._counts, self._adopt = context, context.meter.counts, adopt
        self._optimizers = context.optimizers
        self._dense = GradientDriver(Dense(method.spec, context.optimizers), context)
        self.driver = _driver_for(method, context)
        self.observers: list[Observer] = []
        self.summarizer, self._norm = Summarizer(context), CommonNorm(context)
        self.overrides = Overrides(context.optimizers, warns=context.everyone.rank == 0)
        self._participation = Participation(context)
        self.phase, self._gradients = Phase.IDLE, Gradients()
        self.updating: Optimizer | None = None
        self.reducer: Driver[Any] = self._dense  # The driver of the last reduction.
        self._is_counted = False  # The step is in the count, and no optimizer has ended it.
        self._is_local = False  # The gradients differ by rank, so an update must be exchanged.
        self._is_prepared = False  # For that exchange.
        self._is_late = False  # The optimizer began its step before it had our hooks.
        self._summary: Summary | None = None
        self._agreed = False  # On the last change.
        _steps[next(_numbers)] = self

    # The backward pass.

    def scale_by(self, loss_scale: float) -> None:
        """Say that this step's gradients carry a loss scale, before the first is handed over."""
        self._gradients.scale = loss_scale

    def begin(self) -> None:
        """Settle the last step, and what the script has changed since. `submit` calls it."""
        if self.phase is Phase.BACKWARD:
            return
        refuse_capture(_PASS)
        if not self._is_prepared:
            self.catch_up(closing=True)
        self._meet_if_ranks_have_disagreed()
        self._leave_step()
        for observer in list(self.observers):
            observer.before_reduction()
        if self.reduced:
            self.driver.method.check_second_reduction()
        self.phase = Phase.BACKWARD

    def absorb(self, name: str, gradient: torch.Tensor) -> bool:
        """Add a finite gradient to the residual for good, so that the caller can free it.

        Return False, having done nothing, if the gradient will not meet a residual in this step.
        """
        self.begin()
        if not (self.current.method.traits.absorbs and name in self._compressed):
            return False
        scale = self._gradients.scale
        self._context.health.see_gradient(self.age, [gradient], scale)
        residual = self._context.store.tensor("residual", self._compressed[name])
        residual.add_(gradient, alpha=1 / scale)
        return True

    def submit(self, name: str, gradient: torch.Tensor, out: torch.Tensor | None = None) -> None:
        """Hand over a dense gradient, in any order. Its values are undefined until `finish`.

        For a parameter with owners, this rank's range of the result goes to the flat `out`. Only
        the first of a step may wait for another rank.
        """
        if not self.in_flight:
            self.begin()
            self._dense.begin(-1)
            self.current.begin(self.age)
        self._gradients.tensors[name] = gradient.detach() if gradient.requires_grad else gradient
        if out is not None:
            self._gradients.outputs[name] = out
        if self._agreed and not self._context.replica:
            self._start_full_buckets(self._gradients)

    def start_inside(self, flat: torch.Tensor, names: Collection[str]) -> None:
        """Say that these gradients fill a flat buffer, which a node can average during backward."""
        if isinstance(self._context.replica, Replica):
            self._context.replica.start_mean(flat, names)

    def finish(self) -> None:
        """Wait for the other ranks. A gradient method overwrites each gradient with its reduction.

        If any rank had inf or NaN, all gradients become NaN on every rank, the state and the
        step count stay as they were. If any has received a damaged message, all raise.
        """
        context = self._context
        ahead = self.current.shares_weights and readback.runs_ahead(context.device)
        # An update that a closure has opened must be closed, whatever this verdict says.
        if not ahead or context.unoptimized or self.driver.in_update:
            return self.conclude(self.wait())
        # The optimizer and the exchange can then be queued while backward is still running.
        outstanding, gradients = Outstanding(self._receive(tell=True)), self._gradients
        self.conclude(Verdict.FINE, outstanding)
        return gradients.fill_with_nan_if(outstanding.halt)

    def wait(self, tell: bool = True) -> Verdict:
        """The first half of `finish`. With owners, or with several synchronizers, the ranks must
        then agree on one verdict. So they need not `tell` each other of damage here.
        """
        return Verdict(*self._receive(tell).tolist())

    def conclude(self, verdict: Verdict, outstanding: Outstanding | None = None) -> None:
        """The second half of `finish`: commit the reduction, or undo it."""
        context, gradients, driver, age = self._context, self._gradients, self.current, self.age
        finite = verdict is Verdict.FINE
        if finite and self.in_flight:
            self._commit()
        summary = self._summary
        self.abandon()
        verdict.raise_if_damaged()
        self._counts["steps"] += finite - self._is_counted
        self.phase, self.reducer = Phase.REDUCED if finite else Phase.IDLE, driver
        self._is_local = finite and driver.method.traits.local
        self._is_counted = finite and not driver.keeps_own_time
        context.outstanding = outstanding
        if self._is_local and not (driver.keeps_own_time or context.engine.steps_in_parts):
            self._participation.open(self._indices(self._optimizers.members))
        if not finite:
            context.health.skipped += 1
            gradients.fill_with_nan()
        for observer in self.observers:
            observer.after_reduction(gradients if finite else None)
        if self._is_late and self.updating:
            self.before_update(self.updating)
        elif finite and summary and not self._keeps_own_norm():
            local = {p: gradients.tensors[p.name] for p in self._local_parameters}
            self._norm.scale(local, summary, probe=context.health.is_due(age))

    def abandon(self) -> None:
        """Forget the gradients under way, and restore the state that they found."""
        self._dense.abandon()
        self.driver.abandon()
        self._context.health.forget_gradient()
        if self._context.replica:
            self._context.replica.abandon()
        self._gradients, self._summary = Gradients(), None
        if self.phase is Phase.BACKWARD:
            self.phase = Phase.IDLE

    def _receive(self, tell: bool) -> torch.Tensor:
        context, gradients, tensors = self._context, self._gradients, self._gradients.tensors
        try:
            self.agree()
            if missing := [p.name for p in context.trained if p.name not in tensors]:
                raise RuntimeError(f"no gradient was submitted for {', '.join(missing)}")
            if context.replica:
                with context.health.timing("inside"):
                    gradients = Gradients(context.replica.mean(tensors), gradients.scale)
            self._start_full_buckets(gradients)
            self._own_part = gradients.tensors
            verdict = self._verdict(tell)
        except BaseException:
            self.abandon()
            raise
        if not context.engine.nodes:
            size = sum(gradient.nbytes for gradient in tensors.values())
            context.everyone.count_stock(ring_bytes(size, context.everyone.size), passes=2)
        return verdict

    def _start_full_buckets(self, gradients: Gradients) -> None:
        for index, bucket in gradients.full(self._buckets):
            driver = self.current if index < len(self._context.buckets) else self._dense
            driver.start(index, bucket, gradients)

    def _verdict(self, tell: bool) -> torch.Tensor:
        """A NaN reaches all who share a bucket. But only a message's receiver sees damage."""
        context, (driver, *others) = self._context, self._drivers
        summarized = not (self.rewrites_gradients or driver.keeps_own_time)
        verdict = self._summarize().verdict if summarized else driver.wait()
        for other in others:
            verdict = verdict.maximum(other.wait().to(verdict.device))
        checked = self.rewrites_gradients and not driver.method.traits.linear
        # It is not counted as traffic.
        transport = context.everyone.transport if checked and tell else context.inside
        if not transport or not (others or self.rewrites_gradients):  # The node has agreed.
            return verdict
        with context.health.timing("wait"):
            return worst(transport, "verdict", verdict, context.device)

    def _summarize(self) -> Summary:
        summary = self.summarizer.exchange(self._own_part, self.age, self.driver.take_damage())
        norms = summary.norm, summary.squares
        self.driver.see_gradients(LocalGradients(self._own_part, *norms, self._gradients.scale))
        for observer in self.observers:
            observer.after_summary(summary)
        self._summary = summary
        return summary

    def _commit(self) -> None:
        context, driver = self._context, self.current
        for observer in self.observers:
            observer.before_commit()
        for each in self._drivers:
            each.commit()
        if driver.method.traits.local and self.rewrites_gradients:
            self._summarize()  # Only now are the gradients those that the script will see.
        self._own_part = {}
        if context.replica and (self.rewrites_gradients or context.unoptimized):
            with context.health.timing("wait"):
                context.replica.join(self._gradients.tensors)

    # The optimizer's step.

    def before_update(self, optimizer: Optimizer | None = None, last: bool = True) -> None:
        """It is about to change the weights. Before the `last` call, the script's hooks may run."""
        refuse_capture(_STEP)
        optimizer, context = optimizer or self._optimizers.members[0], self._context
        if self.updating not in (None, optimizer):  # One optimizer steps another.
            return
        if self.updating is None:
            context.engine.before_update()
            if optimizer not in self._optimizers.members:
                self._take_in(optimizer)
            self.updating = optimizer
        if last:
            self._restore_gradients(optimizer)
        for observer in self.observers:
            observer.before_update(last)
        self.overrides.put_back()
        is_member, participation = optimizer in self._optimizers.members, self._participation
        awaited = is_member or bool(participation.unstepped) or not participation.is_needed
        exchanges = self._is_prepared or (self._is_local and awaited)
        overrides = is_member and self.reducer is not self._dense
        if exchanges or overrides:
            self._prepare(self._stepper(optimizer), exchanges, overrides)
        if last:
            self.overrides.confine(optimizer, local=exchanges)

    def _prepare(self, stepper: Stepper, exchanges: bool, overrides: bool) -> None:
        if exchanges:
            self.driver.see_optimizer(stepper)
            if not self._is_prepared:
                self._is_prepared = True
                self.driver.before_update(self._buckets_of(stepper.optimizer))
        if overrides:
            method = self.driver.method
            changes = method.overrides if self._is_prepared else method.unexchanged_overrides
            self.overrides.apply(stepper, method.spec, method.amplification, changes)

    def joined_late(self, optimizer: Optimizer) -> None:
        """It is in its closure already, so no call will come between backward and its update."""
        self.updating, self._is_late = optimizer, True

    def before_part(self, optimizer: Optimizer, *_: object) -> None:
        """An engine that steps in parts has handed the optimizer one."""
        self._norm.restore_copies(optimizer)

    def after_update(self, optimizer: Optimizer | None = None) -> None:
        optimizer, participation = optimizer or self._optimizers.members[0], self._participation
        if self.updating not in (None, optimizer):
            return
        self.overrides.put_back()
        if self._is_prepared and self._index(optimizer) in participation.pending - {UNKNOWN}:
            self._exchange(self._index(optimizer))
        elif self._is_prepared and participation.is_unanimous:
            self.driver.after_update()
        elif self._is_prepared:  # The others have gone on. It stays unsent until the next step.
            self.driver.defer_update()
        if self._context.engine.steps_in_parts:
            self._norm.forget()
        self.settle()
        # A step that no rank has taken yet goes on.
        self._is_counted &= participation.is_needed and not participation.anyone
        exchanged, self._is_prepared = self._is_prepared, False
        self.updating, self._is_late = None, False
        self._updated(exchanged)
        self._context.engine.after_update()
        self._raise_if_damaged()

    def abort_update(self, optimizer: Optimizer | None = None) -> None:
        """Its step has raised."""
        if optimizer is None or self.updating in (None, optimizer):
            self.overrides.put_back()
            self.driver.abort_update()
            self.updating, self._is_prepared, self._is_late = None, False, False

    def _exchange(self, word: int) -> set[int]:
        """Say what this rank has done, and exchange the updates of whichever ranks have stepped."""
        participation, members = self._participation, self._optimizers.members
        early = word >= 0 and participation.is_certain and self.driver.shares_weights
        words = participation.send(word)
        if early:
            self.driver.start_exchange()
        told = words()
        stepped = sorted(index for index in told if index >= 0)
        self._is_counted &= not stepped
        for observer in self.observers if stepped and word < 0 else ():
            observer.before_update(last=False)
        for index in () if early else stepped:
            self.driver.before_update(self._buckets_of(members[index]))
        if stepped:
            self.driver.after_update()
        if stepped and word < 0:
            self.settle()
            self._updated(exchanged=True)
        return told

    def _updated(self, exchanged: bool) -> None:
        self._keeps_own_norm()  # Now, so that a checkpoint has it.
        if self.reduced:
            self.phase = Phase.IDLE
        for observer in self.observers:
            observer.after_update(exchanged)

    def _take_in(self, unknown: Optimizer) -> None:
        """It is followed from now on, if all ranks are about to step it on these gradients."""
        participation, members = self._participation, list(self._optimizers.members)
        done = [member for i, member in enumerate(members) if i not in participation.unstepped]
        if not participation.unstepped:
            self._adopt(unknown, False)
        elif participation.is_unanimous and self._exchange(UNKNOWN) == {UNKNOWN}:
            self._adopt(unknown, True)
            if self._is_local:  # The method may have changed.
                anyone = participation.anyone
                participation.open(self._indices(set(self._optimizers.members) - set(done)))
                participation.anyone = anyone

    def _restore_gradients(self, optimizer: Optimizer | None = None) -> None:
        if not self.is_scaled:
            return
        if optimizer is self._optimizers.members[0] and self._context.has_masters:
            if not self._context.engine.steps_in_parts:
                self._norm.restore_copies(optimizer)
        else:
            self._norm.restore(set(held_by(optimizer)) if optimizer else None)

    def _keeps_own_norm(self) -> bool:
        if self._norm.saw_addition():
            self.driver.method.scalars.own_norm = True
        return self.driver.method.scalars.own_norm or self._context.engine.clips_steps

    # Going on, with or without an update.

    def before_zero_grad(self, optimizer: Optimizer) -> None:
        refuse_capture(_STEP)
        if self.is_scaled:
            self._norm.forget(set(held_by(optimizer)))
        if self.updating is None:
            while (index := self._index(optimizer)) in self._participation.pending - {UNKNOWN}:
                self._exchange(skip(index))
            self.end()

    def before_forward(self, communicates: bool = False) -> None:
        """`communicates` says that the engine may start a collective in this pass."""
        refuse_capture(_PASS)
        # One rank may evaluate alone, and must not wait for the others unless the engine does.
        if self.updating is None and (communicates or torch.is_grad_enabled()):
            self.catch_up()
            if communicates:
                self._meet_if_ranks_have_disagreed()
            gradients = (parameter.gradient for parameter in self._context.trained)
            if self.reduced and not any(g is not None and g.any() for g in gradients):
                self.end()

    def before_accumulating(self) -> None:
        """More may be added to the gradients, so they are the rank's own again."""
        refuse_capture(_PASS)
        self._restore_gradients()

    def catch_up(self, closing: bool = False) -> None:
        """If other ranks have stepped and this one has not, join them.

        `closing` says that no rank will bring an unknown optimizer for these gradients any more.
        """
        if not self._participation.pending:
            return
        members = set(self._optimizers.members)
        # Models that share an optimizer are exchanged in the order of their hooks on it.
        for step in reversed(list(_steps.values())):
            if step is self or members.intersection(step._optimizers.members):
                step._join(closing and step is self)

    def _join(self, closing: bool) -> None:
        while self._participation.pending - (set() if closing else {UNKNOWN}):
            if self._exchange(SKIP_ALL if closing else NOT_YET) == {NOT_YET}:
                return

    def end(self) -> None:
        """The reduced gradients are used up, or were dropped without an update."""
        self.settle()
        dropped, self.phase = self.reduced, Phase.IDLE if self.reduced else self.phase
        self._is_counted &= self._participation.is_needed
        # Those that were dropped stay local, since the script may have kept them.
        self._is_local &= bool(self._participation.unstepped) or self.driver.keeps_own_time
        self.driver.end_step()
        for observer in self.observers:
            observer.end_step(dropped)

    def count_every_reduction(self) -> None:
        """For ranks that go on reducing without an optimizer's step."""
        self.settle()
        self._is_counted = False

    def settle(self) -> None:
        """Read an outstanding verdict, and correct the counts. The kernels have heeded it."""
        if (outstanding := self._context.outstanding) and outstanding.take() is Verdict.NOT_FINITE:
            self._counts["steps"] -= 1
            self._context.health.skipped += 1
            self.phase, self._is_counted = Phase.IDLE, False

    def stats(self) -> dict[str, float]:
        """It never waits for the device, so the counts may lack an outstanding verdict."""
        return self._counts | self._context.health.stats() | self.driver.method.stats()

    def _leave_step(self) -> None:
        self.settle()
        outstanding = self._context.outstanding
        if outstanding and outstanding.verdict is Verdict.NOT_FINITE:
            self.driver.abort_update()  # Before a closure. The device has not opened it.
            self._is_prepared = False
        self._is_local = False
        self._participation.open(())
        self._norm.forget()
        try:
            self._raise_if_damaged()
        finally:
            self._context.outstanding = None

    def _raise_if_damaged(self) -> None:
        if (outstanding := self._context.outstanding) and outstanding.verdict is Verdict.DAMAGED:
            self._context.outstanding = None
            outstanding.verdict.raise_if_damaged()

    def _meet_if_ranks_have_disagreed(self) -> None:
        """One may have left out a collective with its step. Here the watchdog would notice."""
        if self._participation.have_disagreed and not self._participation.pending - {UNKNOWN}:
            self._participation.send(SKIP_ALL)()

    # Between steps.

    def agree(self) -> None:
        """After a change, make sure that all ranks have made it."""
        if self._agreed:
            return
        context = self._context
        facts = [f"spec {self.driver.method.spec}", f"step {self._counts['steps']}"]
        facts += [f"{len(context.optimizers.members)} optimizer(s)"]
        facts += [f"parameter '{p.name}' {p.shape} {p.weights.dtype}" for p in context.trained]
        compressed = [bucket for bucket in context.buckets if not bucket.dense]
        if agree(context.everyone, facts, context.store.is_misplaced(compressed), context.device):
            context.store.reshard(compressed, lambda x: context.meter.all_reduce("reshard", x)())
        self._agreed = True

    def check_messages(self) -> None:
        """Raise on all ranks if any has received a damaged message. All call it."""
        self.catch_up(closing=True)
        self.settle()
        self._raise_if_damaged()
        self.driver.check_messages()

    def use(self, method: Method[Any, Any], attach: bool) -> None:
        self.driver.detach()
        self.driver, self._is_local = _driver_for(method, self._context), False
        self._participation.open(())
        if attach:
            self.driver.attach()

    def reset(self) -> None:
        """The buckets, the state or the ranks have changed."""
        context, self._agreed = self._context, False
        context.store.forget_buckets()
        compressed = (bucket for bucket in context.buckets if not bucket.dense)
        self._compressed = {p.name: p for p in parameters_in(compressed)}
        self._buckets = context.buckets + context.unoptimized
        self._by_optimizer: dict[Optimizer, set[Bucket]] = {}
        averaged = {p.name for p in parameters_in(context.unoptimized)}
        self._local_parameters = [p for p in context.trained if p.name not in averaged]
        if self.driver.method.traits.local:
            self.summarizer.follow([p for p in context.shards if p.name not in averaged])
        for observer in self.observers:
            observer.reset()

    def on_load(self) -> None:
        """The state has been replaced."""
        self._is_counted = False
        self.driver.on_load()
        for observer in self.observers:
            observer.on_load()

    def disconnect(self) -> None:
        """Forget the step and the other ranks, with no word to them."""
        self.settle()
        self.abandon()
        self._participation.close()
        self._norm.forget()
        self.phase, self.updating, self._context.outstanding = Phase.IDLE, None, None
        self._is_counted = self._is_local = self._is_prepared = False

    def leave(self) -> None:
        """The script is ending. If it has skipped the last step alone, the others wait for it."""
        failed = hasattr(sys, "last_value") or not isinstance(sys.exc_info()[1], SystemExit | None)
        if self.updating is None and not failed:
            with suppress(RuntimeError):  # They may have gone.
                self.catch_up()
        self.driver.leave()

    def close(self) -> None:
        while self.observers:
            self.observers.pop().close()
        self.abort_update()
        self.disconnect()
        self.driver.detach()

    @property
    def reduced(self) -> bool:
        return self.phase is Phase.REDUCED

    @property
    def is_scaled(self) -> bool:
        """Whether the gradients show the common norm."""
        return self._norm.is_applied

    @property
    def in_flight(self) -> bool:
        return bool(self._gradients.tensors)

    @property
    def is_unstepped(self) -> bool:
        """Whether the last step that was counted is still going on. Ranks agree on it."""
        self.settle()
        return self._is_counted

    @property
    def age(self) -> int:
        """Steps taken since the warm-up."""
        unstepped = self.is_unstepped
        return self._counts["steps"] - unstepped - self.driver.method.spec.warmup_steps

    @property
    def current(self) -> Driver[Any]:
        """The driver of the coming reduction."""
        return self._dense if self.age < 0 else self.driver

    @property
    def rewrites_gradients(self) -> bool:
        """Whether the coming reduction does, as all do in the warm-up. Otherwise weights travel."""
        return isinstance(self.current, GradientDriver)

    @property
    def _drivers(self) -> list[Driver[Any]]:
        both = self._context.unoptimized and self.age >= 0
        return [self.driver, self._dense] if both else [self.current]

    def _stepper(self, optimizer: Optimizer) -> Stepper:
        context = self._context
        masters = context.has_masters and optimizer is self._optimizers.members[0]
        return Stepper(optimizer, context.trained, masters, context.frozen)

    def _index(self, optimizer: Optimizer) -> int:
        members = self._optimizers.members
        return members.index(optimizer) if optimizer in members else UNKNOWN

    def _indices(self, members: Collection[Optimizer]) -> list[int]:
        """Parameters in no optimizer may have one that is not known yet."""
        return [*map(self._index, members), *[UNKNOWN] * bool(self._context.unoptimized)]

    def _buckets_of(self, optimizer: Optimizer) -> Collection[Bucket]:
        buckets = self._context.buckets
        if self._optimizers.members == [optimizer]:
            return buckets
        if optimizer not in self._by_optimizer:
            own = self._stepper(optimizer).groups
            self._by_optimizer[optimizer] = {
                bucket for bucket in buckets if any(p.parameter.name in own for p in bucket.pieces)
            }
        return self._by_optimizer[optimizer]


def _driver_for(method: Method[Any, Any], context: Context) -> Driver[Method[Any, Any]]:
    return next(driver for kind, driver in _DRIVERS if isinstance(method, kind))(method, context)
