"""The state of a method that has no entry for each weight. It is stored as floats by name."""

from collections.abc import Mapping
from dataclasses import Field, dataclass, field, fields
from typing import Any, TypeVar

T = TypeVar("T", bound="Scalars")


def stored_as(key: str, default: Any) -> Any:
    """A field that is a dict is stored as ``key.NAME``, for each of its names."""
    if default == {}:
        return field(default_factory=dict, metadata={"key": key})
    return field(default=default, metadata={"key": key})


@dataclass
class Scalars:
    """What the drivers have found out about a run. A method adds fields of its own."""

    dense_below: float = 0.0  # Buckets with fewer entries travel dense.
    own_norm: bool = False  # The script adds to its gradients, so they cannot be scaled.
    usual_peak: float = 0.0  # Of the messages.

    def to_dict(self) -> dict[str, float]:
        """Fields that have their defaults are left out."""
        stored: dict[str, float] = {}
        for each in fields(self):
            if isinstance(value := getattr(self, each.name), dict):
                stored |= {f"{_key(each)}.{name}": float(x) for name, x in value.items()}
            elif value != each.default:
                stored[_key(each)] = float(value)
        return stored

    @classmethod
    def from_dict(cls: type[T], stored: Mapping[str, float]) -> T:
        scalars = cls()
        for each in fields(cls):
            key, prefix = _key(each), f"{_key(each)}."
            if isinstance(named := getattr(scalars, each.name), dict):
                named |= {k[len(prefix) :]: x for k, x in stored.items() if k.startswith(prefix)}
            elif key in stored:
                setattr(scalars, each.name, stored[key])
        return scalars


def _key(each: Field[Any]) -> str:
    return each.metadata.get("key", each.name)
