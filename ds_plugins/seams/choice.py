"""Finding the backend for an engine."""

from typing import Any

import deepspeed
import torch
from deepspeed.runtime import bf16_optimizer
from deepspeed.runtime.zero import stage3, stage_1_and_2
from packaging.version import Version

from ds_plugins.seams import flat, nodes
from ds_plugins.seams.backend import OLDEST, Backend, versions
from ds_plugins.seams.splits import Layout
from ds_plugins.support import refuse


def backend_for(engine: Any, layout: Layout | None) -> Backend:
    optimizer = engine.optimizer
    if Version(deepspeed.__version__).release < Version(OLDEST).release:
        raise refuse(f"older releases of DeepSpeed give wrong results with it. {versions()}")
    if engine.torch_autocast_enabled() and engine.torch_autocast_dtype() is torch.float16:
        raise refuse('torch_autocast in fp16 hides its loss scale. Use bf16, or the "fp16" entry.')
    kinds, arguments = (nodes, [layout]) if layout else (flat, [])
    if isinstance(optimizer, stage3.DeepSpeedZeroOptimizer_Stage3):
        return kinds.Stage3(engine, *arguments)
    if isinstance(optimizer, stage_1_and_2.DeepSpeedZeroOptimizer):
        return kinds.Stage1And2(engine, *arguments)
    if isinstance(optimizer, bf16_optimizer.BF16_Optimizer):
        return kinds.PartitionedBF16(engine, *arguments)
    if engine.zero_optimization():
        raise refuse(f"it does not know {type(optimizer).__name__}. {versions()}")
    return kinds.Stage0(engine, *arguments)
