"""The lifecycle of one method on one model: attach, step, save, load, resize and remove."""

import logging
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any, ClassVar

from slimgrad import kernels
from slimgrad.checkpoint import files, resizing
from slimgrad.checkpoint.consolidation import Consolidation, Source
from slimgrad.checkpoint.format import Checkpoint, Place, Ranges
from slimgrad.comm.ballot import Ballot
from slimgrad.comm.rounds import wait_until
from slimgrad.comm.transport import Transport
from slimgrad.config.names import matching
from slimgrad.config.settings import Spec
from slimgrad.diagnostics.health import Health
from slimgrad.diagnostics.meter import Meter
from slimgrad.drivers.adaptation import Adaptation
from slimgrad.drivers.announcement import announce, announce_alone, announce_loss
from slimgrad.drivers.choice import Choice
from slimgrad.drivers.driver import Context, Engine
from slimgrad.drivers.placement import Placement
from slimgrad.drivers.step import Step
from slimgrad.errors import ConfigError
from slimgrad.layout.buckets import Bucket, Parameter
from slimgrad.layout.state import Served, Store, Whole, roles_of
from slimgrad.methods.auto import CHOICES, advice
from slimgrad.methods.method import Local, Method
from slimgrad.optimizer.ensemble import Optimizers, OptimizersLike
from slimgrad.optimizer.state import (
    average_over_ranks,
    load_local,
    local_state,
)

log = logging.getLogger("slimgrad")

MOST_RANKS = 4096
_HANDFUL = "dense_below"  # Among the method's scalars.
_ALONE = 60  # Seconds for which rank 0 waits for the others to call save().


