"""The forms in which a saved tensor can be kept. Each comes back with its shape and its layout."""

import math
from collections.abc import Callable, Sequence
from functools import cached_property, lru_cache
from operator import mul
from typing import Any, Literal, TypeVar, cast

import torch

from slimgrad import kernels
from slimgrad.dropit import operators
from slimgrad.dropit.stored import Stored, stored
from slimgrad.kernels.operands import WORD
from slimgrad.kernels.tiles import Format

_SLAB = 1 << 30  # Entries that are selected from together. Indices are int32.
_FEW_ROWS = 8  # Fewer do not fill a word of codes.
_FEW_CHANNELS = 128  # In a batch. Fewer do not fill a tile, so each is cut into several rows.

Sizes = tuple[int, ...]
Offsets = Literal["shared", "typical"] | torch.Tensor | None
F = TypeVar("F", bound=Callable[..., Any])


class Order:
    """A tensor's dimensions in the order of its memory."""

    def __init__(self, shape: Sequence[int], strides: Sequence[int]) -> None:
        self.dims = sorted(range(len(shape)), key=strides.__getitem__, reverse=True)
        self.sizes: Sequence[int] = [shape[dim] for dim in self.dims]
        self._plain = self.dims == sorted(self.dims)
        self._back = [*map(self.dims.index, range(len(shape)))]
        self.dense = all(
            shape[dim] == 1 or strides[dim] == math.prod(self.sizes[at + 1 :])
            for at, dim in enumerate(self.dims)
        )

    def apply(self, x: torch.Tensor) -> torch.Tensor:
        return x if self._plain else x.permute(self.dims)

    def undo(self, entries: torch.Tensor) -> torch.Tensor:
        x = entries.view(self.sizes)
        return x if self._plain else x.permute(self._back)

    def place(self, dim: int) -> int:
        return self.dims.index(dim % len(self.dims))


def decided_once(decide: F) -> F:
    """Shapes repeat from step to step. A compiler's may be symbols, which have no hash."""
    cached = lru_cache(maxsize=4096)(decide)

    def decided(*given: Any) -> Any:
        try:
            return cached(*given)
        except TypeError:
            return decide(*given)

    return cast(F, decided)


order_of = decided_once(Order)


