"""What the synchronizer asks of a driver, and what it gives it."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass, field
from itertools import chain
from typing import Any, Generic, TypeVar

import torch

from slimgrad.comm.nodes import Hosts, Nodes
from slimgrad.comm.owners import ToOwners
from slimgrad.comm.side_channel import SideChannel
from slimgrad.comm.transport import Transport
from slimgrad.diagnostics.health import Health
from slimgrad.diagnostics.meter import Meter
from slimgrad.drivers.history import History
from slimgrad.drivers.verdict import Outstanding
from slimgrad.kernels.reports import Reports
from slimgrad.layout.buckets import Bucket, Parameter
from slimgrad.layout.gradients import Gradients, LocalGradients
from slimgrad.layout.overlaps import Overlaps
from slimgrad.layout.scaling import scale_if
from slimgrad.layout.scratch import Scratch
from slimgrad.layout.state import Store
from slimgrad.methods.method import Method
from slimgrad.optimizer.ensemble import Optimizers
from slimgrad.optimizer.stepper import Stepper
from slimgrad.work.copies import Copies
from slimgrad.work.mirror import Mirror
from slimgrad.work.replica import Replica
from slimgrad.work.work import Resources

M = TypeVar("M", bound=Method[Any, Any])


@dataclass(frozen=True)
class Engine:
    """What an adapter says about its engine."""

    # Opens a second transport over the same ranks, for a thread. With none, one rank alone cannot
    # ask for the mean of the replicas.
    background: Callable[[], AbstractContextManager[Transport]] | None = None
    side_channel: SideChannel | None = None  # With none, a deadlock goes unnoticed.
    shutdowns: Sequence[tuple[object, str]] = ()  # The functions that end its communication.
    before_update: Callable[[], None] = lambda: None  # Told first, so that it can still reduce.
    after_update: Callable[[], None] = lambda: None  # Told once the weights are exchanged.
    reduces_in_step: bool = False  # Whether the optimizer's step begins with the reduction.
    sharded: bool = False  # Whether one optimizer is spread over all ranks.
    stage: int = 0  # Of ZeRO, or 3 for FSDP2.
    overlaps_backward: bool = True  # Whether gradients can leave during the backward pass.
    stock_buckets: int | None = None  # In which they do in stock. By default, each is one.
    # Under FSDP2, the bytes and ring passes of a batch on the script's mesh, or 0 if it has that.
    unsplit: tuple[int, int] | None = None
    logs_health: bool = True  # Of a model's several synchronizers, only one does.
    narrow_residual: bool = False  # Whether to store the residual in bf16.
    dense: Collection[str] = ()  # Parameters that must travel dense, whatever the spec.
    names: Sequence[str] = ()  # Of the whole model's parameters, if this rank serves only some.
    hosts: Hosts = field(default_factory=Hosts)  # From which `auto` takes its nodes.
    split: Callable[[int], Nodes] | None = None  # Forms groups for a node size, if the engine can.
    # If it shards and reduces inside these nodes. Parameters are then shards, and the adapter
    # counts the engine's traffic, and stock's.
    nodes: Nodes | None = None
    overlaps: Overlaps = field(default_factory=Overlaps)  # Of those shards, in this rank's node.
    # If it steps the optimizer in parts, and the adapter calls `before_update` and `after_update`.
    steps_in_parts: bool = False
    skips_huge_gradients: bool = False  # Whether it skips a step whose squared norm overflows.
    # Whether it clips the optimizer's steps, whose norm on one node is that of dense training's.
    clips_steps: bool = False
    # If it clips a copy of the gradients: the factor that it applied in the step just taken.
    clipping: Callable[[], float] | None = None
    # For a method that writes the master copies between the engine's steps: the sizes of the
    # model's own tensors by their ids, what gives them the masters' values, and those of them that
    # hold more than this rank's shard.
    model_sizes: Mapping[int, int] = field(default_factory=dict)
    publish: Callable[[], None] = lambda: None
    mirror: Mirror | None = None


@dataclass
class Context:
    """The synchronizer replaces its parts between steps."""

    engine: Engine
    everyone: Meter
    meter: Meter  # Over the ranks with which the method runs: all, or one in each node.
    health: Health
    store: Store
    optimizers: Optimizers
    inside: Meter | None = None  # Over this rank's node, if there are nodes.
    replica: Replica | Copies | None = None  # If its ranks hold the whole model, or equal parts.
    trained: list[Parameter] = field(default_factory=list)
    shards: list[Parameter] = field(default_factory=list)  # This rank's, if there are nodes.
    buckets: list[Bucket] = field(default_factory=list)  # Of those.
    # Of parameters in no optimizer, if the method needs one. Their gradients travel dense.
    unoptimized: list[Bucket] = field(default_factory=list)
    scratch: Scratch = field(default_factory=Scratch)
    history: History = field(default_factory=History)
    frozen: Collection[str] = ()  # Parameters that the engine steps, though the script froze them.
    outstanding: Outstanding | None = None  # The last reduction's verdict, if it was not awaited.

    def resources(self, reports: Reports) -> Resources:
        return Resources(self.meter, self.store, self.scratch, ToOwners(self.meter), reports)

    @property
    def device(self) -> torch.device:
        return self.trained[0].weights.device if self.trained else torch.device("cpu")

    @property
    def holders(self) -> Meter:
        """Over ranks that hold just the tensors that this one does."""
        return self.meter if self.engine.nodes else self.everyone

    @property
    def has_masters(self) -> bool:
        """Whether the optimizer holds the engine's own copies of the weights."""
        return self.engine.steps_in_parts or any(p.model is not None for p in self.trained)

    def model_sizes(self) -> Mapping[int, int]:
        """Give the entries of the model's own tensors, by their ids."""
        tensors = (p.held if p.model is None else p.model for p in self.trained)
        return self.engine.model_sizes or {id(tensor): tensor.numel() for tensor in tensors}

    def after_writing(self) -> None:
        """A driver has written the weights. If those are master copies, the model gets them."""
        self.history.note()
        for parameter in self.trained:
            if parameter.model is not None:
                parameter.model.data.copy_(parameter.weights.data)


