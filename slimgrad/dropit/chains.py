"""Rules for the cheap calls between two layers, whose results can be made again from their sources.

So a norm's input serves for its output too, and two factors for their product. `ledger` says when.
"""

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from slimgrad.dropit import forms, lossless
from slimgrad.dropit.ancestry import has_storage, is_features, is_weight, nearest
from slimgrad.dropit.call import FINE, SMALL, Call, Rule, is_large_activation, is_plain, spellings
from slimgrad.dropit.ledger import NORMED, Ledger, Use, Value
from slimgrad.dropit.slopes import by_slope
from slimgrad.dropit.stored import Stored

BRANCH = "a batch norm's result"  # A kind of value.
_MOST_PASSES = 16
_MOST_ORIGINS = 2  # Errors add up.
_SMALLER = 32  # An operand that is smaller by this factor is copied as it is.
_ROOT_MEAN_SQUARE = ["RsqrtBackward0", "AddBackward0", "MeanBackward1", "PowBackward0"]


class _Again:
    """A call, without its tensors. They come in the order of `places`."""

    __slots__ = "_count", "_dtype", "_function", "_given", "_names", "_places"

    def __init__(self, *parts: Any) -> None:
        self._function, self._given, self._places, self._count, self._names, self._dtype = parts

    def __call__(self, *tensors: Tensor) -> Tensor:
        given = [*self._given]
        for at, x in zip(self._places, tensors, strict=True):
            given[at] = x
        keywords = dict(zip(self._names, given[self._count :], strict=True)) if self._names else {}
        result: Tensor = self._function(*given[: self._count], **keywords)
        return result if result.dtype is self._dtype else result.to(self._dtype)


def following(
    function: Callable[..., Any],
    args: Sequence[Any],
    kwargs: dict[str, Any],
    operands: dict[int, Value],
    dtype: torch.dtype,
) -> Value | None:
    """Return the value of a call's result. Its other tensors than the `operands` are copied."""
    value = Value(tuple(operands.values()))
    if value.passes > _MOST_PASSES or len(value.origins) > _MOST_ORIGINS:
        return None
    given, places = [*args, *kwargs.values()], tuple(operands)
    for at, x in enumerate(given):
        if at in operands:
            given[at] = None
        elif isinstance(x, Tensor):  # A copy, since ZeRO frees a weight after its layer.
            given[at], places = None, (*places, at)
            value.copies = *value.copies, x.detach().clone()
    value.make = _Again(function, tuple(given), places, len(args), tuple(kwargs), dtype)
    return value


@cache
def _out_of_place(function: Any) -> Any:
    if (name := function.__name__).endswith("_") and not name.endswith("__"):
        return getattr(Tensor, name[:-1], None) or getattr(functional, name[:-1])
    return function


def _link(call: Call, result: Any, operands: dict[int, Value], *more: Use) -> Value | None:
    """Note the result of a call that has run. Its slots that hold a value wait with it."""
    function = _out_of_place(call.function)
    kwargs = call.kwargs and {k: v for k, v in call.kwargs.items() if k != "inplace"}
    if not (value := following(function, call.args, kwargs, operands, result.dtype)):
        call.ledger.seal([slot for slot, _ in more])
        return None
    call.ledger.note(result, value)
    uses = [*more]
    for slot in call.slots:
        if slot.form is None and (saved := slot.tensor).shape == result.shape:
            # Autocast may have saved a copy of the only operand.
            for at, operand in operands.items():
                if call.args[at] is saved or len(operands) < 2:
                    uses.append((slot, value if saved is result else operand))
                    break
    call.defer(value, result, uses)
    return value


def _source(call: Call, x: Tensor) -> Value:
    """Return the value of an operand, which starts a chain if it is in none."""
    if not (value := call.ledger.find(x)):
        bits = call.role.options.bits
        call.ledger.note(x, value := Value.source(partial(_if_features, bits), bits))
    return value


def _if_features(bits: int, x: Tensor) -> Stored | None:
    return forms.quantized(x, bits) if is_features(x) and is_large_activation(x) else None


