"""What a rule sees: one torch call, and the module that made it."""

import warnings
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch.nn import functional

from slimgrad.dropit.ledger import Ledger
from slimgrad.dropit.operators import REAL
from slimgrad.dropit.roles import Role
from slimgrad.dropit.saving import TRACED, Hooks
from slimgrad.dropit.weights import is_weight

_SMALL = 1 << 12  # Entries. Below this, quantizing would cost accuracy and save nothing.
_PLAIN = {*REAL, *TRACED}


class Padding(NamedTuple):
    before: torch.Tensor
    after: torch.Tensor
    redo: Callable[[torch.Tensor], torch.Tensor]


@dataclass
class Frame:
    """One call of a module."""

    role: Role
    ledger: Ledger
    module: torch.nn.Module | None = None
    hooks: Hooks | None = None  # Those in force when it began.
    padding: Padding | None = None
    cleanup: ExitStack = field(default_factory=ExitStack)


@dataclass
class Call:
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    frame: Frame

    @property
    def ledger(self) -> Ledger:
        return self.frame.ledger

    @property
    def role(self) -> Role:
        return self.frame.role

    def run(self) -> Any:
        return self.function(*self.args, **self.kwargs)

    def leading(self, *names: str) -> tuple[Any, ...]:
        """Return the first arguments, which become positional if they came by name."""
        for name in names[len(self.args) :]:
            if name not in self.kwargs:
                break
            self.args += (self.kwargs.pop(name),)
        return (*self.args, *[None] * len(names))[: len(names)]

    def argument(self, position: int, name: str, default: Any = None) -> Any:
        return self.args[position] if position < len(self.args) else self.kwargs.get(name, default)

    def buffers(self) -> Iterable[Any]:
        return self.frame.module._buffers.values() if self.frame.module is not None else ()


Rule = Callable[[Call], Any]


def spellings(rule: Rule, *names: str) -> dict[Callable[..., Any], Rule]:
    """Give a rule to the functions and the Tensor methods of these names."""
    # The first of these has `linear` as torch made it, even after ZeRO has replaced it.
    spaces = torch._C._nn, torch, functional, torch.Tensor
    found = (getattr(space, name, None) for space in spaces for name in names)
    return {function: rule for function in found if callable(function)}


def is_plain(x: Any) -> bool:
    """Say whether the kernels can read this."""
    if not isinstance(x, torch.Tensor) or not x.is_floating_point() or x.is_meta:
        return False
    if type(x) in _PLAIN and x.layout is torch.strided:
        return not x.is_nested and x.numel() > 0
    warnings.warn("DropIT leaves sparse tensors and tensor subclasses as they are", stacklevel=1)
    return False


def is_large_activation(x: Any, or_data: bool = False) -> bool:
    """What needs no gradient is a mask, a table or the data, which other code holds anyway."""
    if not (is_plain(x) and (x.requires_grad or or_data) and x.numel() >= _SMALL) or is_weight(x):
        return False
    return x.is_contiguous() or x.numel() <= x.untyped_storage().nbytes() // x.element_size()


def autocast_type(x: torch.Tensor) -> torch.dtype:
    if x.dtype is not torch.double and torch.is_autocast_enabled(x.device.type):
        return torch.get_autocast_dtype(x.device.type)
    return x.dtype
