"""Driving local steps, whose messages travel while the nodes train on.

Messages leave and land by the count of reductions alone. So no step needs a word between the
nodes, and between steps all have the same shared weights, whoever has skipped.
"""

import math
from collections.abc import Collection, Mapping
from itertools import compress

import torch

from slimgrad import kernels, termination
from slimgrad.drivers.driver import Context
from slimgrad.drivers.lead import LeadDriver
from slimgrad.drivers.node_copies import NodeCopies
from slimgrad.drivers.token_counts import TokenCounts
from slimgrad.drivers.verdict import Verdict, raise_if_any_damaged
from slimgrad.kernels.norms import norms
from slimgrad.layout.buckets import Bucket, parameters_in
from slimgrad.layout.gradients import Gradients
from slimgrad.layout.state import OneWay, TwoWay
from slimgrad.logs import log
from slimgrad.methods.leading import Position, round_like_the_parameters
from slimgrad.methods.local.lanes import Lane, Lanes, WholeLane
from slimgrad.methods.local_steps import LocalSteps
from slimgrad.optimizer.state import clear_not_finite
from slimgrad.optimizer.stepper import Stepper, is_zero
from slimgrad.work.update import UpdateWork


class StreamingDriver(LeadDriver[LocalSteps]):
    keeps_own_time = True
    _AVERAGING = "takes each gradient at the shared weights, and so hides the local steps"
    _EDITS = "an edit is sent as any movement is, and reaches the shared weights only in part"

    def __init__(self, method: LocalSteps, context: Context) -> None:
        super().__init__(method, context)
        self._gradients = Gradients()
        self._unused: set[str] = set()  # By this node's last backward pass.
        self._damaged = self._parted = False  # As notes have told.
        self._averaged_at = 0  # Older notes tell of weights that are gone.
        self._was_edited = False  # Before this step.
        # Those that are still to land, and whether the coming step is to be sampled.
        self._due: tuple[Lanes, list[Lane], bool] | None = None
        self._node = NodeCopies(method, context)
        self.still_since = method.spec.warmup_steps

    def attach(self) -> None:
        super().attach()
        self._token_counts = TokenCounts(self._context)
        self._installed.callback(self._token_counts.install())

    def detach(self) -> None:
        self.method.wait()
        super().detach()

    @property
    def other_bytes(self) -> int:
        return sum(mirror.nbytes for mirror in self._node.mirrors)

    # The reduction.

    def start(self, index: int, bucket: Bucket, gradients: Gradients) -> None:
        self._gradients = gradients

    @torch.no_grad()
    def wait(self) -> torch.Tensor:
        """A gradient that is not finite is its own node's affair. The step counts all the same."""
        context, own = self._context, self._gradients.tensors
        self._loss_scale, self._gradients = self._gradients.scale, Gradients()
        self._land_if_due()
        names = [parameter.name for parameter in parameters_in(context.buckets)]
        sizes = norms([own[name] for name in names], 2, context.device).tolist()
        used, leads = set(compress(names, sizes)), self.method.scalars.leads
        every = [parameter.name for parameter in context.trained]
        flags = [not math.isfinite(sum(sizes)), self._damaged, self._parted]
        flags += [name in each for name in every for each in (used, leads)]
        if inside := context.inside:
            told = torch.tensor(flags, dtype=torch.uint8).to(context.device, non_blocking=True)
            with context.health.timing("wait"):
                told = inside.all_gather("flags", told, [len(flags)] * inside.size)()
            flags = [*map(any, zip(*told.view(inside.size, -1).tolist(), strict=True))]
        self.drops_gradient, damaged, self._parted, *by_name = flags
        self._unused = set(every).difference(compress(every, by_name[::2]))
        self.method.stop_leading(compress(every, by_name[1::2]))  # An edit may touch one shard.
        if damaged:
            self._damaged = False
            self._reports.clear()
        return (Verdict.DAMAGED if damaged else Verdict.FINE).as_tensor()

    def check_messages(self) -> None:
        self._land_if_due()
        for lane, flight in self.method.under_way():
            self.method.check(self._of(lane)[0], flight)
        damaged, self._damaged = self.take_damage() + self._damaged, False
        raise_if_any_damaged(self._context.everyone.transport, "damage", damaged.clamp(max=1))

    @torch.no_grad()
    def commit(self) -> None:
        context, method, age = self._context, self.method, self.age
        lanes = method.lanes(context.buckets, context.meter.size)
        self._was_edited = False
        if self.drops_gradient:
            self._tell_of_dropping()
            self._recover()
        if self._parted:
            self._average_shared()
        timetable, has_servers = method.timetable, context.meter.size > 2
        asked, due = (timetable.sent_at(age, hops) for hops in (1, 1 + has_servers))
        leaving, served, landing = (self._left_at(lanes, step) for step in (age, asked, due))
        lands_now = bool(self._node.mirrors)
        touched = parameters_in(lane.bucket for lane in leaving + landing * lands_now)
        self._heed_edits(None if method.position is Position.SHARED else touched)
        self._go_ahead()
        if leaving and not has_servers:
            self._retire_servers()
        for lane in leaving:
            self._send(lane, lanes)
        self._reply(served if has_servers else [])
        self._due = lanes, landing, timetable.leaves(0, age + 1)
        if landing:
            self.still_since = method.spec.warmup_steps + age + 1
        # Only here are a node's ranks sure to meet. A rank that needs no other lands just before
        # its step, since only then does it know all that the script has frozen.
        if lands_now:
            frozen = self._frozen | self._frozen_already()
            wholes = self._node.wholes(landing, frozen)
            self._land_if_due(frozen, wholes)
            if due is not None:
                self._node.join_landed(lanes, due, landing, wholes)
        self._remember(touched)

    def _frozen_already(self) -> set[str]:
        """Scripts with several optimizers turn `requires_grad` off and on for each."""
        context, groups = self._context, self._context.optimizers.param_groups
        still = {index for index, group in enumerate(groups) if is_zero(group.get("lr"))}
        has_one = len(context.optimizers.members) == 1
        found = (
            p
            for p in context.trained
            if p.group in still
            or (has_one and not p.held.requires_grad and not context.has_masters)
        )
        return {*context.frozen, *(parameter.name for parameter in found)}

    @torch.no_grad()
    def _land_if_due(
        self, frozen: Collection[str] = (), wholes: Mapping[Lane, WholeLane] | None = None
    ) -> None:
        if not self._due:
            return
        (lanes, landing, samples), self._due = self._due, None
        touched = parameters_in(lane.bucket for lane in landing)
        self._heed_edits(touched)
        self._land(landing, self._frozen.union(frozen), wholes or {})
        if not (self._node.mirrors or self._updating):
            self._remember(touched)
        if lanes.all and samples:
            lanes.before = lanes.read_sample()

    def _left_at(self, lanes: Lanes, step: int | None) -> list[Lane]:
        leaves = self.method.timetable.leaves
        return [] if step is None else [lane for lane in lanes.all if leaves(lane.turn, step)]

    def _send(self, lane: Lane, lanes: Lanes) -> None:
        health, (work, state) = self._context.health, self._of(lane)
        count = self.age // self.method.timetable.period_at(self.age)
        # One bucket stands for all in the ratio of the residual to a message.
        is_first = lane is next((each for each in lanes.all if not each.bucket.dense), None)
        work.is_watched = is_first and health.is_due(count)
        with health.timing("encode"):
            damaged = self._reports.damaged(self._context.device)
            self.method.send(work, state, lane, self.age, self._frozen, damaged)
        if work.is_watched:
            health.see_gradient(count, work.norms[:1])
            health.see_step(count, work.sent, lane.bucket.size, work.norms[1:])
            health.forget_gradient()
        elif not lane.bucket.dense:
            health.see_entries(work.sent, lane.bucket.size)

    def _reply(self, lanes: list[Lane]) -> None:
        health = self._context.health
        for lane in lanes:
            if lane.flight:  # There is none if the buckets or the ranks have changed since.
                with health.timing("wait"):
                    lane.flight.arrivals["received"]()
                with health.timing("encode"):
                    work, _ = self._of(lane)
                    self.method.reply(work, work.state(TwoWay), lane.flight)

    def _land(
        self, lanes: list[Lane], frozen: Collection[str], wholes: Mapping[Lane, WholeLane]
    ) -> None:
        health = self._context.health
        for lane in lanes:
            if flight := lane.flight:
                with health.timing("wait"):
                    for arrival in flight.arrivals.values():
                        arrival()
                with health.timing("decode"):
                    notes = self.method.land(*self._of(lane), lane, frozen, wholes.get(lane))
                self._damaged |= notes.damaged
                self._parted |= notes.weights_differ and flight.sent_at >= self._averaged_at
        if lanes:
            self._context.history.note()

    def _of(self, lane: Lane) -> tuple[UpdateWork, OneWay]:
        return self._work(lane.bucket, f"local.{self._context.buckets.index(lane.bucket)}")

    def _tell_of_dropping(self) -> None:
        context = self._context
        context.health.skipped += 1
        scaled = self._loss_scale != 1  # Then it is usual.
        if context.health.skipped == 1 and not (scaled or (context.inside and context.inside.rank)):
            log.warning(
                f"the gradient of rank {context.everyone.rank}'s node is not finite in step "
                f"{self.age + 1}, and is dropped. stats() counts such steps as skipped_steps."
            )

    def _recover(self) -> None:
        """If this rank's own weights are the cause, every later gradient would be dropped too."""
        context = self._context
        weights = [parameter.weights.data for parameter in context.trained]
        if not norms(weights, math.inf, context.device).isfinite().all():
            clear_not_finite(context.optimizers)
            self._left = {}
            self.reveal()

    def _average_shared(self) -> None:
        """The script has left the nodes with different shared weights."""
        context, self._parted, self._averaged_at = self._context, False, self.age
        self._heed_edits()
        self._go_ahead()
        for index, bucket in enumerate(context.buckets):
            work, state = self._work(bucket)
            w, total = (
                state.residual,
                context.meter.all_reduce(f"parted.{index}", state.residual.joined()),
            )
            mean = bucket.cut(total() / context.meter.size)
            work.write(lambda x, w=w, mean=mean: kernels.assign(x, x - w + mean))  # type: ignore[misc]
            kernels.assign(w, mean)
            round_like_the_parameters(work, w)
        if context.inside:
            self._node.join({p.name for p in context.shards})
        context.history.note()
        self._warn_of_difference()

    def _retire_servers(self) -> None:
        """What a server has left from a run on more nodes goes back into its node's residual."""
        context, nodes = self._context, self._context.meter.size
        if not any(True for _ in context.store.tensors(served=True)):
            return
        for bucket in (bucket for bucket in context.buckets if not bucket.dense):
            work, _ = self._work(bucket)
            flat = work.scratch.take(bucket.size, bucket.device, "swap").zero_()
            error, factor = bucket.cut(flat), nodes * self.method.leads(work)
            work.served(error).copy_(work.state(TwoWay).server_residual.joined())
            work.write(lambda x, e=error, by=factor: kernels.assign(x, x - e * by))  # type: ignore[misc]
        context.store.serve_only(())
        self._left = {}

    # The optimizer's step.

    def see_optimizer(self, stepper: Stepper) -> None:
        """What only this node has not used is not frozen, and takes the others' updates."""
        own = [p for p in self._context.trained if p.name in stepper.groups]
        super().see_optimizer(stepper)
        unused = {p.name for p in own if p.name in self._unused and p.held.requires_grad}
        self._frozen -= unused - stepper.at_rate_zero - set(self._context.frozen)
        for parameter in own if self.drops_gradient else ():
            if parameter.held.grad is not None:
                parameter.held.grad.zero_()

    @torch.no_grad()
    def before_update(self, buckets: Collection[Bucket]) -> None:
        if not self._updating:
            self._heed_edits()
            self._go_ahead()
            self._updating = True
            self._land_if_due()
            for lane in self.method.lanes(self._context.buckets, self._context.meter.size).all:
                if lane.behind.any():
                    self.method.catch_up(*self._of(lane), lane, self._frozen)

    def after_update(self) -> None:
        if self._updating:
            self._was_edited |= bool(self.method.scalars.edited)
            self.method.scalars.edited = False
            self._end_update(kept=True)
            self._watcher.see_step()

    def abort_update(self) -> None:
        """What the optimizer has done so far stays unsent."""
        if self._updating:
            self._end_update(kept=False)

    def _end_update(self, kept: bool) -> None:
        self._updating = False
        self.method.end_update(kept)
        self._remember(parameters_in(self._context.buckets))
        self._context.history.note()

    # Between the shared weights and the node's own.

    def average(self, keep_edits: bool = False) -> None:
        """An edit after every step is a mask or a clamp, and no other model to evaluate."""
        super().average(keep_edits and not self._was_edited)

    @termination.held_off()
    def reveal(self) -> None:
        if not self.in_update:
            self._land_if_due()
        super().reveal()

    def on_load(self) -> None:
        self._due = None
        self.still_since = max(self.method.spec.warmup_steps, self._context.meter.counts["steps"])
        super().on_load()

    def leave(self) -> None:
        super().leave()
        self.method.wait()

    def forget(self) -> None:
        self.method.load_summaries({})
        super().forget()

    def _go_ahead(self) -> None:
        """The other shards of a replica follow when they next land."""
        if self.method.position is Position.SHARED:
            with self._context.health.timing("encode"):
                self._node.keep()
                for bucket in self._context.buckets:
                    self._prepare(bucket)
            self.method.position = Position.AHEAD
            self._context.history.note()

    @torch.no_grad()
    def _revert(self) -> None:
        super()._revert()
        self._context.engine.publish()
        for mirror in self._node.mirrors:
            mirror.show()
