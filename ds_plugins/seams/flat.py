"""One backend for each way in which DeepSpeed reduces over all ranks."""

import functools
from collections.abc import Callable, Mapping, Sequence
from itertools import pairwise
from typing import Any

import deepspeed
import torch
import torch.distributed as dist
from deepspeed.runtime import bf16_optimizer
from deepspeed.runtime.zero import stage_1_and_2
from deepspeed.runtime.zero.partition_parameters import ZeroParamStatus

from ds_plugins.config import Options
from ds_plugins.held import HeldGradients
from ds_plugins.reduction import Member, Reduction
from ds_plugins.seams.backend import Backend, Fragment, require, stage3_fragments
from ds_plugins.weights import Partitioned
from slimgrad.comm.streams import HomeStreams
from slimgrad.diagnostics.meter import Meter
from slimgrad.integrations.gradients import own_dense_gradient


class Stage0(Backend):
    """Gradients are whole on every rank, and are reduced once a step, in place."""

    partitioned = False
    engine_names: tuple[str, ...] = ("buffered_allreduce_fallback",)

    def parameter_groups(self) -> list[tuple[int, Sequence[torch.Tensor]]]:
        if self.optimizer is self.engine.basic_optimizer:
            return list(enumerate(group["params"] for group in self.optimizer.param_groups))
        require(self.optimizer, "fp16_groups")
        return list(enumerate(self.optimizer.fp16_groups))

    def weights(self, p: Any) -> torch.Tensor:
        return self._masters.get(p, p)

    def gradient(self, p: Any) -> torch.Tensor:
        return own_dense_gradient(p)

    def attach(self, reduction: Reduction, options: Options, meter: Meter) -> None:
        super().attach(reduction, options, meter)

        def reduce(*_: Any, **__: Any) -> None:
            reduction.refresh()
            absent = {m for m in reduction.trained if m.model.grad is None}
            reduction.reduce(
                {m: self.gradient(m.model) for m in reduction.trained}, self.loss_scale
            )
            for member in absent.intersection(reduction.frozen):  # As in stock.
                member.model.grad = None

        self.patch(self.engine, buffered_allreduce_fallback=reduce)

    def after_step(self) -> None:
        """Each stage measures its own rate for the ranks' updates, so tied copies would part."""
        made = self.reduction.synchronizers[""]
        if self.engine.pipeline_parallelism and made.step.driver.shares_weights:
            for p, stages in self.engine.module.get_tied_weights_and_groups():
                if p.requires_grad:
                    dist.broadcast(self.weights(p).data, dist.get_global_rank(stages, 0), stages)
                    p.data.copy_(self.weights(p).data)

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
    optimizer_names: tuple[str, ...] = (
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
        return list(map(Partitioned, *parts, *self.extents))

    @functools.cached_property
    def _gradients(self) -> dict[torch.Tensor, torch.Tensor]:
        pairs = zip(self.optimizer.bf16_groups, self.optimizer.fp32_groups_gradients, strict=True)
        return {p: g for group, flat in pairs for p, g in zip(group, flat, strict=True)}


class Sharded(Backend):
    """Each rank needs only its slice. Gradients are held until a step's last backward pass ends."""

    def attach(self, reduction: Reduction, options: Options, meter: Meter) -> None:
        super().attach(reduction, options, meter)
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
    optimizer_names: tuple[str, ...] = (
        "average_tensor",
        "bit16_groups",
        "buffered_reduce_fallback",
        "clear_grad_attribute",
        "get_gradient_for_reduction",
        "grad_start_offset",
        "gradient_accumulation_dtype",
        "gradient_reduction_w_predivide",
        "independent_gradient_partition_epilogue",
        "parallel_partitioned_bit16_groups",
        "param_to_partition_ids",
        "real_dp_process_group",
        "reduce_independent_p_g_buckets_and_remove_grads",
        "reduce_scatter",
        "single_partition_of_fp32_groups",
        "use_grad_accum_attribute",
    )

    def parameter_groups(self) -> list[tuple[int, Sequence[torch.Tensor]]]:
        return list(enumerate(self.optimizer.bit16_groups))

    def flat_orders(self) -> list[tuple[Sequence[Any], Sequence[int]]]:
        orders = self.optimizer.round_robin_bit16_groups
        paddings = getattr(self.optimizer, "round_robin_bit16_padding", [[]] * len(orders))
        return list(zip(orders, paddings, strict=True))

    @property
    def gradient_passes(self) -> int:
        every_time = self.engine.zero_optimization_partition_gradients()
        return 2 * (self.engine.gradient_accumulation_steps() if every_time else 1)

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
        return list(map(Partitioned, shared, masters, o.real_dp_process_group, *self.extents))

    def attach(self, reduction: Reduction, options: Options, meter: Meter) -> None:
        super().attach(reduction, options, meter)
        o, home = self.optimizer, HomeStreams([self.engine.device])
        enqueue = o.reduce_independent_p_g_buckets_and_remove_grads
        epilogue = o.independent_gradient_partition_epilogue

        def take(p: Any, group: int) -> None:
            gradient = o.get_gradient_for_reduction(p)
            if gradient is not None and getattr(p, "ds_grad_is_ready", True):
                with home.entered():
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

        def feed_all() -> None:
            due = self.is_due
            if due or (o.cpu_offload and self.held.used):
                # Offloading expects a gradient in each micro-step, to restart its sums.
                zeros = ((member, None) for member in reduction.trained)
                for member, result in self.held.reduce(self.loss_scale) if due else zeros:
                    if member.own_range[0] < member.own_range[1]:
                        feed(member, result)

        def end_backward() -> None:
            with home.entered():
                feed_all()
                epilogue()

        def keep(tensor: torch.Tensor, dtype: torch.dtype) -> None:
            # With fp32 accumulation, it is the reduction that fills the partition's buffer.
            if hasattr(o, "_add_full_reduction_to_compact_grad_partition"):
                o._add_full_reduction_to_compact_grad_partition(tensor, dtype)

        self.patch(
            o,
            reduce_independent_p_g_buckets_and_remove_grads=take,
            independent_gradient_partition_epilogue=end_backward,
            # average_tensor must still run: it orders the reduction stream behind the buckets.
            reduce_scatter=False,
            gradient_reduction_w_predivide=lambda tensor, _: tensor,
            # The two ways around average_tensor, when contiguous_gradients is off.
            buffered_reduce_fallback=lambda *_, **__: None,
            _buffered_reduce_fallback_preserving_fp32=lambda grads, _, dtype, **__: keep(
                o.flatten(grads), dtype
            ),
        )


class Stage3(Sharded):
    """ZeRO's reduction gives zeros, and the results are added once the backward pass has ended."""

    _SCATTER = "_DeepSpeedZeroOptimizer_Stage3__avg_scatter_grads"
    optimizer_names: tuple[str, ...] = (
        _SCATTER,
        "fp16_groups",
        "fp32_partitioned_groups_flat",
        "gradient_accumulation_dtype",
        "independent_gradient_partition_epilogue",
        "partition_grads",
        "reduce_and_partition_stream",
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

    def masters(self) -> list[torch.Tensor]:
        return self.optimizer.fp32_partitioned_groups_flat

    def fragments(self) -> dict[torch.Tensor, Fragment]:
        found, ranks = {}, self.optimizer.dp_process_group
        for master, group in enumerate(self.optimizer.fp16_groups):
            offset = 0
            for p in group:
                found[p] = stage3_fragments(p.ds_numel, ranks.size(), master, offset)[ranks.rank()]
                offset += p.partition_numel()
        return found

    @property
    def gradient_passes(self) -> int:
        """Gloo's reduce-scatter moves as much as an all-reduce."""
        scatters = self.engine.zero_reduce_scatter() and dist.get_backend() != "gloo"
        return (1 if scatters else 2) * self.engine.gradient_accumulation_steps()

    def attach(self, reduction: Reduction, options: Options, meter: Meter) -> None:
        super().attach(reduction, options, meter)
        o = self.optimizer
        epilogue = o.independent_gradient_partition_epilogue
        # ZeRO calls `take` on this stream, and looks for an overflow there without waiting.
        with deepspeed.get_accelerator().stream(o.reduce_and_partition_stream):
            home = HomeStreams([self.engine.device])

        def blank(p: Any) -> torch.Tensor:
            dtype = o.gradient_accumulation_dtype
            return torch.zeros(p.partition_numel(), dtype=dtype, device=self.engine.device)

        def take(parameters: list[Any], dtype: torch.dtype) -> list[torch.Tensor]:
            for p in parameters:
                self.take(p, p.grad)
            return [blank(p) for p in parameters]

        def add_results() -> None:
            for member, result in self.held.reduce(self.loss_scale):
                padded = blank(member.model)
                padded[: len(result)] = result
                o.partition_grads([member.model], [padded])

        def end_backward() -> None:
            epilogue()
            if self.is_due:
                with home.entered():
                    add_results()

        self.patch(o, **{self._SCATTER: take}, independent_gradient_partition_epilogue=end_backward)
        # Or ZeRO would all-reduce whole buckets by another path.
        self.patch(o, reduce_scatter=True)
        self.count_gathers()

    def count_gathers(self) -> None:
        for p in self.engine.module.parameters():
            self._count_gathers(p)

    def _count_gathers(self, p: Any) -> None:
        def counted(gather: Callable[..., Any], keyword: str) -> Callable[..., Any]:
            def count(*args: Any, **kwargs: Any) -> Any:
                wanted = set((args[0] if args else kwargs.get(keyword)) or [p])
                absent = (q for q in wanted if q.ds_status == ZeroParamStatus.NOT_AVAILABLE)
                own = sum(q.ds_tensor.ds_numel * q.element_size() for q in absent)
                self.count_gather(own * self.optimizer.partition_count)
                return gather(*args, **kwargs)

            return count

        require(p, "all_gather", "all_gather_coalesced")
        self.patch(p, all_gather=counted(p.all_gather, "param_list"))
        self.patch(p, all_gather_coalesced=counted(p.all_gather_coalesced, "params"))
