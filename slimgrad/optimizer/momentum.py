"""Lowering the optimizer's momentum for the length of one step.

A residual delays updates as momentum does, and the two delays add up. Between steps the
optimizer shows the user's own values, so schedules and checkpoints never see the change.
"""

import logging
from typing import Any

import torch

from slimgrad.config.settings import Spec

log = logging.getLogger("slimgrad")


class MomentumCap:
    def __init__(self, optimizer: torch.optim.Optimizer, warns: bool) -> None:
        self._optimizer, self._warns = optimizer, warns
        self._cap: float | None = None
        self._told: float | None = None
        self._changed: list[tuple[dict[str, Any], str, Any, Any]] = []

    def follow(self, spec: Spec) -> None:
        self._cap = spec.momentum if isinstance(spec.momentum, float) else None

    def lower(self) -> None:
        self.put_back()
        self.tell()
        for group in self._optimizer.param_groups:
            for key, value in self._changes(group).items():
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
        groups = self._optimizer.param_groups
        lines = dict.fromkeys(
            f"{key} {value} in place of {group[key]}"
            for group in groups
            for key, value in self._changes(group).items()
            if key in ("betas", "momentum")
        )
        scaled = any("lr" in self._changes(group) for group in groups)
        rate = ", at the same size of step" if scaled else ""
        if not lines:
            return None
        return (
            f"each compressed step uses {'; '.join(lines)}{rate}, since the residual already acts "
            "as momentum. momentum=keep in slimgrad's spec stops that"
        )

    def _changes(self, group: dict[str, Any]) -> dict[str, Any]:
        if (cap := self._cap) is None:
            return {}
        if "betas" in group and (group["betas"][0] or 0) > cap:
            first, *rest = group["betas"]
            return {"betas": (first * 0 + cap, *rest)}  # It may be a tensor.
        if isinstance(self._optimizer, torch.optim.SGD) and group["momentum"] > cap:
            return _for_sgd(group, cap)
        return {}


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
