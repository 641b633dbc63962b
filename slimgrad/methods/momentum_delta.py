"""Momentum-delta coding: only the part of the momentum that was not predicted travels."""

from collections.abc import Collection
from dataclasses import dataclass

import numpy as np
import torch

from slimgrad import kernels
from slimgrad.codecs.corrected import Corrected, CorrectedCodec
from slimgrad.config.settings import Choice, Flag, setting
from slimgrad.errors import ConfigError
from slimgrad.kernels.operands import Operand, Sparse, Vector, mean
from slimgrad.layout.buckets import Parameter
from slimgrad.layout.state import (
    Averaged,
    Common,
    Private,
    Residual,
)
from slimgrad.methods.codec_choice import CodecSpec
from slimgrad.methods.method import (
    GradientMethod,
    Traits,
)
from slimgrad.methods.scalars import Scalars, stored_as
from slimgrad.optimizer.ensemble import Optimizers
from slimgrad.work.gradient import GradientWork
from slimgrad.work.patterns import error_feedback, share
from slimgrad.work.pipeline import Collectives
from slimgrad.work.work import Commit

_CLOCK = 1 << 24  # Step numbers wrap here, where fp32 stops counting exactly.


@dataclass(frozen=True, kw_only=True)
class MomentumDeltaSpec(CodecSpec):
    method = "momentum_delta"
    default_codec = "topk"
    predictor: str = setting("none", Choice("none", "linear", "estk"))
    error_feedback: bool = setting(None, Flag())

    def __post_init__(self) -> None:
        super().__post_init__()
        self._default("error_feedback", self.predictor != "linear")
        if isinstance(self.momentum, float):
            problem = "it follows the optimizer's own momentum; remove the key 'momentum'"
        elif self.predictor == "linear" and self.error_feedback:
            problem = "predictor=linear diverges with error feedback; set error_feedback=false"
        elif self.predictor == "estk" and not self.error_feedback:
            problem = "predictor=estk learns from the fed-back error; set error_feedback=true"
        elif self.predictor == "estk" and self.codec == "sign":
            problem = (
                "codec=sign sends every entry in every step, which makes predictor=estk the "
                "linear predictor with error feedback, and that diverges; use predictor=linear"
            )
        else:
            return
        raise ConfigError(f"momentum_delta: {problem}")


@dataclass(frozen=True)
class WithoutFeedback:
    momentum: Averaged
    carry: Common


@dataclass(frozen=True)
class WithFeedback(WithoutFeedback):
    residual: Residual


@dataclass(frozen=True)
class LinearState:
    miss: Residual  # Of the prediction: d.


@dataclass(frozen=True)
class EstKState:
    unpredicted: Averaged
    carry: Common
    residual: Residual
    estimate: Private
    sent_at: Private


State = WithoutFeedback | LinearState | EstKState


@dataclass
class MomentumDeltaScalars(Scalars):
    rates: dict[str, float] = stored_as("rate", {})  # By group, the last that was not zero.
    clips_by_value: bool = False  # Whether the script was seen to.


