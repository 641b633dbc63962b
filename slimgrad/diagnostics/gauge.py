"""Dense training, run beside ours on a few entries: how far it would go, and where.

An adaptive optimizer divides by the size of the gradients that it sees. One rank's are noisier
than the mean, so the mean of the ranks' steps is shorter than dense training's, by up to the root
of their number. The outer rate makes up for that, much like AdaScale's gain (Johnson et al., 2020).
"""

import math
from typing import NamedTuple

import numpy as np
import torch

_RATE_MEMORY, _PATH_MEMORY = 0.95, 0.98  # Of running means, for each step.


class Reading(NamedTuple):
    """One step, with a number for each entry."""

    mean: np.ndarray  # Over the ranks: of Adam's gradient, or of another optimizer's step.
    square: np.ndarray  # The mean of the squares of the same.
    moved: np.ndarray  # How far the shared weights moved against it, without their decay.
    rate: np.ndarray  # It is 0 where the optimizer did not step.
    first: np.ndarray  # Adam's betas and eps.
    second: np.ndarray
    eps: np.ndarray


class Gauge:
    """Without `adam`, the mean of the ranks' steps, at the outer rate, stands for dense's."""

    def __init__(self, entries: int, ranks: int, adam: bool) -> None:
        self._ranks, self._adam = ranks, adam
        self.state = torch.zeros(11, entries, device="cpu")

    @property
    def outer_rate(self) -> float:
        """Ranks that pull apart get no more than ranks that are merely independent.

        Until it has seen a step, it guesses halfway between the two.
        """
        return math.sqrt(min(max(self._shortfall, 1), self._ranks))

    @property
    def likeness(self) -> float:
        """It is 1 while the ranks' gradients cancel no more than noise does, and then falls."""
        return self._ranks / max(self._shortfall, self._ranks)

    @property
    def _shortfall(self) -> float:
        """The square of dense training's step, over that of the mean of the ranks' steps."""
        wanted, taken = self.state.numpy()[4:6].sum(1, np.float64)
        return float(wanted / taken) if taken else self._ranks**0.5

    def stats(self) -> dict[str, float]:
        product, dense, ours = map(float, self.state.numpy()[8:].sum(1, np.float64))
        return {
            "progress": product / dense if dense else math.nan,
            "alignment": product / math.sqrt(dense * ours) if dense * ours else math.nan,
        }

    @np.errstate(all="ignore")
    def see(self, reading: Reading) -> None:
        state, (mean, square, moved, rate, first, second, eps) = self.state.numpy(), reading
        steps, m, v, own, wanted, taken, dense, ours, *sums = new = state.astype(np.float64)
        if self._adam:
            steps += 1
            m += (1 - first) * (mean - m)
            v += (1 - second) * (mean**2 - v)
            own += (1 - second) * (square - own)
            unit, own_unit = (np.sqrt(each / (1 - second**steps)) + eps for each in (v, own))
            step, lengths = (
                m / (1 - first**steps) / unit,
                ((mean / unit) ** 2, (mean / own_unit) ** 2),
            )
        else:
            step, lengths = mean * self.outer_rate, (square, mean**2)
        for total, length in zip((wanted, taken), lengths, strict=True):
            total += (1 - _RATE_MEMORY) * (length - total)
        dense += (1 - _PATH_MEMORY) * (rate * step - dense)
        ours += (1 - _PATH_MEMORY) * (moved - ours)
        for total, term in zip(sums, (dense * ours, dense**2, ours**2), strict=True):
            total += (1 - _PATH_MEMORY) * (term - total)
        np.copyto(state, new, where=(rate != 0) & np.isfinite(new.astype(np.float32)).all(0))
