"""Rules for norms. One with weights counts as a layer; one without is a link in a chain.

The means that a norm takes out are taken out before its input is rounded, so an offset costs no
precision. A norm's gradient has no part along its input. An error that all tokens share would give
it one, the same in each step, so the rounding is dithered.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch.nn import functional

from slimgrad.dropit import forms
from slimgrad.dropit.call import FINE, Call, Rule, is_large_activation, spellings
from slimgrad.dropit.chains import BRANCH, following
from slimgrad.dropit.internals import TRACED
from slimgrad.dropit.ledger import NORMED, Rounding, Value
from slimgrad.dropit.stored import Stored, stored


def _layer_norm(call: Call) -> Any:
    x, shape = call.leading("input", "normalized_shape")
    if not _rounds(call):
        return call.run()
    result, dims = call.saving(), 1 if isinstance(shape, int) else len(shape)
    by_row = x.shape[:-dims] + (1,) * dims
    means = next((slot.tensor for slot in call.slots if slot.tensor.shape == by_row), None)
    rounding = partial(_centered, means, bits=call.role.options.bits)
    return _link_to_itself(call, result, rounding, call.role.options.bits, ("layer norm", dims))


def _rms_norm(call: Call) -> Any:
    if not _rounds(call):
        return call.run()
    rounding = partial(_centered, None, bits=call.role.options.bits)
    return _link_to_itself(call, call.saving(), rounding, call.role.options.bits, "RMS norm")


def _group_norm(call: Call) -> Any:
    _, groups = call.leading("input", "num_groups")
    if not _rounds(call):
        return call.run()
    rounding = partial(_by_group, groups)
    return _link_to_itself(call, call.saving(), rounding, FINE, ("group norm", groups))


def _instance_norm(call: Call) -> Any:
    """It is a batch norm of a view, and may change running statistics, so it is not made again."""
    if not _rounds(call):
        return call.run()
    result, x = call.saving(), call.args[0]
    form = _by_group(x.shape[1], x)
    for slot in call.slots:
        if slot.tensor.numel() == x.numel():
            slot.form = form
    return result


def _rounds(call: Call) -> bool:
    return is_large_activation(call.leading("input")[0]) and call.may_round()


def _by_group(groups: int, x: torch.Tensor) -> Stored | None:
    means = x.detach().unflatten(1, (groups, -1)).mean([*range(2, x.dim() + 1)], keepdim=True)
    means = means.expand(-1, -1, x.shape[1] // groups, *means.shape[3:]).flatten(1, 2)
    return _centered(means, x, bits=FINE, channels=1, offsets=None)


def _centered(means: torch.Tensor | None, x: torch.Tensor, **settings: Any) -> Stored | None:
    if means is None:
        return forms.quantized(x, dithered=True, **settings)
    # While a compiler traces, they may claim x's type and yet be wider.
    means = means.to(x.dtype, copy=type(means) in TRACED)
    form = forms.quantized(x.detach() - means, dithered=True, **settings)
    return form and stored(torch.Tensor.add_, means, sources=[form])


def _link_to_itself(call: Call, result: Any, rounding: Rounding, bits: int, kind: object) -> Any:
    again = partial(_widened, call.function, result.dtype)  # On a GPU, autocast has widened x.
    return _link(call, result, 2, Value.source(rounding, bits, kind), again, call.args, call.kwargs)


def _widened(
    function: Callable[..., Any], dtype: torch.dtype, x: torch.Tensor, *args: Any, **kwargs: Any
) -> Any:
    return function(x.to(dtype), *args, **kwargs)


def _batch_norm(call: Call) -> Any:
    if not _rounds(call):
        return call.run()
    result, x = call.saving(), call.args[0]
    if call.argument(5, "training", False):
        statistics = [slot.tensor for slot in call.slots if slot.tensor.shape == x.shape[1:2]]
        mean, variance = statistics[-2].detach(), statistics[-1].detach().float() ** -2
    else:
        mean = call.argument(1, "running_mean").detach()
        variance = call.argument(2, "running_var").detach() + call.argument(7, "eps", 1e-5)
    bits = call.role.options.bits
    rounding: Rounding = partial(forms.quantized, bits=bits, channels=1, offsets=mean)
    operands = x, mean, variance, call.argument(3, "weight"), call.argument(4, "bias")
    return _link(call, result, 3, Value.source(rounding, bits), _normalized, operands, {})


def _normalized(x: torch.Tensor, *by_channel: torch.Tensor | None) -> torch.Tensor:
    wide = torch.promote_types(x.dtype, torch.float32)
    mean, variance, weight, bias = (y if y is None else y.to(wide) for y in by_channel)
    return functional.batch_norm(x, mean, variance, weight, bias, eps=1e-30)


def _link(
    call: Call,
    result: Any,
    weight_at: int,
    source: Value,
    again: Callable[..., Any],
    args: Sequence[Any],
    kwargs: dict[str, Any],
) -> Any:
    x, ledger = call.args[0], call.ledger
    is_layer, known = call.argument(weight_at, "weight") is not None, ledger.find(x)
    if known and source.kind and known.kind == source.kind:
        source = known
    elif known and is_layer:
        ledger.settle(known)
    ledger.note(x, source)
    value = following(again, args, kwargs, {0: source}, result.dtype)
    assert value
    value.kind = BRANCH if call.function is functional.batch_norm else NORMED
    ledger.note(result, value)
    uses = []
    for slot in call.slots:
        if slot.tensor.shape == x.shape and is_large_activation(slot.tensor):
            if slot.aliases(x) or slot.tensor.grad_fn.name().startswith(("ToCopy", "Clone")):
                uses.append((slot, source))
            else:  # Where torch writes an RMS norm out, it saves the scaled input too.
                rounding = partial(_centered, None, bits=source.bits)
                uses.append((slot, Value.source(rounding, source.bits)))
    call.defer(value, result, uses)
    if is_layer:
        ledger.settle(value)
    return result


RULES: dict[Any, Rule] = {
    **spellings(_layer_norm, "layer_norm"),
    **spellings(_rms_norm, "rms_norm"),
    **spellings(_group_norm, "group_norm"),
    functional.instance_norm: _instance_norm,
    functional.batch_norm: _batch_norm,
}
