"""What the settings mean for one module."""

import json
from dataclasses import dataclass, replace
from functools import lru_cache

from torch import nn

from slimgrad.config.names import matches
from slimgrad.dropit.options import Options, parse_options

_LAYERS = nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.MultiheadAttention


@dataclass(frozen=True)
class Role:
    options: Options
    drops: bool  # It is a layer whose inputs DropIT thins.
    level: str  # Its own value of `other_layers`.
    projection: "Role | None" = None  # Of a MultiheadAttention's out_proj, which is never called.

    @property
    def quantizes(self) -> bool:
        return self.level in ("quantize", "rebuild")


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
    return json.dumps([str(replace(options, include=(), exclude=())), *flags])


def role_of(key: str, kind: type) -> Role:
    return _role_of(key, kind)  # lru_cache loses the signature.


@lru_cache(maxsize=1024)
def _role_of(key: str, kind: type) -> Role:
    text, own, projection = json.loads(key)
    options = parse_options(text)

    def role(excluded: bool, included: bool) -> Role:
        if excluded or issubclass(kind, nn.modules.loss._Loss):
            return Role(options, False, "keep" if options.other_layers == "keep" else "lossless")
        drops = included and options.drop > 0 and is_layer(kind)
        return Role(options, drops, options.other_layers)

    if issubclass(kind, nn.MultiheadAttention):
        return replace(role(*own), projection=role(*projection))
    return role(*own)