class Synchronizer:
    """An adapter makes one, attaches it, and hands each step's gradients to `step`.

    Args:
        parameters: all that may ever be trained, in the order of the forward pass.
        trained: the names of those that have gradients for now, or None for all.
    """

    on_attach: ClassVar[list[Callable[["Synchronizer"], None]]] = []  # For the runners.

    def __init__(
        self,
        spec: Spec,
        transport: Transport,
        optimizers: OptimizersLike | Optimizers,
        parameters: Sequence[Parameter],
        trained: Sequence[str] | None = None,
        engine: Engine | None = None,
    ) -> None:
        if transport.size > MOST_RANKS:
            raise ConfigError(
                f"{transport.size:,} ranks are more than the {MOST_RANKS:,} that slimgrad takes in "
                "one group. Use fewer data-parallel ranks."
            )
        self.optimizers, self._engine = Optimizers(optimizers), engine or Engine()
        self.meter, self._installed, self._attached = Meter(transport), ExitStack(), False
        self._placement = Placement(self._engine, self.meter)
        self._choice = Choice(spec, self.optimizers, self._placement, self._engine.sharded)
        method = self._choice.first()
        between, inside = self._placement.connect(method.spec.node_size)
        health = Health(warns=transport.rank == 0, device=lambda: self.context.device)
        store = self._store(method, {}, {})
        self.context: Context = Context(
            self._engine, self.meter, between, health, store, self.optimizers, inside
        )
        self.adaptation = Adaptation(self, self._choice)
        self.step = Step(method, self.context, self.adaptation)
        self.restored = False  # Whether a state has been loaded, or given up for lost.
        self._meeting: Ballot | None = None
        self.regroup(parameters, trained)

    @property
    def method(self) -> Method[Any, Any]:
        return self.step.driver.method

    def is_alone(self) -> bool:
        """Say, and log, whether there is no other node. Adapters then leave the engine stock."""
        if (alone := self.context.meter.size == 1) and self.meter.rank == 0:
            announce_alone(self.context)
        return alone

    def attach(self) -> None:
        """Follow the optimizers' steps, and log what is compressed. All ranks call it."""
        if not self._engine.steps_in_parts:
            self._installed.callback(self.adaptation.follow())
        self._installed.callback(weakref.finalize(self, self.meter.log_savings))
        self.step.driver.attach()
        self._attached = True
        self._meeting = self.context.ballot("meeting")
        if self.meter.rank == 0:
            self._announce()
        for call in self.on_attach:
            call(self)

    def remove(self) -> None:
        """Leave every rank with the same weights and optimizer, and undo `attach`. All call it."""
        self._require_no_gradients("slimgrad cannot be removed")
        self.step.stepping.catch_up()
        self.step.stepping.before_reduction()
        self.step.check_messages()
        while self.context.observers:
            self.context.observers.pop().close()
        self.average_parameters()
        if self._attached:
            self._make_optimizers_alike(self.step.reduced)
        self.step.close()
        self._installed.close()
        self._attached, self._meeting = False, None
        kernels.stop_threads()

    def regroup(
        self, parameters: Sequence[Parameter], trained: Sequence[str] | None = None
    ) -> None:
        """Change the parameters, between steps and on every rank. State follows their names."""
        if not (self._engine.sharded or self._engine.steps_in_parts):
            groups = self.optimizers.groups()  # Only the engine knows those of its master copies.
            parameters = [
                p.in_group(groups.get(p.held)) if p.model is None else p for p in parameters
            ]
        by_name = {parameter.name: parameter for parameter in parameters}
        chosen = by_name.keys() if trained is None else set(trained)
        active = [parameter for parameter in parameters if parameter.name in chosen]
        buckets, orphans = self._plan(self.method, list(by_name), active)
        self.step.driver.reveal()
        self._parameters, self.context.trained, self.context.buckets = by_name, active, buckets
        self.context.orphans = orphans
        if not self.restored and any(bucket.size < self._choice.handful for bucket in buckets):
            # So that a resumed run goes on as it began.
            self.method.scalars[_HANDFUL] = float(self._choice.handful)
        inside = self.context.inside
        self.context.replica = self._placement.replica(self.method.spec, active, inside)
        self.step.reset()

    def replan(self) -> None:
        self.regroup(list(self._parameters.values()), [p.name for p in self.context.trained])

    def switch(self, method: Method[Any, Any], gradients: bool) -> None:
        """Go on with another method, from no state. `gradients` are local, and yet to be used."""
        self.average_parameters()
        self._make_optimizers_alike(gradients)
        self.step.use(method, attach=self._attached)
        self.context.store = self._store(method, {}, {})

    def resize(self, transport: Transport) -> None:
        """Go on with another set of ranks, and share the state out among them. All call it."""
        own = self.snapshot()
        self.step.driver.detach()
        self.step.stepping.part()
        self.meter.connect(transport)
        self._meeting = self.context.ballot("meeting")
        self.restore(self.consolidation.resize(own))
        self.step.driver.attach()

    def average_parameters(self) -> None:
        self.step.driver.average()

    def stats(self) -> dict[str, float]:
        self.step.stepping.settle()
        return self.meter.counts | self.context.health.stats() | self.method.stats()

    def state_bytes(self) -> int:
        """Return the memory that the method's state takes once it is all in use."""
        fields = roles_of(self.method.state_for(self.context.meter.size))
        return self.context.store.size(self.step.driver.entries_held, fields)

    def entry(self) -> dict[str, Any]:
        """Return all that this rank would lose in a restart."""
        return {"state": self.state_dict(), "optimizer": self.own_optimizer()}

    def gather(self) -> dict[str, Any]:
        """Give rank 0 the content of a file with every rank's entry. All ranks call it."""
        self.step.stepping.catch_up()
        self._meet()
        self.step.check_messages()
        self.average_parameters()
        return self.consolidation.gather(self.entry)

    def save(self, path: Path) -> None:
        self.consolidation.write(path, self.gather())

    def load(self, source: Source, settings: bool = True) -> None:
        self.take_up(*self.consolidation.load(source), settings)

    def take_up(self, state: Checkpoint, optimizer: dict[str, Any] | None, settings: bool) -> None:
        """`settings` says whether the optimizers' rates and the like are loaded too."""
        if optimizer is not None:
            self.consolidation.everywhere(lambda: load_local(self.optimizers, optimizer, settings))
        self.restore(state)

    def tell_loss(self, advice: str) -> None:
        """The run resumes without the method's state."""
        if self.meter.rank == 0:
            announce_loss(self.method, advice)

    def state_dict(self) -> dict[str, Any]:
        self.average_parameters()
        return self.snapshot().to_dict(copy=False)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Replace this rank's state, or raise ConfigError and change nothing."""
        self.restore(self.check_state(state))

    def snapshot(self) -> Checkpoint:
        """Return a copy of this rank's state. It needs no other rank."""
        self._require_no_gradients("state cannot be saved")
        if self.step.driver.in_update:
            raise RuntimeError(
                "state cannot be saved while optimizer.step() is running. Save between steps: "
                "in a signal handler, set a flag for the loop to see."
            )
        self.step.driver.reveal()
        return self._checkpoint(self.method).copy()

    def own_optimizer(self) -> dict[str, Any] | None:
        """Scripts save rank 0's optimizer alone, which is enough only if all ranks' are equal."""
        return files.plain(local_state(self.optimizers)) if isinstance(self.method, Local) else None

    def check_state(self, state: Mapping[str, Any], any_rank: bool = False) -> Checkpoint:
        """Return a copy of a saved state, or raise ConfigError if it cannot be loaded."""
        self._require_no_gradients("state cannot be loaded")
        saved = Checkpoint.from_dict(state)
        method = self._choice.resuming(saved, self.method)
        saved.check_fits(self._checkpoint(method), method.roles)
        if method is not self.method:
            self._plan(method, list(self._parameters), self.context.trained)
        if not any_rank:
            saved.check_place(self._place(method))
        return saved

    def needs_nodes(self, state: Mapping[str, Any]) -> bool:
        """Say whether `auto` saved it between nodes, with a method that cannot run in this run."""
        saved = Checkpoint.from_dict(state)
        ours = self._choice.is_auto and saved.method in CHOICES and saved.node_size > 1
        return ours and self._choice.resuming(saved, self.method).spec.method != saved.method

    def place_for(self, saved: Checkpoint) -> Place:
        """Return what this rank will hold, once it has taken up a state like this one."""
        return self._place(self._choice.resuming(saved, self.method))

    def pool(self, states: Iterable[Checkpoint], ranges: Ranges) -> Checkpoint:
        """Return what the ranks' states come to, for `hand_out` to give to other ranks."""
        states = iter(states)
        method = self._choice.resuming(first := next(states), self.method)
        pooled = resizing.pool(chain([first], states), method.roles, ranges)
        return replace(pooled, scalars=method.pool_scalars(pooled.scalars))

    def restore(self, saved: Checkpoint | None) -> None:
        """Take up what `check_state` returned. With None, zero the state but count on."""
        self.step.driver.reveal()
        saved = saved or replace(
            self._checkpoint(self.method), state={}, served_state={}, scalars={}, summaries={}
        )
        if (method := self._choice.resuming(saved, self.method)) is not self.method:
            context = self.context
            context.meter, context.inside = self._placement.connect(method.spec.node_size)
            self.step.use(method, attach=self._attached)
            if self.meter.rank == 0:
                log.info(f"auto resumes as {method.spec}, the spec of the saved state")
        self.context.store = self._store(method, saved.state, saved.served_state)
        method.scalars = saved.scalars
        method.load_summaries(saved.summaries)
        self.step.stepping.settle()
        self.meter.counts.update(saved.stats)
        self.step.driver.on_load()
        self.step.stepping.on_load()
        self.restored = True
        self.replan()

    @property
    def consolidation(self) -> Consolidation:
        """Its traffic is not counted."""
        return Consolidation(self, self.meter.transport, self.context.device)

    def _make_optimizers_alike(self, gradients: bool) -> None:
        if isinstance(self.method, Local):
            holders = self.context.meter if self._engine.nodes else self.meter
            for member in self.optimizers.members:
                average_over_ranks(member, holders.transport, self.context.device, gradients)

    def _meet(self) -> None:
        """Or rank 0's collectives would be matched with whatever the others do next."""
        if self._meeting:
            ticket = self._meeting.cast(0)
            if self.meter.rank == 0 and not wait_until(ticket.ready, _ALONE):
                raise RuntimeError(
                    f"save() was called on rank 0, but for {_ALONE} seconds not on all others. "
                    "Call it on every rank: only rank 0 writes. If some come late, wait for them "
                    "in a barrier first."
                )
            ticket.votes()

    def _plan(
        self, method: Method[Any, Any], names: list[str], trained: list[Parameter]
    ) -> tuple[list[Bucket], list[Bucket]]:
        for parameter in trained:
            if not parameter.weights.is_floating_point():
                raise ConfigError(
                    f"parameter '{parameter.name}' is {parameter.weights.dtype}, and only real "
                    "floating point is supported. Store it with torch.view_as_real."
                )
        if method.follows_optimizer and trained and all(p.group is None for p in trained):
            raise ConfigError(
                f"{method.spec.method} follows the optimizer, and this one has none of the trained "
                f"parameters, such as '{trained[0].name}'. Give slimgrad the model's own optimizer."
            )
        excluded = matching(method.spec.exclude, self._engine.names or names)
        dense = excluded.union(self._engine.dense)
        few = method.scalars.get(_HANDFUL, 0) if self.restored else self._choice.handful
        return self._placement.buckets(method, trained, dense, int(few))

    def _store(self, method: Method[Any, Any], whole: Whole, served: Served) -> Store:
        narrow = ("residual",) if self._engine.narrow_residual else ()
        node, nodes = (n // method.spec.node_size for n in (self.meter.rank, self.meter.size))
        return Store(node, nodes, method.roles, whole, served, narrow)

    def _place(self, method: Method[Any, Any]) -> Place:
        return self._placement.place(self._parameters.values(), method.spec.node_size)

    def _checkpoint(self, method: Method[Any, Any]) -> Checkpoint:
        shapes = {name: p.shape for name, p in self._parameters.items()}
        self.step.stepping.settle()
        spec, place, (whole, served) = method.spec, self._place(method), self.context.store.saved()
        if place.ranges:
            whole = {f: {n: t.view(-1) for n, t in held.items()} for f, held in whole.items()}
        facts = spec.method, str(spec), *place, shapes
        held = method.scalars, whole, served, method.summaries()
        return Checkpoint(*facts, self.meter.counts, *held)

    def _announce(self) -> None:
        spec, given = self.method.spec, self._choice.given
        announce(self.method, self.context, self.state_bytes())
        if self._choice.is_auto and not given.node_size:
            self._engine.hosts.warn_if_unequal()
        self.step.stepping.cap.tell()
        if spec is given and (better := advice(spec, self.optimizers, self._engine.sharded)):
            log.warning(f"warning: {better}")

    def _require_no_gradients(self, complaint: str) -> None:
        if self.step.in_flight:
            raise RuntimeError(
                f"{complaint} while gradients are in flight; "
                "do it after optimizer.step() and before the next backward()"
            )
