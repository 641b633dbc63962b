"""The machine code of a launch, compiled as Triton's JIT would compile it on a GPU."""

import re
import subprocess
import tempfile
from typing import NamedTuple

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime.jit import create_function_from_signature

from benchmarks.launches.device import Launch, kernel_name

CAPABILITIES = 80, 90


class Code(NamedTuple):
    name: str
    capability: int
    warps: int
    registers: int
    spills: int  # Loads and stores of local memory.
    wide_loads: int  # From global memory, of 128 bits.
    other_loads: int
    instructions: int


def examine(launch: Launch, capability: int) -> Code:
    function, target = launch.function, GPUTarget("cuda", capability, 32)
    backend = make_backend(target)
    bind = create_function_from_signature(function.signature, function.params, backend)
    bound = bind(*launch.args, **launch.options)
    options, *specialization = function._pack_args(backend, launch.options, *bound)
    compiled = triton.compile(ASTSource(function, *specialization), target, vars(options))
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(compiled.asm["cubin"])
        file.flush()
        tools = triton.knobs.nvidia
        usage = _output(tools.cuobjdump.path, "-res-usage", file.name)
        listing = _output(tools.nvdisasm.path, "-c", file.name)
    opcodes = re.findall(r"/\*[0-9a-f]{4,}\*/\s+(?:@\S+\s+)?([A-Z][\w.]*)", listing)
    loads = [opcode for opcode in opcodes if re.match(r"LDG(STS)?\b", opcode)]
    wide = sum(".128" in load for load in loads)
    return Code(
        kernel_name(function),
        capability,
        options.num_warps,
        int(re.findall(r"REG:(\d+)", usage)[0]),
        sum(opcode.startswith(("LDL", "STL")) for opcode in opcodes),
        wide,
        len(loads) - wide,
        len(opcodes),
    )


def _output(*command: str) -> str:
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout
