"""The kernels as torch operators, which a compiler can put into a graph."""

from collections.abc import Callable
from functools import lru_cache, wraps
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from slimgrad import kernels
from slimgrad.codecs.sparse import share_of
from slimgrad.kernels import ranking, tiles
from slimgrad.kernels.operands import WORD, IndexCode, ceil_div
from slimgrad.kernels.tiles import Format
from slimgrad.kernels.windows import Windows

REAL = Tensor, torch.nn.Parameter

F = TypeVar("F", bound=Callable[..., Any])


def operator(blank: Callable[..., Any]) -> Callable[[F], F]:
    """`blank` gives the result's shape. Real tensors skip the dispatcher, which is slow."""

    def decorate(function: F) -> F:
        opaque = torch.library.custom_op(
            f"slimgrad::{function.__name__}", function, mutates_args=()
        )
        opaque.register_fake(blank)

        @wraps(function)
        def call(x: Tensor, *args: Any) -> Any:
            return function(x, *args) if type(x) in REAL else opaque(x, *args)

        return cast(F, call)

    return decorate


@operator(lambda flat: flat.new_empty(ceil_div(flat.shape[0], WORD), dtype=torch.int64))
def pack_mask(flat: Tensor) -> Tensor:
    return kernels.pack_mask(flat)


@operator(lambda words, value, size, dtype: words.new_empty(size, dtype=dtype))
def unpack_mask(words: Tensor, value: float, size: int, dtype: torch.dtype) -> Tensor:
    return kernels.unpack_mask(words, value, size, dtype)


def _windows(numbers: list[int]) -> Windows:
    """An operator takes a flat list."""
    return Windows(numbers[0], *(numbers[at : at + 3] for at in (1, 4, 7, 10)))


@operator(lambda indices, _: indices.new_empty(indices.shape, dtype=torch.uint8))
def pack_places(indices: Tensor, windows: list[int]) -> Tensor:
    return kernels.pack_places(indices, _windows(windows))


@operator(lambda places, _: places.new_empty(places.shape, dtype=torch.int64))
def unpack_places(places: Tensor, windows: list[int]) -> Tensor:
    return kernels.unpack_places(places, _windows(windows))


_format = lru_cache(maxsize=4096)(Format)


def _blank_packed(
    matrix: Tensor, _: object, bits: int, by_column: bool, dithered: bool, centers: str | None
) -> Tensor:
    found = matrix.shape[by_column] if centers in tiles.FOUND else 0
    return matrix.new_empty(tiles.places(*matrix.shape, bits, found)[-1], dtype=torch.int32)  # type: ignore[call-arg]


@operator(_blank_packed)
def quantize(
    matrix: Tensor,
    given: Tensor | None,
    bits: int,
    by_column: bool,
    dithered: bool,
    centers: str | None,
) -> Tensor:
    layout = (size := matrix.shape), matrix.stride()
    form = _format(layout, size, bits, by_column, dithered, centers)
    return kernels.quantize(matrix, form, given)


@operator(lambda packed, _, size, dtype, *settings: packed.new_empty(size, dtype=dtype))
def dequantize(
    packed: Tensor,
    given: Tensor | None,
    size: list[int],
    dtype: torch.dtype,
    bits: int,
    by_column: bool,
    dithered: bool,
    centers: str | None,
) -> Tensor:
    layout = (shape := tuple(size)), (size[1], 1)
    form = _format(layout, shape, bits, by_column, dithered, centers)
    return kernels.dequantize(packed, form, given, dtype)


def _code(size: int, drop: float) -> IndexCode:
    return IndexCode.smallest(size, share_of(size, 1 - drop))


def _room(size: int, drop: float) -> tuple[int, int]:
    """Bound the words and the values with whole numbers alone, since a size may be a symbol."""
    count = size * (int((1 - drop) * 2**20) + 1) // 2**20 + 1
    low = int(1 / (1 - drop)).bit_length() - 1
    bitmap, elias_fano = size, count * (low + 1) + size // 2**low
    bits = bitmap if (1 - drop) * (low + 1) + 2**-low >= 1 else elias_fano
    return bits // WORD + size // ranking.CHUNK + 3, count


def _blank_thinned(x: Tensor, drop: float, dtype: torch.dtype, *_: object) -> tuple[Tensor, Tensor]:
    words, count = _room(x.numel(), drop)
    return x.new_empty(words, dtype=torch.int64), x.new_empty(count, dtype=dtype)


@operator(_blank_thinned)
def thin(
    x: Tensor, drop: float, dtype: torch.dtype, fair: bool, padded: bool
) -> tuple[Tensor, Tensor]:
    """In a graph, the results are `padded` to the sizes that it expects."""
    words, values = kernels.thin(x, _code(x.numel(), drop), dtype, fair)
    if not padded:
        return words, values
    room = _blank_thinned(x, drop, dtype)
    room[0][: len(words)], room[1][: len(values)] = words, values
    return room


@operator(lambda words, values, size, drop, dtype: values.new_empty(size, dtype=dtype))
def unthin(words: Tensor, values: Tensor, size: int, drop: float, dtype: torch.dtype) -> Tensor:
    code = _code(size, drop)
    return kernels.unthin(words[: ranking.words_of(code)], values[: code.count], code, dtype)


@operator(lambda x, dtype: torch.empty_like(x, dtype=dtype))
def recast(x: Tensor, dtype: torch.dtype) -> Tensor:
    """A compiler would take a plain cast for the forward pass's, and save that."""
    return x.to(dtype=dtype, copy=True)
