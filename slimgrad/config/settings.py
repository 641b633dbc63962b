"""The kinds of value that a spec holds, and the keys that every method has."""

import math
import numbers
import re
from collections.abc import Iterable
from dataclasses import Field, dataclass, field, fields
from typing import Any, ClassVar, Protocol

from slimgrad.errors import suggest


def fold(name: str) -> str:
    """Drop case and separators, so that ``Top-K`` and ``top_k`` are one name."""
    return re.sub(r"[\s_-]", "", name).lower()


class Kind(Protocol):
    def parse(self, raw: object) -> object:
        """Return the value, or raise a ValueError that says what is allowed."""

    @property
    def schema(self) -> dict[str, Any]:
        """The JSON Schema of its usual spelling."""


def _number(raw: object) -> float:
    """Read a number, or its text. Anything else gives NaN, which is in no range."""
    if isinstance(raw, bool) or not isinstance(raw, str | numbers.Real):
        return math.nan
    try:
        return float(raw)
    except (ValueError, OverflowError):
        return math.nan


def _number_or_percent(raw: object) -> float:
    if isinstance(raw, str) and raw.strip().endswith("%"):
        # Moving the point avoids a division, so that 0.7% is exactly 0.007.
        percent = f"{_number(raw.strip()[:-1]):.15e}".split("e")
        raw = f"{percent[0]}e{int(percent[1]) - 2}" if len(percent) == 2 else ""
    return _number(raw)


_PERCENT = {"type": "string", "pattern": r"^\d*\.?\d+%$"}


class Share:
    @property
    def schema(self) -> dict[str, Any]:
        return {"anyOf": [{"type": "number", "exclusiveMinimum": 0, "maximum": 1}, _PERCENT]}

    def parse(self, raw: object) -> float:
        if 0 < (value := _number_or_percent(raw)) <= 1:
            return value
        raise ValueError("it must be above 0 and at most 1, such as 0.01 or 1%")


class Fraction:
    @property
    def schema(self) -> dict[str, Any]:
        return {"anyOf": [{"type": "number", "minimum": 0, "exclusiveMaximum": 1}, _PERCENT]}

    def parse(self, raw: object) -> float:
        if 0 <= (value := _number_or_percent(raw)) < 1:
            return abs(value)
        raise ValueError("it must be at least 0 and below 1, such as 0.9 or 90%")


class Positive:
    @property
    def schema(self) -> dict[str, Any]:
        return {"type": "number", "minimum": 1e-37, "maximum": 1e37}

    def parse(self, raw: object) -> float:
        if 1e-37 <= (value := _number(raw)) <= 1e37:
            return value
        raise ValueError("it must be a number above 0, from 1e-37 to 1e37")


@dataclass(frozen=True)
class Between:
    least: float
    most: float

    @property
    def schema(self) -> dict[str, Any]:
        return {"type": "number", "minimum": self.least, "maximum": self.most}

    def parse(self, raw: object) -> float:
        if self.least <= (value := _number(raw)) <= self.most:
            return value
        raise ValueError(f"it must be a number from {self.least:g} to {self.most:g}")


@dataclass(frozen=True)
class OrZero:
    otherwise: Kind

    @property
    def schema(self) -> dict[str, Any]:
        return {"anyOf": [self.otherwise.schema, {"const": 0}]}

    def parse(self, raw: object) -> object:
        try:
            return 0.0 if _number(raw) == 0 else self.otherwise.parse(raw)
        except ValueError as error:
            raise ValueError(f"{error}, or 0") from None


@dataclass(frozen=True)
class OrMeasured:
    otherwise: Kind

    @property
    def schema(self) -> dict[str, Any]:
        return {"anyOf": [self.otherwise.schema, {"const": "measured"}]}

    def parse(self, raw: object) -> object:
        if isinstance(raw, str) and fold(raw) == "measured":
            return "measured"
        try:
            return self.otherwise.parse(raw)
        except ValueError as error:
            raise ValueError(f"{error}, or measured") from None


