"""Triton's interpreter, made quicker, and with its programs in no particular order, as on a GPU.

Triton decides on import whether it interprets, so this needs a process with TRITON_INTERPRET=1.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any
from unittest.mock import patch

import numpy as np
from triton.runtime import interpreter

from benchmarks.launches.device import wrapped
from slimgrad import kernels
from slimgrad.kernels import cuda
from slimgrad.kernels.cuda import launch


@contextmanager
def interpreting() -> Iterator[None]:
    """Inside it, CPU tensors go to the Triton kernels."""
    builder, random = interpreter.interpreter_builder, np.random.default_rng(0)
    patched: dict[str, object] = {}
    order: list[int] = []

    def run(stock: Any, function: Any, programs: int, *args: Any, **options: Any) -> None:
        patched.clear()
        order[:] = random.permutation(programs).tolist()
        stock(function, programs, *args, **options)

    def patch_once(stock: Any, function: Any) -> object:
        if function.__module__ not in patched:
            patched[function.__module__] = stock(function)
        return patched[function.__module__]

    with ExitStack() as stack:
        for each in (
            patch.object(kernels, "_backend", lambda device: cuda),
            wrapped(launch, "run", run),
            wrapped(builder, "set_grid_idx", lambda stock, x, y, z: stock(order[x], y, z)),
            # These two take most of the interpreter's time, and change no result.
            wrapped(interpreter, "_patch_lang", patch_once),
            patch.object(builder, "options", replace(builder.options, sanitize_overflow=False)),
        ):
            stack.enter_context(each)
        yield
