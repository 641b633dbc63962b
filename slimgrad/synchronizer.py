"""The lifecycle of one method on one optimizer: attach, step, save, load, resize and remove."""

import logging
import weakref
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

import torch

from slimgrad import kernels
from slimgrad.checkpoint import files, resizing
from slimgrad.checkpoint.consolidation import Consolidation
from slimgrad.checkpoint.format import Checkpoint, Place, Ranges
from slimgrad.comm.transport import Transport
from slimgrad.config.names import matching
from slimgrad.config.settings import Spec
from slimgrad.diagnostics.health import Health
from slimgrad.diagnostics.meter import Meter
from slimgrad.drivers.announcement import announce, announce_alone
from slimgrad.drivers.driver import Context, Engine
from slimgrad.drivers.placement import Placement
from slimgrad.drivers.step import Step
from slimgrad.errors import ConfigError
from slimgrad.layout.buckets import Bucket, Parameter
from slimgrad.layout.state import Served, Store, Whole
from slimgrad.methods.auto import CHOICES, AutoSpec, advice, choose
from slimgrad.methods.method import Local, Method
from slimgrad.methods.registry import method_type, parse_spec
from slimgrad.optimizer.hooks import StepHooks
from slimgrad.optimizer.state import average_over_ranks, load_local, local_state

log = logging.getLogger("slimgrad")

MOST_RANKS = 4096


