"""What an optimizer's code refers to. It is all that can be known of a hand-written one."""

import inspect
import sys
from collections.abc import Iterator
from functools import cache
from types import CodeType, FunctionType, ModuleType
from typing import Any

import torch.distributed as dist
from torch.optim import Optimizer

# The code of these packages is not followed.
_KNOWN = {"torch", "horovod", "numpy", "deepspeed.accelerator", "deepspeed.comm"}
_KNOWN |= sys.stdlib_module_names


def names_in(optimizer: Optimizer, method: str = "step") -> frozenset[str]:
    """Return the names in a method, and in the methods and the functions that it can reach.

    A global that holds a process group counts as "process_group".
    """
    return _reached(type(optimizer).__mro__, method)


@cache
def _reached(kinds: tuple[type, ...], first: str) -> frozenset[str]:
    own = [vars(kind) for kind in kinds if _is_followed(kind.__module__)]

    def methods(name: str) -> list[Any]:
        return [getattr(each[name], "__func__", each[name]) for each in own if name in each]

    waiting, names, seen = methods(first)[:1], set(), set()
    while waiting:
        function = waiting.pop()
        names |= {"process_group"} if isinstance(function, dist.ProcessGroup) else set()
        function = inspect.unwrap(function) if isinstance(function, FunctionType) else None
        if not isinstance(function, FunctionType) or function in seen:
            continue
        seen.add(function)
        if _is_followed(function.__module__):
            names |= (used := set(_names_of(function.__code__)))
            waiting += (found := [*map(function.__globals__.get, used)])
            modules = (m for m in found if isinstance(m, ModuleType) and _is_followed(m.__name__))
            waiting += [vars(module).get(name) for module in modules for name in used]
            # Only through super() does it reach a method that was overridden.
            waiting += [f for name in used for f in methods(name)[: None if "super" in used else 1]]
    return frozenset(names)


def _is_followed(module: str | None) -> bool:
    parts = (module or "").split(".")
    return not {parts[0], ".".join(parts[:2])} & _KNOWN


def _names_of(code: CodeType) -> Iterator[str]:
    yield from (*code.co_names, *code.co_freevars)
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _names_of(inner)
        elif isinstance(inner, str) and inner.isidentifier():  # As the key of a group's setting.
            yield inner
