"""All the optimizers that step one model, seen as one."""

import weakref
from collections import ChainMap
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.optim import Optimizer

from slimgrad.errors import ConfigError

OptimizersLike = Optimizer | Sequence[Optimizer]

_FRONTS = "accelerate", "lightning", "pytorch_lightning"  # Their wrappers only pass steps on.


class Optimizers:
    """Groups are numbered through the members, in order. A later member's claim wins."""

    def __init__(self, given: "OptimizersLike | Optimizers", usage: str = "") -> None:
        self.members: list[Optimizer] = []
        self.wrappers: list[type] = []  # Of members. There is no telling what they do.
        self._replaced: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        if isinstance(given, Optimizers):
            self.members, self.wrappers = list(given.members), list(given.wrappers)
            return
        for each in given if isinstance(given, list | tuple) and given else [given]:
            if not self._unwrap(each):
                raise ConfigError(
                    f"expected the torch optimizer, got {type(each).__name__}. {usage}".strip()
                )

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        return [group for member in self.members for group in member.param_groups]

    @property
    def state(self) -> Mapping[torch.Tensor, Any]:
        return ChainMap(*(dict(member.state) for member in reversed(self.members)))

    def owners(self) -> list[int]:
        """Give the index of each group's member."""
        return [i for i, member in enumerate(self.members) for _ in member.param_groups]

    def groups(self) -> dict[torch.Tensor, int]:
        return {p: i for i, group in enumerate(self.param_groups) for p in group["params"]}

    def add(self, optimizer: Optimizer) -> None:
        """Let go of members that it replaces, whose state the script may want to free."""
        taken = set(held_by(optimizer))
        if optimizer not in self._replaced:  # Otherwise they take turns.
            replaced = [member for member in self.members if taken.issuperset(held_by(member))]
            self._replaced.update(replaced)
            self.members = [member for member in self.members if member not in replaced]
        self.members.append(optimizer)

    def _unwrap(self, given: object) -> bool:
        if listed := listed_in(given):
            return all(map(self._unwrap, listed))
        if isinstance(given, Optimizer) and "param_groups" in vars(given) and _has_hooks(given):
            self.members += [] if given in self.members else [given]
            return True
        if not any(kind.__module__.split(".")[0] in _FRONTS for kind in type(given).__mro__):
            self.wrappers.append(type(given))
        return bool([each for each in inside(given) if self._unwrap(each)])


def held_by(optimizer: Optimizer) -> Iterator[torch.Tensor]:
    return (p for group in optimizer.param_groups for p in group["params"])


def holds_any(optimizer: Optimizer, tensors: Collection[torch.Tensor]) -> bool:
    return any(p in tensors for p in held_by(optimizer))


def inside(wrapper: object) -> list[Optimizer]:
    return [
        each for each in getattr(wrapper, "__dict__", {}).values() if isinstance(each, Optimizer)
    ]


def listed_in(container: object) -> list[Optimizer]:
    """Return the optimizers that it steps one after another. They are followed in its place."""
    for held in getattr(container, "__dict__", {}).values():
        items = held.values() if type(held) is dict else held if type(held) in (list, tuple) else ()
        if items and all(isinstance(each, Optimizer) for each in items):
            return list(items)
    named = inside(container)  # As Muon beside AdamW, each with parameters of its own.
    tensors = [p for each in named for p in held_by(each)]
    return named if len(named) > 1 and len(set(tensors)) == len(tensors) else []


def _has_hooks(optimizer: Optimizer) -> bool:
    """Wrappers often skip Optimizer.__init__, and their own step then calls no hook."""
    return "_zero_grad_profile_name" in vars(optimizer)
