"""What all of DeepSpeed's ways of reducing have in common."""

import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from itertools import zip_longest
from typing import Any, NamedTuple

import deepspeed
import torch
import torch.distributed as dist
from deepspeed.utils import groups

from ds_plugins.config import Options
from ds_plugins.reduction import Member, Reduction
from ds_plugins.seams.splits import experts_of
from ds_plugins.support import refuse
from ds_plugins.weights import Partitioned, WeightSharing
from slimgrad.comm.nodes import Nodes, alone
from slimgrad.diagnostics.meter import Meter
from slimgrad.layout.buckets import Parameter
from slimgrad.layout.overlaps import Overlaps
from slimgrad.patching import replace, replaced

OLDEST, _NEWEST = "0.19.9", "0.20.3"  # Newer releases are accepted while they have the seams.


class Fragment(NamedTuple):
    """A range of a parameter, in one of a rank's flat master copies."""

    master: int
    offset: int  # In the master copy.
    start: int  # In the parameter.
    size: int


def fragments_of(
    sizes: Sequence[int], paddings: Sequence[int], master: int, room: int, rank: int
) -> Iterator[Fragment]:
    """Lay parameters end to end, as stages 1 and 2 do, and give what falls into a rank's room."""
    at = -rank * room
    for size, padding in zip_longest(sizes, paddings, fillvalue=0):
        first, last = max(at, 0), min(at + size, room)
        yield Fragment(master, *((first, first - at, last - first) if first < last else (0, 0, 0)))
        at += size + padding


def stage3_fragments(size: int, ranks: int, master: int = 0, offset: int = 0) -> list[Fragment]:
    """Give each rank's range of one parameter, as stage 3 cuts it."""
    room = math.ceil(size / ranks)
    starts = (min(rank * room, size) for rank in range(ranks))
    return [Fragment(master, offset, start, min(room, size - start)) for start in starts]


