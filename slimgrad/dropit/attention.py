"""The rule for scaled_dot_product_attention, with a fused kernel or without."""

from functools import partial
from operator import itemgetter
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from slimgrad.dropit.call import Call, is_large_activation
from slimgrad.dropit.ledger import Estimate
from slimgrad.dropit.lossless import store_noise, with_noise
from slimgrad.dropit.quantize import FINE, keep
from slimgrad.dropit.saving import Slot, saving
from slimgrad.dropit.stored import stored

_KERNELS = {
    "Flash": SDPBackend.FLASH_ATTENTION,
    "Efficient": SDPBackend.EFFICIENT_ATTENTION,
    "Cudnn": SDPBackend.CUDNN_ATTENTION,
}


def attention(call: Call) -> Any:
    """It also serves `lossless`: without a fused kernel, attention saves its dropout's noise."""
    query, key, value = call.leading("query", "key", "value")
    mask, p = call.argument(3, "attn_mask"), call.argument(4, "dropout_p", 0)
    rebuilds = call.role.level == "rebuild"
    with saving() as slots:
        result = call.run()
        fused, noise = result.grad_fn is not None and "Attention" in result.grad_fn.name(), None
        if p and not fused and all(x.requires_grad for x in (query, key, value)):
            scores = query.shape[-2], key.shape[-2]
            for slot in slots:
                if not slot.tensor.requires_grad and slot.tensor.shape[-2:] == scores:
                    store_noise(call, noise := slot, p)
        if not call.role.quantizes or (fused and getattr(mask, "requires_grad", False)):
            return result
        if rebuilds and fused and not p and _rebuild_fused(call, slots, result):
            return result
        bits = min(call.role.options.bits + 2, FINE) if rebuilds and not fused else FINE
        for slot in slots:
            if slot.form is None:
                keep(call, slot, bits, tokens=-2)
            if slot is noise and rebuilds:
                _rebuild_dropped(slots, slot, p)
    return result


def _rebuild_fused(call: Call, slots: list[Slot], result: torch.Tensor) -> bool:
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
        if not (form := call.ledger.quantized(x, min(bits + more, FINE), tokens=-2, centered=True)):
            return False
        sources.append(form)
    mask = call.argument(3, "attn_mask")
    options = {k: v for k, v in call.kwargs.items() if k != "attn_mask"}
    run = partial(_run_again, call.function, call.args[4:], options, kernel, result.dtype)
    again = stored(run, *[mask] * (mask is not None), sources=sources)
    for at, slot in enumerate(slots):
        slot.form = again.then(itemgetter(at))
    call.ledger.note(result, Estimate(again.then(itemgetter(-1)), bits))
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
    query, key, value, *mask = (x.to(dtype) if x.is_floating_point() else x for x in operands)
    exact = torch.autocast(query.device.type, enabled=False)
    with torch.enable_grad(), exact, sdpa_kernel(kernel), saving(outer=False) as slots:
        inputs = (x.detach().requires_grad_() for x in (query, key, value))
        result = function(*inputs, mask[0] if mask else None, *later, **options)
        return [*(slot.tensor.detach() for slot in slots), result.detach()]


def _rebuild_dropped(slots: list[Slot], noise: Slot, p: float) -> None:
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
