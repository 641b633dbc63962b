"""Rules for attention: with a fused kernel, without one, or written out as matrix products."""

import threading
from collections.abc import Sequence
from functools import partial
from operator import itemgetter
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from slimgrad.dropit import forms, operators
from slimgrad.dropit.ancestry import is_weight, nearest
from slimgrad.dropit.call import (
    FINE,
    Call,
    autocast_type,
    is_large_activation,
    is_plain,
    spellings,
)
from slimgrad.dropit.chains import note_copy
from slimgrad.dropit.internals import TRACED, attention_choice, without_autocast
from slimgrad.dropit.ledger import PROBABILITIES, Value
from slimgrad.dropit.lossless import store_noise, with_noise
from slimgrad.dropit.replay import ATTENTION
from slimgrad.dropit.saving import Saving, Slot
from slimgrad.dropit.stored import stored

_SCORES = "what may be attention's scores"
_BY_TOKEN: dict[str, Any] = {"tokens": -2, "offsets": "typical"}
_KERNELS = {
    "Flash": SDPBackend.FLASH_ATTENTION,
    "Efficient": SDPBackend.EFFICIENT_ATTENTION,
    "Cudnn": SDPBackend.CUDNN_ATTENTION,
}
_choosing = threading.RLock()  # The choice of kernels is the whole process's.


def attention(call: Call) -> Any:
    """It also serves `lossless`: without a fused kernel, attention saves its dropout's noise."""
    query, key, value = call.leading("query", "key", "value")
    mask, p = call.argument(3, "attn_mask"), call.argument(4, "dropout_p", 0)
    rebuilds, result = call.role.level == "rebuild", call.saving()
    fused, noise = result.grad_fn is not None and "Attention" in result.grad_fn.name(), None
    if p and not fused and all(x.requires_grad for x in (query, key, value)):
        scores = query.shape[-2], key.shape[-2]
        for slot in call.slots:
            if not slot.tensor.requires_grad and slot.tensor.shape[-2:] == scores:
                store_noise(call, noise := slot, p)
    if not call.may_round() or (fused and getattr(mask, "requires_grad", False)):
        return result
    if rebuilds and fused and not p and _rebuild_fused(call, result):
        return result
    bits = min(call.role.options.bits + 2, FINE) if rebuilds and not fused else FINE
    for slot in call.slots:
        if slot.form is None and is_large_activation(x := slot.tensor):
            if x.grad_fn and "Softmax" in x.grad_fn.name():
                form = forms.quantized(x, bits, tokens=-2, offsets=None)
                slot.form = form and stored(_normalized, sources=[form])
                if slot.form:
                    call.ledger.note(x, Value.of(slot.form, bits))
            else:
                slot.form = call.ledger.rounded(x, bits, **_BY_TOKEN)
        if slot is noise and rebuilds:
            _rebuild_dropped(call.slots, slot, p)
    return result


def _normalized(probabilities: torch.Tensor) -> torch.Tensor:
    """If they did not add up to 1, what all values share would move the scores' gradient."""
    sums = probabilities.sum(-1, keepdim=True)
    return probabilities.div_(sums.masked_fill_(sums == 0, 1))


def _rebuild_fused(call: Call, result: torch.Tensor) -> bool:
    """Keep the query, key and value, and run the kernel again for all else that it saves.

    The saved normalizer would not fit a rounded query and key. The error would go through an
    exponential, which is unbounded where a trained model's scores are large.
    """
    name = result.grad_fn.name()  # type: ignore[union-attr]
    kernel = next((kernel for part, kernel in _KERNELS.items() if part in name), None)
    if kernel is None or not is_large_activation(result):
        return False
    sources, bits = [], call.role.options.bits
    for x, more in zip(call.args[:3], (2, 2, 1), strict=True):
        if not x.requires_grad or x.dim() != 4:
            return False
        if not (form := call.ledger.rounded(x, min(bits + more, FINE), **_BY_TOKEN)):
            return False
        sources.append(form)
    mask = call.argument(3, "attn_mask")
    options = {k: v for k, v in call.kwargs.items() if k != "attn_mask"}
    run = partial(_run_again, call.function, call.args[4:], options, kernel, result.dtype)
    again = stored(run, *[mask] * (mask is not None), sources=sources)
    for at, slot in enumerate(call.slots):
        slot.form, slot.borrowed = again.then(itemgetter(at)), mask
    call.ledger.note(result, Value.of(again.then(itemgetter(-1)), bits))
    return True


