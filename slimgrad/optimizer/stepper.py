"""An optimizer's settings for each of our parameters, and changing them for one step."""

from collections.abc import Callable, Collection, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch.optim import Optimizer

from slimgrad.layout.buckets import Parameter

Group = dict[str, Any]


class Stepper:
    """An optimizer that is about to step.

    With `masters`, it holds an engine's own tensors, and a parameter knows its group by number.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        parameters: Sequence[Parameter],
        masters: bool,
        frozen: Collection[str] = (),
    ) -> None:
        self.optimizer, groups = optimizer, optimizer.param_groups
        holding = {} if masters else {p: group for group in groups for p in group["params"]}
        self._held = None if masters else {parameter.held for parameter in parameters}
        found = ((p, groups[p.group or 0] if masters else holding.get(p.held)) for p in parameters)
        self.groups = {p.name: group for p, group in found if group is not None}  # By name.
        own = (p for p in parameters if p.name in self.groups and not masters)
        self.idle = {p.name for p in own if p.held.grad is None}.union(frozen)
        self.at_rate_zero = {name for name, g in self.groups.items() if is_zero(g.get("lr"))}

    @property
    def distinct_groups(self) -> list[Group]:
        return list({id(group): group for group in self.groups.values()}.values())

    def override(self, changes: Callable[[Group], dict[str, Any]]) -> Callable[[], None]:
        """Change the settings of our parameters alone, and return the undo."""
        with ExitStack() as undo:
            for group in self.distinct_groups:
                if changed := changes(group):
                    if self._held is not None:
                        self._set_others_apart(group, self._held, undo)
                    for key, value in changed.items():
                        _set(group, key, value, undo)
            return undo.pop_all().close

    def _set_others_apart(
        self, group: Group, ours: Collection[torch.Tensor], undo: ExitStack
    ) -> None:
        """The group may also hold another model's parameters, or some that no rank shares."""
        if others := [p for p in group["params"] if p.grad is not None and p not in ours]:
            groups = self.optimizer.param_groups
            groups.append(apart := group | {"params": others})
            undo.callback(lambda: groups.pop([*map(id, groups)].index(id(apart))))
            _set(group, "params", [p for p in group["params"] if p in ours], undo)


def is_zero(rate: object) -> bool:
    """One that is on a device is not worth a wait."""
    return rate is not None and getattr(rate, "is_cpu", True) and bool(rate == 0)


def _set(group: Group, key: str, value: object, undo: ExitStack) -> None:
    old, group[key] = group[key], value

    def put_back() -> None:
        if group[key] is value:  # Otherwise the script has set it since.
            group[key] = old

    undo.callback(put_back)