class Cap:
    @property
    def schema(self) -> dict[str, Any]:
        return {"anyOf": [Fraction().schema["anyOf"][0], {"const": "keep"}]}

    def parse(self, raw: object) -> float | str:
        if isinstance(raw, str) and fold(raw) == "keep":
            return "keep"
        if 0 <= (value := _number(raw)) < 1:
            return abs(value)
        raise ValueError("it must be at least 0 and below 1, such as 0.5, or keep")


@dataclass(frozen=True)
class Whole:
    least: int
    most: int = 10**9
    multiple: int = 1

    @property
    def schema(self) -> dict[str, Any]:
        limits = {"minimum": self.least, "maximum": self.most, "multipleOf": self.multiple}
        return {"type": "integer", **limits}

    def parse(self, raw: object) -> int:
        if self.least <= (value := _number(raw)) <= self.most and value % self.multiple == 0:
            return int(value)
        what = "a whole number" if self.multiple == 1 else f"a multiple of {self.multiple}"
        raise ValueError(f"it must be {what} from {self.least} to {self.most}")


class Choice:
    def __init__(self, *names: str) -> None:
        self.names = names

    @property
    def schema(self) -> dict[str, Any]:
        return {"enum": list(self.names)}

    def parse(self, raw: object) -> str:
        for name in self.names:
            if isinstance(raw, str) and fold(raw) == fold(name):
                return name
        hint = suggest(str(raw).lower(), self.names)
        if not self.names:
            raise ValueError("this method has no use for it")
        allowed = f"it must be one of {', '.join(self.names)}"
        raise ValueError(f"{allowed}; {hint}" if hint.endswith("?") else allowed)


class Flag:
    @property
    def schema(self) -> dict[str, Any]:
        return {"type": "boolean"}

    def parse(self, raw: object) -> bool:
        word = str(raw).strip().lower()
        if word in ("true", "yes", "on", "1", "false", "no", "off", "0"):
            return word in ("true", "yes", "on", "1")
        raise ValueError("it must be true or false")


class Patterns:
    @property
    def schema(self) -> dict[str, Any]:
        return {"type": ["array", "string"], "items": {"type": "string"}}

    def parse(self, raw: object) -> tuple[str, ...]:
        items = [raw] if isinstance(raw, str) else raw
        if isinstance(items, list | tuple) and all(isinstance(item, str) for item in items):
            patterns = tuple(word.strip() for item in items for word in re.split("[,|]", item))
            if all(pattern and "=" not in pattern for pattern in patterns):
                return patterns
        raise ValueError("it must be name patterns, such as bias,norm* or a list of them")


def setting(default: object, kind: Kind) -> Any:
    """Declare a key of a spec. A default of None means that other keys decide."""
    return field(default=default, metadata={"kind": kind})


def spell(settings: object, keys: Iterable[Field[Any]]) -> str:
    """Write ``key=value,...`` for the keys that are set."""
    items = []
    for key in keys:
        if (value := getattr(settings, key.name)) not in (None, ()):
            text = ",".join(value) if isinstance(value, tuple) else str(value).lower()
            items.append(f"{key.name}={text}")
    return ",".join(items)


VALUES = Choice("fp32", "bf16", "int8", "sign")
OUTER_RATE = OrMeasured(Between(1, 64))
NODE_SIZE = Whole(1, 4096)


@dataclass(frozen=True, kw_only=True)
class Spec:
    """A method's validated settings. ``str(spec)`` spells all of them out, and parses back."""

    method: ClassVar[str]
    finds_nodes: ClassVar[bool] = False  # Whether they are the hosts, if no `node_size` is given.

    values: str = setting("bf16", VALUES)
    warmup_steps: int = setting(0, Whole(0))
    exclude: tuple[str, ...] = setting((), Patterns())
    bucket_size: int = setting(1 << 22, Whole(1, 1 << 28))
    momentum: float | str | None = setting(None, Cap())
    node_size: int = setting(1, NODE_SIZE)

    def __str__(self) -> str:
        common = {key.name for key in fields(Spec)}
        keys = sorted(fields(self), key=lambda key: key.name in common)
        return f"{self.method}:{spell(self, keys)}"

    def _default(self, key: str, value: object) -> None:
        """Fill in a key that depends on others, during ``__post_init__``."""
        if getattr(self, key) is None:
            object.__setattr__(self, key, value)