class MomentumDelta(GradientMethod[MomentumDeltaSpec, State]):
    """Adikari and Draper, "Compressing gradients by exploiting temporal correlation in
    momentum-SGD" (2021), with the momentum m in torch's scaling and the prediction q::

        m = beta*m + g;   u = m + (previous rate / rate)*e - q
        p = C(u);   e = u - p;   decoded momentum = mean(p + q)

    Every predictor has the form ``q = beta*(q + c)``, with c = 0 (none), c = p (linear) or a
    correction sent beside p (estk). So only ``d = m - q`` is stored, and nothing for each peer.
    The optimizer is handed the decoded momentum less beta times the previous one, which is::

        gradient = mean(p) + beta*carry;   carry = mean(c - p)
    """

    spec_type = MomentumDeltaSpec
    scalars_type = MomentumDeltaScalars
    scalars: MomentumDeltaScalars
    traits = Traits(over_nodes=True, has_momentum=True)

    def __init__(self, spec: MomentumDeltaSpec, optimizers: Optimizers) -> None:
        super().__init__(spec, optimizers)
        others = [each for each in optimizers.members if not isinstance(each, torch.optim.SGD)]
        if others or not any(group["momentum"] for group in optimizers.param_groups):
            found = type(others[0]).__name__ if others else "SGD without momentum"
            raise ConfigError(
                f"momentum_delta codes the momentum of torch.optim.SGD(momentum=...), and the "
                f"optimizer is {found}. Use {'auto' if others else 'topk'} instead."
            )
        self._codec = spec.make_codec()
        states: dict[str, type[State]] = {
            "none": WithFeedback if spec.error_feedback else WithoutFeedback,
            "linear": LinearState,
            "estk": EstKState,
        }
        self.state_type = states[spec.predictor]

    def shrink(self) -> Collection[str]:
        return self.roles.keys() - {"sent_at"}

    @property
    def defers_clipping(self) -> bool:
        return "carry" in self.roles and (self.spec.density or 1) < 1

    def deferred(self, parameter: Parameter) -> float:
        """Return the factor from what was clipped off a gradient to the carry that delivers it."""
        beta = self._betas[parameter.group or 0]
        return (1 - (self.spec.density or 1)) / beta if beta else 0.0

    def check_second_reduction(self) -> None:
        raise RuntimeError(
            "gradients were reduced twice in one step, which momentum_delta cannot follow. Add the "
            "losses and call backward once, accumulate (under DDP's no_sync() or FSDP's "
            "set_requires_all_reduce(False)), or use topk."
        )

    def begin_step(self, step: int) -> None:
        groups = self.optimizers.param_groups
        self._step = step
        self._betas = np.array([float(group["momentum"]) for group in groups])
        self._rates = {str(i): float(group["lr"]) for i, group in enumerate(groups)}
        self._ratios = np.ones(len(groups))
        for i, (key, rate) in enumerate(self._rates.items()):
            # At a rate of zero nothing moves. Nesterov's step takes the last message back at the
            # new rate, so one that a tiny rate had inflated would wreck a restart.
            if rate and not groups[i]["nesterov"]:
                self._ratios[i] = self.scalars.rates.get(key, rate) / rate

    def after_commit(self) -> None:
        self.scalars.rates.update({key: rate for key, rate in self._rates.items() if rate})

    def reduce(self, work: GradientWork, state: State) -> Collectives[Commit]:
        groups = np.array([piece.parameter.group for piece in work.bucket.pieces])
        beta, ratio = self._betas[groups], self._ratios[groups]
        if isinstance(state, EstKState):
            return self._estk(work, state, beta, ratio)
        if isinstance(state, LinearState):  # Then d is a residual that decays by beta.
            return error_feedback(work, self._codec, state.miss, beta)
        return self._plain(work, state, beta, ratio)

    def _plain(
        self, work: GradientWork, state: WithoutFeedback, beta: np.ndarray, ratio: np.ndarray
    ) -> Collectives[Commit]:
        momentum, carry = state.momentum, state.carry
        residual = state.residual if isinstance(state, WithFeedback) else None
        sent = self._codec.encode(work.accumulate(momentum, beta, residual and residual * ratio))
        received = yield from share(work, self._codec, sent.message)

        def commit(gradient: Vector) -> None:
            if residual:
                kernels.assign(residual, momentum + residual * ratio - sent.decoded)
            kernels.assign_in_turn(
                (gradient, carry * beta + mean(received)), (carry, mean(received) * -1.0)
            )

        return commit

    def _estk(
        self, work: GradientWork, state: EstKState, beta: np.ndarray, ratio: np.ndarray
    ) -> Collectives[Commit]:
        unpredicted, carry, residual = state.unpredicted, state.carry, state.residual
        codec = CorrectedCodec(self.spec.density, self.spec.values)
        predictor = _EstK(state.estimate, state.sent_at, beta, self._step + 1)
        first = codec.encode(work.accumulate(unpredicted, beta, residual * ratio))
        message, own = codec.correct(first, predictor.correction)
        assert isinstance(own, Sparse)
        received = yield from share(work, codec, message)

        def commit(gradient: Vector) -> None:
            kernels.assign_in_turn(
                (residual, unpredicted + residual * ratio - first.decoded),
                (unpredicted, unpredicted - own),
            )
            predictor.learn(own)
            kernels.assign_in_turn(
                (gradient, carry * beta + mean(received)),
                (carry, mean([_correction(p) for p in received]) - mean(received)),
            )

        return commit


def _correction(decoded: Operand) -> Operand:
    assert isinstance(decoded, Corrected)
    return decoded.correction


class _EstK:
    """For an entry sent n steps after its last time, with the estimate s of its momentum::

        s = ((beta + ... + beta**n)*s + p) / n

    Its prediction j steps later is ``beta**j * s``. Only the entries sent are touched.
    """

    def __init__(self, estimate: Vector, sent_at: Vector, beta: np.ndarray, now: int) -> None:
        self._estimate, self._sent_at, self._beta = estimate, sent_at, beta
        self._now = now % _CLOCK

    def correction(self, sent: Sparse) -> torch.Tensor:
        offsets, betas = (
            torch.from_numpy(table).to(sent.indices.device, non_blocking=True)
            for table in (np.array(self._estimate.offsets, np.int32), self._beta.astype(np.float32))
        )
        counts = torch.searchsorted(sent.indices, offsets).diff()
        beta = betas.repeat_interleave(counts, output_size=len(sent.indices))
        self._old = kernels.gather(self._estimate, sent.indices)
        self._then = kernels.gather(self._sent_at, sent.indices)
        steps = self._now - self._then
        steps = torch.where(steps > 0, steps, steps + _CLOCK)  # A remainder is far slower.
        decay = beta**steps
        powers = torch.where(beta == 1, steps, beta * (1 - decay) / (1 - beta))
        self._predicted = decay * self._old
        return (powers * self._old + sent.values) / steps - self._predicted

    def learn(self, correction: Sparse) -> None:
        """Take up the correction as it was rounded, so that receivers predict the same."""
        at = correction.indices
        new = Sparse(at, self._predicted + correction.values)
        kernels.assign(self._estimate, self._estimate - Sparse(at, self._old) + new)
        kernels.assign(self._sent_at, self._sent_at + Sparse(at, self._now - self._then))
