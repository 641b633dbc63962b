"""Compiling a graph block by block, as Dynamo does bucket by bucket under DDP.

A compiled backward pass returns all its gradients together. Where gradients accumulate, that would
hold a second copy of them all.
"""

import re
from collections.abc import Callable
from itertools import groupby
from typing import Any

import torch
from torch import fx
from torch._dynamo.backends.distributed import DDPOptimizer

_NUMBERED = re.compile(r"\d['\]]*$")  # The end of a path such as layers.3 or layers['3'].


def _block_of(node: fx.Node) -> str | None:
    modules = node.meta.get("nn_module_stack", {}).items()
    return next((key for key, (path, _) in modules if _NUMBERED.search(path)), None)


def _has_a_matrix(node: fx.Node) -> bool:
    values = (x.meta.get("example_value") for x in node.all_input_nodes)
    return any(
        isinstance(x, torch.nn.Parameter) and x.requires_grad and x.dim() > 1 for x in values
    )


def _is_changed(node: fx.Node) -> bool:
    return isinstance(x := node.meta.get("example_value"), torch.Tensor) and x._version > 0


def block_starts(graph: fx.Graph) -> set[fx.Node]:
    """Return the first call of each numbered module that trains several layers, but the first's."""
    if torch.nn.parallel.DistributedDataParallel._get_active_ddp_module():
        return set()
    calls = (node for node in graph.nodes if node.op in ("call_function", "call_method"))
    blocks = ([*nodes] for block, nodes in groupby(calls, _block_of) if block)
    starts = [nodes[0] for nodes in blocks if sum(map(_has_a_matrix, nodes)) > 1][1:]
    # A graph may save its input or its output, which a later one must then not change.
    places = {node: at for at, node in enumerate(graph.nodes)}
    for node in filter(_is_changed, graph.nodes):
        uses = [places[x] for x in (*node.users, node) if x.op != "placeholder"] or [0]
        starts = [start for start in starts if not min(uses) < places[start] <= max(uses)]
    return set(starts)


class ByBlock(DDPOptimizer):
    """Torch fills buckets from the last call back, and cuts wherever one is full."""

    def __init__(self, backend: Callable[..., Any], starts: set[fx.Node]) -> None:
        super().__init__(1, backend, 1)
        self._starts = starts

    def add_param_args(self, bucket: Any, node: fx.Node) -> None:
        bucket.size += node in self._starts or node.prev.op == "placeholder"
