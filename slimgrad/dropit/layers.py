"""DropIT itself: Chen et al., "Dropping Intermediate Tensors for Memory-Efficient DNN Training".

A linear or convolution layer needs its input only for the weight's gradient, so it keeps just the
largest entries. The output and the other gradients stay exact.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn

from slimgrad.dropit import forms
from slimgrad.dropit.call import (
    Call,
    Frame,
    Padding,
    autocast_type,
    is_large_activation,
    is_plain,
    spellings,
)
from slimgrad.dropit.forms import Order
from slimgrad.dropit.ledger import viewed
from slimgrad.dropit.quantize import FINE
from slimgrad.dropit.saving import Slot, linear_is_replaced, saving
from slimgrad.dropit.stored import Stored
from slimgrad.dropit.weights import is_weight


def _form(frame: Frame, x: torch.Tensor, weight: torch.Tensor) -> Stored | None:
    role, features = frame.role, -max(weight.dim() - 1, 1)
    if role.drops and not isinstance(x, nn.Parameter):
        dtype = autocast_type(x)
        if role.options.values == "bf16" and dtype.itemsize > 2:
            dtype = torch.bfloat16
        fair = role.options.select == "fair"
        return frame.ledger.copy(x, forms.largest, features, role.options.drop, dtype, fair)
    # The script holds its data anyway, but not autocast's copy of it.
    is_copied = role.level == "rebuild" and autocast_type(x) is not x.dtype
    if role.quantizes and is_large_activation(x, or_data=is_copied) and is_weight(weight):
        bits = role.options.bits if role.level == "rebuild" else FINE
        return frame.ledger.quantized(x, bits, channels=features)
    return None


def _weighted(names: tuple[str, ...], call: Call) -> Any:
    x, weight = call.leading(*names)[-2:]
    role, padding = call.role, call.frame.padding
    if not ((role.drops or role.level != "keep") and is_plain(x) and is_plain(weight)):
        return call.run()
    padding = padding if padding and padding.after is x else None
    dtype, form = autocast_type(weight), None
    recasts = role.level == "rebuild" and dtype is not weight.dtype and is_weight(weight)
    if weight.requires_grad:
        form = _form(call.frame, padding.before if padding else x, weight)
        if form is None and not recasts:
            return call.run()
    # Cast here what autocast would, so that the saved weight can be told from the saved input.
    # A trained weight whose copy is saved is left to autocast, which shares it between calls.
    cached = weight.is_leaf and weight.requires_grad and not recasts
    cast = x.to(autocast_type(x)), weight if cached else weight.to(dtype)
    call.args = (*call.args[: len(names) - 2], *cast, *call.args[len(names) :])
    with saving() as slots:
        result = call.run()
        for slot in slots:
            if _holds(slot, cast[1]):
                if recasts and slot.aliases(cast[1]):
                    slot.form = viewed(forms.recast(weight, dtype), Order(cast[1]), slot.tensor)
            elif form:
                slot.form = form.then(padding.redo) if padding else form
                if slot.tensor.numel() != x.numel():
                    slot.form = slot.form.then(partial(_pad_ends, slot.tensor.shape))
            elif not weight.requires_grad:  # A convolution saves its input even when it is frozen.
                slot.form = forms.layout(slot.tensor, zeros=True)
    return result


def _holds(slot: Slot, weight: torch.Tensor) -> bool:
    """Say whether a saved tensor is the weight, or a view or a cast of it."""
    if slot.aliases(weight):
        return True
    node: Any = slot.tensor.grad_fn
    for _ in range(6):
        if node is not None and len(node.next_functions) == 1:
            node = node.next_functions[0][0]
    return getattr(node, "variable", None) is weight


def _pad_ends(shape: torch.Size, x: torch.Tensor) -> torch.Tensor:
    """Do as a convolution with padding="same" does when a kernel's size is even."""
    ends = (new - old for new, old in zip(shape[::-1], x.shape[::-1], strict=False))
    return nn.functional.pad(x, [amount for end in ends for amount in (0, end)])


def _pad(call: Call) -> Any:
    """A padding mode: select from the layer's own input, and pad that again."""
    (x,) = call.leading("input")
    if not (call.role.drops and is_plain(x)):
        return call.run()
    with saving() as slots:
        result = call.run()
        for slot in slots:
            slot.form = forms.layout(slot.tensor)
    pad, args, kwargs = call.function, call.args[1:], call.kwargs
    call.frame.padding = Padding(x, result, lambda restored: pad(restored, *args, **kwargs))
    return result


def has_opaque_linear(module: nn.Module) -> bool:
    """zero.Init swaps F.linear for an autograd Function, whose saving is no torch call."""
    return type(module).forward is nn.Linear.forward and linear_is_replaced()


@contextmanager
def around_opaque_linear(frame: Frame, x: torch.Tensor) -> Iterator[None]:
    with saving() as slots:
        yield
        if len(slots) > 1 and slots[0].aliases(x) and slots[0].tensor.shape == x.shape:
            weight = slots[1].tensor
            frozen = not weight.requires_grad
            slots[0].form = forms.layout(x) if frozen else _form(frame, x, weight)


RULES = {
    **spellings(partial(_weighted, ("input", "weight")), "linear", "conv1d", "conv2d", "conv3d"),
    **spellings(partial(_weighted, ("input", "mat1", "mat2")), "addmm"),
    nn.functional.pad: _pad,
}