def _run_again(
    function: Any,
    later: tuple[Any, ...],
    options: dict[str, Any],
    kernel: SDPBackend,
    dtype: torch.dtype,
    *operands: torch.Tensor,
) -> Any:
    """Return what the kernel saves, and then its result."""
    query, key, value, *mask = [
        x if x.dtype in (dtype, torch.bool) else x.to(dtype) for x in operands
    ]
    is_traced = type(query) in TRACED
    if mask and is_traced:  # Or each block would save its own copy of it in floats.
        mask = [operators.recast(mask[0], mask[0].dtype)]
    inputs = [x.detach().requires_grad_() for x in (query, key, value)]
    given: Any = *inputs, mask[0] if mask else None, *later
    with _choosing, torch.enable_grad(), without_autocast(), Saving() as slots:
        can_ask = not is_traced and ATTENTION[kernel]()
        if can_ask and attention_choice(*given, **options) == kernel.value:
            result = function(*given, **options)
        else:
            with sdpa_kernel(kernel):
                result = function(*given, **options)
    # One of them would hold its own graph.
    return [*[slot.hold(slot.tensor.detach()) for slot in slots], result.detach()]


def _rebuild_dropped(slots: Sequence[Slot], noise: Slot, p: float) -> None:
    """The probabilities are saved just before their noise, and their product after it."""
    at = slots.index(noise)
    if not (at and (probabilities := slots[at - 1].form) and noise.form):
        return
    for slot in slots[at + 1 :]:
        origin = (slot.tensor if slot.tensor._base is None else slot.tensor._base).grad_fn
        if origin and any(
            node is slots[at - 1].tensor.grad_fn for node, _ in origin.next_functions
        ):
            slot.form = stored(with_noise(p), sources=[probabilities, noise.form])


def _matrix_product(call: Call) -> Any:
    """With a weight it is a layer. Otherwise it is exact, unless it proves to be attention's."""
    given = [x for x in (*call.args, *call.kwargs.values()) if isinstance(x, torch.Tensor)]
    if not (all(map(is_plain, given)) and call.may_round()):
        return call.run()
    ledger, activations = call.ledger, [x for x in given if not is_weight(x)]
    activations = [x for x in activations if not is_weight(x, or_computed=True)] or activations
    is_layer = len(activations) < len(given)
    attends = any((v := ledger.find(x)) and v.kind == PROBABILITIES for x in activations)
    if attends:  # Cast here what autocast would, so that the ledger knows the copies.
        call.args = tuple(_cast(call, x) if is_plain(x) else x for x in call.args)
    result = call.saving()
    large = [slot for slot in call.slots if is_large_activation(slot.tensor)]
    if is_layer or attends:
        for x in activations:
            ledger.take(x)
        for slot in large:  # Beside a weight, a saved copy may be the weight's.
            if not is_layer or any(map(slot.aliases, activations)):
                slot.form = ledger.rounded(slot.tensor, FINE)
    elif result.dim() > 2:
        rounding = partial(forms.quantized, bits=FINE)
        (scores := Value()).kind = _SCORES
        call.defer(scores, result, [(slot, Value.source(rounding, FINE)) for slot in large])
    return result


def _cast(call: Call, x: torch.Tensor) -> torch.Tensor:
    note_copy(call.ledger, x, copy := x.to(autocast_type(x)))
    return copy


def _softmax(call: Call) -> Any:
    """Of a product's scores, it is attention's if another product takes it.

    The script may get these probabilities too, and take their logarithm, so they stay floats.
    """
    (x,) = call.leading("input")
    if not (is_large_activation(x) and call.argument(1, "dim") in (-1, x.dim() - 1)):
        return call.run()
    if not (call.may_round() and (uses := call.ledger.adopt(nearest(x.grad_fn, 12), _SCORES))):
        return call.run()
    result, value = call.saving(), Value.source(forms.narrowed, FINE, PROBABILITIES)
    call.ledger.note(result, value)
    call.defer(value, result, [*uses, *((s, value) for s in call.slots if s.tensor is result)])
    return result


WRITTEN_OUT = {
    **spellings(_softmax, "softmax"),
    **spellings(_matrix_product, "matmul", "__matmul__", "mm", "bmm", "baddbmm", "einsum"),
}