class Backend:
    partitioned = True  # Whether each rank updates only a slice of the weights.
    nodes: Nodes | None = None  # If it reduces, and does so, inside a node.
    gather_module: Any = None  # Where the step looks up all_gather_dp_groups.
    engine_names: tuple[str, ...] = ()
    optimizer_names: tuple[str, ...] = ()

    def __init__(self, engine: Any) -> None:
        self.engine, self.optimizer = engine, engine.optimizer
        self.installed = ExitStack()  # Undoes all that was done to the engine.
        require(engine, "_take_model_step", *self.engine_names)
        require(self.optimizer, *self.optimizer_names)
        if self.gather_module:
            require(self.gather_module, "all_gather_dp_groups")
        if engine.pipeline_parallelism:
            self.ranks = engine.mpu.get_data_parallel_group()
        else:
            self.ranks = groups._get_data_parallel_group()
        self.replicas = dist.get_world_size(self.ranks)

    def members(self) -> list[Member]:
        places = {p: i for i, group in self.parameter_groups() for p in group}
        members = []
        for name, p in self.engine.module.named_parameters():
            if p in places or not self.partitioned:
                experts = experts_of(p)
                ranks = groups._get_expert_data_parallel_group(experts) if experts else self.ranks
                weights, owned = self.weights(p), self.owned(p, places, ranks)
                model = None if weights is p or self.partitioned else p
                core = Parameter(name, weights, places.get(p, 0), owned, model)
                members.append(Member(p, core, experts, ranks))
        return members

    def overlaps(self, members: Sequence[Member]) -> Overlaps:
        return Overlaps()

    def tied(self) -> set[str]:
        """Name the parameters that several pipeline stages hold."""
        if not self.engine.pipeline_parallelism:
            return set()
        tied = self.engine.module.get_tied_weights_and_groups()
        shared = {weight for weight, ranks in tied if dist.get_world_size(ranks) > 1}
        return {name for name, p in self.engine.module.named_parameters() if p in shared}

    def parameter_groups(self) -> list[tuple[int, Sequence[Any]]]:
        """List the model's parameters, by their place in the basic optimizer's param_groups."""
        raise NotImplementedError

    def weights(self, p: Any) -> torch.Tensor:
        return p

    def owned(self, p: Any, places: Mapping[Any, int], ranks: Any) -> Any:
        return None

    def partitions(self) -> list[Partitioned]:
        return []

    @functools.cached_property
    def extents(self) -> tuple[list[int], list[list[tuple[int, int]]]]:
        """Give where each flat group's parameters end, and the ranges of padding between them."""
        sizes, gaps = [], []
        for order, paddings in self.flat_orders():
            at, own = 0, []
            for size, padding in zip_longest([p.numel() for p in order], paddings, fillvalue=0):
                at += size + padding
                own += [(at - padding, at)] if padding else []
            sizes.append(at)
            gaps.append(own)
        return sizes, gaps

    def masters(self) -> list[torch.Tensor]:
        """Return the flat tensors that the basic optimizer updates, if it is partitioned."""
        return [partition.master for partition in self.partitions()]

    def master_groups(self) -> list[int]:
        return [index for index, _ in self.parameter_groups()]

    def fragments(self) -> dict[torch.Tensor, Fragment]:
        """Say where this rank's range of each partitioned parameter is. It may be empty."""
        found: dict[torch.Tensor, Fragment] = {}
        partitions = self.partitions()
        for master, (order, paddings) in enumerate(self.flat_orders()):
            sizes, room = [p.numel() for p in order], len(partitions[master].master)
            rank = dist.get_rank(partitions[master].ranks)
            found |= zip(order, fragments_of(sizes, paddings, master, room, rank), strict=True)
        return found

    def flat_orders(self) -> list[tuple[Sequence[Any], Sequence[int]]]:
        """Give each flat group's parameters in their order there, and the padding after each."""
        return [(group, []) for _, group in self.parameter_groups()]

    def attach(self, reduction: Reduction, options: Options, meter: Meter) -> None:
        self.reduction, self.meter, self._checked = reduction, meter, False
        self._weights = WeightSharing(options, reduction.bucket_size, meter)

    @contextmanager
    def stepping(self) -> Iterator[None]:
        """Enclose the engine's step."""
        reduction, groups = self.reduction, self.partitions()
        if not (self._checked or reduction.count):
            raise RuntimeError(
                "the first step's gradients did not pass through slimgrad. Call engine.backward "
                "before engine.step, and leave the reduction to the engine."
            )
        self._checked = True
        # The synchronizer has counted one all-reduce.
        self.meter.count_stock((self.gradient_passes - 2) * self.ring_pass(self.gradient_bytes))
        self._weights.remember(groups)
        with (
            self.skipping(not reduction.finite),
            self.sharing_weights(lambda: self._weights.share(groups, reduction.finite)),
        ):
            yield

    @property
    def gradient_passes(self) -> int:
        """How often stock passes a step's gradients around the ring. An all-reduce does twice."""
        return 2

    @functools.cached_property
    def gradient_bytes(self) -> int:
        entries = sum(math.prod(m.core.shape) for m in self.reduction.trained if not m.experts)
        return entries * self.engine.communication_data_type.itemsize

    def ring_pass(self, size: int) -> int:
        """Return what each rank sends when all pass `size` bytes around."""
        return size - size // self.meter.size

    def count_gather(self, size: int) -> None:
        self.meter.count(self.ring_pass(size), self.ring_pass(size))
        self.meter.count_stock(self.ring_pass(size))

    def patch(self, owner: object, **values: object) -> None:
        for name, value in values.items():
            self.installed.callback(replace(owner, name, value))

    def clip_alone(self) -> None:
        """In fp32 at stage 0 it would average the norm over all ranks, a NaN included."""
        stock, own = self.engine.clip_fp32_gradients, self.installed.enter_context(alone())

        def clip() -> None:
            with replaced(groups, "_get_data_parallel_group", lambda: own):
                stock()

        self.patch(self.engine, clip_fp32_gradients=clip)

    def forget(self) -> None:
        """Drop the gradients of an unfinished step."""

    def after_step(self) -> None:
        """The engine has taken or skipped a step."""

    def around_step(self, step: Callable[[Callable[[], None]], None]) -> None:
        stock = self.engine._take_model_step
        self.patch(self.engine, _take_model_step=lambda *a, **k: step(lambda: stock(*a, **k)))

    @contextmanager
    def skipping(self, skip: bool) -> Iterator[None]:
        """Skip an overflowed step also where DeepSpeed would not look, as in fp32 at stage 0."""
        optimizer, basic = self.optimizer, self.engine.basic_optimizer
        if not skip:
            yield
            return
        stock = optimizer.step

        def step(*args: Any, **kwargs: Any) -> None:
            if optimizer is not basic:  # The wrapper lowers the loss scale and clears its buffers.
                with replaced(basic, "step", lambda *_, **__: None):
                    stock(*args, **kwargs)
            optimizer.overflow = True

        with replaced(optimizer, "step", step):
            yield
        if not self.engine.fp16_enabled():  # Then nothing else may ever reset it.
            optimizer.overflow = False

    @contextmanager
    def sharing_weights(self, share: Callable[[], bool]) -> Iterator[None]:
        with ExitStack() as stack:
            if self.gather_module:
                stock = self.gather_module.all_gather_dp_groups

                def gather(*args: Any, **kwargs: Any) -> None:
                    if not share():
                        stock(*args, **kwargs)

                stack.enter_context(replaced(self.gather_module, "all_gather_dp_groups", gather))
            yield

    @property
    def loss_scale(self) -> float:
        """The factor that this step's gradients carry."""
        return float(self.optimizer.loss_scale) if self.engine.fp16_enabled() else 1.0


def require(owner: object, *names: str) -> None:
    if missing := [name for name in names if not hasattr(owner, name)]:
        raise refuse(f"{type(owner).__name__} has no {', '.join(missing)}. {versions()}")


def versions() -> str:
    return f"This is DeepSpeed {deepspeed.__version__}; install one from {OLDEST} to {_NEWEST}."
