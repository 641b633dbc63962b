"""The optimizers that `auto` is measured with, as a usual script sets them up."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn, optim
from torch.optim import Optimizer


class Lion(Optimizer):
    """Chen et al., "Symbolic Discovery of Optimization Algorithms" (2023)."""

    def __init__(self, params: Iterable[Any], lr: float, betas: tuple[float, float]) -> None:
        super().__init__(params, {"lr": lr, "betas": betas, "weight_decay": 0.0})

    @torch.no_grad()
    def step(self) -> None:
        for group in self.param_groups:
            rate, (first, second) = group["lr"], group["betas"]
            for p in group["params"]:
                if not (state := self.state[p]):
                    state["exp_avg"] = torch.zeros_like(p)
                p.mul_(1 - rate * group["weight_decay"])
                p.sub_(p.grad.lerp(state["exp_avg"], first).sign_(), alpha=rate)
                state["exp_avg"].lerp_(p.grad, 1 - second)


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


def _decayed(parameters: Iterable[torch.Tensor], decay: float) -> list[dict[str, Any]]:
    parameters = list(parameters)
    return [
        {"params": [p for p in parameters if p.dim() > 1], "weight_decay": decay},
        {"params": [p for p in parameters if p.dim() == 1], "weight_decay": 0.0},
    ]


def adamw(parameters: Iterable[torch.Tensor], rate: float, momentum: float) -> Optimizer:
    return optim.AdamW(_decayed(parameters, 0.1), rate, betas=(momentum, 0.95), fused=True)


def _muon(model: nn.Module, rate: float, momentum: float) -> Several:
    """The layers' matrices are Muon's. Its steps are scaled to AdamW's, so one rate serves both."""
    hidden = dict.fromkeys(p for p in model.layers.parameters() if p.dim() == 2)
    muon = optim.Muon(list(hidden), rate, momentum=momentum, adjust_lr_fn="match_rms_adamw")
    return Several([muon, adamw((p for p in model.parameters() if p not in hidden), rate, 0.9)])


def _schedule_free(model: nn.Module, rate: float, momentum: float) -> Optimizer:
    from schedulefree import AdamWScheduleFree

    return AdamWScheduleFree(_decayed(model.parameters(), 0.1), rate, betas=(momentum, 0.95))


# Each takes the model, the rate and the momentum.
OPTIMIZERS: dict[str, Callable[[nn.Module, float, float], Optimizer | Several]] = {
    "SGD": lambda m, rate, beta: optim.SGD(m.parameters(), rate, beta, foreach=True),
    "Adam": lambda m, rate, beta: optim.Adam(m.parameters(), rate, (beta, 0.999), fused=True),
    "AdamW": lambda m, rate, beta: adamw(m.parameters(), rate, beta),
    "RMSprop": lambda m, rate, beta: optim.RMSprop(m.parameters(), rate, momentum=beta),
    "Adafactor": lambda m, rate, _: optim.Adafactor(m.parameters(), rate),
    "Lion": lambda m, rate, beta: Lion(_decayed(m.parameters(), 1.0), rate, (beta, 0.99)),
    "Muon beside AdamW": _muon,
    "schedule-free AdamW": _schedule_free,
}
