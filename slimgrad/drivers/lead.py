"""Driving an update method whose parameters hold the rank's own weights between steps."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import compress
from typing import Any, TypeVar

import torch

from slimgrad import termination
from slimgrad.drivers.driver import Context
from slimgrad.drivers.update import UpdateDriver
from slimgrad.drivers.watcher import ScriptWatcher
from slimgrad.layout.buckets import Bucket, Parameter, parameters_in
from slimgrad.layout.checksums import checksums
from slimgrad.methods.leading import Leading, Position
from slimgrad.work.pipeline import Pipeline
from slimgrad.work.update import UpdateWork

_CHECKED = 20  # Steps between two comparisons of the ranks' shared weights.

M = TypeVar("M", bound=Leading[Any, Any])


class LeadDriver(UpdateDriver[M]):
    shares_weights = False
    _AVERAGING = "cancels drift's lead"  # What it does after every step.
    _EDITS = "only edits after every step hold exactly, and ranks then run no longer ahead"

    def __init__(self, method: M, context: Context) -> None:
        super().__init__(method, context)
        self._left: dict[Parameter, torch.Tensor] = {}  # Checksums, as it has left the weights.
        self._own: dict[str, torch.Tensor] = {}  # Of frozen parameters, as the step found them.
        self._warns = True
        self._watcher = ScriptWatcher(self, context, self._AVERAGING)

    def attach(self) -> None:
        super().attach()
        self._watcher.install(self._installed)

    @property
    def is_stale(self) -> bool:
        return self.method.position is not Position.SHARED and not self.in_update

    @termination.held_off()
    def reveal(self) -> None:
        if not self.in_update:
            self._heed_edits()
        if self.is_stale:
            self._revert()
            self._context.after_writing()

    def average(self, keep_edits: bool = False) -> None:
        """`keep_edits` leaves weights that the script has just put in, to evaluate or save them."""
        if self.is_stale:
            if not (keep_edits and self._edited()):
                self.reveal()
            self._watcher.see_average()

    def leave(self) -> None:
        self.reveal()

    def on_load(self) -> None:
        super().on_load()
        self.method.position, self._left = Position.SHARED, {}

    def roll_back(self, flag: torch.Tensor) -> None:
        """The parameters then hold the shared weights, whichever weights the script has copied."""
        if flag:
            self._start_over(flag)

    def before_update(self, buckets: Collection[Bucket]) -> None:
        """All buckets are in one position, so all of them move, whoever steps."""
        if not self.in_update:
            self._heed_edits()
            ahead = self.method.position is Position.AHEAD
            self._own = {p.name: p.weights.data.clone() for p in self._frozen_ones() if ahead}
            super().before_update(self._context.buckets)
            self.method.position = Position.OWN

    def _exchange(self) -> None:
        if self._updates % _CHECKED == 0:
            self._reconcile()
        with self._pinning():
            super()._exchange()
        for p in self._frozen_ones():
            x, w = p.weights.data, self._context.store.tensor("residual", p)
            own = self._own.pop(p.name, None)
            x.copy_((x - w) * self.method.lead_of(p) + w if own is None else own)
        self.method.position = Position.AHEAD
        if self.method.scalars.edited:  # The next edit is then to the shared weights.
            self.method.scalars.edited = False
            self._revert()
        self._remember(parameters_in(self._context.buckets))
        self._watcher.see_step()

    @contextmanager
    def _pinning(self) -> Iterator[None]:
        """Show frozen parameters as having nothing to send, and then put them back as they were."""
        store, shared = self._context.store, self.method.position is Position.SHARED
        pairs = [(p.weights.data, store.tensor("residual", p)) for p in self._frozen_ones()]
        kept = [(tensor, tensor.clone()) for pair in pairs for tensor in pair]
        for x, stored in pairs:
            stored.zero_() if shared else stored.copy_(x)
        try:
            yield
        finally:
            for tensor, old in kept:
                tensor.copy_(old)

    def _frozen_ones(self) -> list[Parameter]:
        if not self._frozen:
            return []
        return [p for p in parameters_in(self._context.buckets) if p.name in self._frozen]

    def _remember(self, held: Sequence[Parameter]) -> None:
        if held:
            self._left.update(zip(held, checksums(held).unbind(), strict=True))

    def _revert(self) -> None:
        """A bucket that has left holds the rank's own weights too."""
        if self.method.position is Position.SHARED:  # Only those that were prepared have moved.
            self.method.position = Position.OWN
        else:
            self._prepared = set(self._context.buckets)
        super()._revert()
        self.method.position = Position.SHARED

    def _residuals(self, works: list[UpdateWork]) -> Iterable[torch.Tensor]:
        """Each is made in the same memory, so its norm stands for it."""
        buckets = (bucket for bucket in self._context.buckets if not bucket.dense)
        return (self.method.unsent(*self._work(bucket)).norm() for bucket in buckets)

    def _reconcile(self) -> None:
        pipeline: Pipeline[bool] = Pipeline(self._context.health)
        for index, bucket in enumerate(self._context.buckets):
            pipeline.start(self.method.reconcile(*self._work(bucket, f"check.{index}")))
        if any(pipeline.finish()):
            self._warn_of_difference()

    def _warn_of_difference(self) -> None:
        self._context.everyone.log.warning(
            "the ranks' shared weights differed, and were averaged. Broadcast them at "
            "the start, and call model.eval() before copying or editing them."
        )

    def _start_over(self, flag: torch.Tensor) -> None:
        super().roll_back(flag)
        self.method.position, self._left = Position.SHARED, {}

    def _heed_edits(self, among: Sequence[Parameter] | None = None) -> None:
        edited = self._edited(among)
        if edited and (flag := self._context.history.went_back()):
            self._start_over(flag)
        elif edited:
            self.method.stop_leading(edited)
            self.method.scalars.edited = True
            if self._warns:
                self._warns = False
                self._context.everyone.log.warning(
                    f"the script edits '{edited[0]}'. Under {self.method.spec.method} "
                    f"{self._EDITS}. Use auto, which needs no lead."
                )
        for parameter in list(self._left) if among is None else among:
            self._left.pop(parameter, None)

    def _edited(self, among: Sequence[Parameter] | None = None) -> list[str]:
        """Name the parameters that the script has written to since the driver last did."""
        held = list(self._left) if among is None else [p for p in among if p in self._left]
        if not held:
            return []
        left = torch.stack([self._left[parameter] for parameter in held])
        return [parameter.name for parameter in compress(held, (checksums(held) != left).tolist())]
