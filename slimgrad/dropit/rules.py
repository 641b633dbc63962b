"""Giving each torch call to its rule."""

from functools import partial
from typing import Any

import torch
from torch.nn import functional

from slimgrad.dropit import ancestry, attention, chains, layers, lossless, norms
from slimgrad.dropit.call import Call, Frame, Rule, spellings
from slimgrad.dropit.internals import look_inside
from slimgrad.dropit.replay import Recorder


def _retain_grad(call: Call) -> Any:
    ancestry.note_shown(call.args[0])
    return call.run()


def _require_grad(call: Call) -> Any:
    """T5 makes its bias of zeros require a gradient, only for checkpointing to run alike."""
    if getattr(call.frame.module, "gradient_checkpointing", False):
        ancestry.note_activation(call.args[0])
    return call.run()


def _backward(call: Call) -> Any:
    if isinstance(call.ledger.replay, Recorder):
        raise RuntimeError("it calls backward(), which would add to the gradients again")
    return call.run()


def _with_tied_heads(rules: dict[Any, Rule]) -> dict[Any, Rule]:
    products = spellings(Call.run, "matmul", "__matmul__")
    return rules | {f: partial(layers.tied_head, rules.get(f, Call.run)) for f in products}


_LOSSLESS: dict[Any, Rule] = layers.RULES | lossless.RULES
_LOSSLESS[functional.scaled_dot_product_attention] = attention.attention
_ROUNDING: dict[Any, Rule] = {**_LOSSLESS, **chains.RULES, **norms.RULES, **attention.WRITTEN_OUT}
_ROUNDING[torch.Tensor.retain_grad] = _retain_grad
_ROUNDING[torch.Tensor.requires_grad.__set__] = _require_grad  # type: ignore[attr-defined]
_ROUNDING[torch.Tensor.backward] = _ROUNDING[torch.autograd.backward] = _backward
_LEVELS = {
    "keep": _with_tied_heads(layers.RULES),
    "lossless": _with_tied_heads(_LOSSLESS),
    "quantize": _with_tied_heads(_ROUNDING),
    "rebuild": _with_tied_heads(_ROUNDING),
}
RULED = {*_ROUNDING, functional.multi_head_attention_forward}


class Rules(torch.overrides.TorchFunctionMode):
    """A mode that applies the rules of the innermost frame."""

    def __init__(self) -> None:
        super().__init__()
        self.frames: list[Frame] = []
        self._projection: torch.Tensor | None = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self.apply(func, types, args, kwargs or {})

    def apply(self, func: Any, types: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        frame = self.frames[-1]
        if func is functional.multi_head_attention_forward:
            self._projection = args[11]
            try:
                with self:
                    return look_inside(func, types, args, kwargs)
            finally:
                self._projection = None
        if frame.role.projection and any(x is self._projection for x in args[1:2]):
            frame = Frame(frame.role.projection, frame.ledger, frame.module)
        if not (rule := _LEVELS[frame.role.level].get(func)):
            return func(*args, **kwargs)
        if type(frame.ledger.replay) is Recorder:
            frame.ledger.replay.stop_if_complete()
        result = rule(call := Call(func, args, kwargs, frame))
        if call.slots:
            frame.ledger.seal(call.slots)
        return result
