"""Kernels, chosen by the operands' device. `reference` documents and defines each one."""

import functools
import importlib
import sys
from collections.abc import Sequence
from types import ModuleType

import numpy as np
import torch

from slimgrad.kernels import caches, halting, reference, selfcheck
from slimgrad.kernels.capture import refuse_capture
from slimgrad.kernels.operands import (
    IndexCode,
    Operand,
    Signs,
    Sparse,
    Sum,
    Vector,
    check_vector,
    shape_of,
)
from slimgrad.kernels.picks import Picks, Units
from slimgrad.kernels.reference_softmax import ByRow
from slimgrad.kernels.shards import Layout, Messages, Shards, SignShards
from slimgrad.kernels.tiles import Format
from slimgrad.kernels.windows import Windows
from slimgrad.logs import log, on_each_host

FLOATS = torch.float32, torch.bfloat16, torch.half  # The softmax has kernels for these.


@functools.cache
def _backend(device: torch.device) -> ModuleType:
    # Importing numba or Triton takes a while, so only those who use it pay.
    if device.type == "cpu":
        return importlib.import_module("slimgrad.kernels.cpu")
    return _triton(device) if device.type == "cuda" else reference


def _triton(device: torch.device) -> ModuleType:
    refuse_capture("the first use of the kernels")
    on_each_host().info("compiling and checking the GPU kernels. Later runs load them from a cache")
    try:
        backend = importlib.import_module("slimgrad.kernels.cuda")
        with halting.unless(None):  # The first use may fall in a step that is not finite.
            selfcheck.compare(backend, device)
    except Exception as error:  # No Triton, no compiler, a GPU too old, or a wrong result.
        log.warning(
            f"the Triton kernels failed their self-check on {device} ({error!r}). "
            "They need a C compiler, and the Triton that comes with torch. "
            "Plain torch kernels take their place: the results are the same, but much slower."
        )
        return reference
    finally:  # It may also fall in Inductor's warm-up, which raises if memory stays in use.
        caches.clear()
    return backend


def stop_threads() -> None:
    """Join the CPU kernels' threads, while no kernel runs. They come back when next needed."""
    if launch := sys.modules.get("slimgrad.kernels.cpu.launch"):
        launch.stop_threads()


def _is_halted(device: torch.device) -> bool:
    """Say whether a write must be left out here. Triton's kernels look at the flag themselves."""
    if (flag := halting.flag()) is None:
        return False
    heeded = flag.device == device and getattr(_backend(device), "HALTS", False)
    return not heeded and halting.is_halted()


def _reading(source: Operand) -> tuple[ModuleType, Operand]:
    """Return the backend, and the source that it is to read: an Exchange is a write."""
    device = shape_of(source).device
    return _backend(device), Sum(source.terms) if _is_halted(device) else source


def top_k(source: Operand, k: int) -> Sparse:
    backend, source = _reading(source)
    return backend.top_k(source, k)


def at_least(source: Operand, threshold: float) -> Sparse:
    backend, source = _reading(source)
    return backend.at_least(source, threshold)


def signs(source: Operand, block: int) -> Signs:
    backend, source = _reading(source)
    return backend.signs(source, block)


def assign(out: Vector, source: Operand) -> None:
    check_vector(out)
    if not _is_halted(out.device):
        _backend(out.device).assign(out, source)


def assign_in_turn(*pairs: tuple[Vector, Operand]) -> None:
    """`assign` each source to its Vector, in order. Vectors are the same memory, or apart."""
    device = pairs[0][0].device
    if (fused := getattr(_backend(device), "assign_in_turn", None)) and not _is_halted(device):
        fused(pairs)
    else:
        for out, source in pairs:
            assign(out, source)


def scale(out: Vector, factor: torch.Tensor, divide: bool) -> None:
    if not _is_halted(out.device):
        _backend(out.device).scale(out, factor, divide)


def displace(weights: Sequence[torch.Tensor], residual: Vector, factor: np.ndarray) -> None:
    if not _is_halted(residual.device):
        _backend(residual.device).displace(weights, residual, factor)


def take_back(weights: Sequence[torch.Tensor], residual: Vector, factor: np.ndarray) -> None:
    if not _is_halted(residual.device):
        _backend(residual.device).take_back(weights, residual, factor)


def round_into(weights: Sequence[torch.Tensor], residual: Vector, exact: Vector) -> None:
    if not _is_halted(residual.device):
        _backend(residual.device).round_into(weights, residual, exact)