class Synchronizer:
    """An adapter makes one, attaches it, and hands each step's gradients to `step`.

    Args:
        parameters: all that may ever be trained, in the order of the forward pass.
        trained: the names of those that have gradients for now, or None for all.
    """

    def __init__(
        self,
        spec: Spec,
        transport: Transport,
        optimizer: torch.optim.Optimizer,
        parameters: Sequence[Parameter],
        trained: Sequence[str] | None = None,
        engine: Engine | None = None,
    ) -> None:
        if transport.size > MOST_RANKS:
            raise ConfigError(
                f"{transport.size:,} ranks are more than the {MOST_RANKS:,} that slimgrad takes in "
                "one group. Use fewer data-parallel ranks."
            )
        self._given, self._optimizer, self._engine = spec, optimizer, engine or Engine()
        self.meter, self._installed, self._attached = Meter(transport), ExitStack(), False
        self._placement = Placement(self._engine, self.meter)
        method = self._build(self._settled(choose(spec, optimizer, self._engine.sharded)))
        between, inside = self._placement.connect(method.spec.node_size)
        health, store = Health(warns=transport.rank == 0), self._store(method, {}, {})
        self._context = Context(self._engine, self.meter, between, health, store, inside)
        self.step = Step(method, self._context, self._replan)
        self.regroup(parameters, trained)

    @property
    def method(self) -> Method[Any, Any]:
        return self.step.driver.method

    def is_alone(self) -> bool:
        """Say, and log, whether there is no other node. Adapters then leave the engine stock."""
        if (alone := self._context.meter.size == 1) and self.meter.rank == 0:
            announce_alone(self._context)
        return alone

    def attach(self) -> None:
        """Follow the optimizer's steps, and log what is compressed. All ranks call it."""
        if not self._engine.steps_in_parts:
            self._installed.callback(StepHooks(self._optimizer, self.step).remove)
        self._installed.callback(weakref.finalize(self, self.meter.log_savings))
        self.step.driver.attach()
        self._attached = True
        if self.meter.rank == 0:
            self._announce()

    def remove(self) -> None:
        """Leave every rank with the same weights and optimizer, and undo `attach`. All call it."""
        self._require_no_gradients("slimgrad cannot be removed")
        self.average_parameters()
        if self._attached and isinstance(self.method, Local):
            holders = self._context.meter if self._engine.nodes else self.meter
            transport, device = holders.transport, self._context.device
            average_over_ranks(self._optimizer, transport, device, gradients=self.step.reduced)
        self.step.close()
        self._installed.close()
        self._attached = False
        kernels.stop_threads()

    def regroup(
        self, parameters: Sequence[Parameter], trained: Sequence[str] | None = None
    ) -> None:
        """Change the parameters, between steps and on every rank. State follows their names."""
        by_name = {parameter.name: parameter for parameter in parameters}
        chosen = by_name.keys() if trained is None else set(trained)
        active = [parameter for parameter in parameters if parameter.name in chosen]
        buckets = self._plan(self.method, list(by_name), active)
        self.step.driver.reveal()
        self._parameters, self._context.trained, self._context.buckets = by_name, active, buckets
        inside = self._context.inside
        self._context.replica = self._placement.replica(self.method.spec, active, inside)
        self.step.reset()

    def resize(self, transport: Transport) -> None:
        """Go on with another set of ranks, and share the state out among them. All call it."""
        own = self.snapshot()
        self.step.driver.detach()
        self.meter.connect(transport)
        self.restore(self._consolidation.resize(own))
        self.step.driver.attach()

    def average_parameters(self) -> None:
        self.step.driver.average()

    def stats(self) -> dict[str, float]:
        return self.meter.counts | self._context.health.stats()

    def state_bytes(self) -> int:
        """Return the memory that the method's state takes once it is all in use."""
        return self._context.store.size(self.step.driver.entries_held)

    def save(self, path: Path) -> None:
        self.average_parameters()
        self._consolidation.save(
            path, lambda: {"state": self.state_dict(), "optimizer": self.own_optimizer()}
        )

    def load(self, path: Path) -> None:
        state, optimizer = self._consolidation.load(path)
        if optimizer is not None:
            self._consolidation.everywhere(lambda: load_local(self._optimizer, optimizer))
        self.restore(state)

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
        return files.plain(local_state(self._optimizer)) if isinstance(self.method, Local) else None

    def check_state(self, state: Mapping[str, Any], any_rank: bool = False) -> Checkpoint:
        """Return a copy of a saved state, or raise ConfigError if it cannot be loaded."""
        self._require_no_gradients("state cannot be loaded")
        saved = Checkpoint.from_dict(state)
        method = self._method_for(saved)
        saved.check_fits(self._checkpoint(method), method.roles)
        if method is not self.method:
            self._plan(method, list(self._parameters), self._context.trained)
        if not any_rank:
            saved.check_place(self._place(method))
        return saved

    def needs_nodes(self, state: Mapping[str, Any]) -> bool:
        """Say whether `auto` saved it between nodes, with a method that cannot run in this run."""
        saved = Checkpoint.from_dict(state)
        ours = isinstance(self._given, AutoSpec) and saved.method in CHOICES and saved.node_size > 1
        return ours and self._method_for(saved).spec.method != saved.method

    def place_for(self, saved: Checkpoint) -> Place:
        """Return what this rank will hold, once it has taken up a state like this one."""
        return self._place(self._method_for(saved))

    def pool(self, states: Iterable[Checkpoint], ranges: Ranges) -> Checkpoint:
        """Return what the ranks' states come to, for `hand_out` to give to other ranks."""
        states = iter(states)
        method = self._method_for(first := next(states))
        pooled = resizing.pool(chain([first], states), method.roles, ranges)
        return replace(pooled, scalars=method.pool_scalars(pooled.scalars))

    def restore(self, saved: Checkpoint | None) -> None:
        """Take up what `check_state` returned. With None, zero the state but count on."""
        self.step.driver.reveal()
        saved = saved or replace(
            self._checkpoint(self.method), state={}, served_state={}, scalars={}
        )
        if (method := self._method_for(saved)) is not self.method:
            context = self._context
            context.meter, context.inside = self._placement.connect(method.spec.node_size)
            self.step.use(method, attach=self._attached)
            if self.meter.rank == 0:
                log.info(f"auto resumes as {method.spec}, the spec of the saved state")
        self._context.store = self._store(method, saved.state, saved.served_state)
        method.scalars = saved.scalars
        self.meter.counts.update(saved.stats)
        self.step.driver.on_load()
        self._replan()

    @property
    def _consolidation(self) -> Consolidation:
        """Its traffic is not counted."""
        return Consolidation(self, self.meter.transport, self._context.device)

    def _replan(self) -> None:
        self.regroup(list(self._parameters.values()), [p.name for p in self._context.trained])

    def _build(self, spec: Spec) -> Method[Any, Any]:
        self._placement.check(spec)
        return method_type(spec)(spec, self._optimizer)

    def _settled(self, spec: Spec, saved: Place | None = None) -> Spec:
        if not isinstance(self._given, AutoSpec):
            return spec
        node_size = self._placement.node_size(spec, self._given.node_size, saved)
        return replace(spec, node_size=node_size)

    def _method_for(self, saved: Checkpoint) -> Method[Any, Any]:
        if isinstance(self._given, AutoSpec) and saved.method in CHOICES:
            spec = self._settled(self._given.resuming(parse_spec(saved.spec)), saved.place)
            impossible = self._engine.sharded and method_type(spec).why_not_sharded(spec)
            if spec != self.method.spec and not impossible:
                return self._build(spec)
        return self.method

    def _plan(
        self, method: Method[Any, Any], names: list[str], trained: list[Parameter]
    ) -> list[Bucket]:
        for parameter in trained:
            if not parameter.weights.is_floating_point():
                raise ConfigError(
                    f"parameter '{parameter.name}' is {parameter.weights.dtype}, and only real "
                    "floating point is supported. Store it with torch.view_as_real."
                )
        method.check_parameters(trained)
        excluded = matching(method.spec.exclude, self._engine.names or names)
        return self._placement.buckets(method, trained, excluded.union(self._engine.dense))

    def _store(self, method: Method[Any, Any], whole: Whole, served: Served) -> Store:
        narrow = ("residual",) if self._engine.narrow_residual else ()
        node, nodes = (n // method.spec.node_size for n in (self.meter.rank, self.meter.size))
        return Store(node, nodes, method.roles, whole, served, narrow)

    def _place(self, method: Method[Any, Any]) -> Place:
        return self._placement.place(self._parameters.values(), method.spec.node_size)

    def _checkpoint(self, method: Method[Any, Any]) -> Checkpoint:
        shapes = {name: p.shape for name, p in self._parameters.items()}
        spec, place, (whole, served) = method.spec, self._place(method), self._context.store.saved()
        if place.ranges:
            whole = {f: {n: t.view(-1) for n, t in held.items()} for f, held in whole.items()}
        facts = spec.method, str(spec), *place, shapes
        return Checkpoint(*facts, self.meter.counts, method.scalars, whole, served)

    def _announce(self) -> None:
        spec = self.method.spec
        announce(self.method, self._context, self.state_bytes())
        if isinstance(self._given, AutoSpec) and not self._given.node_size:
            self._engine.hosts.warn_if_unequal()
        self.step.cap.tell()
        if spec is self._given and (better := advice(spec, self._optimizer, self._engine.sharded)):
            log.warning(f"warning: {better}")

    def _require_no_gradients(self, complaint: str) -> None:
        if self.step.in_flight:
            raise RuntimeError(
                f"{complaint} while gradients are in flight; "
                "do it after optimizer.step() and before the next backward()"
            )
