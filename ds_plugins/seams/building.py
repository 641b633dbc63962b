"""Having ZeRO partition over one node, in an engine that is otherwise one job over all ranks.

DeepSpeed keeps two groups. Batches, samplers and the first weights follow the data-parallel one,
which stays whole. ZeRO follows the other, which sequence parallelism would widen, and we narrow.
Those who hold the same experts are narrowed likewise.
"""

import functools
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from deepspeed.runtime.engine import DeepSpeedEngine
from deepspeed.runtime.zero.parameter_offload import DeepSpeedZeRoOffload
from deepspeed.runtime.zero.partition_parameters import Init, is_zero_param
from deepspeed.utils import groups

from ds_plugins.seams.backend import require
from ds_plugins.seams.splits import Layout
from slimgrad.patching import intercept, replace


@contextmanager
def partitioning_inside(settle: Callable[[Any], Layout | None]) -> Iterator[None]:
    """Enclose `deepspeed.initialize`. `settle` is given the engine with its basic optimizer."""

    def configure(stock: Callable[..., Any], engine: Any, *args: Any, **kwargs: Any) -> Any:
        if layout := settle(engine):
            require(engine, "seq_data_parallel_group", "seq_dp_world_size")
            require(DeepSpeedZeRoOffload, "_convert_to_zero_parameters")
            experts = dict(layout.inside)
            inside = experts.pop("")
            engine.seq_data_parallel_group, engine.seq_dp_world_size = inside, inside.size()
            engine.expert_data_parallel_group = experts = (
                engine.expert_data_parallel_group | experts
            )
            # BF16_Optimizer looks them up for itself.
            stack.callback(replace(groups, "_EXPERT_DATA_PARALLEL_GROUP", experts))
            convert = functools.partial(_convert, inside, engine.data_parallel_group)
            stack.callback(intercept(DeepSpeedZeRoOffload, "_convert_to_zero_parameters", convert))
        return stock(engine, *args, **kwargs)

    def configure_zero(stock: Callable[..., Any], engine: Any, optimizer: Any) -> Any:
        """An engine with no optimizer skips the other call."""
        return configure(stock, engine, None) if optimizer is None else stock(engine, optimizer)

    require(DeepSpeedEngine, "_do_optimizer_sanity_check", "_configure_zero_optimizer")
    require(groups, "_EXPERT_DATA_PARALLEL_GROUP")
    with ExitStack() as stack:
        stack.callback(intercept(DeepSpeedEngine, "_do_optimizer_sanity_check", configure))
        stack.callback(intercept(DeepSpeedEngine, "_configure_zero_optimizer", configure_zero))
        yield


def _convert(
    node: Any,
    replicas: Any,
    stock: Callable[..., None],
    offload: Any,
    config: Any,
    module: Any,
    mpu: Any,
) -> None:
    """Partition the parameters at stage 3."""
    if early := [p for p in module.parameters() if is_zero_param(p)]:
        # zero.Init has spread them over all ranks, so that rank 0 alone could load the weights.
        inside = Init(
            data_parallel_group=node,
            config_dict_or_path=config,
            dtype=offload.dtype,
            remote_device=offload.offload_device,
            pin_memory=offload.offload_param_pin_memory,
        )
        for p in early:
            _partition_anew(p, inside)
        # The engine leaves it to the partitioning to broadcast those added since, such as LoRA's.
        for p in module.parameters():
            if not is_zero_param(p):
                p.data = p.data.to(inside.local_device).contiguous()
                dist.broadcast(
                    p.data.view(-1).view(torch.uint8), dist.get_global_rank(replicas, 0), replicas
                )
    over_node = SimpleNamespace(
        get_data_parallel_group=lambda: node,
        get_data_parallel_world_size=replicas.size,  # It only checks the batch size.
    )
    stock(offload, config, module, over_node)


@torch.no_grad()
def _partition_anew(p: Any, inside: Any) -> None:
    """One at a time, so that no rank holds the whole model."""
    p.all_gather()
    vars(p).pop("ds_zero_partition_process_group", None)
    inside._zero_init_param(p)
