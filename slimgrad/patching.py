"""Changes to other people's objects that can be taken back, in any order."""

import functools
import inspect
import weakref
from collections.abc import Callable
from typing import Any

Undo = Callable[[], None]
Around = Callable[..., Any]  # Takes the stock function, and then that function's arguments.

_MISSING = object()
_patches: dict[tuple[object, str], "_Patch"] = {}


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


def intercept(owner: object, name: str, around: Around) -> Undo:
    """Route calls to a function of a class or a module through `around`.

    A bound method is held weakly, so the patch also ends when its object is collected.
    """

    def undo(*_: object) -> None:
        if patch.arounds.pop(undo, None) is not None and not patch.arounds:
            del _patches[owner, name]
            patch.undo()

    reference = weakref.WeakMethod(around, undo) if inspect.ismethod(around) else lambda: around
    if (owner, name) not in _patches:
        _patches[owner, name] = _Patch(owner, name)
    patch = _patches[owner, name]
    patch.arounds[undo] = reference
    return undo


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
