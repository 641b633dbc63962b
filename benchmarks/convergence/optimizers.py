"""The optimizers that `auto` is measured with, as a usual script sets them up."""

import re
from collections.abc import Callable, Iterable
from pkgutil import resolve_name
from typing import Any

import torch
from torch import nn, optim
from torch.optim import Optimizer


class Several(list[Optimizer]):
    """Optimizers that share a model, with what a training loop calls on one."""

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        return [group for each in self for group in each.param_groups]

    def register_step_pre_hook(self, hook: Callable[..., None]) -> None:
        self[0].register_step_pre_hook(hook)

    def zero_grad(self) -> None:
        for each in self:
            each.zero_grad()

    def step(self) -> None:
        for each in self:
            each.step()


_AS_IN_DIFFUSERS = {"use_bias_correction": True, "safeguard_warmup": True}  # For Prodigy.
# It takes the model, the rate and the momentum.
Maker = Callable[[nn.Module, float, float], Optimizer | Several]


def _decayed(parameters: Iterable[torch.Tensor], decay: float) -> list[dict[str, Any]]:
    parameters = list(parameters)
    return [
        {"params": [p for p in parameters if p.dim() > 1], "weight_decay": decay},
        {"params": [p for p in parameters if p.dim() == 1], "weight_decay": 0.0},
    ]


def adamw(parameters: Iterable[torch.Tensor], rate: float, momentum: float) -> Optimizer:
    return optim.AdamW(_decayed(parameters, 0.1), rate, betas=(momentum, 0.95), fused=True)


def _trained(model: nn.Module) -> list[torch.Tensor]:
    return [p for p in model.parameters() if p.requires_grad]


def _muon(model: nn.Module, rate: float, momentum: float) -> Several:
    """The layers' matrices are Muon's. Its steps are scaled to AdamW's, so one rate serves both."""
    inner = (p for name, p in model.named_parameters() if re.search("layers|blocks|experts", name))
    hidden = dict.fromkeys(p for p in inner if p.dim() == 2 and p.requires_grad)
    muon = optim.Muon(list(hidden), rate, momentum=momentum, adjust_lr_fn="match_rms_adamw")
    rest = [p for p in _trained(model) if p not in hidden]
    return Several([muon, adamw(rest, rate, 0.9)] if rest else [muon])


def _from(path: str, decay: float, second: float, **keys: Any) -> Maker:
    """A library's class, which is imported when it is first needed."""

    def make(model: nn.Module, rate: float, momentum: float) -> Optimizer:
        groups = _decayed(_trained(model), decay)
        return resolve_name(path)(groups, lr=rate, betas=(momentum, second), **keys)

    return make


OPTIMIZERS: dict[str, Maker] = {
    "SGD": lambda m, rate, beta: optim.SGD(_trained(m), rate, beta, foreach=True),
    "Adam": lambda m, rate, beta: optim.Adam(_trained(m), rate, (beta, 0.999), fused=True),
    "AdamW": lambda m, rate, beta: adamw(_trained(m), rate, beta),
    "RMSprop": lambda m, rate, beta: optim.RMSprop(_trained(m), rate, momentum=beta),
    "Adafactor": lambda m, rate, _: optim.Adafactor(_trained(m), rate),
    "Lion": _from("lion_pytorch:Lion", 1.0, 0.99),
    "8-bit AdamW": _from("bitsandbytes.optim:AdamW8bit", 0.1, 0.95),
    "Muon beside AdamW": _muon,
    "schedule-free AdamW": _from("schedulefree:AdamWScheduleFree", 0.1, 0.95),
    "Prodigy": _from("prodigyopt:Prodigy", 0.1, 0.99, **_AS_IN_DIFFUSERS),
}
