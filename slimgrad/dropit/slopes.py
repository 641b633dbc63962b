"""An activation function that keeps its derivative in place of its input.

The derivative has a narrow range whatever the input is, even with masks of -1e9 in it.
"""

import weakref
from functools import partial
from typing import Any

import torch

from slimgrad.dropit import forms
from slimgrad.dropit.call import Call
from slimgrad.dropit.saving import Saving


class _Slope(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, result: list[torch.Tensor]) -> torch.Tensor:
        ctx.save_for_backward(x)
        return result.pop()

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> Any:
        (saved,) = ctx.saved_tensors
        if ctx.slot().tensor is None:  # It gave its form, and not the exact input.
            return saved * gradient, None
        again = torch.is_grad_enabled()
        with torch.enable_grad():
            (found,) = torch.autograd.grad(ctx.function(saved), saved, gradient, create_graph=again)
        return found, None


def by_slope(call: Call) -> Any:
    x, in_place = call.args[0], call.argument(1, "inplace")
    function = partial(call.function, **{k: v for k, v in call.kwargs.items() if k != "inplace"})
    with Saving():  # No outer hook must see this graph.
        result = function(probe := x.detach().requires_grad_())
    (slope,) = torch.autograd.grad(result, probe, result.new_ones(()).expand_as(result))
    if (form := forms.quantized(slope, call.role.options.bits, offsets=None)) is None:
        return call.run()
    with Saving() as call.slots:
        result = _Slope.apply(x.clone() if in_place else x, [result.detach()])
    call.slots[0].form = form
    result.grad_fn.function, result.grad_fn.slot = function, weakref.ref(call.slots[0])
    return x.copy_(result) if in_place else result
