"""Choosing a method for the optimizer at hand. docs/reference/auto.md has the rules."""

from dataclasses import dataclass, fields, replace
from typing import Any, NamedTuple

from slimgrad.config.settings import (
    NODE_SIZE,
    OUTER_RATE,
    VALUES,
    Flag,
    Share,
    Spec,
    Whole,
    setting,
)
from slimgrad.layout.state import NoState
from slimgrad.methods.adam_residual import AdamResidualSpec
from slimgrad.methods.blockwise import DENSITY, GROUPS, LEAST_DENSITY
from slimgrad.methods.dense import DenseSpec
from slimgrad.methods.drift import DriftSpec
from slimgrad.methods.method import Method, Traits
from slimgrad.methods.sgd_residual import SGDResidualSpec
from slimgrad.methods.topk import TopKSpec
from slimgrad.methods.two_bit import TwoBitSpec
from slimgrad.optimizer.ensemble import Optimizers
from slimgrad.optimizer.families import (
    NORMALIZING,
    Family,
    describe,
    families_of,
    why_not_plain_adam,
    why_not_plain_sgd,
)
from slimgrad.work.picking import caught


def _spelled(keys: dict[str, Any]) -> str:
    return "topk:" + ",".join(f"{key}={value}".lower() for key, value in keys.items())


# Under ZeRO the weights travel too, at a bit an entry or more, so a lower density saves little.
_SHARDED: dict[str, Any] = {"density": 0.1, "momentum": 0.5}
# These two leave the optimizer's momentum alone, so entries must not wait long.
_FOR_SGD: dict[str, Any] = {"density": 0.2, "values": "int8", "two_way": True}
_FOR_ANY: dict[str, Any] = {"density": 0.5, "values": "int8", "two_way": True}
SHARDED, SAFE = _spelled(_SHARDED), _spelled(_FOR_ANY)
_FOR_SCALING: dict[str, Any] = {"density": 0.1, "decay": 0.99}
# Their momentum is a delay already, and larger messages add less to it.
_FOR_NORMALIZING: dict[str, Any] = {"density": 0.143}
_LOCAL = {Family.SGD, Family.ADAPTIVE, Family.SCALING, *NORMALIZING}  # They can step on their own.
_SEEKING = 50  # Dense steps for Prodigy, whose rate grows in them, and never falls again.
_USUAL_BETA = 0.85  # The lowest that OneCycleLR sets.
# All that `auto` has ever chosen, since checkpoints name them.
CHOICES = "adam_residual", "sgd_residual", "drift", "two_bit", "topk", "none"
_POOR_WITH_ADAM = "topk", "threshold", "liec", "signsgd", "cser"


@dataclass(frozen=True, kw_only=True)
class AutoSpec(Spec):
    method, finds_nodes = "auto", True
    density: float = setting(None, Share())
    values: str = setting(None, VALUES)
    outer_rate: float | str | None = setting(None, OUTER_RATE)
    ramp: int | None = setting(None, Whole(0))
    node_size: int = setting(None, NODE_SIZE)
    common_gradients: bool | None = setting(None, Flag())

    def given(self) -> dict[str, Any]:
        """Return the keys that differ from their defaults."""
        values = {key: getattr(self, key.name) for key in fields(self)}
        return {key.name: value for key, value in values.items() if value != key.default}

    def as_dense(self) -> Spec:
        return DenseSpec(**{k: v for k, v in self.given_for(DenseSpec).items() if k != "values"})

    def given_for(self, kind: type[Spec]) -> dict[str, Any]:
        known = {key.name for key in fields(kind)}
        return {key: value for key, value in self.given().items() if key in known}

    def applied_to(self, spec: Spec) -> Spec:
        """Return a chosen or a saved spec, but for the keys that are given now."""
        given = self.given_for(type(spec))
        if getattr(spec, "ramp", None) is None:  # Only methods by block have one.
            given.pop("ramp", None)
        return replace(spec, **given)


class Auto(Method[AutoSpec, NoState]):
    """A name for `choose`. It never runs."""

    spec_type = AutoSpec
    traits = Traits(over_nodes=True)


class Choice(NamedTuple):
    spec: Spec
    reason: str | None = None  # Why it is not the usual one.


def choose(spec: Spec, optimizers: Optimizers, sharded: bool, safe: bool = False) -> Spec:
    """Replace `auto` by a full spec.

    `sharded` says that no node has a whole optimizer, and `safe` that the script needs the same
    gradient on every rank.
    """
    return explained(spec, optimizers, sharded, safe).spec


