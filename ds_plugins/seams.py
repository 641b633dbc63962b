"""Every use of DeepSpeed's internals, with one backend for each way in which it reduces.

All changes are made in memory, to one engine.
"""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from itertools import pairwise
from typing import Any

import deepspeed
import torch
import torch.distributed as dist
from deepspeed.moe.utils import is_moe_param
from deepspeed.runtime import bf16_optimizer
from deepspeed.runtime.zero import stage3, stage_1_and_2
from deepspeed.runtime.zero.partition_parameters import ZeroParamStatus
from deepspeed.utils import groups
from deepspeed.utils.bwc import bwc_tensor_model_parallel_world_size
from packaging.version import Version

from ds_plugins.config import Options
from ds_plugins.held import HeldGradients
from ds_plugins.reduction import Member, Reduction
from ds_plugins.support import check_tensor_parallelism, refuse
from ds_plugins.weights import Partitioned
from slimgrad.diagnostics.meter import Meter
from slimgrad.integrations.gradients import own_dense_gradient
from slimgrad.layout.buckets import Parameter
from slimgrad.patching import replace

_OLDEST, _NEWEST = "0.19.9", "0.20.3"  # Newer releases are accepted while they have the seams.


def backend_for(engine: Any) -> "Backend":
    optimizer = engine.optimizer
    if Version(deepspeed.__version__).release < Version(_OLDEST).release:
        raise refuse(f"older releases of DeepSpeed give wrong results with it. {_versions()}")
    if getattr(engine, "basic_optimizer", None) is None or not hasattr(optimizer, "step"):
        raise refuse("it needs an optimizer. Give one in the configuration or to initialize.")
    check_tensor_parallelism(bwc_tensor_model_parallel_world_size(engine.mpu))
    if getattr(engine, "sequence_parallel_size", 1) > 1:
        raise refuse("sequence parallelism cannot be used with it. Remove one of the two.")
    if engine.torch_autocast_enabled() and engine.torch_autocast_dtype() is torch.float16:
        raise refuse('torch_autocast in fp16 hides its loss scale. Use bf16, or the "fp16" entry.')
    if isinstance(optimizer, stage3.DeepSpeedZeroOptimizer_Stage3):
        return Stage3(engine)
    if isinstance(optimizer, stage_1_and_2.DeepSpeedZeroOptimizer):
        return Stage1And2(engine)
    if isinstance(optimizer, bf16_optimizer.BF16_Optimizer):
        return PartitionedBF16(engine)
    if engine.zero_optimization():
        raise refuse(f"it does not know {type(optimizer).__name__}. {_versions()}")
    return Stage0(engine)


class Backend:
    partitioned = True  # Whether each rank updates only a slice of the weights.
    gather_module: Any = None  # Where the step looks up all_gather_dp_groups.
    engine_names: tuple[str, ...] = ()
    optimizer_names: tuple[str, ...] = ()

    def __init__(self, engine: Any) -> None:
        self.engine, self.optimizer = engine, engine.optimizer
        _require(engine, "_take_model_step", *self.engine_names)
        _require(self.optimizer, *self.optimizer_names)
        if self.gather_module:
            _require(self.gather_module, "all_gather_dp_groups")
        if self.partitioned and "muon" in type(engine.basic_optimizer).__name__.lower():
            raise refuse("Muon needs whole matrices, and ranks receive slices. Use ZeRO stage 0.")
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
                team = p.group_name if is_moe_param(p) else ""
                ranks = groups._get_expert_data_parallel_group(team) if team else self.ranks
                weights, owned = self.weights(p), self.owned(p, places, ranks)
                model = None if weights is p or self.partitioned else p
                core = Parameter(name, weights, places.get(p, 0), owned, model)
                members.append(Member(p, core, team, ranks))
        return members

    def tied(self) -> set[str]:
        """Name the parameters that several pipeline stages hold."""
        if not self.engine.pipeline_parallelism:
            return set()
        tied = self.engine.module.get_tied_weights_and_groups()
        shared = {weight for weight, ranks in tied if dist.get_world_size(ranks) > 1}
        return {name for name, p in self.engine.module.named_parameters() if p in shared}

    def parameter_groups(self) -> list[tuple[int, Sequence[torch.Tensor]]]:
        """List the model's parameters, by their place in the basic optimizer's param_groups."""
        raise NotImplementedError

    def weights(self, p: Any) -> torch.Tensor:
        return p

    def owned(self, p: Any, places: Mapping[Any, int], ranks: Any) -> Any:
        return None

    def partitions(self) -> list[Partitioned]:
        return []

    @functools.cached_property
    def group_sizes(self) -> list[int]:
        return [sum(p.numel() for p in group) for _, group in self.parameter_groups()]

    def attach(self, reduction: Reduction, options: Options, meter: Meter) -> None:
        raise NotImplementedError

    def forget(self) -> None:
        """Drop the gradients of an unfinished step."""

    def around_step(self, step: Callable[[Callable[[], None]], None]) -> None:
        stock = self.engine._take_model_step
        self.engine._take_model_step = lambda *a, **k: step(lambda: stock(*a, **k))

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
                with _replaced(basic, "step", lambda *_, **__: None):
                    stock(*args, **kwargs)
            optimizer.overflow = True

        with _replaced(optimizer, "step", step):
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

                stack.enter_context(_replaced(self.gather_module, "all_gather_dp_groups", gather))
            yield

    @property
    def loss_scale(self) -> float:
        """The factor that this step's gradients carry."""
        return float(self.optimizer.loss_scale) if self.engine.fp16_enabled() else 1.0


