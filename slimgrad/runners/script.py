"""Running a user's script as Python would."""

import builtins
import sys
from collections.abc import Sequence
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType


def run_script(script: str, arguments: Sequence[str]) -> None:
    # Unlike runpy, this leaves the script as __main__ for its threads and exit handlers.
    path = str(Path(script).absolute())
    loader = SourceFileLoader("__main__", path)
    main = ModuleType("__main__")
    vars(main).update(__file__=path, __loader__=loader, __builtins__=builtins, __cached__=None)
    sys.modules["__main__"] = main
    sys.argv[:] = [script, *arguments]
    if not getattr(sys.flags, "safe_path", False):
        sys.path[0] = str(Path(path).resolve().parent)
    exec(loader.source_to_code(loader.get_data(path), path), vars(main))