def explained(spec: Spec, optimizers: Optimizers, sharded: bool, safe: bool) -> Choice:
    if not isinstance(spec, AutoSpec):
        return Choice(spec)
    families, given = families_of(optimizers), spec.given_for(TopKSpec)
    if Family.SEARCHING in families:
        return Choice(spec.as_dense(), describe(optimizers, {Family.SEARCHING}))
    ways: dict[str, Any] = {"two_way": not sharded}  # A sharded mean does not travel back.
    common = bool(safe or spec.common_gradients)
    if families == {Family.SGD}:
        keys_fit = _by_block(spec) and spec.momentum is None
        plain = keys_fit and not (common or sharded or why_not_plain_sgd(optimizers))
        usual = _for_sgd(spec, optimizers) if plain else TopKSpec(**_FOR_SGD | ways | given)
        return Choice(usual, describe(optimizers, families))
    # The choice for an optimizer that is split takes most of its momentum.
    others = families - _LOCAL | (families & NORMALIZING if sharded else set())
    if others == {Family.ANCHORED} and not (sharded or spec.density or spec.values):
        seeks = any("d0" in group for group in optimizers.param_groups)
        usual = TwoBitSpec(warmup_steps=_SEEKING * seeks)
        return Choice(spec.applied_to(usual), describe(optimizers, others))
    if others or (common and not sharded):
        reason = describe(optimizers, others) or "the script needs one gradient on all ranks"
        return Choice(TopKSpec(**_FOR_ANY | ways | given), reason)
    if sharded:
        reason = "the optimizer is split over all ranks, and not inside nodes"
        return Choice(TopKSpec(**_SHARDED | given), reason)
    return _on_local_gradients(spec, optimizers, families)


def _by_block(spec: AutoSpec) -> bool:
    return spec.values in (None, "sign") and (spec.density or 1) >= LEAST_DENSITY


def _for_sgd(spec: AutoSpec, optimizers: Optimizers) -> Spec:
    """A message must be able to take as much of the residual as a step takes of the momentum."""
    most = max(float(group["momentum"]) for group in optimizers.param_groups)
    last = round(1 / DENSITY)
    group = max((g for g in GROUPS if g <= last and caught(g) >= 1 - most), default=1)
    return spec.applied_to(
        SGDResidualSpec(density=DENSITY if group == last else round(1 / group, 3))
    )


def _on_local_gradients(spec: AutoSpec, optimizers: Optimizers, families: set[Family]) -> Choice:
    """Each rank's optimizer steps on its own gradient, and the ranks share those steps."""
    by_block = _by_block(spec)
    reason = describe(optimizers, NORMALIZING) or why_not_plain_adam(optimizers)
    if not by_block or spec.momentum is not None:
        reason = "adam_residual does not take these values, this density or a momentum"
    usual: AdamResidualSpec | DriftSpec
    if reason:
        keys = _FOR_SCALING if Family.SCALING in families else {"outer_rate": "measured"}
        keys = keys | (_FOR_NORMALIZING if families & NORMALIZING else {})
        usual = DriftSpec(lead=0.0, blocks=by_block or None, **keys)
    else:
        # The residual stands in for momentum. A script that wants less of it needs larger messages.
        least = min(float(group["betas"][0]) for group in optimizers.param_groups)
        usual = AdamResidualSpec()
        if least < _USUAL_BETA:
            usual = replace(usual, density=round(DENSITY * 10 * (1 - least), 6), decay=least)
            reason = f"Adam's first beta is {least}, and less momentum needs larger messages"
    # At a lower density an entry waits longer for its turn, so the residual must last longer.
    loss = (1 - usual.decay) * min((spec.density or 1) / usual.density, 1)
    decay = round(1 - max(loss, 0.001 * isinstance(usual, AdamResidualSpec)), 6)
    return Choice(spec.applied_to(replace(usual, decay=decay)), reason)


def advice(spec: Spec, optimizers: Optimizers, sharded: bool) -> str | None:
    """Name a better spec, if this one measured badly with such an optimizer."""
    best = choose(AutoSpec(), optimizers, sharded)
    adam = any("betas" in group for group in optimizers.param_groups)
    sparse = (getattr(spec, "density", None) or 0) < 0.1
    untuned = spec.method != best.method or spec.momentum is None
    if adam and sparse and untuned and spec.method in _POOR_WITH_ADAM:
        return f"{spec.method} measured badly with Adam. Use auto, which here is {best}"
    return None
