"""SGD's own momentum as the residual, so that no copy of the model is added."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch.optim import Optimizer

from slimgrad import kernels
from slimgrad.config.settings import Choice, Flag, Share, Spec, Whole, setting
from slimgrad.errors import ConfigError
from slimgrad.kernels.operands import Vector
from slimgrad.kernels.picks import Picks
from slimgrad.layout.buckets import Bucket, Parameter
from slimgrad.layout.gradients import LocalGradients
from slimgrad.layout.scaling import scale_if
from slimgrad.layout.state import NoState
from slimgrad.methods.blockwise import DENSITY, PROMPT, RAMP, Blockwise, Server, check_density
from slimgrad.methods.calibration import Settings
from slimgrad.methods.method import Traits
from slimgrad.optimizer.ensemble import Optimizers
from slimgrad.optimizer.families import why_not_plain_sgd
from slimgrad.optimizer.stepper import Group
from slimgrad.work.update import UpdateWork

_LEAST, _MOST = 0.5, 0.999  # Of the momentum with which the optimizer steps.
_SPIKE = 1.5  # Times the usual norm, beyond which the ranks' common gradient brakes the momentum.
_MEMORY, _OUTLIER = 0.95, 16  # Of the usual squared norm, and how many times it one step counts.
_ALIKE = 0.2  # The least cosine between the ranks' gradients in a swing.
_RELEASE, _LEAST_BRAKE = 1.07, 1e-6


@dataclass(frozen=True, kw_only=True)
class SGDResidualSpec(Spec):
    method = "sgd_residual"
    density: float = setting(DENSITY, Share())
    ramp: int = setting(RAMP, Whole(0))
    two_way: bool | None = setting(None, Flag())
    values: str = setting("sign", Choice("sign"))
    momentum: None = setting(None, Choice())

    def __post_init__(self) -> None:
        check_density(self)


class SGDResidual(Blockwise[SGDResidualSpec, Server]):
    """Momentum b is a residual m of which each step sends the share 1 - b, at the rate/(1 - b).

    Here picks take that share. The script's SGD steps at a rate of 0, and so only fills m::

        m = brake*(b*m + g);   p_i = damping*C(m);   m = (m - p_i)/b

    The division undoes its next step's decay. Rows that another rank of the node sends keep that
    decay, and so stay a momentum.
    """

    spec_type = SGDResidualSpec
    state_type, one_way_state = Server, NoState
    is_adam, is_linear, residual_key = False, True, "momentum_buffer"
    traits = Traits(over_nodes=True, local=True, sends_at_rate_zero=True, only_picks=True)
    outer_rate, boost = 1.0, 1.0
    _brake: torch.Tensor | float = 1.0

    def __init__(self, spec: SGDResidualSpec, optimizers: Optimizers) -> None:
        super().__init__(spec, optimizers)
        if why_not := why_not_plain_sgd(optimizers):
            raise ConfigError(f"sgd_residual works in SGD's momentum, but {why_not}. Use auto.")

    @property
    def drain(self) -> float:
        return min(super().drain, 1 - self._highest)

    @property
    def feedback(self) -> float:
        """Far above the drain, the server's delay would outweigh the momentum's own damping."""
        return min(max(round(5 * self.drain, 1), 0.05), PROMPT)

    def see_gradients(self, buckets: Sequence[Bucket], nodes: int, local: LocalGradients) -> None:
        """Near the highest rate that dense training bears, any delay makes the weights swing.

        All ranks' gradients then grow in one direction, as those of a rare sample do not.
        """
        if not buckets or nodes == 1:
            return
        self._arrange(buckets, nodes)
        square = (local.norm / local.scale).square().float().view(1)
        own = (local.squares / local.scale**2).float() / nodes
        shared = (nodes * square - own) / (nodes - 1)  # The mean product of two ranks' gradients.
        usual, braked = (before := self.calibration.running_like(square.repeat(2))).split(1)
        limit = _SPIKE**2 * usual
        swings = (usual > 0) & (shared > limit) & (shared > _ALIKE * own)
        self._brake = (limit / shared).where(swings, 1).clamp(min=_LEAST_BRAKE**2).sqrt()
        # A rise that lasts, as with a new task, is no swing, so the brake lets go ever faster.
        braked = (braked + 1) * swings
        calm = usual.lerp(square.minimum(_OUTLIER * usual), 1 - _MEMORY).where(usual > 0, square)
        now = torch.cat([(usual * _RELEASE**braked).where(swings, calm), braked])
        self.calibration.running = now.where(square.isfinite(), before)

    def overrides(self, optimizer: Optimizer, group: Group) -> dict[str, Any]:
        still = {"lr": group["lr"] * 0, "weight_decay": 0.0}  # The rate may be a tensor.
        return still | {"momentum": self._momentum, "dampening": 0.0, "nesterov": False}

    def unexchanged_overrides(self, optimizer: Optimizer, group: Group) -> dict[str, Any]:
        """The momentum differs by rank, so it must not move the weights."""
        return {"momentum": 0.0}

    def in_optimizer(self, parameters: Sequence[Parameter]) -> list[torch.Tensor | None]:
        for member in self.optimizers.members:
            for state in member.state.values():
                if getattr(state.get("momentum_buffer"), "is_sparse", False):
                    state["momentum_buffer"] = state["momentum_buffer"].to_dense()
        return super().in_optimizer(parameters)

    def roll_back(self, flag: torch.Tensor) -> None:
        super().roll_back(flag)
        if self._calibration:
            scale_if(flag, self._held, 0.0)

    def change(
        self, before: torch.Tensor, after: torch.Tensor, stepped: Sequence[Settings]
    ) -> tuple[torch.Tensor, list[float]]:
        return after.sub(before, alpha=self._momentum), [float(s.rate != 0) for s in stepped]

    def slots(self, stepped: Sequence[Settings]) -> torch.Tensor:
        """It is called once after the optimizer's step."""
        parameters = self.calibration.parameters
        names = (parameter.name for parameter in parameters)
        self._buffers = dict(zip(names, self.in_optimizer(parameters), strict=True))
        slots = super().slots(stepped)
        is_stepped = slots[:, 1] == 0
        self._factors = torch.zeros_like(slots)
        self._factors[:, 0] = torch.where(is_stepped, self._brake / self._momentum, 1.0)
        slots[:, 0] /= self._brake**2  # So the message is braked, and then what it leaves.
        return slots

    @contextmanager
    def residual(self, work: UpdateWork, state: Server) -> Iterator[tuple[Vector, None]]:
        found = ((p, self._buffers[p.name]) for p in work.bucket.parameters)
        buffers = {p.name: torch.zeros_like(p.weights) if m is None else m for p, m in found}
        with work.staged(buffers, "staging", write=True) as m:
            yield m, None

    def after_extraction(
        self, work: UpdateWork, residual: Vector, message: torch.Tensor, picks: Picks
    ) -> None:
        if work.bucket.dense:
            factors = self._factors[picks.places(residual.device)[0], 0]
            kernels.assign(residual, work.bucket.cut(residual.joined() * factors))
        else:  # It adds nothing, but it has a factor for each parameter, and takes bf16.
            kernels.add_picks(residual, message, picks, self._factors, work.report)

    def end_update(self, kept: bool) -> None:
        super().end_update(kept)
        self._buffers = {}  # The script may replace them.

    @property
    def _highest(self) -> float:
        return max(settings.first for settings in self.settings.values())

    @property
    def _momentum(self) -> float:
        return max(self._highest, _LEAST)

    def _read(self, optimizer: Optimizer, group: Group) -> Settings:
        """The rate is that at which a steady gradient moves the weights."""
        momentum = min(float(group["momentum"]), _MOST)
        rate = float(group["lr"]) * ((1 - group["dampening"]) / (1 - momentum) if momentum else 1)
        return Settings(rate, rate * float(group["weight_decay"]), momentum, eps=0.0)
