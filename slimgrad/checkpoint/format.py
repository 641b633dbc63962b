"""The saved form of one rank's state. docs/reference/checkpoints.md describes it."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from slimgrad.codecs.message import all_finite
from slimgrad.config.nesting import check_nesting
from slimgrad.diagnostics.meter import COUNTERS
from slimgrad.errors import ConfigError
from slimgrad.layout.shards import Place, Ranges
from slimgrad.layout.state import Role, Roles, Served, Whole

FORMAT = 3


@dataclass
class Checkpoint:
    method: str
    spec: str
    rank: int
    ranks: int
    node_size: int
    ranges: Ranges
    shapes: dict[str, list[int]]
    stats: dict[str, int]
    scalars: dict[str, float]
    state: Whole
    served_state: Served
    summaries: dict[str, torch.Tensor]

    @property
    def place(self) -> Place:
        return Place(self.rank, self.ranks, self.node_size, self.ranges)

    def range(self, name: str) -> list[int]:
        return self.ranges.get(name, [0, math.prod(self.shapes[name])])

    def held_shape(self, name: str) -> torch.Size:
        """Return the shape of a parameter's state. That of a shard is flat."""
        start, stop = self.range(name)
        return torch.Size([stop - start] if name in self.ranges else self.shapes[name])

    def copy(self) -> "Checkpoint":
        return Checkpoint(**_copy(vars(self)))

    def to_dict(self, copy: bool = True) -> dict[str, Any]:
        """Return a copy, on the CPU, that ``torch.load(weights_only=True)`` accepts."""
        return {"format": FORMAT, **vars(self.copy() if copy else self)}

    @classmethod
    def from_dict(cls, saved: object) -> "Checkpoint":
        if not isinstance(saved, Mapping) or not isinstance(saved.get("format"), int):
            raise ConfigError("this is not slimgrad's state: pass what state_dict() returned")
        if not 1 <= saved["format"] <= FORMAT:
            raise ConfigError(
                f"the state has format {saved['format']}, and this slimgrad reads formats 1 to "
                f"{FORMAT}. Upgrade slimgrad."
            )
        check_nesting(saved, "the state is damaged: it", " Load another copy.")
        try:
            if saved["format"] == 1:  # It had no nodes.
                stats = {**saved["stats"], "bytes_inside_node": 0}
                saved = {**saved, "node_size": 1, "ranges": {}, "stats": stats}
            if saved["format"] in (1, 2):
                saved = {**saved, "summaries": {}}
            loaded = cls(**_copy({key: value for key, value in saved.items() if key != "format"}))
            loaded._check_sound()
        except (AttributeError, LookupError, RuntimeError, TypeError, ValueError) as error:
            raise ConfigError(f"the state is damaged ({error}). Load another copy.") from error
        return loaded

    def check_fits(self, running: "Checkpoint", roles: Roles) -> None:
        if self.method != running.method:
            raise ConfigError(
                f"the state is of method '{self.method}', but this run uses '{running.method}'. "
                f"Resume with {self.spec}, or start without the state."
            )
        for name in self.shapes | running.shapes:
            saved, here = self.shapes.get(name, "missing"), running.shapes.get(name, "missing")
            if saved != here:
                raise ConfigError(
                    f"the state is of another model: parameter '{name}' is {saved} in the state "
                    f"and {here} here. Resume with the same named parameters."
                )
        served = {field for field, role in roles.items() if role is Role.SERVER_RESIDUAL}
        unused = [field for field in self.state if field not in roles.keys() - served]
        unused += [field for field in self.served_state if field not in served]
        if unused:
            raise ConfigError(
                f"the state holds {', '.join(unused)}, which {running.spec} would lose. "
                f"Resume with {self.spec}, or start without the state."
            )

    def check_place(self, running: Place) -> None:
        if (self.rank, self.ranks) != (running.rank, running.ranks):
            raise ConfigError(
                f"the state is that of rank {self.rank} of {self.ranks}, but this is rank "
                f"{running.rank} of {running.ranks}. Each rank must load the state that it saved. "
                "To keep one file, or to change the number of ranks, use save() and load()."
            )
        if self.place != running:
            raise ConfigError(
                f"the state is that of other shards: it was saved with node_size={self.node_size}, "
                f"and this run has {running.node_size}. To change the nodes, use save() and load()."
            )

    def _check_sound(self) -> None:
        names = self.method, self.spec, *self.shapes, *self.scalars, *self.state, *self.served_state
        if not all(isinstance(name, str) for name in names):
            raise ValueError("a name is not text")
        if not (type(self.rank) is type(self.ranks) is int and 0 <= self.rank < self.ranks):
            raise ValueError("the rank is not one of the ranks")
        if not (type(self.node_size) is int and self.node_size > 0) or self.ranks % self.node_size:
            raise ValueError("the nodes do not divide the ranks")
        self.stats = {key: self.stats[key] for key in COUNTERS}
        self.shapes = {name: list(torch.Size(shape)) for name, shape in self.shapes.items()}
        for name, (start, stop) in self.ranges.items():
            whole = type(start) is type(stop) is int
            if not (whole and 0 <= start <= stop <= math.prod(self.shapes[name])):
                raise ValueError(f"the shard of '{name}' lies outside it")
        sizes = {name: self.held_shape(name) for name in self.shapes}
        if not all(isinstance(self.stats[key], int) and self.stats[key] >= 0 for key in COUNTERS):
            raise ValueError("a counter is not a whole number")
        if not all(isinstance(v, float) and math.isfinite(v) for v in self.scalars.values()):
            raise ValueError("a scalar is not a number")
        if not all(isinstance(key, str) and _is_state(t) for key, t in self.summaries.items()):
            raise ValueError("a summary has the wrong name, type or values")
        for field, by_name in self.state.items():
            for name, tensor in by_name.items():
                if not _is_state(tensor) or tensor.shape != sizes[name]:
                    raise ValueError(f"{field} of '{name}' has the wrong shape, type or values")
        for field, ranges_by_name in self.served_state.items():
            for name, ranges in ranges_by_name.items():
                for start, tensor in ranges.items():
                    inside = (
                        type(start) is int and 0 <= start <= sizes[name].numel() - tensor.numel()
                    )
                    if not _is_state(tensor) or tensor.dim() != 1 or not inside:
                        raise ValueError(f"{field} of '{name}' has the wrong range, type or values")


def _is_state(tensor: torch.Tensor) -> bool:
    return tensor.dtype is torch.float32 and all_finite(tensor)


def _copy(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        dtype = torch.float32 if value.dtype is torch.bfloat16 else value.dtype
        return value.detach().to("cpu", dtype, copy=True, memory_format=torch.contiguous_format)
    if isinstance(value, Mapping):
        return {key: _copy(item) for key, item in value.items()}
    return value
