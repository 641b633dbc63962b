"""Runs first in each process that a test starts.

Python's collector would walk through all that torch imports several times, above all at exit.
That takes as long as the import itself, so it is told to leave those objects alone.
"""

import gc
import sys
import traceback


def freeze_imports(phase, info):
    # A process group that is never collected may abort the exit.
    has_group = getattr(sys.modules.get("torch.distributed"), "is_initialized", bool)
    if phase == "start" and info["generation"] == 0 and not has_group():
        callers = (frame.f_code.co_name for frame, _ in traceback.walk_stack(sys._getframe()))
        if "_find_and_load" in callers:
            gc.freeze()


gc.set_threshold(50_000)
gc.callbacks.append(freeze_imports)
