"""DropIT's settings, from keywords, a JSON entry or a flag."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

from slimgrad.config.parsing import parse_keys, split_keys
from slimgrad.config.settings import Choice, Fraction, Patterns, fold, setting, spell
from slimgrad.errors import ConfigError

DROP = 0.7
OTHER_LAYERS = ("keep", "lossless", "quantize")
_BEST: dict[str, Any] = {"other_layers": "quantize"}  # What drop=auto changes.


@dataclass(frozen=True)
class Options:
    drop: float = setting(DROP, Fraction())
    other_layers: str = setting("lossless", Choice(*OTHER_LAYERS))
    values: str = setting("exact", Choice("exact", "bf16"))
    include: tuple[str, ...] = setting((), Patterns())
    exclude: tuple[str, ...] = setting((), Patterns())

    def __str__(self) -> str:
        return spell(self, fields(self))


def parse_options(given: object) -> Options:
    """Read a dict, auto, a share such as 0.9, or text such as ``0.9,other_layers=quantize``."""
    if isinstance(given, Mapping):
        items = [(str(key), raw) for key, raw in given.items()]
    elif isinstance(given, str) and given.strip():
        text = given if "=" in given.split(",")[0] else f"drop={given}"
        items = split_keys(text, "such as '0.9,other_layers=quantize'")
    elif isinstance(given, int | float):
        items = [] if given is True else [("drop", given)]
    else:
        raise ConfigError(f'dropit: give a share such as 0.9, or {{"drop": 0.9}}; got {given!r}')
    rest = [(key, raw) for key, raw in items if (fold(key), fold(str(raw))) != ("drop", "auto")]
    best = _BEST if len(rest) < len(items) else {}
    return Options(**best | parse_keys("dropit", rest, fields(Options)))
