"""Giving each torch call to its rule."""

from dataclasses import replace
from typing import Any

import torch
from torch.nn import functional

from slimgrad.dropit import head, layers, lossless, quantize, rebuild
from slimgrad.dropit.attention import attention
from slimgrad.dropit.call import Call, Frame, Rule
from slimgrad.dropit.saving import look_inside
from slimgrad.dropit.weights import follow_weights

_LOSSLESS = layers.RULES | lossless.RULES | {functional.scaled_dot_product_attention: attention}
_LEVELS: dict[str, dict[Any, Rule]] = {
    "keep": layers.RULES,
    "lossless": _LOSSLESS,
    "quantize": _LOSSLESS | quantize.RULES,
    "rebuild": _LOSSLESS | quantize.RULES | rebuild.RULES,
}


class Rules(torch.overrides.TorchFunctionMode):
    """A mode that applies the rules of the innermost frame."""

    def __init__(self) -> None:
        super().__init__()
        self.frames: list[Frame] = []
        self.upcasts = head.Upcasts()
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
            frame = replace(frame, role=frame.role.projection)
        call = Call(func, args, dict(kwargs), frame)
        return self.upcasts.take(call, self._run) if self.upcasts.pending else self._run(call)

    def _run(self, call: Call) -> Any:
        function, role = call.function, call.role
        if role.options.head == "sliced":
            if function is functional.cross_entropy:
                return head.cross_entropy(call)
            if function is torch.Tensor.float and not call.kwargs and head.is_in_a_library_loss():
                return self.upcasts.defer(*call.args)
        given = *call.args, *call.kwargs.values()
        rule = _LEVELS[role.level].get(function)
        result = rule(call) if rule else function(*call.args, **call.kwargs)
        if role.options.other_layers in ("quantize", "rebuild"):
            follow_weights(getattr(function, "__name__", ""), given, result, call.buffers)
        return result
