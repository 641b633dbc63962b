"""Having ZeRO partition over one node, in an engine that is otherwise one job over all ranks.

DeepSpeed keeps two groups. Batches, samplers and the first weights follow the data-parallel one,
which stays whole. ZeRO follows the other, which sequence parallelism would widen, and we narrow.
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

from ds_plugins.seams.backend import require
from slimgrad.comm.nodes import job_groups
from slimgrad.patching import intercept


@contextmanager
def partitioning_inside(settle: Callable[[Any], int]) -> Iterator[None]:
    """Enclose `deepspeed.initialize`. `settle` is given the engine, and returns the node size."""

    def configure(stock: Callable[..., None], engine: Any, *args: Any, **kwargs: Any) -> None:
        if (node_size := settle(engine)) > 1 and engine.zero_optimization():
            require(engine, "seq_data_parallel_group", "seq_dp_world_size")
            require(DeepSpeedZeRoOffload, "_convert_to_zero_parameters")
            node = job_groups(node_size)[0]
            engine.seq_data_parallel_group, engine.seq_dp_world_size = node, node_size
            convert = functools.partial(_convert, node)
            stack.callback(intercept(DeepSpeedZeRoOffload, "_convert_to_zero_parameters", convert))
        stock(engine, *args, **kwargs)

    require(DeepSpeedEngine, "_configure_optimizer")
    with ExitStack() as stack:
        stack.callback(intercept(DeepSpeedEngine, "_configure_optimizer", configure))
        yield


def _convert(
    node: Any, stock: Callable[..., None], offload: Any, config: Any, module: Any, mpu: None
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
    over_node = SimpleNamespace(
        get_data_parallel_group=lambda: node,
        get_data_parallel_world_size=dist.get_world_size,  # It only checks the batch size.
    )
    stock(offload, config, module, over_node)


@torch.no_grad()
def _partition_anew(p: Any, inside: Any) -> None:
    """One at a time, so that no rank holds the whole model."""
    p.all_gather()
    vars(p).pop("ds_zero_partition_process_group", None)
    inside._zero_init_param(p)
