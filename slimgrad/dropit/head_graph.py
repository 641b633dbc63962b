"""The head in a compiled graph.

A compiled backward pass takes a gradient for every output, if only zeros. For returned logits that
makes two more tensors of their size. So they leave the graph detached, and get a backward pass of
their own, which runs only if the script has a use for it.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx

from slimgrad.dropit import forms
from slimgrad.dropit.call import is_large_activation
from slimgrad.dropit.head import VIEWS
from slimgrad.dropit.roles import Role
from slimgrad.dropit.saving import saving

Attach = Callable[[Any], Any]


def only_feeds_a_loss(node: fx.Node) -> bool:
    return len(node.users) == 1 and _feeds_a_loss(node, only_feeds_a_loss, VIEWS)


def _feeds_a_loss(node: fx.Node, further: Callable[[fx.Node], bool], steps: set[str]) -> bool:
    return any(
        user.target is torch.nn.functional.cross_entropy or (user.target in steps and further(user))
        for user in node.users
        if user.args[:1] == (node,)
    )


def _reaches_a_loss(node: fx.Node) -> bool:
    return _feeds_a_loss(node, _reaches_a_loss, VIEWS | {"float"})


class _Attached(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, x: Tensor, weight: Tensor, *bias: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight)
        return torch._lazy_clone(logits)  # The script may write into them.

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        x, weight = (each.to(gradient.dtype) for each in ctx.saved_tensors)
        rows = gradient.flatten(0, -2)
        found = None, gradient @ weight, rows.T @ x.flatten(0, -2), rows.sum(0)
        return found[: len(ctx.needs_input_grad)]


def detach_logits(graph: fx.Graph, role_of: Callable[[fx.Node], Role | None]) -> Attach | None:
    """If the graph returns logits, change its outputs, and return what changes them back."""
    end: Any = graph.output_node()
    outputs, count = list(end.args[0]), len(end.args[0])
    operands = {}
    for at, node in enumerate(outputs[:count]):
        is_linear = isinstance(node, fx.Node) and node.target is torch._C._nn.linear
        role = role_of(node) if is_linear and not node.kwargs else None
        if role and role.options.head == "sliced" and _reaches_a_loss(node):
            value = node.meta["example_value"]
            if value.requires_grad and not value._version:
                with graph.inserting_before(end):
                    outputs[at] = graph.call_function(torch.detach, (node,))
                outputs[at].meta["example_value"] = value.detach()
                given = [x for x in node.args if x is not None]
                operands[at] = role, slice(len(outputs), len(outputs) + len(given))
                outputs += given
    if not operands:
        return None
    end.args = (tuple(outputs),)

    def attach(results: Any) -> Any:
        returned = list(results[:count])
        for at, (role, given) in operands.items():
            with saving() as slots:
                returned[at] = _Attached.apply(results[at], *results[given])
                if role.quantizes and is_large_activation(x := slots[0].tensor):
                    slots[0].form = forms.quantized(x.detach(), role.options.bits)
        return tuple(returned)

    return attach
