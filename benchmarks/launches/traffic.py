"""The bytes that a pass moves, from the addresses that Triton's interpreter touches.

The cache model: memory moves in sectors of 32 bytes. A launch reads each sector that it loads from
once, and writes each that it stores to once; an atomic does both. Nothing stays cached from one
launch to the next. `uncached` counts a sector again for each instruction that touches it.

Triton decides on import whether it interprets, so this runs in a process of its own.
"""

import json
import os
import subprocess
import sys
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from triton.runtime import interpreter

from benchmarks.launches import aten
from benchmarks.launches.device import kernel_name, wrapped
from benchmarks.launches.interpreting import interpreting
from benchmarks.launches.passes import PASSES
from slimgrad.kernels.cuda import launch

SECTOR = 32
# For each kind of access: where its pointers and its mask are, whether it reads, and writes.
_ACCESSES = {
    "create_masked_load": (0, 1, True, False),
    "create_masked_store": (0, 2, False, True),
    "create_atomic_rmw": (1, 3, True, True),
    "create_atomic_cas": (0, None, True, True),
}


class Moved(NamedTuple):
    name: str
    read: int
    written: int
    uncached: int


class _Recorder(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.moved: list[Moved] = []
        self._read: list[np.ndarray] = []
        self._written: list[np.ndarray] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if aten.launches(func, args, result):
            read, written = aten.traffic(func, args, result)
            self.moved.append(Moved(aten.name_of(func), read, written, read + written))
        return result

    def run(self, stock: Any, function: Any, *args: Any, **options: Any) -> None:
        self._read, self._written = [], []
        with _disable_current_modes():
            stock(function, *args, **options)
        both = self._read, self._written
        read, written = (len(np.unique(np.concatenate(each or [[]]))) * SECTOR for each in both)
        uncached = sum(map(len, self._read + self._written)) * SECTOR
        self.moved.append(Moved(kernel_name(function), read, written, uncached))

    def access(self, kind: str, stock: Any, *args: Any) -> Any:
        pointers, mask, reads, writes = _ACCESSES[kind]
        addresses = args[pointers].data
        if mask is not None:
            addresses = addresses[np.broadcast_to(args[mask].data, addresses.shape).astype(bool)]
        sectors = np.unique(addresses // SECTOR)
        self._read += [sectors] * reads
        self._written += [sectors] * writes
        return stock(*args)


def record(action: Callable[[], object]) -> list[Moved]:
    """Run it on CPU tensors with the Triton kernels, in a process that interprets them."""
    with ExitStack() as stack:
        recorder = stack.enter_context(_Recorder())
        stack.enter_context(interpreting())
        stack.enter_context(wrapped(launch, "run", recorder.run))
        builder = interpreter.interpreter_builder
        for kind in _ACCESSES:
            stack.enter_context(wrapped(builder, kind, partial(recorder.access, kind)))
        action()
    return recorder.moved


def measure(name: str, shrink: int) -> list[Moved]:
    command, environment = (
        [sys.executable, "-m", __name__, name, str(shrink)],
        {"TRITON_INTERPRET": "1"},
    )
    output = subprocess.check_output(command, env=os.environ | environment)
    return [Moved(*each) for each in json.loads(output)]


if __name__ == "__main__":
    torch.manual_seed(0)
    print(json.dumps(record(PASSES[sys.argv[1]]("cpu", int(sys.argv[2])))))
