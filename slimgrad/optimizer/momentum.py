"""Lowering the optimizer's momentum for the length of one step.

A residual delays updates as momentum does, and the two delays add up. Between steps the
optimizer shows the user's own values, so schedules and checkpoints never see the change.
"""

from typing import Any

import torch

from slimgrad.config.settings import Spec
from slimgrad.logs import log
from slimgrad.optimizer.ensemble import Optimizers
from slimgrad.optimizer.families import Family, family_of

# A cap of 0 leaves Lion and Muon this much. They normalize their momentum, and with none each rank
# would normalize its own noise: Lion would learn the median, and Muon end behind one rank alone.
_FOR_LION, _FOR_MUON = 0.8, 0.85
_BETAS = "betas", "adamw_betas"  # The second is of an AdamW within a Muon.


class MomentumCap:
    def __init__(self, optimizers: Optimizers, warns: bool) -> None:
        self._optimizers, self._warns = optimizers, warns
        self._cap: float | None = None
        self._told: float | None = None
        self._changed: list[tuple[dict[str, Any], str, Any, Any]] = []

    def follow(self, spec: Spec) -> None:
        self._cap = spec.momentum if isinstance(spec.momentum, float) else None

    def lower(self, optimizer: torch.optim.Optimizer) -> None:
        self.put_back()
        self.tell()
        for group in optimizer.param_groups:
            for key, value in self._changes(optimizer, group).items():
                self._changed.append((group, key, group[key], value))
                group[key] = value

    def put_back(self) -> None:
        for group, key, old, new in self._changed:
            if group[key] is new:  # Otherwise the script has set it since.
                group[key] = old
        self._changed = []

    def tell(self) -> None:
        """Say once what the cap changes. As a warning, it shows with no logging set up."""
        if self._warns and self._told != self._cap and (change := self._describe()):
            self._told = self._cap
            log.warning(change)

    def _describe(self) -> str | None:
        members = self._optimizers.members
        changes = [(g, self._changes(each, g)) for each in members for g in each.param_groups]
        lines = dict.fromkeys(
            f"{key} {value} in place of {group[key]}"
            for group, changed in changes
            for key, value in changed.items()
            if key in (*_BETAS, "momentum")
        )
        scaled = any("lr" in changed for _, changed in changes)
        rate = ", at the same size of step" if scaled else ""
        if not lines:
            return None
        return (
            f"each compressed step uses {'; '.join(lines)}{rate}, since the residual already acts "
            "as momentum. momentum=keep in slimgrad's spec stops that"
        )

    def _changes(self, optimizer: torch.optim.Optimizer, group: dict[str, Any]) -> dict[str, Any]:
        # A schedule-free optimizer's momentum places its average, which eval() must find again.
        if (cap := self._cap) is None or "train_mode" in group:
            return {}
        family = family_of(optimizer)
        changes = _for_betas(group, cap or _FOR_LION * (family is Family.SIGN))
        if family is Family.MUON and (group.get("momentum") or 0) > (cap or _FOR_MUON):
            return changes | {"momentum": cap or _FOR_MUON}  # Its step keeps its size.
        if changes or (group.get("momentum") or 0) <= cap:
            return changes
        if isinstance(optimizer, torch.optim.SGD):
            return _for_sgd(group, cap)
        return _for_rmsprop(group, cap) if isinstance(optimizer, torch.optim.RMSprop) else {}


def _for_betas(group: dict[str, Any], cap: float) -> dict[str, Any]:
    high = {key: group[key] for key in _BETAS if group.get(key) and (group[key][0] or 0) > cap}
    return {key: (first * 0 + cap, *rest) for key, (first, *rest) in high.items()}  # Or tensors.


def _for_sgd(group: dict[str, Any], cap: float) -> dict[str, Any]:
    """Keep the step under a steady gradient, and the scale of the buffer, as they were."""
    buffer = (1 - group["dampening"]) / max(1 - group["momentum"], 1e-3)
    before, now = (
        1 + beta * buffer if group["nesterov"] else buffer for beta in (group["momentum"], cap)
    )
    if cap == 0:  # Then SGD steps by the gradient alone.
        return {"momentum": cap, "lr": group["lr"] * before}
    return {
        "momentum": cap,
        "dampening": 1 - buffer * (1 - cap),
        "lr": group["lr"] * (before / now),
    }


def _for_rmsprop(group: dict[str, Any], cap: float) -> dict[str, Any]:
    """Keep the step under a steady gradient as it was."""
    cap = max(cap, 1e-6)  # At 0 it would make no buffer, and fail once the cap is gone.
    return {"momentum": cap, "lr": group["lr"] * ((1 - cap) / max(1 - group["momentum"], 1e-3))}
