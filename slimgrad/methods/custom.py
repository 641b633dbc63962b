"""Methods that users add."""

import re
from collections.abc import Callable
from dataclasses import make_dataclass
from typing import Any

import torch

from slimgrad.config.settings import Between, Choice, Flag, Kind, Spec, Whole, fold, setting
from slimgrad.errors import ConfigError
from slimgrad.kernels.operands import Vector
from slimgrad.methods.opaque import Opaque
from slimgrad.methods.registry import METHODS

_KINDS: dict[type, Kind] = {bool: Flag(), int: Whole(-(10**9)), float: Between(-1e37, 1e37)}
_TAKEN = {fold(key) for key in (*Spec.__dataclass_fields__, "residual", "weights")}


def register_method(
    name: str,
    encode: Callable[..., torch.Tensor],
    decode: Callable[..., torch.Tensor],
    **keys: float,
) -> None:
    """Add a method that wraps a codec in error feedback. Call it on every rank.

    Args:
        encode: ``encode(x, **keys)`` turns a flat, finite fp32 tensor into a uint8 one.
        decode: ``decode(message, size, **keys)`` gives `size` fp32 numbers, alike on all ranks.
        keys: the spec's own keys, each with a default: a bool, an int or a float.
    """
    if not re.fullmatch(r"[a-z][a-z0-9_]*", name) or fold(name) in map(fold, METHODS):
        raise ConfigError(f"'{name}' is taken, or is not a lower-case word. Choose another name.")
    for key, default in keys.items():
        if type(default) not in _KINDS or fold(key) in _TAKEN:
            raise ConfigError(
                f"{name}: {key}={default!r} cannot be a key. Its default must be a bool, an int or "
                "a float, and its name not one that every spec has."
            )
    own = [(key, type(value), setting(value, _KINDS[type(value)])) for key, value in keys.items()]
    fields = [*own, ("values", str, setting(None, Choice()))]
    spec_type = make_dataclass(
        name, fields, bases=(Spec,), namespace={"method": name}, frozen=True, kw_only=True
    )
    members = {"spec_type": spec_type, "_codec": (encode, decode), "_keys": tuple(keys)}
    METHODS[name] = type(name, (_Custom,), members)


class _Custom(Opaque[Spec]):
    _codec: tuple[Callable[..., torch.Tensor], Callable[..., torch.Tensor]]
    _keys: tuple[str, ...]

    def compress(self, a: Vector) -> tuple[torch.Tensor, torch.Tensor]:
        data = self._call(0, torch.uint8, None, a.joined())
        return data, self.expand(data, a)

    def expand(self, data: torch.Tensor, shape: Vector) -> torch.Tensor:
        return self._call(1, torch.float32, shape.size, data, shape.size)

    def _call(self, which: int, dtype: torch.dtype, size: int | None, *args: Any) -> torch.Tensor:
        result = self._codec[which](*args, **{key: getattr(self.spec, key) for key in self._keys})
        if getattr(result, "dtype", None) is not dtype or size not in (None, result.numel()):
            raise ConfigError(
                f"{self.spec.method}: {('encode', 'decode')[which]} must return a {dtype} tensor"
                f"{f' of {size} entries' if size else ''}, not {result!r:.80}"
            )
        return result.contiguous().view(-1)
