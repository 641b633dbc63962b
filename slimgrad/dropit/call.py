"""What a rule sees: one torch call, and the module that made it."""

import warnings
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch.nn import functional

from slimgrad.dropit.ancestry import is_weight
from slimgrad.dropit.internals import TRACED, Hooks
from slimgrad.dropit.ledger import Ledger, Use, Value
from slimgrad.dropit.logits import Logits
from slimgrad.dropit.operators import REAL
from slimgrad.dropit.roles import Role
from slimgrad.dropit.saving import Saving, Slot

SMALL = 1 << 12  # Entries. Below this, quantizing would cost accuracy and save nothing.
FINE = 8  # Bits, where an error reaches many entries, or goes through an exponential.
_PLAIN = {*REAL, *TRACED}


class Padding(NamedTuple):
    before: torch.Tensor
    after: torch.Tensor
    redo: Callable[[torch.Tensor], torch.Tensor]


class Frame:
    """One call of a module."""

    padding: Padding | None = None
    cleanup: ExitStack | None = None
    key = ""  # Of its role.
    opaque = False  # Its F.linear is another library's.

    def __init__(self, role: Role, ledger: Ledger, module: torch.nn.Module | None = None) -> None:
        self.role, self.ledger, self.module = role, ledger, module
        self.hooks: Hooks | None = ledger.hooks  # Those in force in its own code.


class Call:
    slots: Sequence[Slot] = ()  # They are sealed when the rule returns.

    def __init__(self, function: Any, args: Any, kwargs: dict[str, Any], frame: Frame) -> None:
        self.function, self.args, self.kwargs = function, args, kwargs
        self.frame, self.role, self.ledger = frame, frame.role, frame.ledger

    def run(self) -> Any:
        return self.function(*self.args, **self.kwargs)

    def saving(self) -> Any:
        """Run it, and catch the tensors that it saves in `slots`."""
        with Saving() as self.slots:
            return self.function(*self.args, **self.kwargs)

    def defer(self, value: Value, result: torch.Tensor, uses: list[Use]) -> None:
        """Leave these slots exact, unless a layer takes the value."""
        if uses:
            waiting = dict(uses)
            self.slots = [slot for slot in self.slots if slot not in waiting]
            self.ledger.defer(value, result.grad_fn, uses)

    def may_round(self) -> bool:
        operands = (*self.args, *self.kwargs.values()) if self.kwargs else self.args
        return self.role.quantizes and self.ledger.may_round(operands)

    def leading(self, *names: str) -> tuple[Any, ...]:
        """Return the first arguments, which become positional if they came by name."""
        if len(self.args) >= len(names):
            return self.args[: len(names)]
        self.kwargs = dict(self.kwargs)
        for name in names[len(self.args) :]:
            if name not in self.kwargs:
                break
            self.args += (self.kwargs.pop(name),)
        return (*self.args, *[None] * len(names))[: len(names)]

    def argument(self, position: int, name: str, default: Any = None) -> Any:
        return self.args[position] if position < len(self.args) else self.kwargs.get(name, default)


Rule = Callable[[Call], Any]


def spellings(rule: Rule, *names: str) -> dict[Callable[..., Any], Rule]:
    """Give a rule to the functions and the Tensor methods of these names."""
    # The first of these has `linear` as torch made it, even after ZeRO has replaced it.
    spaces = torch._C._nn, torch, functional, torch.Tensor
    found = (getattr(space, name, None) for space in spaces for name in names)
    return {function: rule for function in found if callable(function)}


def is_plain(x: Any) -> bool:
    """Say whether the kernels can read this."""
    if type(x) in _PLAIN and x.layout is torch.strided:
        return x.is_floating_point() and not (x.is_meta or x.is_nested) and x.numel() > 0
    if isinstance(x, torch.Tensor) and x.is_floating_point() and type(x) is not Logits:
        warnings.warn(
            "DropIT leaves sparse tensors and tensor subclasses as they are", stacklevel=1
        )
    return False


def is_large_activation(x: Any, or_data: bool = False) -> bool:
    """What needs no gradient is a mask, a table or the data, which other code holds anyway."""
    if not (is_plain(x) and (or_data or x.requires_grad) and x.numel() >= SMALL) or is_weight(x):
        return False
    return x.is_contiguous() or x.numel() <= x.untyped_storage().nbytes() // x.element_size()


def autocast_type(x: torch.Tensor) -> torch.dtype:
    kind = "cpu" if x.is_cpu else x.device.type
    if torch.is_autocast_enabled(kind) and x.dtype is not torch.double:
        return torch.get_autocast_dtype(kind)
    return x.dtype
