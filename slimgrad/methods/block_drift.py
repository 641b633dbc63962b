"""Drift by block: what `adam_residual` does, with a residual of its own, for any optimizer."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from slimgrad import kernels
from slimgrad.kernels.operands import Vector
from slimgrad.layout.buckets import Bucket
from slimgrad.layout.state import OneWay, TwoWay
from slimgrad.methods.blockwise import Blockwise
from slimgrad.methods.calibration import Settings
from slimgrad.optimizer.ensemble import Optimizers
from slimgrad.optimizer.moments import squares
from slimgrad.work.update import UpdateWork

_MOST = 1e6  # Times that the ranks' mean square may exceed this rank's.


class BlockDrift(Blockwise[Any, OneWay]):
    """With the step u that this rank's optimizer takes, and its mean square R over a row::

        e = decay*e + u/rate;   a = e * sqrt(R/mean(R))

    The optimizer starts from ``w - decay*rate*e`` while e's memory holds w, so one copy is enough.
    """

    state_type, one_way_state = TwoWay, OneWay
    is_adam = False

    def __init__(self, spec: Any, optimizers: Optimizers) -> None:
        super().__init__(spec, optimizers)
        self._rates: dict[Bucket, np.ndarray] = {}  # At which the weights were displaced.

    def prepare(self, work: UpdateWork, state: OneWay) -> None:
        rates = np.array([self.stepped(piece.parameter).rate for piece in work.bucket.pieces])
        self._rates[work.bucket] = np.where(rates, rates, 1.0)
        work.displace(state.residual, np.where(rates, self.spec.decay * rates, 1.0))

    def revert(self, work: UpdateWork, state: OneWay) -> None:
        e = state.residual
        kernels.assign(e, work.take_back(e, 1 / self._rates.pop(work.bucket)))

    @contextmanager
    def residual(self, work: UpdateWork, state: OneWay) -> Iterator[tuple[Vector, None]]:
        self.revert(work, state)
        yield state.residual, None

    def tracked(self) -> torch.Tensor:
        return self.calibration.read()

    def change(
        self, before: torch.Tensor, after: torch.Tensor, stepped: Sequence[Settings]
    ) -> tuple[torch.Tensor, list[float]]:
        return before - after, [settings.rate and 1 / settings.rate for settings in stepped]

    def slots(self, stepped: Sequence[Settings]) -> torch.Tensor:
        return self.calibration.upload([(1, settings.eps) for settings in stepped])

    def row_means(self, slots: torch.Tensor) -> torch.Tensor:
        calibration = self.calibration
        return calibration.rows.means(
            squares(self.optimizers, calibration.parameters), slots.device
        )

    def row_table(self, own: torch.Tensor, common: torch.Tensor) -> torch.Tensor:
        """With no second moment, or one that is not finite, there is nothing to correct."""
        ratios = common / own
        ratios = ratios.clamp(max=_MOST).where(ratios.isfinite() & (ratios > 0), 1)
        return torch.stack([ratios, torch.zeros_like(ratios)], 1)