def _rounded(call: Call, x: Tensor, bits: int) -> Value | None:
    if not (form := _if_features(bits, x)):
        return None
    call.ledger.note(x, value := Value.of(form, bits))
    return value


def _is_link(call: Call, x: Any) -> bool:
    if not (is_plain(x) and x.numel() >= SMALL and x.requires_grad):
        return False
    return "out" not in call.kwargs and "alpha" not in call.kwargs


def _large_and_other(call: Call) -> tuple[int, Any, Any]:
    """Return the place of the larger of two operands, that one, and the other."""
    x, y = call.leading("input", "other")
    if isinstance(y, Tensor) and (not isinstance(x, Tensor) or y.numel() > x.numel()):
        return 1, y, x
    return 0, x, y


def _is_small(y: Any, x: Tensor) -> bool:
    """Say whether y is a number, or is spread over x."""
    if not isinstance(y, Tensor):
        return isinstance(y, int | float)
    if y.numel() * _SMALLER > x.numel() or y.dim() > x.dim():
        return False
    return _broadcasts(y.shape, x.shape)


@forms.decided_once
def _broadcasts(small: Sequence[int], large: Sequence[int]) -> bool:
    return all(n in (1, m) for n, m in zip(reversed(small), reversed(large), strict=False))


def _sum(call: Call) -> Any:
    """Terms that were rounded apart may nearly cancel.

    So only a shift joins a chain, or a term of the same source, or a ResNet's shortcut.
    """
    at, x, y = _large_and_other(call)
    if not (has_storage(x) and (value := call.ledger.find(x)) and _is_link(call, x)):
        return call.run()
    operands = {at: value}
    if not _is_small(y, x):
        other = call.ledger.find(y) if is_plain(y) and y.shape == x.shape else None
        if not other or not (len(value.origins | other.origins) == 1 or _is_shortcut(value, other)):
            return call.run()
        operands[1 - at] = other
    _link(call, result := call.run(), operands)
    return result


def _is_shortcut(first: Value, second: Value) -> bool:
    return bool(first.form and second.form) and BRANCH in (first.kind, second.kind)


def _product(call: Call) -> Any:
    at, x, y = _large_and_other(call)
    if not _is_link(call, x):
        return call.run()
    if not (isinstance(y, Tensor) and (y.requires_grad or is_weight(y))):
        # Such as a mask or a table of rotations. Neither makes it save x.
        starts = isinstance(y, int | float)
        if not ((starts or call.ledger.find(x)) and _is_small(y, x)):
            return call.run()
        _link(call, result := call.run(), {at: _source(call, x)})
        return result
    if not (is_plain(y) and (y.shape == x.shape or _is_small(y, x)) and call.may_round()):
        return call.run()
    if y.shape == x.shape:
        operands = {at: _source(call, x), 1 - at: _source(call, y)}
        value = _link(call, result := call.saving(), operands)
        if value and len(value.origins) == 1 and not all(x.is_steep for x in operands.values()):
            value.is_steep = False  # As in x * tanh(x): where the one is steep, the other is small.
        return result
    source, squares = _source(call, x), _squares_behind(call.ledger, y, x)
    if squares and not source.operands:
        source.round = partial(_as_a_norms_input, source.bits)
    value = _link(call, result := call.saving(), {at: source}, *squares)
    if value and squares:
        value.kind = NORMED
    # A weight for each feature makes it a layer. On a square, it might be a loss's.
    scales = source.kind == NORMED or source.form or not source.operands
    if value and scales and not squares and y.numel() > 1 and is_weight(y, or_computed=True):
        call.ledger.settle(value)
    return result


def _as_a_norms_input(bits: int, x: Tensor) -> Stored | None:
    if form := forms.quantized(x, bits, dithered=True):
        form.recipe.holds = True  # Three calls in a row need it.
    return form


