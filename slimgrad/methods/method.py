"""The two kinds of method.

A method is its equations and the type of its state. Warm-up, exclusion, the guard against inf and
NaN, byte counts and checkpoints are written once, outside it.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, TypeVar

import torch
from torch.optim import Optimizer

from slimgrad.comm.transport import Pending, Transport
from slimgrad.config.settings import Spec
from slimgrad.errors import ConfigError
from slimgrad.layout.buckets import Bucket, Parameter
from slimgrad.layout.gradients import LocalGradients
from slimgrad.layout.state import Roles, roles_of
from slimgrad.methods.scalars import Scalars
from slimgrad.optimizer.ensemble import Optimizers
from slimgrad.optimizer.families import Family, families_of
from slimgrad.optimizer.stepper import Group, Stepper
from slimgrad.work.gradient import GradientWork
from slimgrad.work.pipeline import Collectives
from slimgrad.work.update import UpdateWork
from slimgrad.work.work import Commit

S = TypeVar("S", bound=Spec)
State = TypeVar("State")


@dataclass(frozen=True)
class Traits:
    """What the rest of slimgrad needs to know about a method."""

    over_nodes: bool = False  # It can run on each rank's shard, between nodes.
    local: bool = False  # Each rank's optimizer sees a gradient of its own.
    own_weights: bool = False  # Between steps, the ranks' parameters differ.
    linear: bool = False  # It commutes with scaling, so its gradients keep their loss scale.
    absorbs: bool = False  # It begins with `residual += gradient`, so that can be done early.
    has_momentum: bool = False  # Its state repeats what the optimizer has taken.
    sends_at_rate_zero: bool = False  # Otherwise what a parameter has not sent waits meanwhile.
    # The optimizer moves no weight. Only picks do, and they do not depend on the buckets.
    only_picks: bool = False

    @property
    def follows_optimizer(self) -> bool:
        """Whether it must know who steps each parameter."""
        return self.local or self.has_momentum


class Method(Generic[S, State]):
    spec_type: ClassVar[type[Spec]]
    traits: ClassVar[Traits] = Traits()
    scalars_type: ClassVar[type[Scalars]] = Scalars
    state_type: type[State]  # A dataclass of a bucket's Vectors. See `layout.state`.

    def __init__(self, spec: S, optimizers: Optimizers) -> None:
        if self.traits.local:
            _check_local(spec, optimizers)
        self.spec = spec
        self.optimizers = optimizers  # Their param_groups may be replaced.
        self.scalars = self.scalars_type()

    @property
    def roles(self) -> Roles:
        return roles_of(self.state_type)

    @property
    def amplification(self) -> float:
        """The factor by which it lengthens the optimizer's steps."""
        return 1.0

    def state_for(self, nodes: int) -> type:
        """Return the part of `state_type` that so many nodes use."""
        return self.state_type

    def stats(self) -> dict[str, float]:
        return {}

    def summaries(self) -> dict[str, torch.Tensor]:
        """Return small tensors of state, which start afresh on other ranks."""
        return {}

    def load_summaries(self, saved: dict[str, torch.Tensor]) -> None:
        pass

    def roll_back(self, flag: torch.Tensor) -> None:
        """If the device's flag is set, drop what it keeps outside `state_type`."""

    @classmethod
    def variant(cls, spec: S) -> "type[Method[Any, Any]]":
        """Return the class that runs a spec, if the method's keys choose between several."""
        return cls

    @classmethod
    def why_not_sharded(cls, spec: S) -> str | None:
        """Say why the spec cannot work when each rank updates only its own part of the model."""
        why_not = f"{spec.method} needs a replica on each rank that may differ"
        return why_not if cls.traits.local else None

    @classmethod
    def why_not_over_nodes(cls, spec: S, whole_model: bool) -> str | None:
        """The same for nodes. `whole_model` says that each rank still holds all of the weights."""
        return None if cls.traits.over_nodes else f"{spec.method} cannot run between nodes"

    def bucketed(self, trained: Sequence[Parameter]) -> Sequence[Parameter]:
        """Return those that it works on."""
        return trained

    @property
    def sections(self) -> dict[int | None, int]:
        """Label the optimizer's groups that must not share a bucket. The others have label 0."""
        return {}

    def update_sections(self) -> bool:
        """Before a step, say whether `sections` has changed. It must do so on all ranks at once."""
        return False

    def check_second_reduction(self) -> None:
        """Raise if it cannot follow two reductions before one step of the optimizer."""

    def begin_step(self, step: int) -> None:
        """Prepare for a step, counted from 0 after the warm-up. It may never be committed."""

    def overrides(self, optimizer: Optimizer, group: Group) -> dict[str, Any]:
        """Return the settings with which the optimizer is to step in place of the script's."""
        return {}

    def unexchanged_overrides(self, optimizer: Optimizer, group: Group) -> dict[str, Any]:
        """The same for a step with no reduction behind it, as after inf or NaN."""
        return {}

    def pool_scalars(self, first: Any) -> Scalars:
        """Return those of rank 0's scalars with which a new set of ranks starts."""
        return first


