"""Drift by block: what `adam_residual` does, with a residual of its own, for any optimizer."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch.optim import Optimizer

from slimgrad import kernels
from slimgrad.kernels.norms import norms
from slimgrad.kernels.operands import Vector
from slimgrad.layout.buckets import Bucket, Parameter
from slimgrad.layout.gradients import LocalGradients
from slimgrad.layout.state import OneWay, TwoWay
from slimgrad.methods.blockwise import PROMPT, Blockwise
from slimgrad.methods.calibration import Settings
from slimgrad.optimizer.ensemble import Optimizers
from slimgrad.optimizer.families import NORMALIZING, Family, families_of, family_of
from slimgrad.optimizer.stepper import Group
from slimgrad.optimizer.weight_decay import lowered
from slimgrad.work.update import UpdateWork

_MOST = 1e6  # Times that the ranks' mean square may exceed this rank's.
_SECOND = 0.99  # The memory of that mean, for an optimizer with no second beta.


class BlockDrift(Blockwise[Any, OneWay]):
    """With the step u that this rank's optimizer takes, and its gradients' mean square R in a row::

        e = decay*e + u/rate;   a = e / sqrt(c + (mean(R) - c*R)/R),   c as in adam_residual

    The optimizer starts from ``w - decay*rate*e`` while e's memory holds w, so one copy is enough.
    """

    state_type, one_way_state = TwoWay, OneWay
    is_adam = False

    def __init__(self, spec: Any, optimizers: Optimizers) -> None:
        super().__init__(spec, optimizers)
        self._rates: dict[Bucket, np.ndarray] = {}  # At which the weights were displaced.

    def overrides(self, optimizer: Optimizer, group: Group) -> dict[str, Any]:
        """A weight decay that is left to the optimizer must not grow with the outer rate."""
        outer_rate = self.outer_rate if self._calibration else 1.0
        return super().overrides(optimizer, group) or lowered(optimizer, group, outer_rate)

    @property
    def trust(self) -> float:
        """Beside Muon, an Adam has the rarest rows at a high rate, and does better with none."""
        return 0.0 if Family.MUON in families_of(self.optimizers) else super().trust

    @property
    def feedback(self) -> float:
        return PROMPT if families_of(self.optimizers) & NORMALIZING else 1.0

    def see_gradients(self, buckets: Sequence[Bucket], nodes: int, local: LocalGradients) -> None:
        """Keep R, since each library has its own form of second moment, and some have none.

        As a share of all the squares, it is free of the loss scale, and of spikes that get clipped.
        """
        if not buckets or families_of(self.optimizers) == {Family.SGD}:
            return
        self._arrange(buckets, nodes)
        calibration, squares = self.calibration, local.squares
        kinds = [(m, family_of(m), g) for m in self.optimizers.members for g in m.param_groups]

        def given(p: Parameter) -> torch.Tensor | None:
            (member, family, group), gradient = kinds[p.group or 0], local.own[p.name]
            # Only an optimizer that divides by each entry's size weighs the rows as R does.
            if family in NORMALIZING and not _is_adams(p, member, group):
                return norms([gradient], 2, gradient.device)
            return None if family is Family.SGD else gradient

        rows = calibration.rows.means(map(given, calibration.parameters), squares.device, True)
        old = calibration.running_like(new := (rows / squares).float())
        shares = [1 - self.settings[p.name].second for p in calibration.parameters]
        now = old.lerp(new, calibration.rows.spread(calibration.upload(shares)))
        calibration.running = now.where(squares.isfinite() & (new >= 0), old)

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

    def row_means(self, slots: torch.Tensor) -> torch.Tensor | None:
        return self.calibration.running

    def row_units(self) -> torch.Tensor:
        """The optimizer has divided by this rank's second moment, which may be new in this step."""
        table, own = self.calibration.row_table, self.calibration.running
        if own is None:
            return table
        ratios = table[:, 0] + (table[:, 1] / own).nan_to_num(0)
        ratios = ratios.where(ratios > 0, 1).clamp(1 / self.calibration.nodes, _MOST)
        return torch.stack([ratios, torch.zeros_like(ratios)], 1)

    def _read(self, optimizer: Optimizer, group: Group) -> Settings:
        betas = group.get("betas") or group.get("adamw_betas") or (0, _SECOND)
        return super()._read(optimizer, group)._replace(second=float(betas[1]))


def _is_adams(p: Parameter, optimizer: Optimizer, group: Group) -> bool:
    """A Muon with an Adam within it marks either its groups or its parameters."""
    return not optimizer.state.get(p.held, {}).get("use_muon", group.get("use_muon", True))