def largest(x: torch.Tensor, features: int, drop: float, dtype: torch.dtype, fair: bool) -> Stored:
    """The entries of largest magnitude, inf and NaN first, with their values in `dtype`.

    `features` counts from the end. A sample is all that lies along it and the later dimensions.
    """
    order, width = order_of(x.shape, x.stride()), x.shape[features]
    at = order.place(features)
    first = min(
        order.place(dim) for dim in range(features, 0) if x.shape[dim] > 1 or dim == features
    )
    shape = -1, math.prod(order.sizes[first:at]), width, math.prod(order.sizes[at + 1 :])
    samples, padded = order.apply(x).contiguous().view(shape), type(x) not in operators.REAL
    if samples.numel() <= _SLAB:
        slabs: Sequence[torch.Tensor] = [samples]
    elif samples[0].numel() <= _SLAB:
        slabs = samples.split(_SLAB // samples[0].numel())
    else:
        slabs = samples.view(1, 1, 1, -1).split(_SLAB, 3)
    sizes = [slab.numel() for slab in slabs]

    def restore(*parts: torch.Tensor) -> torch.Tensor:
        pieces = zip(parts[::2], parts[1::2], sizes, strict=True)
        flats = [operators.unthin(*piece, drop, dtype) for piece in pieces]
        return order.undo(torch.cat(flats) if len(flats) > 1 else flats[0])

    thinned = (operators.thin(slab, drop, dtype, fair, padded) for slab in slabs)
    return stored(restore, *(part for parts in thinned for part in parts))


def mask(x: torch.Tensor, value: float) -> Stored:
    """One bit an entry: `value` where it was positive or NaN, and zero elsewhere."""
    order, size, dtype = order_of(x.shape, x.stride()), x.numel(), x.dtype
    return stored(
        lambda words: order.undo(operators.unpack_mask(words, value, size, dtype)),
        operators.pack_mask(order.apply(x).contiguous().view(-1)),
    )


def places(
    indices: torch.Tensor, shape: Sizes, kernel: Sizes, stride: Sizes, pad: Sizes, dilation: Sizes
) -> Stored:
    """One byte for each index of a max-pool over `shape`: its place in its window."""
    dims, sizes = len(shape), indices.shape
    units = [math.prod(shape[dim + 1 :]) for dim in range(dims)]
    strides, before, gaps = ([*map(mul, units, each)] for each in (stride, pad, dilation))
    ones, counts = [1] * (3 - dims), sizes[-dims:]
    windows = [-sum(before), *ones, *counts, *ones, *strides, *ones, *kernel, *ones, *gaps]
    channels = -dims - 1
    last = indices.dim() > dims and indices.stride(channels) < indices.stride(-1)
    ordered = indices.movedim(channels, -1) if last else indices
    planes, whole = (
        ordered.reshape(-1, math.prod(counts), sizes[channels] if last else 1),
        ordered.shape,
    )

    def restore(kept: torch.Tensor) -> torch.Tensor:
        found = operators.unpack_places(kept, windows).view(whole)
        return found.movedim(-1, channels) if last else found

    return stored(restore, operators.pack_places(planes, windows))


class _Rounding:
    """How tensors of one layout are rounded: as which matrix, and with which settings."""

    def __init__(self, shape: Sizes, strides: Sizes, dtype: torch.dtype, *settings: Any) -> None:
        bits, channels, tokens, centers, dithered = settings
        order, by_column, last = Order(shape, strides), True, len(shape) - 1
        cut = last if tokens is None else min(order.place(tokens) + 1, last)
        if channels is not None:
            cut = order.place(channels)
            if math.prod(order.sizes[cut + 1 :]) >= WORD // 2:
                cut, by_column = cut + 1, False
        rows, columns = math.prod(order.sizes[:cut]), math.prod(order.sizes[cut:])
        while by_column and columns < WORD and rows % 2 == 0:
            rows, columns = rows // 2, columns * 2
        if not by_column and columns % WORD == 0 and rows < _FEW_CHANNELS:
            rows, columns = rows * (columns // WORD), WORD
        self._order, self._dtype, self._size = order, dtype, [rows, columns]
        self._layout, self._settings = (shape, strides), (bits, by_column, dithered, centers)
        self.saves = rows >= _FEW_ROWS

    @cached_property
    def _format(self) -> Format:
        """The layout with any gaps closed. Real tensors in it need no view as a matrix."""
        shape, strides = self._layout
        if not self._order.dense:
            strides = self._order.undo(torch.empty(math.prod(shape), device="meta")).stride()
        return Format((shape, strides), (*self._size,), *self._settings)  # type: ignore[arg-type]

    def pack(self, x: torch.Tensor, means: torch.Tensor | None) -> torch.Tensor:
        centers = None if means is None else self._centers(means)
        if self._order.dense and type(x) in operators.REAL:
            return kernels.quantize(x, self._format, centers)
        matrix = self._order.apply(x.detach()).reshape(self._size)
        if not self._order.dense and matrix.stride(1) != 1:
            matrix = matrix.contiguous()
        return operators.quantize(matrix, centers, *self._settings)

    def restore(self, packed: torch.Tensor, means: torch.Tensor | None = None) -> torch.Tensor:
        centers = None if means is None else self._centers(means)
        if type(packed) in operators.REAL:
            return kernels.dequantize(packed, self._format, centers, self._dtype)
        matrix = operators.dequantize(packed, centers, self._size, self._dtype, *self._settings)
        return self._order.undo(matrix)

    def _centers(self, means: torch.Tensor) -> torch.Tensor:
        (rows, columns), by_column = self._size, self._settings[1]
        run = math.prod(self._order.sizes[self._order.place(1) + 1 :])
        run, lines = (run, columns) if by_column else (run // columns, rows)
        spread = means.view(-1, 1).expand(lines // (run * means.shape[0]), -1, run)
        return spread.to(torch.float32, memory_format=torch.contiguous_format, copy=True).view(-1)


_rounding = decided_once(_Rounding)


def quantized(
    x: torch.Tensor,
    bits: int,
    channels: int | None = None,
    tokens: int | None = None,
    offsets: Offsets = "shared",
    dithered: bool = False,
) -> Stored | None:
    """A few bits an entry, or None for a shape at which that saves nothing.

    The features are the dimension `channels`. Or they are what follows the dimension `tokens` in
    memory, or else the last dimension in memory. Their `offsets` are taken out first: the part that
    all samples share, a typical entry, which would spoil a small sample, or given means.
    """
    means = offsets if isinstance(offsets, torch.Tensor) else None
    settings = bits, channels, tokens, offsets if means is None else "given", dithered
    if not (rounding := _rounding(x.shape, x.stride(), x.dtype, *settings)).saves:
        return None
    if means is None:
        return stored(rounding.restore, rounding.pack(x, None), rounded=True)
    return stored(rounding.restore, rounding.pack(x, means), means.clone(), rounded=True)


def narrowed(x: torch.Tensor) -> Stored:
    """In bf16, where the tiniest entries keep their relative precision."""
    dtype = x.dtype
    kept = operators.recast(x.detach(), torch.bfloat16) if dtype.itemsize > 2 else x.detach()
    return stored(lambda y: y.to(dtype), kept, rounded=dtype.itemsize > 2)


def recast(weight: torch.Tensor, copy: torch.Tensor, saved: torch.Tensor) -> Stored:
    """Nothing but a weight, which stays alive anyway, for a view of its `copy` in another type."""
    layouts = copy.shape, copy.stride(), saved.shape, saved.stride()
    return stored(_recasting(copy.dtype, *layouts), weight)


@decided_once
def _recasting(dtype: torch.dtype, *layouts: Any) -> Callable[[torch.Tensor], torch.Tensor]:
    view = viewing(Order(*layouts[:2]), *layouts[2:])
    return lambda weight: view(operators.recast(weight.detach(), dtype))


def viewing(order: Order, shape: Sizes, strides: Sizes, start: int = 0) -> Callable[..., Any]:
    """Return what finds a view in a tensor of that `order`, in whose memory it has this `start`."""
    return lambda whole: order.apply(whole).contiguous().as_strided(shape, strides, start)


def layout(x: torch.Tensor, zeros: bool = False) -> Stored:
    """Nothing, for a backward pass that needs only the shape and the memory format."""
    shape, strides, kind = x.shape, x.stride(), {"dtype": x.dtype, "device": x.device}

    def restore() -> torch.Tensor:
        blank = torch.empty_strided(shape, strides, **kind)  # type: ignore[arg-type]
        return blank.zero_() if zeros else blank

    return stored(restore)
