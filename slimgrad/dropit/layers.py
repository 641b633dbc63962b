"""DropIT itself: Chen et al., "Dropping Intermediate Tensors for Memory-Efficient DNN Training".

A linear or convolution layer needs its input only for the weight's gradient, so it keeps just the
largest entries. The output and the other gradients stay exact.
"""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn

from slimgrad.dropit import forms, head
from slimgrad.dropit.ancestry import is_weight
from slimgrad.dropit.call import (
    FINE,
    Call,
    Frame,
    Padding,
    Rule,
    autocast_type,
    is_large_activation,
    is_plain,
    spellings,
)
from slimgrad.dropit.internals import linear_is_replaced, outer_hooks
from slimgrad.dropit.saving import Saving, Slot
from slimgrad.dropit.stored import Stored


def _form(frame: Frame, x: torch.Tensor, weight: torch.Tensor, rounds: bool) -> Stored | None:
    """Return how to keep a layer's input, if its weight needs it."""
    role, features = frame.role, -max(weight.dim() - 1, 1)
    if rounds and weight.requires_grad and not role.drops:
        # The script holds its data anyway, but not autocast's copy of it.
        rebuilds = role.level == "rebuild"
        is_cast = rebuilds and not x.requires_grad and autocast_type(x) is not x.dtype
        if is_large_activation(x, or_data=is_cast):
            bits = role.options.bits if rebuilds else FINE
            return frame.ledger.rounded(x, bits, channels=features)
    # A frozen convolution may be a loss's window, as in SSIM.
    if rounds and (weight.requires_grad or weight.dim() < 3):
        frame.ledger.take(x)
    if not (role.drops and weight.requires_grad) or isinstance(x, nn.Parameter):
        return None
    dtype = autocast_type(x)
    if role.options.values == "bf16" and dtype.itemsize > 2:
        dtype = torch.bfloat16
    fair = role.options.select == "fair"
    return frame.ledger.copy(x, forms.largest, features, role.options.drop, dtype, fair)


def _linear(call: Call) -> Any:
    x, weight, bias = call.leading("input", "weight", "bias")
    if not (call.role.may_be_head and head.serves(x, weight, bias)):
        return _weighted(("input", "weight"), call)
    # The logits are made from the exact input, so a rounded copy would only add to it.
    form = _form(call.frame, x, weight if call.role.drops else weight.detach(), call.may_round())
    with Saving() as call.slots:
        logits = head.linear(x, weight, bias, autocast_type(x), _is_under_fsdp(call.frame))
    if form:
        call.slots[0].form = form
    return logits


def _is_under_fsdp(frame: Frame) -> bool:
    if frame.module is None:  # A compiled graph knows no modules.
        return "torch.distributed.fsdp" in sys.modules and torch.distributed.is_initialized()
    return any(hasattr(module, "_is_fsdp_managed_module") for module in frame.module.modules())


def _weighted(names: tuple[str, ...], call: Call) -> Any:
    x, weight = call.leading(*names)[-2:]
    role, padding = call.role, call.frame.padding
    if not ((role.drops or role.level != "keep") and is_plain(x) and is_plain(weight)):
        return call.run()
    padding = padding if padding and padding.after is x else None
    rounds = (role.is_layer or is_weight(weight, or_computed=True)) and call.may_round()
    form, dtype = _form(call.frame, padding.before if padding else x, weight, rounds), weight.dtype
    narrow = autocast_type(weight)
    recasts = role.level == "rebuild" and narrow is not dtype and is_weight(weight)
    if weight.requires_grad and form is None and not recasts:
        return call.run()
    # Cast here what autocast would, so that the saved weight can be told from the saved input.
    # A trained weight whose copy is saved is left to autocast, which shares it between calls.
    copy = weight
    if narrow is not dtype and (recasts or not (weight.is_leaf and weight.requires_grad)):
        copy = weight.to(dtype=narrow)
    if copy is not weight or x.dtype is not narrow:
        before, after = call.args[: len(names) - 2], call.args[len(names) :]
        call.args = *before, x.to(dtype=autocast_type(x)), copy, *after
    if form and form.recipe.holds and x.dtype is not narrow:
        form = form.cast(narrow)
    result = call.saving()
    for slot in call.slots:
        if slot.aliases(copy):
            if recasts:
                slot.form, slot.borrowed = forms.recast(weight, copy, slot.tensor), weight
        elif copy.dtype is not narrow and _is_cast_of(slot, copy):
            continue
        elif form:
            slot.form = form.then(padding.redo) if padding else form
            if slot.tensor.numel() != x.numel():
                slot.form = slot.form.then(partial(_pad_ends, slot.tensor.shape))
        elif not weight.requires_grad:  # A convolution saves its input even when it is frozen.
            slot.form = forms.layout(slot.tensor, zeros=True)
    return result


def _is_cast_of(slot: Slot, weight: torch.Tensor) -> bool:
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
    result = call.saving()
    for slot in call.slots:
        slot.form = forms.layout(slot.tensor)
    pad, args, kwargs = call.function, call.args[1:], call.kwargs
    call.frame.padding = Padding(x, result, lambda restored: pad(restored, *args, **kwargs))
    return result


def has_opaque_linear(module: nn.Module) -> bool:
    """zero.Init swaps F.linear for an autograd Function, whose saving is no torch call."""
    return linear_is_replaced() and type(module).forward is nn.Linear.forward


@contextmanager
def around_opaque_linear(frame: Frame, x: torch.Tensor) -> Iterator[None]:
    rounds = frame.role.quantizes and frame.ledger.may_round([x])
    with Saving() as slots:
        frame.hooks, frame.opaque = outer_hooks(), True
        yield
    if len(slots) > 1 and slots[0].aliases(x) and slots[0].tensor.shape == x.shape:
        form = _form(frame, x, weight := slots[1].tensor, rounds)
        slots[0].form = form if weight.requires_grad else forms.layout(x)
    frame.ledger.seal(slots)


def inside_opaque_linear(call: Call) -> Any:
    """The Function's own product, which has no graph. It may be the head's."""
    if call.function in (torch.addmm, torch.Tensor.matmul) and call.role.may_be_head:
        *bias, x, transposed = call.args
        if head.serves(x, weight := transposed.t(), *bias):
            return head.logits(x, weight, bias[0] if bias else None, autocast_type(x), False)
    return call.run()


def tied_head(otherwise: Rule, call: Call) -> Any:
    """A head that is written as ``x @ embedding.weight.T``."""
    if call.role.may_be_head and len(call.args) == 2 and not call.kwargs:
        x, other = call.args
        if is_plain(other) and other.dim() == 2 and head.serves(x, other.t()):
            call.args = x, other.t()
            return _linear(call)
    return otherwise(call)


RULES = {
    **spellings(_linear, "linear"),
    **spellings(partial(_weighted, ("input", "weight")), "conv1d", "conv2d", "conv3d"),
    **spellings(partial(_weighted, ("input", "mat1", "mat2")), "addmm"),
    nn.functional.pad: _pad,
}
