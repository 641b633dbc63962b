"""One method on one model: attaching it, keeping up with the script's changes, and removing it."""

import weakref
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import ClassVar

import torch
from torch.optim import Optimizer

from slimgrad import kernels
from slimgrad.comm.transport import Transport
from slimgrad.config.names import matching
from slimgrad.config.settings import Spec
from slimgrad.diagnostics.health import Health
from slimgrad.diagnostics.meter import Meter
from slimgrad.drivers.announcement import announce, announce_alone
from slimgrad.drivers.divergence import Divergence
from slimgrad.drivers.driver import Context, Engine
from slimgrad.drivers.falling_behind import FallingBehind
from slimgrad.drivers.health_line import HealthLine
from slimgrad.drivers.outliers import Outliers
from slimgrad.drivers.rollback import Rollback
from slimgrad.drivers.selection import AnyMethod, Selection
from slimgrad.drivers.step import Observer, Step
from slimgrad.errors import ConfigError
from slimgrad.layout.buckets import Bucket, Parameter
from slimgrad.layout.state import Served, Whole, roles_of
from slimgrad.logs import log
from slimgrad.methods.auto import advice
from slimgrad.methods.blockwise import Blockwise
from slimgrad.optimizer.ensemble import Optimizers, OptimizersLike
from slimgrad.optimizer.hooks import Following
from slimgrad.optimizer.state import average_over_ranks, drop_foreign_momentum
from slimgrad.patching import before_exit

MOST_RANKS = 4096


