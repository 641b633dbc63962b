"""Keeping weight decay at the user's strength, while a method lengthens the optimizer's steps.

The longer step makes up for noise in the gradient. Decoupled weight decay has none.
"""

import math
import re
from typing import Any, ClassVar

from torch.optim import Optimizer

from slimgrad.optimizer.families import Family, family_of
from slimgrad.optimizer.reading import names_in

# Hand-written Muons may have a factor for each parameter, as in `wd_mul`, or a mask.
_OWN_DECAY = re.compile("(wd|decay)_(mul|scale|ratio|factor|mask)|no_(wd|weight_decay)|cautious")


class DecayScaling:
    """It lasts for one step, so schedules and checkpoints see the user's own value."""

    _taken: ClassVar[set[int]] = set()  # Groups. Several synchronizers may share an optimizer.

    def __init__(self) -> None:
        self._changed: list[tuple[dict[str, Any], Any, Any]] = []

    def lower(self, optimizer: Optimizer, amplification: float) -> None:
        self.put_back()
        for group in optimizer.param_groups:
            changes = {} if id(group) in self._taken else lowered(optimizer, group, amplification)
            for key, new in changes.items():
                self._taken.add(id(group))
                self._changed.append((group, group[key], new))
                group[key] = new

    def put_back(self) -> None:
        for group, old, new in self._changed:
            self._taken.discard(id(group))
            if group[decay_key(group)] is new:  # Otherwise the script has set it since.
                group[decay_key(group)] = old
        self._changed = []


def lowered(optimizer: Optimizer, group: dict[str, Any], amplification: float) -> dict[str, Any]:
    # To a power of the root of 2, since a compiled step may be compiled anew for each value.
    divisor = 2 ** (round(2 * math.log2(amplification)) / 2)
    if divisor == 1 or not _is_decoupled(optimizer, group):
        return {}
    return {decay_key(group): group[decay_key(group)] / divisor}


def decay_key(group: dict[str, Any]) -> str:
    return "wd" if "wd" in group else "weight_decay"  # As in Moonshot's Muon and its copies.


def decays_by_rate(optimizer: Optimizer, group: dict[str, Any]) -> bool:
    """Say whether all that its weight decay does is ``w *= 1 - lr*weight_decay``."""
    own_rate = group.get("lr") is None or group.get("scale_parameter") or group.get("relative_step")
    relative = getattr(optimizer, "decoupled_wd", False)  # An option of lion-pytorch.
    if family_of(optimizer) is Family.MUON and any(map(_OWN_DECAY.search, names_in(optimizer))):
        return False
    return _is_decoupled(optimizer, group) and not (own_rate or relative)


def _is_decoupled(optimizer: Optimizer, group: dict[str, Any]) -> bool:
    if group.get(decay_key(group)) is None:
        return False
    if group.get("use_muon"):
        return True
    if "decoupled_weight_decay" in group:
        return bool(group["decoupled_weight_decay"])
    for switch in ("adam_w_mode", "adamw_mode"):  # Apex's and DeepSpeed's.
        if hasattr(optimizer, switch):
            return bool(getattr(optimizer, switch))
    names = " ".join(kind.__name__ for kind in type(optimizer).__mro__).lower()
    return bool(re.search("adamw|adafactor|lion|muon", names))