def _squares_behind(ledger: Ledger, scale: Tensor, x: Tensor) -> list[Use]:
    """If ``x * scale`` is an RMS norm that is written out, take the slot of its squares."""
    if type(scale.grad_fn).__name__ != _ROOT_MEAN_SQUARE[0]:
        return []
    *nodes, last = nearest(scale.grad_fn, 5)
    is_norm = [type(node).__name__ for node in nodes] == _ROOT_MEAN_SQUARE
    return ledger.adopt(nodes[-1:]) if is_norm and last is x.grad_fn else []


def _power(call: Call) -> Any:
    (x,), exponent = call.leading("input"), call.argument(1, "exponent", 2)
    is_whole = isinstance(exponent, int | float) and exponent in (2, 3)
    if not (is_whole and _is_link(call, x) and call.may_round()):
        return call.run()
    _link(call, result := call.saving(), {0: _source(call, x)})
    return result


def _squashing(call: Call) -> Any:
    """Rebuilt from the input, a tiny slope keeps its relative precision. A logarithm may follow."""
    (x,) = call.leading("input")
    if not (_is_link(call, x) and call.may_round()):
        return call.run()
    value = call.ledger.find(x)
    is_steep = bool(value and value.operands and not value.form)  # Unless it proves part of a GELU.
    if not is_steep and not (value and value.form and value.bits >= FINE):
        value = _rounded(call, x, FINE)
    if not value:
        return call.run()
    if squashed := _link(call, result := call.saving(), {0: value}):
        squashed.is_steep = is_steep
    return result


def _smooth(call: Call) -> Any:
    """GELU or its kin, which no loss is made of. Its input serves for its slope and its result."""
    (x,) = call.leading("input")
    if "out" in call.kwargs or not (is_large_activation(x) and call.may_round()):
        return call.run()
    bits, value = call.role.options.bits, call.ledger.take(x)
    if call.role.level == "quantize" or not (value := value or _rounded(call, x, bits)):
        return by_slope(call)
    result = call.saving()
    for slot in call.slots:
        slot.form = value.form
    _link(call, result, {0: value})
    return result


def _masked(rule: Rule, call: Call) -> Any:
    """A call that keeps a mask, such as ReLU."""
    (x,) = call.leading("input")
    value = call.ledger.find(x) if is_plain(x) else None
    result = rule(call)
    if value:
        _link(call, result, {0: value})
    return result


def _dropout(call: Call) -> Any:
    (x,) = call.leading("input")
    known = call.ledger.find(x) if is_plain(x) else None
    result, noise = lossless.dropout(call)
    if known and noise and known.passes < _MOST_PASSES:
        value = Value((known, Value.of(noise, 32)))
        value.make = lossless.with_noise(call.argument(1, "p"))
        value.origins = known.origins
        value.inherit(known)
        call.ledger.note(result, value)
    return result


def note_copy(ledger: Ledger, x: Tensor, copy: Tensor) -> None:
    known = ledger.find(x) if copy is not x and copy.device == x.device else None
    if known and (value := following(torch.reshape, (x, copy.shape), {}, {0: known}, copy.dtype)):
        value.inherit(known)
        ledger.note(copy, value)


def _copy(call: Call) -> Any:
    """A cast, or a change of layout."""
    result, x = call.run(), call.argument(0, "input")
    if result is not x and is_plain(x) and is_plain(result) and result._base is None:
        note_copy(call.ledger, x, result)
    return result


RULES: dict[Any, Rule] = {
    **spellings(_sum, "add", "add_", "__add__", "__radd__"),
    **spellings(_product, "mul", "multiply", "__mul__", "__rmul__"),
    **spellings(_power, "pow", "square", "__pow__"),
    **spellings(_squashing, "tanh", "sigmoid"),
    **spellings(_smooth, "gelu", "silu", "mish", "hardswish"),
    **spellings(_copy, "to", "type_as", "float", "half", "bfloat16", "contiguous", "clone"),
    **spellings(_dropout, "dropout", "dropout_"),
    **{function: partial(_masked, rule) for function, rule in lossless.MASKS.items()},
}
