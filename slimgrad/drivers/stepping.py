"""From the end of a reduction to the next: what the script's optimizers do with the gradients."""

import logging
import warnings
import weakref
from collections.abc import Callable, Collection
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch.optim import Optimizer

from slimgrad.drivers.driver import Context, Driver
from slimgrad.drivers.outliers import Outliers
from slimgrad.drivers.roll_call import STRANGER, RollCall
from slimgrad.drivers.verdict import Outstanding, Verdict
from slimgrad.layout.buckets import Bucket
from slimgrad.layout.state import Role
from slimgrad.methods.method import GradientMethod, Local, UpdateMethod
from slimgrad.optimizer.ensemble import held_by
from slimgrad.optimizer.momentum import MomentumCap
from slimgrad.optimizer.stepper import Stepper
from slimgrad.optimizer.weight_decay import DecayScaling

log = logging.getLogger("slimgrad")

_DISCARDED = (
    "gradients were synchronized and then dropped without optimizer.step(). What was not sent of "
    "them stays in the compression's state, and later steps will apply it. Decide to skip a batch "
    "before backward(), and freeze a model with requires_grad_(False) while another one trains."
)
_SKIPS = 20  # Skipped steps that earn a warning, if they are two in three.


class Stepping:
    """A step on local gradients is exchanged, or else taken back into the residual.

    Args:
        adopt: takes in an optimizer that has stepped our parameters: now, or else later.
    """

    def __init__(
        self, context: Context, driver: Driver[Any], adopt: Callable[[Optimizer, bool], None]
    ) -> None:
        self._context, self._optimizers, self._adopt = context, context.optimizers, adopt
        self._warns = context.everyone.rank == 0
        self.cap, self.outliers = MomentumCap(self._optimizers, self._warns), Outliers(context)
        self._decay, self._overrides = DecayScaling(), ExitStack()
        self.reduced = False  # Finite gradients are waiting for an optimizer.
        self._counted = self._by_vote = False
        self._local = False  # They differ by rank.
        self._compressed = self._covered = False
        self._updating: Optimizer | None = None
        self._roll: RollCall | None = None
        self._unread: Outstanding | None = None
        self._verdict = Verdict.FINE  # The last that was read late, until it has been acted on.
        self._steps = self._skips = self._drops = 0
        self.drive(driver)

    def drive(self, driver: Driver[Any]) -> None:
        self._counted, self._by_vote, self._local = self.is_unstepped, False, False
        self._driver = driver
        self.cap.follow(driver.method.spec)
        if self._roll:
            self._roll.abandon()

    def reset(self) -> None:
        """The buckets have changed."""
        self._buckets: dict[Optimizer, set[Bucket]] = {}
        self.outliers.reset()

    def part(self) -> None:
        """Forget the step and the other ranks, with no word to them."""
        if self._roll:
            self._roll.muster.abandon()
        self.drive(self._driver)
        self.reduced = self._counted = False
        if self._roll:
            self._leave.detach()
        self._roll = self._updating = None

    def await_verdict(self, outstanding: Outstanding) -> None:
        """The reduction has been taken for finite, and the device may yet say otherwise."""
        self._context.outstanding = self._unread = outstanding
        if self._roll:
            self._roll.is_reduced = outstanding.is_ready

    def settle(self) -> None:
        """Read an outstanding verdict, and correct the counts. The kernels have heeded it."""
        outstanding, self._unread = self._unread, None
        if outstanding:
            self._verdict = outstanding.verdict
        if outstanding and outstanding.verdict is Verdict.NOT_FINITE:
            self._context.meter.counts["steps"] -= 1
            self._context.health.skipped += 1
            self.reduced = self._counted = False

    def raise_if_damaged(self) -> None:
        self.settle()
        verdict, self._verdict = self._verdict, Verdict.FINE
        verdict.raise_if_damaged()

    def count_every_reduction(self) -> None:
        """For ranks that go on reducing without an optimizer's step."""
        self._counted = False

    def on_load(self) -> None:
        self._counted = False
        self.outliers.forget()
        self._context.history.forget()

    def see_load(self) -> None:
        """The script has loaded an optimizer's state."""
        # One rank may load alone and broadcast, and must not be alone in dropping common state.
        roles = self._driver.method.roles.values()
        self._context.history.optimizer_loaded = Role.COMMON not in roles

    @property
    def is_unstepped(self) -> bool:
        """Whether the last step that was counted is still going on. Ranks agree on it."""
        self.settle()
        return self._counted and not (self._by_vote and self._roll and self._roll.anyone)

    @property
    def drops_often(self) -> bool:
        """Whether common gradients are dropped as a habit, and so stay in the residual."""
        return self._drops >= max(3, self._steps / 4)

    def before_reduction(self) -> None:
        if self._roll:
            self._roll.close()
        self._counted, self._by_vote, self._local = self.is_unstepped, False, False
        outstanding = self._context.outstanding
        if outstanding and outstanding.verdict is Verdict.NOT_FINITE:
            self._driver.abort_update()  # Before a closure. The device has not opened it.
            self._covered = False
        self._context.outstanding = None
        self.raise_if_damaged()
        self.outliers.before_reduction()

    def after_reduction(self, finite: bool, compressed: bool) -> None:
        self.reduced = self._counted = finite
        self._compressed = compressed
        self._local = finite and compressed and isinstance(self._driver.method, Local)
        if self._local and self._driver.keeps_own_time:
            self.count_every_reduction()
        elif self._local and not self._context.engine.steps_in_parts:
            if not self._roll:
                self._roll = RollCall(self._context.ballot, self._warns)
                self._leave = weakref.finalize(self, self._roll.leave)
            self._by_vote = True
            self._roll.open(self._expected(self._optimizers.members))
            if self._updating:
                self._roll.stand_down()
        for observer in self._context.observers if self._updating is None else ():
            observer.after_reduction() if finite else observer.idle()

    def before_update(self, optimizer: Optimizer) -> None:
        """It is about to change the weights. It may say so more than once."""
        if self._updating not in (None, optimizer):  # One optimizer steps another.
            return
        if self._updating is None:
            self._context.engine.before_update()
            for observer in self._context.observers:
                observer.busy()
            self._updating, self._covered = optimizer, False
            if optimizer not in self._optimizers.members:
                self._greet(optimizer)
        self._put_back()
        method, stepper = self._driver.method, None
        arrives = self._local and not self._covered and self._arrive(optimizer)
        if (arrives or self._covered) and isinstance(method, UpdateMethod):
            self._driver.see_optimizer(stepper := self._stepper(optimizer))
        if arrives:
            self._covered = True
            self._driver.before_update(self._buckets_of(optimizer))
        self.outliers.before_update()
        if self._compressed and optimizer in self._optimizers.members:
            self.cap.lower(optimizer)
            self._decay.lower(optimizer, method.amplification)
            if isinstance(method, UpdateMethod):
                changes = method.overrides if stepper else method.unexchanged_overrides
                stepper = stepper or self._stepper(optimizer)
                self._overrides.callback(stepper.override(partial(changes, optimizer)))

    def after_update(self, optimizer: Optimizer) -> None:
        if self._updating not in (None, optimizer):
            return
        self._put_back()
        if self._covered and not self._by_vote:
            self._driver.after_update()
        elif self._covered and self._roll:
            self._exchange(self._roll.report(self._index(optimizer)))
        if not (self._covered and isinstance(self._driver.method, UpdateMethod)):
            self._context.history.note()
        self.settle()
        self._steps += self.reduced
        self._counted &= self._by_vote
        self.reduced = self._covered = False
        self._updating = None
        self.outliers.after_update()
        self._context.engine.after_update()
        self._tell_idle()
        self.raise_if_damaged()

    def abort_update(self, optimizer: Optimizer | None = None) -> None:
        """Its step has raised."""
        if optimizer is None or self._updating in (None, optimizer):
            self._put_back()
            self._driver.abort_update()
            self._updating, self._covered = None, False
            if self._roll:
                self._roll.move_on()

    def before_zero_grad(self, optimizer: Optimizer) -> None:
        if self._updating is None:
            self.catch_up(optimizer)
            self.end()

    def before_forward(self, communicates: bool = False) -> None:
        """`communicates` says that the engine may start a collective in this pass."""
        # One rank may evaluate alone, and must not wait for the others unless the engine does.
        if self._updating is None and (communicates or torch.is_grad_enabled()):
            self.catch_up()
            if communicates and self._roll:
                self._roll.muster.before_forward()
            gradients = (parameter.gradient for parameter in self._context.trained)
            if self.reduced and not any(g is not None and g.any() for g in gradients):
                self.end()

    def catch_up(self, optimizer: Optimizer | None = None) -> None:
        """The script goes on. If other ranks have stepped and this one has not, join them."""
        if not (self._by_vote and self._roll and self._roll.is_open):
            return
        for joint in self._roll.skip(None if optimizer is None else self._index(optimizer)):
            for observer in self._context.observers:
                observer.busy()
            self._exchange(joint)
            self._see_skip()
        self._roll.move_on()
        if not self.reduced:
            self._tell_idle()

    def end(self) -> None:
        """The reduced gradients are used up, or were dropped without an update."""
        self.settle()
        method, outlier = self._driver.method, self.outliers.end(dropped=self.reduced)
        if self.reduced and self._compressed:
            if isinstance(method, GradientMethod) and method.roles and not outlier:
                warnings.warn(_DISCARDED, stacklevel=1)
                self._drops += not self._local
            if self._local:
                self._see_skip()
        self.reduced = False
        self._counted &= self._by_vote
        self._driver.end_step()
        # Those that were dropped stay local, since the script may have kept them.
        unsettled = self._by_vote and not (self._roll and self._roll.is_settled)
        if not (unsettled or self._driver.keeps_own_time):
            self._local = False
        self._tell_idle()

    def _stepper(self, optimizer: Optimizer) -> Stepper:
        context = self._context
        masters = context.has_masters and optimizer is self._optimizers.members[0]
        stepper = Stepper(optimizer, context.trained, masters)
        stepper.idle.update(context.frozen)
        return stepper

    def _put_back(self) -> None:
        self._overrides.close()
        self._decay.put_back()
        self.cap.put_back()

    def _greet(self, stranger: Optimizer) -> None:
        roll = self._roll if self._by_vote else None
        if not (roll and roll.is_open):
            if not roll or roll.is_settled:
                self._adopt(stranger, False)
            return
        members = list(self._optimizers.members)
        if roll.greet():
            done = [member for i, member in enumerate(members) if i not in roll.waiting]
            self._adopt(stranger, True)
            if self._by_vote:  # The method may have changed.
                roll.expect(self._expected([m for m in self._optimizers.members if m not in done]))

    def _arrive(self, optimizer: Optimizer) -> bool:
        if not (self._by_vote and self._roll):
            return True
        index = self._index(optimizer)
        return self._roll.arrive(index) and (index != STRANGER or not self._roll.is_settled)

    def _exchange(self, joint: Collection[int]) -> None:
        for index in sorted(joint):
            self._driver.before_update(self._buckets_of(self._optimizers.members[index]))
        if joint:
            self._driver.after_update()
        else:
            self._driver.defer_update()
        if self._roll:
            self._roll.move_on()

    def _see_skip(self) -> None:
        self.settle()
        self._skips += self.reduced
        self.reduced = False
        if self._warns and self._skips >= max(_SKIPS, 2 * self._steps):
            self._warns = False
            log.warning(
                f"warning: rank 0 has skipped {self._skips} of {self._skips + self._steps} steps. "
                f"Under {self._driver.method.spec.method} a rank sees its own gradient, whose norm "
                "is larger than the mean's. If the script skips by the norm, raise its limit."
            )

    def _tell_idle(self) -> None:
        if self._updating is None:
            for observer in self._context.observers:
                observer.idle()

    def _expected(self, members: Collection[Optimizer]) -> list[int]:
        """Parameters in no optimizer may have one that is not known yet."""
        return [*map(self._index, members), *([STRANGER] if self._context.orphans else [])]

    def _index(self, optimizer: Optimizer) -> int:
        members = self._optimizers.members
        return members.index(optimizer) if optimizer in members else STRANGER

    def _buckets_of(self, optimizer: Optimizer) -> Collection[Bucket]:
        if self._optimizers.members == [optimizer]:
            return self._context.buckets
        if optimizer not in self._buckets:
            held, owners = set(held_by(optimizer)), self._optimizers.owners()
            groups = {i for i, owner in enumerate(owners) if owner == self._index(optimizer)}
            groups = groups if self._context.has_masters else set()
            own = {p.name for p in self._context.trained if p.held in held or p.group in groups}
            buckets = self._context.buckets
            self._buckets[optimizer] = {
                bucket for bucket in buckets if any(p.parameter.name in own for p in bucket.pieces)
            }
        return self._buckets[optimizer]