class Driver(Generic[M]):
    """A step is `begin`, `start` for each bucket in order, `wait`, and `commit` if it was finite.

    `abandon` ends it either way. `before_update` and `after_update` enclose an update by gradients
    that are local.
    """

    # Whether its collectives follow the reductions alone, so that ranks need not know who steps.
    keeps_own_time = False
    shares_weights = False  # Whether gradients are local, and the parameters equal between steps.
    drops_gradient = False  # Whether the last one was not finite, though its step counts.
    still_since: float = math.inf  # The count of steps since which the shared weights stand still.

    def __init__(self, method: M, context: Context) -> None:
        self.method, self._context = method, context
        self._installed = ExitStack()
        self.age = 0

    def attach(self) -> None:
        """Install what the method needs beyond its steps. All ranks call it."""

    def detach(self) -> None:
        self._installed.close()

    def begin(self, age: int) -> None:
        """`age` counts the steps since the warm-up."""
        self.age = age
        self.method.begin_step(age)

    def start(self, index: int, bucket: Bucket, gradients: Gradients) -> None:
        """It never waits for another rank."""
        raise NotImplementedError

    def wait(self) -> torch.Tensor:
        """Return the `Verdict` on all that this rank has received."""
        raise NotImplementedError

    def see_gradients(self, local: LocalGradients) -> None:
        """Ranks have added up their summaries."""

    def take_damage(self) -> torch.Tensor:
        """Return 1 if this rank has met damage that it has not told yet, or else 0."""
        return torch.zeros((), device=self._context.device)

    def check_messages(self) -> None:
        """Raise on all ranks if one has met damage that it has not told yet. All call it."""

    def commit(self) -> None:
        raise NotImplementedError

    def abandon(self) -> None:
        """Forget the reduction. Unless it was committed, restore the state that it found."""
        raise NotImplementedError

    def see_optimizer(self, stepper: Stepper) -> None:
        """This rank's own optimizer is about to step. It may be told more than once."""

    def before_update(self, buckets: Collection[Bucket]) -> None:
        """These are about to change, beside any that were named before."""

    def start_exchange(self) -> None:
        """Under `shares_weights`, do the part of `after_update` that waits for no other rank."""

    def after_update(self) -> None:
        """All ranks call it."""

    def defer_update(self) -> None:
        """In place of `after_update`, with no other rank: leave the update for a later step."""
        self.abort_update()

    def abort_update(self) -> None:
        """The optimizer has raised, before or during `after_update`."""

    def end_step(self) -> None:
        """The reduced gradients are used up, or were dropped."""

    @property
    def entries_held(self) -> int:
        """For how many entries the method keeps state."""
        return sum(bucket.size for bucket in self._context.buckets if not bucket.dense)

    @property
    def other_bytes(self) -> int:
        """What it keeps beside the method's state."""
        return 0

    @property
    def in_update(self) -> bool:
        """Whether the optimizer is stepping, and the state cannot be read."""
        return False

    @property
    def is_stale(self) -> bool:
        """Whether the parameters are not those that all ranks share, and could be made so now."""
        return False

    def reveal(self) -> None:
        """Put the shared weights in the parameters, if this rank holds them elsewhere."""

    def average(self) -> None:
        """Give this rank the weights that all share, if need be with the others' help."""
        self.reveal()

    def leave(self) -> None:
        """The script is ending, and may yet look at its weights."""

    def on_load(self) -> None:
        """The state has been replaced."""

    def roll_back(self, flag: torch.Tensor) -> None:
        """If the flag is set, drop all that was not sent. The device decides, so none waits."""
        store = self._context.store
        scale_if(flag, lambda: chain(store.tensors(), store.tensors(served=True)), 0.0)
        self.method.roll_back(flag)

    def forget(self) -> None:
        """The weights are about to be replaced on every rank, with no word to the others."""
        self.on_load()
