"""The forms in which a saved tensor can be kept. Each comes back with its shape and its layout."""

import math
from collections.abc import Sequence
from operator import mul

import torch

from slimgrad.dropit import operators
from slimgrad.dropit.stored import Stored, stored
from slimgrad.kernels.operands import WORD

_SLAB = 1 << 30  # Entries that are selected from together. Indices are int32.
_FEW_ROWS = 8  # Fewer do not fill a word of codes.
_FEW_CHANNELS = 128  # In a batch. Fewer do not fill a tile, so each is cut into several rows.

Sizes = tuple[int, ...]


class Order:
    """A tensor's dimensions in the order of its memory."""

    def __init__(self, x: torch.Tensor) -> None:
        self.dims = sorted(range(x.dim()), key=x.stride().__getitem__, reverse=True)
        self.sizes: Sequence[int] = [x.shape[dim] for dim in self.dims]
        self._plain = self.dims == sorted(self.dims)

    def apply(self, x: torch.Tensor) -> torch.Tensor:
        return x if self._plain else x.permute(self.dims)

    def undo(self, entries: torch.Tensor) -> torch.Tensor:
        x = entries.view(self.sizes)
        return x if self._plain else x.permute([*map(self.dims.index, range(len(self.dims)))])

    def place(self, dim: int) -> int:
        return self.dims.index(dim % len(self.dims))


def largest(x: torch.Tensor, features: int, drop: float, dtype: torch.dtype, fair: bool) -> Stored:
    """The entries of largest magnitude, inf and NaN first, with their values in `dtype`.

    `features` counts from the end. A sample is all that lies along it and the later dimensions.
    """
    order, width = Order(x), x.shape[features]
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
    order, size, dtype = Order(x), x.numel(), x.dtype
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


def quantized(
    x: torch.Tensor,
    bits: int,
    channels: int | None = None,
    tokens: int | None = None,
    means: torch.Tensor | None = None,
    centered: bool = False,
    dithered: bool = False,
) -> Stored | None:
    """A few bits an entry, or None for a shape at which that saves nothing.

    The features are the dimension `channels`; if that is 1, they may have `means`. Or they are what
    follows the dimension `tokens` in memory, or else the last dimension in memory. For these,
    `centered` takes out an estimate of their means.
    """
    order, dtype, by_column = Order(x), x.dtype, True
    cut = x.dim() - 1 if tokens is None else min(order.place(tokens) + 1, x.dim() - 1)
    if channels is not None:
        cut = order.place(channels)
        if math.prod(order.sizes[cut + 1 :]) >= WORD // 2:
            cut, by_column = cut + 1, False
    rows, columns = math.prod(order.sizes[:cut]), math.prod(order.sizes[cut:])
    while by_column and columns < WORD and rows % 2 == 0:
        rows, columns = rows // 2, columns * 2
    if not by_column and columns % WORD == 0 and rows < _FEW_CHANNELS:
        rows, columns = rows * (columns // WORD), WORD
    if rows < _FEW_ROWS:
        return None
    matrix = order.apply(x).reshape(rows, columns)
    if matrix.stride(1) != 1:
        matrix = matrix.contiguous()
    has_means = means is not None
    kept = (
        [means.clone()]
        if means is not None
        else [operators.rough_means(matrix)]
        if centered
        else []
    )

    def centers(given: torch.Tensor | None = None) -> torch.Tensor | None:
        if given is None or not has_means:
            return given
        run = math.prod(order.sizes[order.place(1) + 1 :]) // (1 if by_column else columns)
        times = (columns if by_column else rows) // (run * given.shape[0])
        return given.float()[None, :, None].repeat(times, 1, run).view(-1)

    def restore(*parts: torch.Tensor) -> torch.Tensor:
        codes, scales, grids, *given = parts
        form = bits, centers(*given), by_column, dithered, dtype
        return order.undo(operators.dequantize(codes, scales, grids, *form))

    packed = operators.quantize(matrix, bits, centers(*kept), by_column, dithered)
    return stored(restore, *packed, *kept)


def recast(x: torch.Tensor, dtype: torch.dtype) -> Stored:
    """Nothing but a tensor that stays alive anyway, such as the weight of which this is a copy."""
    return stored(lambda same: operators.recast(same.detach(), dtype), x)


def layout(x: torch.Tensor, zeros: bool = False) -> Stored:
    """Nothing, for a backward pass that needs only the shape and the memory format."""
    shape, strides, kind = x.shape, x.stride(), {"dtype": x.dtype, "device": x.device}

    def restore() -> torch.Tensor:
        blank = torch.empty_strided(shape, strides, **kind)  # type: ignore[arg-type]
        return blank.zero_() if zeros else blank

    return stored(restore)
