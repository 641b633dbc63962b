"""What is known about each kind of optimizer."""

import inspect
import re
from collections.abc import Callable
from enum import Enum

import torch
from torch.optim import Optimizer

from slimgrad.optimizer.confinement import can_confine
from slimgrad.optimizer.ensemble import Optimizers, held_by


class Family(Enum):
    SGD = "its step is linear in the gradient"
    ADAPTIVE = "it adds a step to the weights as it finds them, and keeps no weights of its own"
    SCALING = "it is adaptive, and as a rule has no momentum for a residual to replace"
    SIGN = "it steps by the sign of its momentum, and so must keep some of that"
    MUON = "it makes its momentum orthogonal, and so must keep some of that"
    ANCHORED = "it keeps weights of its own, so it needs one gradient on all ranks"
    UNKNOWN = "it may need the mean gradient, keep weights of its own, or talk to other ranks"
    SHARDED = "each rank steps only its share of the parameters"
    SEARCHING = "it searches along exact gradients, as often as it sees fit"


NORMALIZING = {Family.SIGN, Family.MUON}  # Those that keep a momentum beside a residual.

# By name, since many libraries have their own, fused or in fewer bits.
_NAMES = {
    Family.ADAPTIVE: "adafactor|adamax|(n|r|sparse)?adamw?|lamb",
    Family.SCALING: "adadelta|adagrad|rmsprop",
    Family.SIGN: "lion",
    Family.MUON: "(singledevice|distributed|dist)?muon(with|and)?(aux)?(adamw?)?(optimizer)?",
    Family.ANCHORED: "(adamw|radam|sgd)schedulefree|prodigy",
}
_VARIANTS = r"_?(deepspeed|fused|cpu|paged)*({})(\d+bit|fp8|legacy)?"


def family_of(optimizer: Optimizer) -> Family:
    """A subclass is of its parent's family, unless it has a `step` of its own."""
    kinds = type(optimizer).__mro__
    if any(kind.__name__ == "ZeroRedundancyOptimizer" for kind in kinds):
        return Family.SHARDED
    if isinstance(optimizer, torch.optim.LBFGS):
        return Family.SEARCHING
    if getattr(optimizer, "master_weights", None) is True:  # An option of Apex's FusedAdam.
        return Family.UNKNOWN
    for kind in kinds:
        if kind is torch.optim.SGD:
            return Family.SGD
        for family, names in _NAMES.items():
            if re.fullmatch(_VARIANTS.format(names), kind.__name__.lower()):
                known = family is not Family.MUON or can_confine(optimizer)
                return family if known else Family.UNKNOWN
        if _has_own_step(kind):
            break
    return Family.UNKNOWN


def families_of(optimizers: Optimizers) -> set[Family]:
    return {*map(family_of, optimizers.members), *(Family.UNKNOWN for _ in optimizers.wrappers)}


def describe(optimizers: Optimizers, families: set[Family]) -> str:
    """Name those of these families, and say what is known of them."""
    kinds = {type(member): family_of(member) for member in optimizers.members}
    kinds |= dict.fromkeys(optimizers.wrappers, Family.UNKNOWN)
    found = ((kind.__name__, family) for kind, family in kinds.items() if family in families)
    return "; ".join(f"the optimizer is {name}, and {family.value}" for name, family in found)


def why_not_plain_adam(optimizers: Optimizers) -> str | None:
    """Say why we cannot work in their moments. Only Adams whose code is known will do."""
    return _why_not_plain(optimizers, _is_adam, "torch's or DeepSpeed's Adam or AdamW")


def why_not_plain_sgd(optimizers: Optimizers) -> str | None:
    return _why_not_plain(optimizers, lambda kind: kind is torch.optim.SGD, "torch's SGD")


def _why_not_plain(optimizers: Optimizers, known: Callable[[type], bool], what: str) -> str | None:
    if optimizers.wrappers:
        return f"there is no telling what {optimizers.wrappers[0].__name__} does with them"
    for member in optimizers.members:
        kinds = (k for k in type(member).__mro__ if not k.__module__.startswith("horovod."))
        kind = next(k for k in kinds if known(k) or ("step" in vars(k) and _overrides_step(k)))
        if not known(kind) or member.defaults.get("differentiable"):
            return f"{type(member).__name__} is not {what}"
    held = [
        p for member in optimizers.members for p in held_by(member) if type(p.data) is torch.Tensor
    ]
    places = [p.data_ptr() for p in held if p.requires_grad and p.numel() and p.data_ptr()]
    return None if len(set(places)) == len(places) else "two of its parameters share their memory"


def _is_adam(kind: type) -> bool:
    if kind.__module__.startswith("deepspeed.ops.adam."):
        return kind.__name__ in ("FusedAdam", "DeepSpeedCPUAdam")
    return kind in (torch.optim.Adam, torch.optim.AdamW)


def _has_own_step(kind: type) -> bool:
    # Horovod's subclass, whose step only waits for the gradients, has its parent's name.
    if "step" not in vars(kind) or kind.__name__ == kind.__mro__[1].__name__:
        return False
    return _overrides_step(kind)


def _overrides_step(kind: type) -> bool:
    # torch may have given the class its parent's step, wrapped to call the hooks.
    own, *others = (inspect.unwrap(vars(k)["step"]) for k in kind.__mro__ if "step" in vars(k))
    return own not in others
