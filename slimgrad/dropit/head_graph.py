"""The head in a compiled graph.

A compiled graph returns real tensors, and takes a real gradient for each, if only zeros. So the
head and the loss after it leave the graph, and run as they do without a compiler.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import fx
from torch.amp.autocast_mode import _enter_autocast, _exit_autocast

from slimgrad.dropit import head
from slimgrad.dropit.roles import Role

_LONGEST_TAIL = 200  # Calls. If more follow a wide layer, it is a hidden one.
_PRODUCTS = operator.matmul, torch.matmul, "matmul"


def _is_head(node: fx.Node) -> bool:
    is_product = node.target is torch._C._nn.linear or node.target in _PRODUCTS
    if not (is_product and len(node.args) > 1 and isinstance(node.args[0], fx.Node)):
        return False
    x, logits = node.args[0].meta["example_value"], node.meta["example_value"]
    if not (logits.requires_grad and logits.dim() > 1):
        return False
    sizes = math.prod(logits.shape[:-1]), logits.shape[-1], x.shape[-1]
    # Comparing a symbol would add a guard.
    return head.is_wide(*(n if isinstance(n, int) else n.node.hint or 0 for n in sizes))


def cut_at_the_head(
    module: fx.GraphModule, role_of: Callable[[fx.Node], Role | None]
) -> fx.GraphModule | None:
    """Take the head and all after it out of the module. They take its inputs, then its outputs."""
    graph, nodes = module.graph, list(module.graph.nodes)
    heads = (n for n in nodes[-_LONGEST_TAIL:] if (role := role_of(n)) and role.may_be_head)
    if (first := next(filter(_is_head, heads), None)) is None:
        return None
    inputs = [node for node in nodes if node.op == "placeholder"]
    after = [node for node in nodes[nodes.index(first) :] if node.op != "placeholder"]
    weight: Any = first.args[1]
    if first.target in _PRODUCTS and weight.op != "placeholder" and len(weight.users) == 1:
        after.insert(0, weight)  # The transpose.
    crossing = dict.fromkeys(x for node in after for x in node.all_input_nodes)
    crossing = {x: None for x in crossing if x.op != "placeholder" and x not in after}
    casts = [x for x in nodes if x in crossing and x.target is _enter_autocast]
    outputs = [x for x in crossing if x not in casts and x.op != "get_attr"]

    tail = fx.Graph()
    twins = {x: tail.placeholder(x.name) for x in (*inputs, *outputs)}
    for node in (*casts, *(x for x in crossing if x.op == "get_attr"), *after):
        twins[node] = tail.node_copy(node, twins.__getitem__)
    for x in inputs:
        twins[x].meta = x.meta
    result = fx.GraphModule(module, tail)
    for node in reversed(after):
        graph.erase_node(node)
    for node in reversed(casts):
        graph.call_function(_exit_autocast, (node,))
    graph.output(tuple(outputs))
    return result
