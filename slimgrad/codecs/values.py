"""The formats in which numbers travel. What is not finite arrives as NaN."""

import torch
from torch.nn.functional import pad

from slimgrad import kernels
from slimgrad.kernels import reference
from slimgrad.kernels.operands import Signs, Vector, ceil_div

_GROUP = 64  # Values that share a scale.


class Floats:
    def __init__(self, dtype: torch.dtype) -> None:
        self._dtype = dtype
        self._largest = torch.finfo(dtype).max

    def size(self, count: int) -> int:
        return count * self._dtype.itemsize

    def encode(self, values: torch.Tensor) -> torch.Tensor:
        # The largest fp32 numbers would round to inf in bf16.
        return _clamped(values, -self._largest, self._largest).to(self._dtype).view(torch.uint8)

    def decode(self, data: torch.Tensor, count: int) -> torch.Tensor:
        return data.view(self._dtype).float()


class ScaledBytes:
    """The fp32 scale of each group, then each value as an int8 multiple of its scale."""

    def size(self, count: int) -> int:
        return 4 * ceil_div(count, _GROUP) + count

    def encode(self, values: torch.Tensor) -> torch.Tensor:
        groups = _grouped(values)
        largest = groups.abs().amax(1, keepdim=True)
        # The upper limit keeps 127 times a scale finite.
        scales = _clamped(largest / 127, torch.finfo().tiny, torch.finfo().max / 128)
        steps = (groups / scales).round_().clamp_(-127, 127).flatten()[: len(values)]
        return torch.cat([scales.flatten().view(torch.uint8), steps.char().view(torch.uint8)])

    def decode(self, data: torch.Tensor, count: int) -> torch.Tensor:
        scales, steps = data.split([len(data) - count, count])
        groups = _grouped(steps.view(torch.int8).float())
        return groups.mul_(scales.view(torch.float32)[:, None]).flatten()[:count]


class ScaledSigns:
    """Each value's sign, then each group's mean magnitude in bf16. A zero stays zero.

    The values that top-k picks lie close above its threshold, so their sizes say little.
    `kernels.shards` gives the layout.
    """

    _SCALES = Floats(torch.bfloat16)

    def size(self, count: int) -> int:
        return 10 * ceil_div(count, _GROUP)

    def encode(self, values: torch.Tensor) -> torch.Tensor:
        if not len(values):
            return values.new_empty(0, dtype=torch.uint8)
        signs = kernels.signs(Vector([values]), _GROUP)
        # A NaN's own sign bit would pass for the flag of a group with zeros.
        words, scales = signs.words, self._SCALES.encode(signs.scales).view(torch.int16) & 0x7FFF
        if not (values.is_cpu and values.all()):  # Asking a GPU would make the host wait.
            words, scales = reference.spare_zeros(values, words, scales)
        return torch.cat([words.view(torch.uint8), scales.view(torch.uint8)])

    def decode(self, data: torch.Tensor, count: int) -> torch.Tensor:
        values, groups = data.new_empty(count, dtype=torch.float32), ceil_div(count, _GROUP)
        if count:
            words, scales = data[: 8 * groups].view(torch.int64), data[8 * groups :]
            signs = Signs(words, self._SCALES.decode(scales, groups), _GROUP)
            kernels.assign(Vector([values]), signs)
            if not data.is_cpu or scales.view(torch.int16).min() < 0:
                return reference.restore_zeros(values, words, scales.view(torch.int16))
        return values


def _clamped(values: torch.Tensor, low: float, high: float) -> torch.Tensor:
    """An inf must not pass for a number, so it becomes NaN."""
    return values.clamp(low, high).add_(values, alpha=0)


def _grouped(values: torch.Tensor) -> torch.Tensor:
    return pad(values, (0, -len(values) % _GROUP)).view(ceil_div(len(values), _GROUP), _GROUP)


FORMATS: dict[str, Floats | ScaledBytes | ScaledSigns] = {
    "fp32": Floats(torch.float32),
    "bf16": Floats(torch.bfloat16),
    "int8": ScaledBytes(),
    "sign": ScaledSigns(),
}
