"""Adam's own first moment as the residual, so that no copy of the model is added."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.optim import Optimizer

from slimgrad.config.settings import (
    OUTER_RATE,
    Between,
    Choice,
    Flag,
    Share,
    Spec,
    Whole,
    setting,
)
from slimgrad.errors import ConfigError
from slimgrad.kernels.operands import Vector
from slimgrad.layout.buckets import Bucket
from slimgrad.layout.scaling import scale_if
from slimgrad.layout.state import NoState
from slimgrad.methods.blockwise import DENSITY, RAMP, Blockwise, Server, check_density
from slimgrad.methods.calibration import Settings
from slimgrad.methods.method import Traits
from slimgrad.optimizer.ensemble import Optimizers
from slimgrad.optimizer.families import why_not_plain_adam
from slimgrad.optimizer.moments import Moments, adam_moments
from slimgrad.optimizer.stepper import Group, Stepper
from slimgrad.work.update import UpdateWork


@dataclass(frozen=True, kw_only=True)
class AdamResidualSpec(Spec):
    method = "adam_residual"
    density: float = setting(DENSITY, Share())
    decay: float = setting(0.95, Between(0, 0.999))
    ramp: int = setting(RAMP, Whole(0))
    outer_rate: float | str = setting("measured", OUTER_RATE)
    two_way: bool | None = setting(None, Flag())
    values: str = setting("sign", Choice("sign"))
    momentum: None = setting(None, Choice())

    def __post_init__(self) -> None:
        check_density(self)


class AdamResidual(Blockwise[AdamResidualSpec, Server]):
    """The script's Adam steps with `decay` as its first beta and with an eps of inf. So it updates
    its moments m and v, and moves no weight. With this rank's mean R of v over a row::

        unit = sqrt(c*v + mean(R) - c*R) + eps,   where c = trust*min(mean(R)/R, 1)
        a = m / ((1 - decay)*unit)
    """

    spec_type = AdamResidualSpec
    state_type, one_way_state = Server, NoState
    is_adam, residual_key = True, "exp_avg"
    # At a rate of zero, m would pile up, and come at once when the rate rises.
    traits = Traits(over_nodes=True, local=True, sends_at_rate_zero=True, only_picks=True)

    def __init__(self, spec: AdamResidualSpec, optimizers: Optimizers) -> None:
        super().__init__(spec, optimizers)
        if why_not := why_not_plain_adam(optimizers):
            raise ConfigError(f"adam_residual works in Adam's moments, but {why_not}. Use auto.")
        self._uncorrected: set[str] = set()  # DeepSpeed's Adams can do without bias correction.
        self._found: dict[str, Moments | None] = {}

    @property
    def _moments(self) -> dict[str, Moments | None]:
        """From the optimizer's step to the end of the update."""
        if not self._found:
            parameters = self.calibration.parameters
            found = adam_moments(self.optimizers, parameters)
            self._found = {p.name: each for p, each in zip(parameters, found, strict=True)}
        return self._found

    @property
    def step_length(self) -> float:
        return 1 / (1 - self.spec.decay)

    def see_optimizer(self, stepper: Stepper) -> None:
        super().see_optimizer(stepper)
        self._uncorrected = {
            n for n, g in stepper.groups.items() if not g.get("bias_correction", 1)
        }

    def overrides(self, optimizer: Optimizer, group: Group) -> dict[str, Any]:
        first, second = group["betas"]
        betas = first * 0 + self.spec.decay, second  # It may be a tensor.
        return super().overrides(optimizer, group) | {"betas": betas, "eps": math.inf}

    def unexchanged_overrides(self, optimizer: Optimizer, group: Group) -> dict[str, Any]:
        """The first moment differs by rank, so it must not move the weights."""
        first, second = group["betas"]
        return {"betas": (first * 0, second)}

    def before_prepare(self, buckets: Sequence[Bucket], nodes: int) -> None:
        super().before_prepare(buckets, nodes)
        if self.scalars.took_over is None:
            self.scalars.took_over = any(first.any() for first in self._held())
            for first in self._held():  # Or momentum would count as a residual of many steps.
                first.mul_(1 - self.spec.decay)

    def roll_back(self, flag: torch.Tensor) -> None:
        """Whatever the first moment now holds, no more than one step's worth of it goes on."""
        super().roll_back(flag)
        if self._calibration:
            scale_if(flag, self._held, 1 - self.spec.decay)

    def end_update(self, kept: bool) -> None:
        super().end_update(kept)
        self._found = {}  # The script may replace them.

    def change(
        self, before: torch.Tensor, after: torch.Tensor, stepped: Sequence[Settings]
    ) -> tuple[torch.Tensor, list[float]]:
        """This is the gradient as Adam took it: unscaled, clipped, and with any coupled decay."""
        lengths = [self.step_length * (settings.rate != 0) for settings in stepped]
        return after.sub(before, alpha=self.spec.decay), lengths

    def slots(self, stepped: Sequence[Settings]) -> torch.Tensor:
        seconds = [self.settings[n].second * (n not in self._uncorrected) for n in self._moments]
        settings, upload = [seconds, [each.eps for each in stepped]], self.calibration.upload
        steps = [each.step if each else 1 for each in self._moments.values()]
        if all(getattr(step, "is_cpu", True) for step in steps):
            numbers = np.array([*settings, [*map(float, steps)]], np.float32)
            return upload(_slots(*torch.from_numpy(numbers)).numpy())
        second, eps = upload(settings)  # To read the steps would be to wait for the device.
        one = torch.ones_like(second[0])
        counts = torch.stack([s.to(one) if torch.is_tensor(s) else one * s for s in steps])
        return _slots(second, eps, counts)

    def row_means(self, slots: torch.Tensor) -> torch.Tensor:
        rows, seconds = self.calibration.rows, (m and m.second for m in self._moments.values())
        return rows.means(seconds, slots.device) * rows.spread(slots[:, 0])

    @contextmanager
    def residual(self, work: UpdateWork, state: Server) -> Iterator[tuple[Vector, Vector]]:
        firsts, seconds, moments = {}, {}, self._moments
        for p in work.bucket.parameters:
            found = moments[p.name] or 2 * [torch.zeros_like(p.weights)]
            firsts[p.name], seconds[p.name] = found[:2]
        with work.staged(firsts, "staging", write=True) as m, work.staged(seconds, "swap") as v:
            yield m, v

    def _read(self, optimizer: Optimizer, group: Group) -> Settings:
        first, second = map(float, group["betas"])
        return (
            super()._read(optimizer, group)._replace(first=first, second=second, eps=group["eps"])
        )


def _slots(second: torch.Tensor, eps: torch.Tensor, steps: torch.Tensor) -> torch.Tensor:
    return torch.stack([(1 - second ** steps.clamp(min=1)).reciprocal(), eps], 1)
