"""Packing activations as one bit, or as a few bits, an entry."""

import torch
import triton
import triton.language as tl

from slimgrad.kernels.cuda import launch
from slimgrad.kernels.cuda.launch import as_flags, as_word, kernel
from slimgrad.kernels.operands import LEAST_STEP, NAN_BITS, WORD, Quantized, ceil_div
from slimgrad.kernels.reference import check_groups

_GROUPS = tl.constexpr(16)  # For one program.
_LEAST_STEP, _NAN_BITS = tl.constexpr(LEAST_STEP), tl.constexpr(NAN_BITS)


def pack_mask(flat: torch.Tensor) -> torch.Tensor:
    words = flat.new_empty(ceil_div(len(flat), WORD), dtype=torch.int64)
    numbers = flat.view(torch.uint8) if flat.dtype is torch.bool else flat
    launch.run(_pack_mask, _programs(flat), numbers, len(flat), words)
    return words


def unpack_mask(words: torch.Tensor, value: float, size: int, dtype: torch.dtype) -> torch.Tensor:
    if dtype in (torch.double, torch.bool):
        return (
            unpack_mask(words, 1.0, size, torch.half).to(dtype).mul_(dtype is torch.bool or value)
        )
    check_groups(size, words)
    out = words.new_empty(size, dtype=dtype)
    launch.run(_unpack_mask, _programs(out), out, size, words, value)
    return out


def quantize(flat: torch.Tensor, bits: int) -> Quantized:
    codes = flat.new_empty(ceil_div(len(flat), WORD), 8 * bits, dtype=torch.uint8)
    grids = flat.new_empty(len(codes), dtype=torch.int32)
    launch.run(_quantize, _programs(flat), flat, len(flat), codes, grids, 2**bits - 1)
    return Quantized(codes, grids)


def dequantize(packed: Quantized, size: int, dtype: torch.dtype) -> torch.Tensor:
    check_groups(size, *packed)
    out, width = packed.codes.new_empty(size, dtype=dtype), packed.codes.shape[1]
    launch.run(_dequantize, _programs(out), out, size, *(p.contiguous() for p in packed), width)
    return out


def _programs(flat: torch.Tensor) -> int:
    return ceil_div(len(flat), _GROUPS.value * WORD)


@triton.jit
def _places() -> tl.tensor:
    """Return this program's groups, and their entries."""
    group = tl.program_id(0).to(tl.int64) * _GROUPS + tl.arange(0, _GROUPS)
    return group, group[:, None] * 64 + tl.arange(0, 64)[None, :]


@triton.jit
def rounded(x: tl.tensor) -> tl.tensor:
    """To the nearest even whole number: at this size, fp32 has no fractions."""
    return (x + 12582912.0) - 12582912.0


@kernel
def _pack_mask(flat: tl.tensor, size: tl.int64, words: tl.tensor) -> None:
    group, at = _places()
    x = tl.load(flat + at, at < size, other=0)
    if x.dtype != tl.float64:
        x = x.to(tl.float32)
    tl.store(words + group, as_word(~(x <= 0)), group * 64 < size)


@kernel
def _unpack_mask(out: tl.tensor, size: tl.int64, words: tl.tensor, value: tl.float32) -> None:
    group, at = _places()
    flags = as_flags(tl.load(words + group, group * 64 < size))
    tl.store(out + at, flags.to(tl.float32) * value, at < size)


@kernel
def _quantize(
    flat: tl.tensor, size: tl.int64, codes: tl.tensor, grids: tl.tensor, TOP: tl.constexpr
) -> None:
    group, at = _places()
    present = group * 64 < size
    x = tl.load(flat + at, at < size, other=0).to(tl.float32)
    finite = tl.max(x.to(tl.int32, bitcast=True) & 0x7FFFFFFF, axis=1) < 0x7F800000
    x = tl.where(finite[:, None], x, 0.0)
    low, high = tl.minimum(tl.min(x, axis=1), 0.0), tl.maximum(tl.max(x, axis=1), 0.0)
    step = tl.maximum(high * (1 / TOP) - low * (1 / TOP), _LEAST_STEP)
    bits = (step.to(tl.int32, bitcast=True) + 255) & -256
    inverse = tl.div_rn(tl.full([_GROUPS], 1, tl.float32), bits.to(tl.float32, bitcast=True))
    origin = rounded(-low * inverse)
    tl.store(grids + group, tl.where(finite, bits | origin.to(tl.int32), _NAN_BITS), present)
    code = (rounded(x * inverse[:, None]) + origin[:, None]).to(tl.int32)
    code = tl.minimum(tl.maximum(code, 0), TOP)
    if TOP == 255:
        tl.store(codes + at, code.to(tl.uint8), present[:, None])
    else:
        shifted = code << (tl.arange(0, 64) // 32 * 4)[None, :]
        pairs = tl.sum(tl.reshape(shifted, [_GROUPS, 2, 32]), axis=1).to(tl.uint8)
        tl.store(codes + group[:, None] * 32 + tl.arange(0, 32)[None, :], pairs, present[:, None])


@kernel
def _dequantize(
    out: tl.tensor, size: tl.int64, codes: tl.tensor, grids: tl.tensor, WIDTH: tl.constexpr
) -> None:
    group, at = _places()
    lane = tl.arange(0, 64)[None, :]
    code = tl.load(codes + group[:, None] * WIDTH + lane % WIDTH, at < size).to(tl.int32)
    if WIDTH == 32:
        code = (code >> (lane // 32 * 4)) & 15
    grid = tl.load(grids + group, group * 64 < size)[:, None]
    step = (grid & -256).to(tl.float32, bitcast=True)
    tl.store(out + at, (code - (grid & 255)).to(tl.float32) * step, at < size)
