"""Changes to other people's objects that can be taken back, in any order."""

import atexit
import functools
import inspect
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from types import MethodType
from typing import Any

import torch

Undo = Callable[[], None]
Around = Callable[..., Any]  # Takes the stock function, and then that function's arguments.

_MISSING = object()
_patches: dict[tuple[object, str], "_Patch"] = {}


def together(undos: Iterable[Undo]) -> Undo:
    """Join undos into one, which runs the last first."""
    stack = ExitStack()
    for undo in undos:
        stack.callback(undo)
    return stack.close


def replace(owner: object, name: str, value: object) -> Undo:
    """Set an attribute. If somebody has set it again by the time of the undo, theirs stays."""
    before = vars(owner).get(name, _MISSING)
    setattr(owner, name, value)

    def undo() -> None:
        if vars(owner).get(name, _MISSING) is not value:
            return
        if before is _MISSING:
            delattr(owner, name)
        else:
            setattr(owner, name, before)

    return undo


@contextmanager
def replaced(owner: object, name: str, value: object) -> Iterator[None]:
    undo = replace(owner, name, value)
    try:
        yield
    finally:
        undo()


def append(items: list[Any], item: object) -> Undo:
    items.append(item)
    return lambda: items.remove(item) if item in items else None


def intercept_one(instance: object, name: str, around: Around) -> Undo:
    """Route one object's method through `around`. In a copy or a pickle of it, it is stock."""
    before, owner = vars(instance).get(name), weakref.ref(instance)
    setattr(instance, name, hook := _Method(owner, name, before, around))

    def undo() -> None:
        if (alive := owner()) is not None and vars(alive).get(name) is hook:
            delattr(alive, name) if before is None else setattr(alive, name, before)

    return undo


class _Method:
    def __init__(self, owner: Callable[[], Any], name: str, before: Any, around: Around) -> None:
        self._owner, self._name, self._before, self._around = owner, name, before, around

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        function, arguments = self.__reduce__()
        return self._around(self._before or function(*arguments), *args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return functools.partial, (getattr(type(self._owner()), self._name), self._owner())


def before_forward(module: Any, call: Callable[[], None]) -> Undo:
    """Call it first in each forward pass of a module, but not of its copies."""
    return module.register_forward_pre_hook(_ForwardHook(call), prepend=True).remove


class _ForwardHook:
    def __init__(self, call: Callable[[], None]) -> None:
        self._call = torch.compiler.disable(call)

    def __call__(self, *_: object) -> None:
        self._call()

    def __reduce__(self) -> tuple[Any, ...]:
        return functools.partial, (dict.get, {})  # It returns the inputs, and needs no slimgrad.


def intercept(owner: object, name: str, around: Around) -> Undo:
    """Route calls to a function of a class or a module through `around`.

    A bound method is held weakly, so the patch also ends when its object is collected.
    """

    def undo(*_: object) -> None:
        if patch.arounds.pop(undo, None) is not None and not patch.arounds:
            del _patches[owner, name]
            patch.undo()

    reference = _weakly(around, undo) if inspect.ismethod(around) else lambda: around
    if (owner, name) not in _patches:
        _patches[owner, name] = _Patch(owner, name)
    patch = _patches[owner, name]
    patch.arounds[undo] = reference
    return undo


def _weakly(method: MethodType, gone: Callable[..., None]) -> Callable[[], Around | None]:
    """A WeakMethod prints a traceback at exit, if it is collected together with its object."""
    owner, function = weakref.ref(method.__self__, gone), method.__func__
    return lambda: None if (alive := owner()) is None else MethodType(function, alive)


class _Patch:
    """All who intercept one function share a wrapper, so none holds on to another's."""

    def __init__(self, owner: object, name: str) -> None:
        self.arounds: dict[Undo, Callable[[], Around | None]] = {}
        stock = getattr(owner, name)

        @functools.wraps(stock)
        def patched(*args: Any, **kwargs: Any) -> Any:
            call = stock
            for reference in self.arounds.copy().values():
                if around := reference():
                    call = functools.partial(around, call)
            return call(*args, **kwargs)

        self.undo = replace(owner, name, patched)


def before_exit(method: Callable[[], None], shutdowns: Iterable[tuple[object, str]]) -> Undo:
    """Call a method before any of these functions and at exit, while its object lives."""
    assert inspect.ismethod(method)

    def call() -> None:
        if alive := reference():
            alive()

    def around(stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        call()
        return stock(*args, **kwargs)

    undos = [intercept(owner, name, around) for owner, name in shutdowns]
    undo = together([*undos, functools.partial(atexit.unregister, atexit.register(call))])
    reference = _weakly(method, lambda _: undo())
    return undo
