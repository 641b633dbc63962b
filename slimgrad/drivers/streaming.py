"""Driving local steps, whose messages travel while the ranks train on.

Collectives start in a reduction, where stock's would, and by the count of reductions alone. What
has arrived is applied by each rank in its own time. So no step needs a word between the ranks.
"""

import contextlib
from dataclasses import dataclass

import torch

from slimgrad.comm.transport import Pending
from slimgrad.drivers.driver import Context
from slimgrad.drivers.lead import LeadDriver
from slimgrad.drivers.mean_service import mean_weights
from slimgrad.drivers.verdict import Verdict
from slimgrad.layout.buckets import Bucket
from slimgrad.layout.state import TwoWay
from slimgrad.methods.leading import Position, checksum
from slimgrad.methods.local_steps import LocalSteps
from slimgrad.work.update import UpdateWork


@dataclass
class _Flight:
    """What a bucket has under way. The server's residual holds all else that a reply needs."""

    due: int  # The step after which it lands.
    own: torch.Tensor | None = None  # This rank's message, which its weights still hold.
    upward: Pending[torch.Tensor] | None = None
    downward: Pending[torch.Tensor] | None = None


class StreamingDriver(LeadDriver[LocalSteps]):
    keeps_own_time = True
    _AVERAGING = "takes each gradient at the shared weights, and so hides the local steps"
    _EDITS = "an edit is sent as any movement is, and reaches the shared weights only in part"

    def __init__(self, method: LocalSteps, context: Context) -> None:
        super().__init__(method, context)
        self._flights: dict[Bucket, _Flight] = {}
        # By name: the step in which to read each rank's checksum of w and flag of damage.
        self._checks: dict[str, tuple[int, Pending[torch.Tensor]]] = {}
        self._told: list[list[int]] = []  # What was read of them, and not yet acted on.
        self._was_edited = False  # Before this step.

    def detach(self) -> None:
        self._drain()
        super().detach()

    def wait(self) -> torch.Tensor:
        """A gradient that is not finite stays this rank's own affair."""
        self._read_checks(self.age)
        damaged = any(flag for told in self._told for flag in told[1::2])
        if damaged:
            self._told = []
        return (Verdict.DAMAGED if damaged else Verdict.FINE).as_tensor()

    def check_messages(self) -> None:
        self._land_all()
        self._read_checks()
        Verdict(int(self.wait())).raise_if_damaged()
        super().check_messages()

    @torch.no_grad()
    def commit(self) -> None:
        """Buckets take turns over the period, so that the link is used evenly."""
        told, self._told, self._was_edited = self._told, [], False
        if any(len(set(each[::2])) > 1 for each in told):
            self._average_shared()
        spec, buckets = self.method.spec, self._context.buckets
        for index, bucket in enumerate(buckets):
            turn = spec.period - 1 - index * spec.period // len(buckets)
            if (self.age - turn) % spec.period == 0:
                self._send(bucket)
            since = self.age - spec.delay - turn
            if since >= 0 and since % spec.period == 0 and not bucket.dense:
                self._reply(bucket)

    @property
    def is_stale(self) -> bool:
        return super().is_stale or bool(self._flights and not self.in_update)

    def average(self, keep_edits: bool = False) -> None:
        """An edit after every step is a mask or a clamp, and no other model to evaluate."""
        super().average(keep_edits and not self._was_edited)

    def reveal(self) -> None:
        if not self.in_update:
            self._land_all()
        super().reveal()

    def leave(self) -> None:
        super().leave()
        self._read_checks()

    def on_load(self) -> None:
        self._drain()
        self._told = []
        super().on_load()

    def _start_over(self, flag: torch.Tensor) -> None:
        self._drain()
        super()._start_over(flag)

    def _prepare(self, bucket: Bucket) -> None:
        if self.method.position is Position.SHARED:  # Otherwise they are this rank's already.
            super()._prepare(bucket)

    def _send(self, bucket: Bucket) -> None:
        if bucket in self._flights:  # The optimizer has not stepped since it was due.
            self._land_all()
        context, (work, state), delay = self._context, self._of(bucket), self.method.spec.delay
        with context.health.timing("encode"):
            shared = checksum(self.method.shared(work, state)).to(context.device, torch.int32)
            own = torch.stack([shared, self.take_damage()])
            sizes = [own.nbytes] * context.meter.size
            name = f"{work.name}.check.{self.age % (delay + 1)}"
            told = context.meter.all_gather(name, own.view(torch.uint8), sizes)
            self._checks[name] = self.age + delay, told
            with self._pinning(moves=False):
                message, arrival = self.method.upload(work, state)
        flight = self._flights[bucket] = _Flight(self.age + 2 * delay, message)
        if bucket.dense:
            flight.downward = arrival
        else:
            flight.upward = arrival
            self._see_sent(work)

    def _reply(self, bucket: Bucket) -> None:
        flight = self._flights.setdefault(bucket, _Flight(self.age + self.method.spec.delay))
        self._collect(bucket, flight)
        with self._context.health.timing("encode"), self._holding(served=True):
            flight.downward = self.method.reply(*self._of(bucket))

    def _collect(self, bucket: Bucket, flight: _Flight) -> None:
        if upward := flight.upward:
            flight.upward, messages = None, self._receive(upward)
            with self._context.health.timing("decode"):
                self.method.collect(*self._of(bucket), messages)

    def _land(self, bucket: Bucket) -> None:
        self._collect(bucket, flight := self._flights.pop(bucket))
        common = self._receive(flight.downward) if flight.downward else None
        with self._context.health.timing("decode"), self._pinning():
            self.method.land(*self._of(bucket), flight.own, common)

    @torch.no_grad()
    def _land_all(self) -> None:
        """The other ranks have started all that is under way, so it needs no more of them."""
        if not self._flights:
            return
        self._heed_edits()
        if self.method.position is Position.SHARED:
            for bucket in self._context.buckets:
                self._prepare(bucket)
            self.method.position = Position.AHEAD
        for bucket in list(self._flights):
            self._land(bucket)
        self._context.after_writing()

    def _exchange(self) -> None:
        self._prepared, self._own, self.method.position = set(), {}, Position.AHEAD
        self._was_edited |= bool(self.method.scalars.edited)
        self.method.scalars.edited = False
        for bucket in [b for b, flight in self._flights.items() if flight.due <= self.age]:
            self._land(bucket)
        self._leave_to_script()

    def _read_checks(self, step: float = torch.inf) -> None:
        for name in [name for name, (due, _) in self._checks.items() if due <= step]:
            self._told.append(self._receive(self._checks.pop(name)[1]).view(torch.int32).tolist())

    def _average_shared(self) -> None:
        """The script has left the ranks with different shared weights."""
        if self.in_update:  # In a closure. The next check will tell of it again.
            return
        self.reveal()
        for mean in mean_weights(self._context.buckets, self._context.meter, "parted"):
            mean.adopt()
        self._context.after_writing()
        self._read_checks()
        self._told = [told for told in self._told if any(told[1::2])]
        self._warn_of_difference()

    def _drain(self) -> None:
        """Let go of what is under way. After a failure, it may never arrive."""
        flights, checks, self._flights, self._checks = self._flights, self._checks, {}, {}
        waits = [told for _, told in checks.values()]
        waits += [w for flight in flights.values() for w in (flight.upward, flight.downward) if w]
        for wait in waits:
            with contextlib.suppress(RuntimeError, ValueError):
                wait()

    def _receive(self, arrival: Pending[torch.Tensor]) -> torch.Tensor:
        with self._context.health.timing("wait"):
            return arrival()

    def _see_sent(self, work: UpdateWork) -> None:
        """One bucket stands for all in the ratio of the residual to a message."""
        health, size = self._context.health, work.bucket.size
        first = work.bucket is next(b for b in self._context.buckets if not b.dense)
        if not first or self.method.position is Position.SHARED:
            return health.see_entries(work.sent, size)
        period = self.age // self.method.spec.period
        health.see_gradient(period, (each.norm_sent() for each in [work]))
        unsent = (self.method.unsent(*self._work(each)) for each in [work.bucket])
        health.see_step(period, work.sent, size, unsent)
        return health.forget_gradient()

    def _of(self, bucket: Bucket) -> tuple[UpdateWork, TwoWay]:
        return self._work(bucket, f"local.{self._context.buckets.index(bucket)}")
