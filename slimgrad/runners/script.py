"""Running a user's script as Python would."""

import builtins
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, SourceFileLoader
from importlib.util import find_spec, module_from_spec
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any


def find_module(name: str) -> ModuleSpec | None:
    """Return what ``python -m name`` would run. It imports the packages above that."""
    parent = name.rpartition(".")[0]
    try:
        found = find_spec(name) if all(name.split(".")) else None
    except ModuleNotFoundError as error:
        if not f"{parent}.".startswith(f"{error.name}.") and error.name != name:
            raise  # The package is there, and lacks something that it imports.
        return None
    is_package = found and found.submodule_search_locations is not None
    return find_module(f"{name}.__main__") if is_package else found


def run_module(found: Any, arguments: Sequence[str]) -> None:
    main = module_from_spec(found)
    main.__name__ = "__main__"
    _run(main, found.loader.get_code(found.name), [found.origin, *arguments])


def run_script(script: str, arguments: Sequence[str]) -> None:
    path = str(Path(script).absolute())
    loader = SourceFileLoader("__main__", path)
    main = ModuleType("__main__")
    vars(main).update(__file__=path, __loader__=loader, __cached__=None)
    if not getattr(sys.flags, "safe_path", False):
        sys.path[0] = str(Path(path).resolve().parent)
    _run(main, loader.source_to_code(loader.get_data(path), path), [script, *arguments])


def _run(main: ModuleType, code: CodeType, argv: list[str]) -> None:
    # Unlike runpy, this leaves the script as __main__ for its threads and exit handlers.
    vars(main)["__builtins__"] = builtins
    sys.modules["__main__"], sys.argv[:] = main, argv
    exec(code, vars(main))
