"""DropIT's settings, from keywords, a JSON entry or a flag."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

from slimgrad.config.nesting import check_nesting
from slimgrad.config.parsing import FLAT, parse_keys, split_keys
from slimgrad.config.settings import Choice, Fraction, Patterns, Whole, fold, setting, spell
from slimgrad.errors import ConfigError

DROP = 0.7
OTHER_LAYERS = ("keep", "lossless", "quantize", "rebuild")
_AUTO: dict[str, Any] = {"other_layers": "rebuild", "head": "sliced"}


class _Share(Fraction):
    def parse(self, raw: object) -> float:
        try:
            return super().parse(raw)
        except ValueError as error:
            raise ValueError(f"{error}, or else auto") from None


@dataclass(frozen=True)
class Options:
    drop: float = setting(DROP, _Share())
    other_layers: str = setting("lossless", Choice(*OTHER_LAYERS))
    values: str = setting("exact", Choice("exact", "bf16"))
    include: tuple[str, ...] = setting((), Patterns())
    exclude: tuple[str, ...] = setting((), Patterns())
    select: str = setting("fair", Choice("fair", "paper"))
    bits: int = setting(4, Whole(2, 8))
    head: str = setting("keep", Choice("keep", "sliced"))

    @property
    def rounds(self) -> bool:
        return self.other_layers in ("quantize", "rebuild")

    def __str__(self) -> str:
        return spell(self, fields(self))


def parse_options(given: object, **more: object) -> Options:
    """Read a dict, auto, a share such as 0.9, or text such as ``0.9,other_layers=quantize``."""
    check_nesting((given, more), "dropit: a setting", FLAT)
    if isinstance(given, Mapping):
        items = [(str(key), raw) for key, raw in given.items()]
    elif isinstance(given, str) and given.strip():
        text = given if "=" in given.split(",")[0] else f"drop={given}"
        items = split_keys(text, "such as '0.9,other_layers=quantize'")
    elif isinstance(given, int | float):
        items = [] if given is True else [("drop", given)]
    else:
        raise ConfigError(f'dropit: give a share such as 0.9, or {{"drop": 0.9}}; got {given!r}')
    items = [*items, *more.items()]
    rest = [(key, raw) for key, raw in items if (fold(key), fold(str(raw))) != ("drop", "auto")]
    keys = parse_keys("dropit", rest, fields(Options))
    if len(rest) < len(items):
        keys = _AUTO | keys
        # An input that can be rebuilt costs nothing to keep whole.
        if keys["other_layers"] == "rebuild" and not keys.get("include"):
            keys.setdefault("drop", 0.0)
    return Options(**keys)
