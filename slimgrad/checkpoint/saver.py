"""Saving and loading a synchronizer's state: one rank's, or that of all in one file."""

import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

from slimgrad.checkpoint import files, own_rows, resizing
from slimgrad.checkpoint.consolidation import Consolidation, Entry, Source
from slimgrad.checkpoint.format import Checkpoint
from slimgrad.comm.transport import Transport
from slimgrad.drivers.history import History
from slimgrad.drivers.selection import AnyMethod
from slimgrad.layout.shards import Place, Ranges
from slimgrad.optimizer.state import load_local, local_state, taken_apart
from slimgrad.synchronizer import Synchronizer

_ALONE = 60  # Seconds for which rank 0 waits for the others to call save().


class Saver:
    """It has no state of its own."""

    def __init__(self, synchronizer: Synchronizer) -> None:
        self._owner, self._step = synchronizer, synchronizer.step
        self._context, self._meter = synchronizer.context, synchronizer.meter

    @property
    def consolidation(self) -> Consolidation:
        """Its traffic is not counted."""
        return Consolidation(self, self._meter.transport, self._context.device)

    def save(self, path: Path, within: Callable[[Any], dict[str, Any]] = dict) -> None:
        """Write every rank's entry, on rank 0. `within` makes it a part of other content."""
        self.consolidation.write(self._offer(), lambda ours: files.write(path, within(ours)))

    def load(self, source: Source, settings: bool = True) -> None:
        self.take_up(*self.consolidation.load(source), settings)

    def gather(self) -> dict[str, Any]:
        """Give rank 0 what `save` writes, which takes memory for all ranks. All call it."""
        return self.consolidation.gather(self._offer())

    def entry(self) -> Entry:
        """Return all that this rank would lose in a restart. No step may have changed it yet."""
        self._owner.average_parameters()
        self._step.driver.reveal()
        state = self._checkpoint(self._owner.method).to_dict()
        return {"state": state, "optimizer": self.optimizer_part()}

    def take_up(self, state: Checkpoint, optimizer: dict[str, Any] | None, settings: bool) -> None:
        """All ranks call it. With `settings`, the optimizers' rates and the like load too."""
        owner = self._owner

        def load() -> None:
            if optimizer is not None:
                whole = own_rows.padded(owner, optimizer, state.node_size)
                load_local(owner.optimizers, whole, settings)

        self.consolidation.everywhere(load)
        self.restore(state)
        own_rows.join(owner, optimizer)

    def tell_loss(self, advice: str) -> None:
        """The run resumes without the method's state."""
        method = self._owner.method
        lost = ["what the ranks had not sent yet"] if method.roles else []
        lost += ["each rank's own optimizer state"] if method.traits.local else []
        if lost:
            self._meter.log.warning(
                f"this run resumes without {method.spec.method}'s state, so it has lost "
                f"{' and '.join(lost)}. It trains on, but not bit for bit. {advice}"
            )

    def state_dict(self) -> dict[str, Any]:
        self._owner.average_parameters()
        return self.snapshot().to_dict(copy=False)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Replace this rank's state, or raise ConfigError and change nothing."""
        self.restore(self.check_state(state))

    def snapshot(self) -> Checkpoint:
        """Return a copy of this rank's state. It needs no other rank."""
        self._require_rest()
        self._step.driver.reveal()
        return self._checkpoint(self._owner.method).copy()

    def optimizer_part(self) -> dict[str, Any] | None:
        """Scripts save rank 0's optimizer alone, which is enough only if all ranks' are equal."""
        if not self._owner.method.traits.local:
            return None
        own = own_rows.cut(self._owner, local_state(self._owner.optimizers))
        return files.plain(taken_apart(own))

    def check_state(self, state: Mapping[str, Any], any_rank: bool = False) -> Checkpoint:
        """Return a copy of a saved state, or raise ConfigError if it cannot be loaded."""
        self._owner.require_no_gradients("state cannot be loaded")
        method = self._method_for(saved := Checkpoint.from_dict(state))
        saved.check_fits(self._checkpoint(method), method.roles)
        if method is not self._owner.method:
            self._owner.plan(method, list(self._owner.parameters), self._context.trained)
        if not any_rank:
            saved.check_place(self._place(method))
        return saved

    def place_for(self, saved: Checkpoint) -> Place:
        """Return what this rank will hold, once it has taken up a state like this one."""
        return self._place(self._method_for(saved))

    def pool(self, states: Iterable[Checkpoint], ranges: Ranges) -> Checkpoint:
        """Return what the ranks' states come to, for `hand_out` to give to other ranks."""
        states = iter(states)
        method = self._method_for(first := next(states))
        pooled = resizing.pool(chain([first], states), method.roles, ranges)
        scalars = method.pool_scalars(method.scalars_type.from_dict(pooled.scalars))
        return replace(pooled, scalars=scalars.to_dict())

    def stand_in(self, other: Checkpoint) -> Checkpoint:
        """Return what a rank that has lost its state can take from another's."""
        method = self._method_for(other)
        return resizing.common_part(other, method.roles, self._place(method))

    def restore(self, saved: Checkpoint | None) -> None:
        """Take up what `check_state` returned. With None, zero the state but count on."""
        owner = self._owner
        self._step.driver.reveal()
        saved = saved or replace(
            self._checkpoint(owner.method), state={}, served_state={}, scalars={}, summaries={}
        )
        if (method := self._method_for(saved)) is not owner.method:
            given = owner.selection.given.method
            self._meter.log.info(f"{given} resumes as {method.spec}, the spec of the saved state")
        self._step.settle()
        owner.use(method, saved.state, saved.served_state)
        method.scalars = method.scalars_type.from_dict(saved.scalars)
        method.load_summaries(saved.summaries)
        self._meter.counts.update(saved.stats)
        self._step.on_load()
        owner.restored = True
        owner.replan()

    def resize(self, transport: Transport) -> None:
        """Go on with another set of ranks, and share the state out among them. All call it."""
        own = self.snapshot()
        self._step.driver.detach()
        self._step.disconnect()
        self._meter.connect(transport)
        self._context.history = History()  # New ranks must draw the same sample.
        self.restore(self.consolidation.resize(own))
        self._step.driver.attach()

    def _offer(self) -> Entry:
        self._require_all_ranks()
        self._step.check_messages()
        self._owner.average_parameters()
        return self.consolidation.everywhere(self._entry_between_steps)

    def _entry_between_steps(self) -> Entry:
        self._require_rest()
        return self.entry()

    def _require_rest(self) -> None:
        self._owner.require_no_gradients("state cannot be saved")
        if self._step.driver.in_update:
            raise RuntimeError(
                "state cannot be saved while optimizer.step() is running. Save between steps: "
                "in a signal handler, set a flag for the loop to see."
            )

    def _require_all_ranks(self) -> None:
        """Or rank 0's collectives would be matched with whatever the others do next."""
        if not (channel := self._context.engine.side_channel):
            return
        step, deadline = str(self._owner.stats()["steps"]), time.monotonic() + _ALONE
        channel.post(f"saving.{self._meter.rank}", step)
        for rank in range(self._meter.size if self._meter.rank == 0 else 0):
            while channel.read(f"saving.{rank}") != step:
                if time.monotonic() > deadline:
                    raise RuntimeError(
                        f"save() was called on rank 0, but for {_ALONE} seconds not on rank "
                        f"{rank}. Call it on every rank: only rank 0 writes. If some come late, "
                        "wait for them in a barrier first."
                    )
                time.sleep(0.005)

    def _method_for(self, saved: Checkpoint) -> AnyMethod:
        running = self._owner.method
        return self._owner.selection.resuming(saved.method, saved.spec, saved.place, running)

    def _place(self, method: AnyMethod) -> Place:
        return self._owner.placement.place(self._owner.parameters.values(), method.spec.node_size)

    def _checkpoint(self, method: AnyMethod) -> Checkpoint:
        shapes = {name: p.shape for name, p in self._owner.parameters.items()}
        self._step.settle()
        spec, place, (whole, served) = method.spec, self._place(method), self._context.store.saved()
        if place.ranges:
            whole = {f: {n: t.view(-1) for n, t in held.items()} for f, held in whole.items()}
        facts = spec.method, str(spec), *place, shapes
        held = method.scalars.to_dict(), whole, served, method.summaries()
        return Checkpoint(*facts, self._meter.counts, *held)