def gather(vector: Vector, indices: torch.Tensor) -> torch.Tensor:
    return _backend(vector.device).gather(vector, indices)


def sketch(vector: Vector, seed: int) -> torch.Tensor:
    return _backend(shape_of(vector).device).sketch(vector, seed)


def encode_shards(source: Operand, shards: Shards) -> tuple[torch.Tensor, Sparse]:
    backend, source = _reading(source)
    return backend.encode_shards(source, shards)


def extract_shards(source: Operand, shards: Shards, residual: Vector) -> torch.Tensor:
    if _is_halted(device := shape_of(source).device):
        return encode_shards(source, shards)[0]
    return _backend(device).extract_shards(source, shards, residual)


def encode_signs(source: Operand, layout: SignShards) -> torch.Tensor:
    backend, source = _reading(source)
    return backend.encode_signs(source, layout)


def receive(message: torch.Tensor, layout: Layout, report: torch.Tensor) -> Messages:
    return _backend(message.device).receive(message, layout, report)


def extract_picks(residual: Vector, picks: Picks, units: Units, damping: float) -> torch.Tensor:
    if _is_halted(residual.device):
        residual = Vector([part.clone() for part in residual.parts])
    return _backend(residual.device).extract_picks(residual, picks, units, damping)


def check_picks(messages: torch.Tensor, picks: Picks, report: torch.Tensor) -> None:
    _backend(messages.device).check_picks(messages, picks, report)


def add_picks(
    out: Vector, messages: torch.Tensor, picks: Picks, factors: torch.Tensor, report: torch.Tensor
) -> None:
    if not _is_halted(out.device):
        _backend(out.device).add_picks(out, messages, picks, factors, report)


def pack_indices(indices: torch.Tensor, code: IndexCode) -> torch.Tensor:
    if code.words == 0:
        return indices.new_empty(0, dtype=torch.int64)
    return _backend(indices.device).pack_indices(indices, code)


def _indices(words: torch.Tensor, code: IndexCode) -> torch.Tensor:
    """For the rare forms that have no kernel of their own."""
    if code.words == 0:
        return torch.arange(code.count, dtype=torch.int32, device=words.device)
    return reference.unpack_indices(words[: code.words], code)


def thin(
    x: torch.Tensor, code: IndexCode, dtype: torch.dtype, fair: bool
) -> tuple[torch.Tensor, torch.Tensor]:
    if code.words == 0:
        return x.new_empty(0, dtype=torch.int64), x.view(-1)[: code.count].to(dtype, copy=True)
    if torch.double in (x.dtype, dtype):
        words, _ = thin(x.float(), code, torch.float32, fair)
        return words, x.view(-1)[_indices(words, code)].to(dtype)
    return _backend(x.device).thin(x, code, dtype, fair)


def unthin(
    words: torch.Tensor, values: torch.Tensor, code: IndexCode, dtype: torch.dtype
) -> torch.Tensor:
    if code.words == 0 or torch.double in (values.dtype, dtype):
        out = values.new_zeros(code.size, dtype=dtype)
        return out.index_put_((_indices(words, code),), values.to(dtype))
    return _backend(values.device).unthin(words, values, code, dtype)


def pack_mask(flat: torch.Tensor) -> torch.Tensor:
    return _backend(flat.device).pack_mask(flat)


def unpack_mask(words: torch.Tensor, value: float, size: int, dtype: torch.dtype) -> torch.Tensor:
    return _backend(words.device).unpack_mask(words, value, size, dtype)


def pack_places(indices: torch.Tensor, windows: Windows) -> torch.Tensor:
    return _backend(indices.device).pack_places(indices, windows)


def unpack_places(places: torch.Tensor, windows: Windows) -> torch.Tensor:
    return _backend(places.device).unpack_places(places, windows)


def quantize(x: torch.Tensor, form: Format, centers: torch.Tensor | None) -> torch.Tensor:
    return _backend(x.device).quantize(x, form, centers)


def dequantize(
    packed: torch.Tensor, form: Format, centers: torch.Tensor | None, dtype: torch.dtype
) -> torch.Tensor:
    return _backend(packed.device).dequantize(packed, form, centers, dtype)


def normalizers(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    return (_backend(x.device) if x.dtype in FLOATS else reference).normalizers(x)


def exponentials(x: torch.Tensor, start: int, by_row: ByRow, dtype: torch.dtype) -> torch.Tensor:
    fits = x.dtype in FLOATS and dtype in FLOATS and by_row.tops.dtype is torch.float32
    return (_backend(x.device) if fits else reference).exponentials(x, start, by_row, dtype)