class Stage0(Backend):
    """Gradients are whole on every rank, and are reduced once a step, in place."""

    partitioned = False
    engine_names = ("buffered_allreduce_fallback",)

    def parameter_groups(self) -> list[tuple[int, Sequence[torch.Tensor]]]:
        if self.optimizer is self.engine.basic_optimizer:
            return list(enumerate(group["params"] for group in self.optimizer.param_groups))
        _require(self.optimizer, "fp16_groups")
        return list(enumerate(self.optimizer.fp16_groups))

    def weights(self, p: Any) -> torch.Tensor:
        return self._masters.get(p, p)

    def gradient(self, p: Any) -> torch.Tensor:
        return own_dense_gradient(p)

    def attach(self, reduction: Reduction, options: Options, meter: Meter) -> None:
        def reduce(*_: Any, **__: Any) -> None:
            reduction.refresh()
            reduction.reduce(
                {m: self.gradient(m.model) for m in reduction.trained}, self.loss_scale
            )

        self.engine.buffered_allreduce_fallback = reduce

    @property
    def loss_scale(self) -> float:
        if not self.engine.fp16_enabled():
            return 1.0
        return float(getattr(self.optimizer, "loss_scale_config", self.optimizer).cur_scale)

    @functools.cached_property
    def _masters(self) -> dict[torch.Tensor, torch.Tensor]:
        masters: dict[torch.Tensor, torch.Tensor] = {}
        if self.optimizer is not self.engine.basic_optimizer and not self.partitioned:
            for i, group in self.parameter_groups():
                copies = self.engine.basic_optimizer.param_groups[i]["params"]
                if hasattr(self.optimizer, "fp32_groups_flat"):  # A fused optimizer has one tensor.
                    copies = copies[0].data.split([p.numel() for p in group])
                masters |= {
                    p: copy.data.view(p.shape) for p, copy in zip(group, copies, strict=True)
                }
        return masters


class PartitionedBF16(Stage0):
    """bf16 with fp32 accumulation at stage 1, or in a pipeline. Each rank needs whole gradients."""

    partitioned = True
    gather_module = bf16_optimizer
    optimizer_names = (
        "bf16_groups",
        "bf16_partitioned_groups",
        "fp32_groups_flat_partition",
        "fp32_groups_gradients",
        "real_dp_process_group",
    )

    def parameter_groups(self) -> list[tuple[int, Sequence[torch.Tensor]]]:
        return list(enumerate(self.optimizer.bf16_groups))

    def gradient(self, p: Any) -> torch.Tensor:
        return self._gradients[p].view(p.shape)

    def partitions(self) -> list[Partitioned]:
        o = self.optimizer
        parts = o.bf16_partitioned_groups, o.fp32_groups_flat_partition, o.real_dp_process_group
        return list(map(Partitioned, *parts, self.group_sizes))

    @functools.cached_property
    def _gradients(self) -> dict[torch.Tensor, torch.Tensor]:
        pairs = zip(self.optimizer.bf16_groups, self.optimizer.fp32_groups_gradients, strict=True)
        return {p: g for group, flat in pairs for p, g in zip(group, flat, strict=True)}


class Sharded(Backend):
    """Each rank needs only its slice. Gradients are held until a step's last backward pass ends."""

    def attach(self, reduction: Reduction, options: Options, meter: Meter) -> None:
        dtype, overlap = self.optimizer.gradient_accumulation_dtype, self.engine.zero_overlap_comm()
        self.held = HeldGradients(reduction, dtype, options.hold_gradients, overlap)
        self.by_model = {member.model: member for member in reduction.members}

    def take(self, p: Any, gradient: torch.Tensor) -> None:
        last = self.engine.is_gradient_accumulation_boundary()
        self.held.take(self.by_model[p], gradient, self.loss_scale, last)

    def forget(self) -> None:
        self.held.clear()

    @property
    def is_due(self) -> bool:
        # DeepSpeed may end one backward pass twice.
        return bool(self.held.used) and self.engine.is_gradient_accumulation_boundary()


class Stage1And2(Sharded):
    """Gradients are taken before ZeRO's buckets, and the results fed to them in their place."""

    gather_module = stage_1_and_2
    optimizer_names = (
        "average_tensor",
        "bit16_groups",
        "buffered_reduce_fallback",
        "clear_grad_attribute",
        "get_gradient_for_reduction",
        "grad_start_offset",
        "gradient_accumulation_dtype",
        "independent_gradient_partition_epilogue",
        "parallel_partitioned_bit16_groups",
        "param_to_partition_ids",
        "real_dp_process_group",
        "reduce_independent_p_g_buckets_and_remove_grads",
        "single_partition_of_fp32_groups",
        "use_grad_accum_attribute",
    )

    def parameter_groups(self) -> list[tuple[int, Sequence[torch.Tensor]]]:
        return list(enumerate(self.optimizer.bit16_groups))

    def owned(self, p: Any, places: Mapping[Any, int], ranks: Any) -> Any:
        o, ranges = self.optimizer, [(0, 0)] * dist.get_world_size(ranks)
        group, key = places[p], o.get_param_id(p)
        owners = o.param_to_partition_ids[group].get(key, [])
        starts = sorted((int(o.grad_start_offset[group][rank][key]), rank) for rank in owners)
        stops = [start for start, _ in starts[1:]] + [p.numel()]
        for (start, rank), stop in zip(starts, stops, strict=False):
            ranges[rank] = start, stop
        return tuple(ranges)

    def partitions(self) -> list[Partitioned]:
        o = self.optimizer
        shared, masters = o.parallel_partitioned_bit16_groups, o.single_partition_of_fp32_groups
        return list(map(Partitioned, shared, masters, o.real_dp_process_group, self.group_sizes))

    def attach(self, reduction: Reduction, options: Options, meter: Meter) -> None:
        super().attach(reduction, options, meter)
        o = self.optimizer
        enqueue = o.reduce_independent_p_g_buckets_and_remove_grads
        epilogue = o.independent_gradient_partition_epilogue

        def take(p: Any, group: int) -> None:
            gradient = o.get_gradient_for_reduction(p)
            if gradient is not None and getattr(p, "ds_grad_is_ready", True):
                self.take(p, gradient)
                o.clear_grad_attribute(p)

        def feed(member: Member, result: torch.Tensor | None) -> None:
            p = member.model
            dtype = o.gradient_accumulation_dtype if o.use_grad_accum_attribute else p.dtype
            gradient = torch.zeros(p.shape, dtype=dtype, device=p.device)
            if result is not None:
                gradient.view(-1)[slice(*member.own_range)] = result
            setattr(p, "grad_accum" if o.use_grad_accum_attribute else "grad", gradient)
            enqueue(p, member.core.group)

        def end_backward() -> None:
            due = self.is_due
            if due or (o.cpu_offload and self.held.used):
                # Offloading expects a gradient in each micro-step, to restart its sums.
                zeros = ((member, None) for member in reduction.trained)
                for member, result in self.held.reduce(self.loss_scale) if due else zeros:
                    if member.own_range[0] < member.own_range[1]:
                        feed(member, result)
            epilogue()

        def keep(tensor: torch.Tensor, dtype: torch.dtype) -> None:
            # With fp32 accumulation, it is the reduction that fills the partition's buffer.
            if hasattr(o, "_add_full_reduction_to_compact_grad_partition"):
                o._add_full_reduction_to_compact_grad_partition(tensor, dtype)

        o.reduce_independent_p_g_buckets_and_remove_grads = take
        o.independent_gradient_partition_epilogue = end_backward
        o.average_tensor = keep
        # The two ways around average_tensor, when contiguous_gradients is off.
        o.buffered_reduce_fallback = lambda *_, **__: None
        o._buffered_reduce_fallback_preserving_fp32 = lambda grads, _, dtype, **__: keep(
            o.flatten(grads), dtype
        )


