"""What the settings mean for one module."""

import json
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

from torch import nn

from slimgrad.config.names import matches
from slimgrad.dropit.options import Options, parse_options

_LAYERS = nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.MultiheadAttention


@dataclass(frozen=True)
class Role:
    options: Options
    is_layer: bool
    drops: bool  # It is a layer whose inputs DropIT thins.
    level: str  # Its own value of `other_layers`.
    quantizes: bool  # That level rounds.
    may_be_head: bool  # A wide product in it gives logits that are made on demand.
    projection: "Role | None" = None  # Of a MultiheadAttention's out_proj, which is never called.


def is_layer(kind: type) -> bool:
    return issubclass(kind, _LAYERS) or any(
        cls.__name__ == "Conv1D" and cls.__module__.startswith("transformers.")
        for cls in kind.__mro__
    )


def key_of(options: Options, name: str) -> str:
    """Apply the patterns. Like blocks get one key, so that they can share compiled code."""
    flags = [
        (matches(options.exclude, each), not options.include or matches(options.include, each))
        for each in (name, f"{name}.out_proj")
    ]
    in_a_block = any(map(str.isdigit, name.split(".")[:-1]))
    return json.dumps([str(replace(options, include=(), exclude=())), in_a_block, *flags])


def _role_of(key: str, kind: type) -> Role:
    text, in_a_block, own, projection = json.loads(key)
    options, layer = parse_options(text), is_layer(kind)
    may_be_head = options.head == "sliced" and not in_a_block

    def role(excluded: bool, included: bool) -> Role:
        level, drops = options.other_layers, included and options.drop > 0 and layer
        if excluded or issubclass(kind, nn.modules.loss._Loss):
            level = "keep" if level == "keep" else "lossless"
            return Role(options, layer, False, level, False, may_be_head)
        return Role(options, layer, drops, level, options.rounds, may_be_head)

    if issubclass(kind, nn.MultiheadAttention):
        return replace(role(*own), projection=role(*projection))
    return role(*own)


role_of: Callable[[str, Any], Role] = lru_cache(maxsize=1024)(_role_of)
