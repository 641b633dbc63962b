"""The methods, by the name that a spec gives them."""

from collections.abc import Sequence
from dataclasses import Field
from typing import Any

from slimgrad.config.parsing import SpecLike, parse
from slimgrad.config.settings import Spec
from slimgrad.errors import ConfigError
from slimgrad.methods.adam_residual import AdamResidual
from slimgrad.methods.auto import Auto
from slimgrad.methods.co3 import CO3
from slimgrad.methods.cser import CSER
from slimgrad.methods.dense import Dense, Half
from slimgrad.methods.drift import Drift
from slimgrad.methods.liec import LIEC
from slimgrad.methods.local_steps import LocalSteps
from slimgrad.methods.method import Method
from slimgrad.methods.momentum_delta import MomentumDelta
from slimgrad.methods.sgd_residual import SGDResidual
from slimgrad.methods.signsgd import SignSGD
from slimgrad.methods.threshold import Threshold
from slimgrad.methods.topk import TopK
from slimgrad.methods.two_bit import TwoBit

_ALL: tuple[type[Method[Any, Any]], ...] = (
    Auto,
    AdamResidual,
    SGDResidual,
    Drift,
    LocalSteps,
    TwoBit,
    TopK,
    Threshold,
    LIEC,
    MomentumDelta,
    CSER,
    SignSGD,
    CO3,
    Dense,
    Half,
)

METHODS = {method.spec_type.method: method for method in _ALL}


def method_type(spec: Spec) -> type[Method[Any, Any]]:
    return METHODS[spec.method].variant(spec)


def check_over_nodes(spec: Spec, whole_model: bool) -> None:
    if why_not := method_type(spec).why_not_over_nodes(spec, whole_model):
        able = "auto, local_steps, drift:lead=0, topk, threshold or momentum_delta"
        raise ConfigError(f"{why_not}. Use {able}.")


def parse_spec(text_or_dict: SpecLike) -> Spec:
    """Validate a spec and return its frozen settings, with each key as an attribute.

    Letter case, spaces, hyphens and underscores in names do not matter, and ``1%`` is 0.01.

    Raises:
        ConfigError: naming the key, and the allowed values or the nearest name.
    """
    return parse_with(text_or_dict, ())[0]


def parse_with(text_or_dict: SpecLike, extra: Sequence[Field[Any]]) -> tuple[Spec, dict[str, Any]]:
    """Parse a spec that may also hold an adapter's own keys, and return those apart."""
    return parse(text_or_dict, {name: kind.spec_type for name, kind in METHODS.items()}, extra)
