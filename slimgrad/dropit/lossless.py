"""Rules under which gradients do not change."""

import math
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

import torch

from slimgrad.dropit import forms
from slimgrad.dropit.call import Call, is_plain, spellings
from slimgrad.dropit.forms import Sizes
from slimgrad.dropit.internals import untraced
from slimgrad.dropit.saving import Slot
from slimgrad.dropit.stored import Stored


def _relu(leaky: bool, call: Call) -> Any:
    result = call.saving()
    for slot in call.slots:
        if is_plain(slot.tensor):
            # NaN counts as positive for the one, and as negative for the other.
            x = slot.tensor > 0 if leaky else slot.tensor
            slot.form = call.ledger.copy(x, forms.mask, 1.0)
    return result


def _hardtanh(limits: tuple[float, float] | None, call: Call) -> Any:
    """Its slope is 1 between the limits and 0 elsewhere, so any entry on the same side will do."""
    low, high = limits or (call.argument(1, "min_val", -1.0), call.argument(2, "max_val", 1.0))
    result = call.saving()
    for slot in call.slots:
        # The middle must lie between them in bf16 too.
        if is_plain(x := slot.tensor) and 0.1 * max(-low, high) < high - low < 1e4:
            inside = ((x <= low) | (x >= high)).logical_not_()
            slot.form = forms.mask(inside, 1.0).then(partial(_between, low, high, x.dtype))
    return result


def _between(low: float, high: float, dtype: torch.dtype, inside: torch.Tensor) -> torch.Tensor:
    blank = torch.full_like(inside, -math.inf, dtype=dtype)
    return blank.masked_fill_(inside, (low + high) / 2)


def _dropout(call: Call) -> Any:
    return dropout(call)[0]


def dropout(call: Call) -> tuple[Any, Stored | None]:
    """Return the result, and the noise as it is stored."""
    result, noise = call.saving(), None
    for slot in call.slots:
        if slot.tensor.shape == result.shape:
            store_noise(call, slot, call.argument(1, "p"))
            noise = slot.form
    return result, noise


def store_noise(call: Call, slot: Slot, p: float) -> None:
    """Dropout saves a mask on a GPU, and the mask times its scale elsewhere."""
    noise = slot.tensor
    if noise.dtype is torch.bool:
        slot.form = call.ledger.copy(noise, forms.mask, 1.0)
    elif is_plain(noise) and p < 1:
        slot.form = call.ledger.copy(noise, forms.mask, _scale(float(p), noise.dtype))


def with_noise(p: float) -> Callable[..., torch.Tensor]:
    """Return the function that does a dropout again."""
    return lambda x, noise: (x * noise).div_(1 - p) if noise.dtype is torch.bool else x * noise


@lru_cache(maxsize=64)
def _scale(p: float, dtype: torch.dtype) -> float:
    with untraced():
        return torch.ones(1, dtype=dtype, device="cpu").div_(1 - p).item()


def _max_pool(dims: int, call: Call) -> Any:
    def sizes(position: int, name: str, default: Any) -> Sizes:
        given = call.argument(position, name) or default
        given = tuple(given) if isinstance(given, list | tuple) else (given,)
        return tuple(map(int, given * (dims // len(given))))

    result = call.saving()
    if len(call.slots) == 2 and is_plain(call.slots[0].tensor):
        x, indices = call.slots
        x.form = forms.layout(x.tensor)
        if dims and math.prod(kernel := sizes(1, "kernel_size", None)) <= 256:
            window = kernel, sizes(2, "stride", kernel), sizes(3, "padding", 0)
            shape = tuple(x.tensor.shape[-dims:])
            indices.form = forms.places(indices.tensor, shape, *window, sizes(4, "dilation", 1))
    return result


MASKS = {
    **spellings(partial(_relu, False), "relu", "relu_"),
    **spellings(partial(_relu, True), "leaky_relu", "leaky_relu_"),
    **spellings(partial(_hardtanh, None), "hardtanh", "hardtanh_"),
    **spellings(partial(_hardtanh, (0.0, 6.0)), "relu6"),
}
RULES = MASKS | spellings(_dropout, "dropout", "dropout_")
for _dims in (1, 2, 3):
    _names = f"max_pool{_dims}d", f"max_pool{_dims}d_with_indices"
    RULES |= spellings(partial(_max_pool, _dims), *_names)
    RULES |= spellings(partial(_max_pool, 0), *(f"adaptive_{name}" for name in _names))