class Stage3(Sharded):
    """ZeRO's reduction gives zeros, and the results are added once the backward pass has ended."""

    _SCATTER = "_DeepSpeedZeroOptimizer_Stage3__avg_scatter_grads"
    optimizer_names = (
        _SCATTER,
        "fp16_groups",
        "gradient_accumulation_dtype",
        "independent_gradient_partition_epilogue",
        "partition_grads",
        "reduce_scatter",
        "sub_group_to_group_id",
    )

    def parameter_groups(self) -> list[tuple[int, Sequence[torch.Tensor]]]:
        o = self.optimizer
        return [(o.sub_group_to_group_id[i], group) for i, group in enumerate(o.fp16_groups)]

    def weights(self, p: Any) -> torch.Tensor:
        return torch.zeros((), dtype=p.dtype, device=self.engine.device).expand(p.ds_shape)

    def owned(self, p: Any, places: Mapping[Any, int], ranks: Any) -> Any:
        cuts = [min(rank * p.partition_numel(), p.ds_numel) for rank in range(self.replicas + 1)]
        return tuple(pairwise(cuts))

    def attach(self, reduction: Reduction, options: Options, meter: Meter) -> None:
        super().attach(reduction, options, meter)
        o = self.optimizer
        epilogue = o.independent_gradient_partition_epilogue

        def blank(p: Any) -> torch.Tensor:
            dtype = o.gradient_accumulation_dtype
            return torch.zeros(p.partition_numel(), dtype=dtype, device=self.engine.device)

        def take(parameters: list[Any], dtype: torch.dtype) -> list[torch.Tensor]:
            for p in parameters:
                self.take(p, p.grad)
            return [blank(p) for p in parameters]

        def end_backward() -> None:
            epilogue()
            if self.is_due:
                for member, result in self.held.reduce(self.loss_scale):
                    padded = blank(member.model)
                    padded[: len(result)] = result
                    o.partition_grads([member.model], [padded])

        setattr(o, self._SCATTER, take)
        o.reduce_scatter = True  # Or ZeRO would all-reduce whole buckets by another path.
        o.independent_gradient_partition_epilogue = end_backward
        for p in self.engine.module.parameters():
            self._count_gathers(p, meter)

    def _count_gathers(self, p: Any, meter: Meter) -> None:
        def counted(gather: Callable[..., Any], keyword: str) -> Callable[..., Any]:
            def count(*args: Any, **kwargs: Any) -> Any:
                wanted = set((args[0] if args else kwargs.get(keyword)) or [p])
                absent = (q for q in wanted if q.ds_status == ZeroParamStatus.NOT_AVAILABLE)
                moved = sum(q.ds_tensor.ds_numel * q.element_size() for q in absent)
                meter.count(moved * (self.replicas - 1), moved * (self.replicas - 1))
                return gather(*args, **kwargs)

            return count

        _require(p, "all_gather", "all_gather_coalesced")
        p.all_gather = counted(p.all_gather, "param_list")
        p.all_gather_coalesced = counted(p.all_gather_coalesced, "params")


@contextmanager
def _replaced(owner: Any, name: str, value: object) -> Iterator[None]:
    undo = replace(owner, name, value)
    try:
        yield
    finally:
        undo()


def _require(owner: object, *names: str) -> None:
    if missing := [name for name in names if not hasattr(owner, name)]:
        raise refuse(f"{type(owner).__name__} has no {', '.join(missing)}. {_versions()}")


def _versions() -> str:
    return f"This is DeepSpeed {deepspeed.__version__}; install one from {_OLDEST} to {_NEWEST}."