class Synchronizer(Observer):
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
        self.optimizers, engine = Optimizers(optimizers), engine or Engine()
        self.meter, self._installed, self._attached = Meter(transport), ExitStack(), False
        self.selection = Selection(spec, self.optimizers, engine, self.meter)
        self.placement = self.selection.placement
        self.selection.see_names(engine.names or [parameter.name for parameter in parameters])
        method = self.selection.first()
        between, inside = self.placement.connect(method.spec.node_size)
        health = Health(warns=transport.rank == 0, device=lambda: self.context.device)
        self.context: Context = Context(
            engine,
            self.meter,
            between,
            health,
            self.placement.store(method),
            self.optimizers,
            inside,
        )
        self.step = step = Step(method, self.context, self._adopt)
        self._outliers, self._rollback = Outliers(self.context, step), Rollback(self.context, step)
        divergence = Divergence(self.context, step, self.require_common_gradients)
        step.observers += self._outliers, self, self._rollback, divergence
        self.restored = False  # Whether a state has been loaded, or given up for lost.
        self._following: Following | None = None
        self._unknown: list[Optimizer] = []  # To adopt at the next reduction.
        self._has_loaded = True  # Whether an optimizer's state may have come from a checkpoint.
        self.regroup(parameters, trained)

    @property
    def method(self) -> AnyMethod:
        return self.step.driver.method

    def is_alone(self) -> bool:
        """Say, and log, whether there is no other node. Adapters then leave the engine stock."""
        if alone := self.context.meter.size == 1:
            announce_alone(self.context)
        return alone

    def attach(self) -> None:
        """Follow the optimizers' steps, and log what is compressed. All ranks call it."""
        context, members, undo = self.context, self.optimizers.members, self._installed.callback
        if context.engine.steps_in_parts:
            undo(members[0].register_step_pre_hook(self.step.before_part).remove)
        else:
            self._following = Following(
                self.step, members, lambda: {p.held for p in context.trained}, self._on_load
            )
            undo(self._following.remove)
        undo(weakref.finalize(self, self.meter.log_savings))
        undo(before_exit(self.step.leave, context.engine.shutdowns))
        if context.engine.logs_health:
            self.step.observers.append(HealthLine(context, self.step))
            self.step.observers += [FallingBehind(self.step)] * (self.meter.rank == 0)
        self.step.driver.attach()
        self._attached = True
        if self.meter.rank == 0:
            self._announce()
        for call in self.on_attach:
            call(self)

    def remove(self) -> None:
        """Leave every rank with the same weights and optimizer, and undo `attach`. All call it."""
        self.require_no_gradients("slimgrad cannot be removed")
        self.step.check_messages()
        self._make_ranks_alike(self.step.reduced)
        self.step.close()
        self._installed.close()
        self._attached = False
        kernels.stop_threads()

    def regroup(
        self, parameters: Sequence[Parameter], trained: Sequence[str] | None = None
    ) -> None:
        """Change the parameters, between steps and on every rank. State follows their names."""
        context, spec = self.context, self.method.spec
        if not (context.engine.sharded or context.engine.steps_in_parts):
            groups = self.optimizers.groups()  # Only the engine knows those of its master copies.
            parameters = [
                p.in_group(groups.get(p.held)) if p.model is None else p for p in parameters
            ]
        by_name = {parameter.name: parameter for parameter in parameters}
        chosen = by_name.keys() if trained is None else set(trained)
        active = [parameter for parameter in parameters if parameter.name in chosen]
        buckets = self.plan(self.method, list(by_name), active)
        self.step.driver.reveal()
        self.parameters, context.trained = by_name, active
        context.buckets, context.unoptimized = buckets
        context.shards = self.placement.shards(active, spec.node_size)
        context.replica = self.placement.replica(spec, active, context.inside)
        few = self.selection.dense_below
        if not self.restored and any(bucket.size < few for bucket in context.buckets):
            self.method.scalars.dense_below = few  # A resumed run goes on as it began.
        self._groups = len(self.optimizers.param_groups)
        self.step.reset()

    def plan(
        self, method: AnyMethod, names: list[str], trained: list[Parameter]
    ) -> tuple[list[Bucket], list[Bucket]]:
        """Return what `Placement.buckets` does, or raise ConfigError. It changes nothing."""
        for parameter in trained:
            if not parameter.weights.is_floating_point():
                raise ConfigError(
                    f"parameter '{parameter.name}' is {parameter.weights.dtype}, and only real "
                    "floating point is supported. Store it with torch.view_as_real."
                )
        if method.traits.follows_optimizer and trained and all(p.group is None for p in trained):
            raise ConfigError(
                f"{method.spec.method} follows the optimizer, and this one has none of the trained "
                f"parameters, such as '{trained[0].name}'. Give slimgrad the model's own optimizer."
            )
        engine = self.context.engine
        dense = matching(method.spec.exclude, engine.names or names).union(engine.dense)
        few = method.scalars.dense_below if self.restored else self.selection.dense_below
        return self.placement.buckets(method, trained, dense, int(few))

    def replan(self) -> None:
        self.regroup(list(self.parameters.values()), [p.name for p in self.context.trained])

    def use(self, method: AnyMethod, whole: Whole, served: Served) -> None:
        """Go on with this method, from this state. `replan` must follow."""
        context = self.context
        if method.spec.node_size != self.method.spec.node_size:
            context.meter, context.inside = self.placement.connect(method.spec.node_size)
        if method is not self.method:
            self.step.use(method, attach=self._attached)
        context.store = self.placement.store(method, whole, served)

    def average_parameters(self) -> None:
        self.step.driver.average()

    @torch.no_grad()
    def join_moments(self) -> None:
        """Give a node's copies the same momentum, or dense steps would part them.

        As a residual, it is drained only on the rank that works on those rows.
        """
        replica, trained = self.context.replica, self.context.trained
        if not (replica and isinstance(self.method, Blockwise) and self.method.residual_key):
            return
        pairs = list(zip(trained, self.method.in_optimizer(trained), strict=True))
        # A rank that lacks a tensor cannot know the type of its moments.
        joined = {
            p.name: (torch.zeros_like(p.weights) if m is None else m).float() for p, m in pairs
        }
        replica.join(joined)
        for p, momentum in pairs:
            if momentum is not None:
                momentum.copy_(joined[p.name])

    def stats(self) -> dict[str, float]:
        self.step.settle()
        return self.step.stats()

    def state_bytes(self) -> int:
        """Return the memory that the method's state takes once it is all in use."""
        fields = roles_of(self.method.state_for(self.context.meter.size))
        driver = self.step.driver
        return self.context.store.size(driver.entries_held, fields) + driver.other_bytes

    def require_no_gradients(self, complaint: str) -> None:
        if self.step.in_flight:
            raise RuntimeError(
                f"{complaint} while gradients are in flight; "
                "do it after optimizer.step() and before the next backward()"
            )

    def require_common_gradients(self, reason: str) -> None:
        """Between steps, leave a method whose gradients are local, or raise. All ranks call it."""
        if self.method.traits.local:
            self.selection.require_common_gradients(reason, self.method)
            self._choose_anew(gradients=False)

    def before_reduction(self) -> None:
        """Take in what the script has changed since the last step."""
        if self.step.driver.in_update:
            return
        changed = bool(self._unknown) or self._groups != len(self.optimizers.param_groups)
        if self._outliers.drops_often:
            changed |= self.selection.require_dense()
        if changed or self.selection.rules_out(self.method):
            self._choose_anew(gradients=False)
        elif self.method.update_sections():
            self.replan()
        if self._following:
            self._following.follow(self.optimizers.members)
            if self._has_loaded and self.method.traits.local:
                drop_foreign_momentum(self.optimizers)
            self._has_loaded = False

    def _on_load(self, _: Optimizer) -> None:
        self._has_loaded = True
        self._rollback.see_optimizer_loaded()

    def _adopt(self, optimizer: Optimizer, now: bool) -> None:
        self._unknown += [] if optimizer in self._unknown else [optimizer]
        if now:
            self._choose_anew(gradients=True)
            self.step.agree()

    def _choose_anew(self, gradients: bool) -> None:
        """`gradients` says that local ones are waiting for an optimizer."""
        while self._unknown:
            self.optimizers.add(self._unknown.pop(0))
        if (method := self.selection.anew(self.method)) is not self.method:
            self._make_ranks_alike(gradients)
            self.use(method, {}, {})
            self.meter.log.info(f"auto goes on with {method.spec}")
            self.selection.tell_reason()
        method.update_sections()
        self.replan()

    def _make_ranks_alike(self, gradients: bool) -> None:
        for observer in self.step.observers:
            observer.before_switch()
        self.step.before_accumulating()
        self.average_parameters()
        if self._attached and self.method.traits.local:
            self.join_moments()
            holders = self.context.holders.transport
            for member in self.optimizers.members:
                average_over_ranks(member, holders, self.context.device, gradients)

    def _announce(self) -> None:
        spec, given, engine = self.method.spec, self.selection.given, self.context.engine
        announce(self.method, self.context, self.state_bytes())
        self.selection.tell_reason()
        if not given.node_size:
            engine.hosts.warn_if_unequal()
        self.step.overrides.announce(spec)
        if spec is given and (better := advice(spec, self.optimizers, engine.sharded)):
            log.warning(better)
