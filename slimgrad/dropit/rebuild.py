"""Rules that note how a cheap call's result follows from what is stored already.

Whoever saves that result later stores nothing, and the backward pass makes the call again. So a
norm's input serves for its output too, and two factors for their product.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.nn import functional

from slimgrad.dropit import lossless, quantize
from slimgrad.dropit.call import Call, Rule, is_large_activation, is_plain, spellings
from slimgrad.dropit.ledger import Estimate
from slimgrad.dropit.saving import saving
from slimgrad.dropit.stored import stored

_MOST_PASSES = 16
_MOST_ORIGINS = 2  # Errors add up along a chain of residual sums.
_SMALLER = 32  # An operand that is smaller by this factor is copied as it is.


def _replay(
    call: Call, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Callable[[torch.Tensor], None] | None:
    """Look up the operands. If all are at hand, return a function that notes the result."""
    given = [*args, *kwargs.values()]
    tensors = [(at, x) for at, x in enumerate(given) if isinstance(x, torch.Tensor)]
    size, large, small = max((x.numel() for _, x in tensors), default=0), {}, {}
    for at, x in tensors:
        if x.numel() * _SMALLER <= size:
            small[at] = x
        elif is_plain(x) and (known := call.ledger.estimate(x, 0)):
            large[at] = known
        else:
            return None
        given[at] = None
    passes = 1 + sum(known.passes for known in large.values())
    origins = frozenset().union(*(known.origins for known in large.values()))
    if not large or passes > _MOST_PASSES or len(origins) > _MOST_ORIGINS:
        return None
    places, count, names = [*large, *small], len(args), list(kwargs)
    # Copies, since ZeRO frees a weight between its own layer's turns.
    copies = [x.detach().clone() for x in small.values()]

    def note(result: torch.Tensor) -> None:
        if not is_plain(result):
            return
        dtype = result.dtype

        def make(*operands: torch.Tensor) -> torch.Tensor:
            filled = given.copy()
            for at, x in zip(places, operands, strict=True):
                filled[at] = x
            keywords = dict(zip(names, filled[count:], strict=True))
            return function(*filled[:count], **keywords).to(dtype)

        form = stored(make, *copies, sources=[known.form for known in large.values()])
        bits = min(known.bits for known in large.values())
        call.ledger.note(result, Estimate(form, bits, passes, origins))

    return note


def _pure(call: Call) -> tuple[Callable[..., Any], tuple[Any, ...], dict[str, Any]]:
    """Return the call without its writing in place."""
    function, name = call.function, call.function.__name__
    if name.endswith("_") and not name.endswith("__"):
        function = getattr(torch.Tensor, name[:-1], None) or getattr(functional, name[:-1])
    return function, call.args, {k: v for k, v in call.kwargs.items() if k != "inplace"}


def _cheap(rule: Rule, call: Call) -> Any:
    if "out" in call.kwargs or "alpha" in call.kwargs:
        return rule(call)
    pure = _pure(call)
    in_place = pure[0] is not call.function or call.kwargs.get("inplace")
    note = _replay(call, *pure) if in_place else None
    result = rule(call)
    if note := note if in_place else _replay(call, *pure):  # The rule may have stored an operand.
        note(result)
    return result


def _power(call: Call) -> Any:
    return (
        _cheap(quantize.RULES[call.function], call) if quantize.is_whole_power(call) else call.run()
    )


def _copy(call: Call) -> Any:
    """A cast, or a change of layout."""
    result, x = call.run(), call.argument(0, "input")
    if result is not x and is_plain(x) and is_plain(result) and result.device == x.device:
        shape = result.shape
        if result._base is None and (note := _replay(call, lambda y: y.reshape(shape), (x,), {})):
            note(result)
    return result


def _smooth(call: Call) -> Any:
    """An activation function. Its input serves for its derivative and for its result."""
    (x,) = call.leading("input")
    if "out" in call.kwargs or not is_large_activation(x):
        return call.run()
    form, note = call.ledger.quantized(x, call.role.options.bits), _replay(call, *_pure(call))
    if not (form and note):
        return quantize.by_slope(call)
    with saving() as slots:
        note(result := call.run())
        for slot in slots:
            if slot.aliases(result):
                quantize.keep(call, slot, call.role.options.bits)
            else:
                slot.form = form
    return result


def _norm(call: Call) -> Any:
    result, (function, args, kwargs) = quantize.RULES[call.function](call), _pure(call)
    dtype = result.dtype  # On a GPU, autocast has widened the input.
    if args and (note := _replay(call, partial(_widened, function, dtype), args, kwargs)):
        note(result)
    return result


def _widened(
    function: Callable[..., Any], dtype: torch.dtype, x: torch.Tensor, *args: Any, **kwargs: Any
) -> Any:
    return function(x.to(dtype), *args, **kwargs)


def _batch_norm(call: Call) -> Any:
    result, statistics = quantize.batch_norm(call)
    operands = call.args[0], *statistics, call.argument(3, "weight"), call.argument(4, "bias")
    if statistics and (note := _replay(call, _normalized, operands, {})):
        note(result)
    return result


def _normalized(x: torch.Tensor, *by_channel: torch.Tensor | None) -> torch.Tensor:
    wide = torch.promote_types(x.dtype, torch.float32)
    mean, variance, weight, bias = (y if y is None else y.to(wide) for y in by_channel)
    return functional.batch_norm(x, mean, variance, weight, bias, eps=1e-30)


def _dropout(call: Call) -> Any:
    (x,) = call.leading("input")
    known = call.ledger.estimate(x, 0) if is_plain(x) else None
    result, noise = lossless.dropout(call)
    if known and noise and known.passes < _MOST_PASSES:
        form = stored(lossless.with_noise(call.argument(1, "p")), sources=[known.form, noise])
        call.ledger.note(result, known._replace(form=form, passes=known.passes + 2))
    return result


def _around(rules: dict[Any, Rule], *names: str) -> dict[Any, Rule]:
    return {f: partial(_cheap, rules.get(f, Call.run)) for f in spellings(Call.run, *names)}


# Not differences: that of two close tensors would be all rounding error.
_SUMS = "add", "add_", "__add__", "__radd__"

RULES = {
    **_around({}, *_SUMS),
    **_around(quantize.RULES, "mul", "multiply", "__mul__", "__rmul__", *quantize.KINKED),
    **_around(lossless.RULES, "relu", "relu_", "leaky_relu", "leaky_relu_"),
    **spellings(_smooth, *quantize.SMOOTH),
    **spellings(_power, "pow", "square", "__pow__"),
    **spellings(_norm, "layer_norm", "rms_norm", "group_norm"),
    **spellings(_copy, "to", "type_as", "float", "half", "bfloat16", "contiguous", "clone"),
    **spellings(_dropout, "dropout", "dropout_"),
    functional.batch_norm: _batch_norm,
}
