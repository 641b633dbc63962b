"""Kernels, chosen by the operands' device. `reference` documents and defines each one."""

import functools
import importlib
import logging
import sys
from types import ModuleType

import torch

from slimgrad.kernels import reference, selfcheck
from slimgrad.kernels.operands import IndexCode, Operand, Signs, Sparse, Vector, shape_of
from slimgrad.kernels.shards import Shards
from slimgrad.kernels.tiles import Quantized
from slimgrad.kernels.windows import Windows

log = logging.getLogger("slimgrad")


@functools.cache
def _backend(device: torch.device) -> ModuleType:
    # Importing numba or Triton takes a while, so only those who use it pay.
    if device.type == "cpu":
        return importlib.import_module("slimgrad.kernels.cpu")
    return _triton(device) if device.type == "cuda" else reference


def _triton(device: torch.device) -> ModuleType:
    try:
        backend = importlib.import_module("slimgrad.kernels.cuda")
        selfcheck.compare(backend, device)
    except Exception as error:  # No Triton, no compiler, a GPU too old, or a wrong result.
        log.warning(
            f"warning: the Triton kernels failed their self-check on {device} ({error!r}). "
            "They need Triton 3.4 or newer, which comes with torch 2.8. "
            "Plain torch kernels take their place: the results are the same, but much slower."
        )
        return reference
    return backend


def stop_threads() -> None:
    """Join the CPU kernels' threads, while no kernel runs. They come back when next needed."""
    if launch := sys.modules.get("slimgrad.kernels.cpu.launch"):
        launch.stop_threads()


def top_k(source: Operand, k: int) -> Sparse:
    return _backend(shape_of(source).device).top_k(source, k)


def at_least(source: Operand, threshold: float) -> Sparse:
    return _backend(shape_of(source).device).at_least(source, threshold)


def signs(source: Operand, block: int) -> Signs:
    return _backend(shape_of(source).device).signs(source, block)


def assign(out: Vector, source: Operand) -> None:
    _backend(out.device).assign(out, source)


def gather(vector: Vector, indices: torch.Tensor) -> torch.Tensor:
    return _backend(vector.device).gather(vector, indices)


def peak(vector: Vector) -> torch.Tensor:
    return _backend(shape_of(vector).device).peak(vector)


def encode_shards(source: Operand, shards: Shards) -> tuple[torch.Tensor, Sparse]:
    return _backend(shape_of(source).device).encode_shards(source, shards)


def extract_shards(source: Operand, shards: Shards, residual: Vector) -> torch.Tensor:
    return _backend(shape_of(source).device).extract_shards(source, shards, residual)


def decode_shards(message: torch.Tensor, shards: Shards) -> Sparse:
    return _backend(message.device).decode_shards(message, shards)


def add_shards(out: Vector, message: torch.Tensor, shards: Shards, weight: float) -> None:
    shards.check_target(out)
    if message.device != out.device:
        raise ValueError(f"cannot add a message on {message.device} to a Vector on {out.device}")
    _backend(out.device).add_shards(out, message, shards, weight)


def pack_indices(indices: torch.Tensor, code: IndexCode) -> torch.Tensor:
    if code.words == 0:
        return indices.new_empty(0, dtype=torch.int64)
    return _backend(indices.device).pack_indices(indices, code)


def unpack_indices(words: torch.Tensor, code: IndexCode) -> torch.Tensor:
    if code.words == 0:
        return torch.arange(code.count, dtype=torch.int32, device=words.device)
    return _backend(words.device).unpack_indices(words, code)


def thin(
    x: torch.Tensor, code: IndexCode, dtype: torch.dtype, fair: bool
) -> tuple[torch.Tensor, torch.Tensor]:
    if code.words == 0:
        return x.new_empty(0, dtype=torch.int64), x.view(-1)[: code.count].to(dtype, copy=True)
    if torch.double in (x.dtype, dtype):
        words, _ = thin(x.float(), code, torch.float32, fair)
        return words, x.view(-1)[unpack_indices(words[: code.words], code)].to(dtype)
    return _backend(x.device).thin(x, code, dtype, fair)


def unthin(
    words: torch.Tensor, values: torch.Tensor, code: IndexCode, dtype: torch.dtype
) -> torch.Tensor:
    if code.words == 0 or torch.double in (values.dtype, dtype):
        out = values.new_zeros(code.size, dtype=dtype)
        return out.index_put_((unpack_indices(words[: code.words], code),), values.to(dtype))
    return _backend(values.device).unthin(words, values, code, dtype)


def pack_mask(flat: torch.Tensor) -> torch.Tensor:
    return _backend(flat.device).pack_mask(flat)


def unpack_mask(words: torch.Tensor, value: float, size: int, dtype: torch.dtype) -> torch.Tensor:
    return _backend(words.device).unpack_mask(words, value, size, dtype)


def pack_places(indices: torch.Tensor, windows: Windows) -> torch.Tensor:
    return _backend(indices.device).pack_places(indices, windows)


def unpack_places(places: torch.Tensor, windows: Windows) -> torch.Tensor:
    return _backend(places.device).unpack_places(places, windows)


def quantize(
    matrix: torch.Tensor, bits: int, centers: torch.Tensor | None, by_column: bool, dithered: bool
) -> Quantized:
    return _backend(matrix.device).quantize(matrix, bits, centers, by_column, dithered)


def dequantize(
    packed: Quantized,
    bits: int,
    centers: torch.Tensor | None,
    by_column: bool,
    dithered: bool,
    dtype: torch.dtype,
) -> torch.Tensor:
    return _backend(packed.codes.device).dequantize(
        packed, bits, centers, by_column, dithered, dtype
    )