class GradientMethod(Method[S, State]):
    """It replaces the gradient by a reduction, before the optimizer's step."""

    def reduce(self, work: GradientWork, state: State) -> Collectives[Commit]:
        """Exchange one bucket, and return what to do if the whole step proves finite."""
        raise NotImplementedError

    def after_commit(self) -> None:
        """Update `scalars`, once every bucket is committed."""

    def shrink(self) -> Collection[str]:
        """The script has done away with an outlier. Return the fields that grew with it."""
        return self.roles


class UpdateMethod(Method[S, State]):
    """The optimizer steps on the rank's own gradient, and ranks then exchange their updates."""

    traits = Traits(local=True)

    def frozen(self, stepper: Stepper) -> set[str]:
        """Name the parameters whose residual is to wait."""
        return stepper.idle | (set() if self.traits.sends_at_rate_zero else stepper.at_rate_zero)

    def see_gradients(self, buckets: Sequence[Bucket], nodes: int, local: LocalGradients) -> None:
        """Backward has ended. They may hold inf or NaN, and a loss scale."""

    def see_optimizer(self, stepper: Stepper) -> None:
        """This rank's optimizer is about to step. A rank that skips is not told."""

    def before_prepare(self, buckets: Sequence[Bucket], nodes: int) -> None:
        """Some of these, which are all the buckets, are about to be made ready."""

    def prepare(self, work: UpdateWork, state: State) -> None:
        """Make a bucket ready for the optimizer's step."""
        raise NotImplementedError

    def watch_step(self, prepared: Collection[Bucket], buckets: Sequence[Bucket]) -> None:
        """These, of all the buckets, have just been made ready."""

    def exchange(self, work: UpdateWork, state: State) -> Collectives[None]:
        """Exchange a bucket's update, and write its new weights. It may be a dense bucket."""
        raise NotImplementedError

    def revert(self, work: UpdateWork, state: State) -> None:
        """With no other rank, bring back the shared weights. The update so far stays unsent."""
        raise NotImplementedError

    def calibrate(
        self, transport: Transport, trained: Sequence[Parameter]
    ) -> Pending[Pending[None]]:
        """Start what ranks tell each other beside the buckets.

        After them, the first wait is for the other ranks, and the second for the device.
        """
        return lambda: lambda: None

    def end_update(self, kept: bool) -> None:
        """`kept` says that the update was exchanged, and that the device did not halt it."""


class Averaging(GradientMethod[S, State]):
    """Replicas drift apart, and the model to evaluate is their mean."""

    traits = Traits(over_nodes=True, local=True, own_weights=True)

    @classmethod
    def why_not_over_nodes(cls, spec: S, whole_model: bool) -> str | None:
        if not whole_model:
            return f"{spec.method}'s nodes hold different weights, which sharding would not average"
        return super().why_not_over_nodes(spec, whole_model)

    def wants_average(self) -> bool:
        """Say whether the weights are to be averaged after this step of the optimizer."""
        raise NotImplementedError


def _check_local(spec: Spec, optimizers: Optimizers) -> None:
    if Family.SEARCHING in (families := families_of(optimizers)):
        raise ConfigError(
            f"under {spec.method} each rank has its own gradient, so LBFGS would evaluate its "
            "closure a different number of times on each. Use auto."
        )
    if Family.SHARDED in families:
        raise ConfigError(
            f"under {spec.method} each rank has its own gradient, and ZeroRedundancyOptimizer "
            "would use only one rank's for each parameter. Use auto or topk."
        )
