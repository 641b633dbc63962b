"""What is known about each kind of optimizer."""

from enum import Enum
from typing import Any

import torch
from torch.optim import Optimizer

from slimgrad.optimizer.ensemble import Optimizers


class Family(Enum):
    SGD = "its step is linear in the gradient"
    ADAPTIVE = "it adds a step to the weights as it finds them, and keeps no weights of its own"
    UNKNOWN = "it may keep weights of its own, or talk to other ranks"
    SHARDED = "each rank steps only its share of the parameters"
    SEARCHING = "it searches along exact gradients, as often as it sees fit"


# By name, since many libraries have their own, fused or in fewer bits.
_ADAPTIVE = {
    *("adadelta", "adafactor", "adagrad", "adam", "adamax", "adamw", "nadam", "radam", "rmsprop"),
    *("lamb", "lion", "muon", "sparseadam"),
}
_PREFIXES, _SUFFIXES = ("deepspeed", "fused", "cpu", "paged"), ("4bit", "8bit", "32bit", "fp8")


def family_of(optimizer: Optimizer) -> Family:
    # A subclass that leaves `step` alone is of its parent's family.
    kind = next(kind for kind in type(optimizer).__mro__ if _own_step(kind))
    name = kind.__name__.lower()
    if name == "zeroredundancyoptimizer":
        return Family.SHARDED
    if isinstance(optimizer, torch.optim.LBFGS):
        return Family.SEARCHING
    if isinstance(optimizer, torch.optim.SGD) and name == "sgd":
        return Family.SGD
    for prefix in _PREFIXES:
        name = name.removeprefix(prefix)
    for suffix in _SUFFIXES:
        name = name.removesuffix(suffix)
    return Family.ADAPTIVE if name in _ADAPTIVE else Family.UNKNOWN


def families_of(optimizers: Optimizers) -> set[Family]:
    return {*map(family_of, optimizers.members), *(Family.UNKNOWN for _ in optimizers.wrappers)}


def _own_step(kind: type) -> bool:
    """torch gives every class a `step` that calls the hooks, so look at what that wraps."""
    step: Any = vars(kind).get("step")
    while hasattr(step, "__wrapped__"):
        step = step.__wrapped__
    inherited = any(
        f".{base.__name__}." in f".{step.__qualname__}" for base in kind.__mro__[1:] if step
    )
    return step is not None and not inherited
