"""A few entries of the model, which are the same on all ranks and cheap to read."""

from collections.abc import Callable, Sequence

import numpy as np
import torch

from slimgrad.layout.buckets import Parameter

_RUNS = 16  # Each costs a little Python in every reading.


class Sample:
    """Evenly spaced entries of some parameters.

    A parameter is drawn in proportion to the root of its size, or an embedding's idle rows would
    be most of the sample.
    """

    def __init__(self, parameters: Sequence[Parameter], entries: int) -> None:
        sizes = np.array([parameter.weights.numel() for parameter in parameters])
        ends = np.sqrt(sizes).cumsum()
        drawn = (
            ends.searchsorted((np.arange(_RUNS) + 0.5) / _RUNS * ends[-1]) if sizes.any() else []
        )
        self._runs: list[tuple[int, slice]] = []
        owners: list[int] = []
        for index, times in zip(*map(list, np.unique(drawn, return_counts=True)), strict=True):
            size, count = int(sizes[index]), int(min(times * entries // _RUNS, sizes[index]))
            stride = size // count - 1 | 1 if size >= 2 * count else 1  # Odd, to vary the column.
            start = (size - 1 - stride * (count - 1)) // 2
            self._runs.append((int(index), slice(start, start + stride * (count - 1) + 1, stride)))
            owners += [index] * count
        self.drawn = [index for index, _ in self._runs]  # The parameters that it reads.
        self.owners = np.array(owners, np.int64)  # Each entry's place in `parameters`.

    def read(
        self, tensor: Callable[[int], torch.Tensor | None], device: torch.device
    ) -> torch.Tensor:
        """Return the entries in fp32. `tensor` gives a parameter's, or None for zeros."""
        runs = [_cut(tensor(index), run, device).to(device) for index, run in self._runs]
        return torch.cat(runs).float() if runs else torch.zeros(0, device=device)


def _cut(tensor: torch.Tensor | None, run: slice, device: torch.device) -> torch.Tensor:
    if tensor is None:
        return torch.zeros(len(range(run.start, run.stop, run.step)), device=device)
    if tensor.is_contiguous():
        return tensor.view(-1)[run]
    return tensor.take(torch.arange(run.start, run.stop, run.step, device=tensor.device))
