"""Rules that store large activations in few bits.

Only the calls listed here are touched. That leaves out losses, and whatever has a pole near zero.
"""

from functools import partial
from typing import Any

import torch

from slimgrad.dropit import forms
from slimgrad.dropit.call import Call, is_large_activation, spellings
from slimgrad.dropit.saving import Slot, saving
from slimgrad.dropit.stored import Stored
from slimgrad.dropit.weights import is_weight

FINE = 8  # Bits, where an error reaches many entries, or goes through an exponential.


def keep(call: Call, slot: Slot, bits: int, **layout: Any) -> None:
    if is_large_activation(slot.tensor):
        slot.form = call.ledger.quantized(slot.tensor, bits, **layout)


def _product(call: Call) -> Any:
    if not all(isinstance(x, torch.Tensor) for x in call.leading("input", "other")):
        return call.run()
    with saving() as slots:
        result = call.run()
        for slot in slots:
            if slot.tensor.numel() == result.numel():
                keep(call, slot, call.role.options.bits)
    return result


def is_whole_power(call: Call) -> bool:
    exponent = call.argument(1, "exponent", 2)
    return isinstance(exponent, int | float) and exponent in (2, 3)


def _power(call: Call) -> Any:
    return _of_input(None, call) if is_whole_power(call) else call.run()


def _of_input(bits: int | None, call: Call, **layout: Any) -> Any:
    """For a call that saves its input, or autocast's copy. Its statistics stay exact.

    A norm's gradient has no part along its input. An error that all tokens share would give it one,
    the same in each step, so the rounding is dithered.
    """
    (x,) = call.leading("input")
    if not is_large_activation(x):
        return call.run()
    with saving() as slots:
        result = call.run()
        for slot in slots:
            if slot.tensor.numel() == x.numel() and is_large_activation(slot.tensor):
                own = x if _is_cast_of(slot.tensor, x) else slot.tensor
                precision = bits or call.role.options.bits
                slot.form = call.ledger.quantized(own, precision, dithered=True, **layout)
    return result


def _is_cast_of(copy: torch.Tensor, x: torch.Tensor) -> bool:
    node = copy.grad_fn
    return bool(
        node and node.name().startswith("ToCopy") and node.next_functions[0][0] is x.grad_fn
    )


def _softmax(call: Call) -> Any:
    """Only attention's. A classifier's tiniest probabilities count, once a logarithm is taken."""
    (x,) = call.leading("input")
    if x.dim() < 4 or call.argument(1, "dim") not in (-1, x.dim() - 1):
        return call.run()
    with saving() as slots:
        result = call.run()
        for slot in slots:
            keep(call, slot, FINE)
    return result


def _matrix_product(call: Call) -> Any:
    given = [x for x in (*call.args, *call.kwargs.values()) if isinstance(x, torch.Tensor)]
    activations = [x for x in given if not is_weight(x)]
    with saving() as slots:
        result = call.run()
        for slot in slots:  # Beside a weight, a saved copy may be the weight's.
            if len(activations) == len(given) or any(map(slot.aliases, activations)):
                keep(call, slot, FINE)
    return result


def batch_norm(call: Call) -> tuple[Any, list[torch.Tensor]]:
    """Return the result, and the mean and variance that it used, with eps added."""
    (x,) = call.leading("input")
    if not is_large_activation(x):
        return call.run(), []
    with saving() as slots:
        result = call.run()
        if call.argument(5, "training", False):
            statistics = [slot.tensor for slot in slots if slot.tensor.shape == x.shape[1:2]]
            mean, variance = statistics[-2].detach(), statistics[-1].detach().float() ** -2
        else:
            mean = call.argument(1, "running_mean").detach()
            variance = call.argument(2, "running_var").detach() + call.argument(7, "eps", 1e-5)
        # A channel's mean may be far larger than its spread.
        form = call.ledger.quantized(x, call.role.options.bits, channels=1, means=mean)
        for slot in slots:
            if slot.tensor.shape == x.shape:
                slot.form = form
    return result, [mean, variance]


class _Slope(torch.autograd.Function):
    """Gives a function's result a backward pass that multiplies by the stored derivative."""

    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, result: list[torch.Tensor], slope: Stored) -> Any:
        ctx.recipe = slope.recipe
        ctx.save_for_backward(*slope.payload[slope.recipe])
        return result[0]

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> Any:
        if torch.is_grad_enabled():
            raise RuntimeError(
                'other_layers="quantize" keeps no second derivatives of activation functions. '
                'With create_graph=True, use other_layers="lossless".'
            )
        return ctx.recipe.run({ctx.recipe: ctx.saved_tensors}).mul_(gradient), None, None


def by_slope(call: Call) -> Any:
    """The derivative has a narrow range, so it needs fewer bits than the input would."""
    (x,) = call.leading("input")
    if not is_large_activation(x):
        return call.run()
    in_place = call.kwargs.get("inplace", False)
    probe = x.detach().requires_grad_()
    with saving(outer=False):
        result = call.function(probe.clone() if in_place else probe, *call.args[1:], **call.kwargs)
    (slope,) = torch.autograd.grad(result, probe, result.new_ones(()).expand_as(result))
    if (form := forms.quantized(slope, call.role.options.bits)) is None:
        return call.run()
    result = _Slope.apply(x, [result.detach()], form)
    return x.copy_(result) if in_place else result


# Not sigmoid or softplus: a logarithm often follows, and then their tiniest slopes count.
SMOOTH, KINKED = ("gelu", "silu", "mish", "tanh"), ("hardswish", "hardtanh", "relu6")

RULES = {
    **spellings(by_slope, *SMOOTH, *KINKED),
    **spellings(_product, "mul", "multiply", "__mul__", "__rmul__"),
    **spellings(_power, "pow", "square", "__pow__"),
    **spellings(partial(_of_input, None), "layer_norm", "rms_norm"),
    **spellings(partial(_of_input, FINE, channels=1), "group_norm", "instance_norm"),
    **spellings(_softmax, "softmax"),
    **spellings(_matrix_product, "matmul", "__matmul__", "mm", "bmm", "baddbmm", "einsum"),
    torch.nn.functional.batch_norm: lambda call: batch_norm(call)[0],
}
