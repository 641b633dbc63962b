"""Saving a node's optimizer state once, where each of its ranks holds all of it.

Under a method by block, a rank steps every row, but only its own rows reach the weights: the others
are overwritten with the results of the node's other ranks. If the optimizer goes entry by entry,
its state in those rows therefore changes no exchange. The warm-up and `remove()` do use them, so on
loading a node's ranks hand each other their rows.

Other methods need each rank's own copy. Under `liec` all rows move the weights, and drift's gains
are sums over whole tensors.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import optim

from slimgrad.comm import objects
from slimgrad.comm.agreement import gather_json
from slimgrad.errors import ConfigError
from slimgrad.layout.buckets import Parameter
from slimgrad.layout.shards import by_rows
from slimgrad.methods.blockwise import Blockwise
from slimgrad.optimizer.ensemble import Optimizers, held_by
from slimgrad.optimizer.families import Family, family_of, why_not_plain_adam
from slimgrad.synchronizer import Synchronizer

_ROWS = "slimgrad.rows"  # A tensor that was cut is {this: {parameter name: its rows}}.
_ENTRYWISE = (
    *(optim.Adadelta, optim.Adagrad, optim.Adam, optim.Adamax, optim.AdamW),
    *(optim.NAdam, optim.RAdam, optim.RMSprop, optim.SGD),
)

Saved = dict[str, Any]  # As from `local_state`.


class _Held(NamedTuple):
    """One of the optimizers' tensors: a parameter, or a master copy, which may hold many."""

    optimizer: optim.Optimizer
    tensor: torch.Tensor
    parameters: list[Parameter]

    def fits(self, value: Any) -> bool:
        plain = type(value) is torch.Tensor and value.layout is torch.strided
        # Beside a parameter of no dimension, a count of steps would fit too.
        return plain and value.dim() > 0 and value.shape == self.tensor.shape

    def rows(self, state: torch.Tensor, place: int, node_size: int) -> dict[str, torch.Tensor]:
        """Return views of a rank's rows, in a tensor that fits."""
        return {
            p.name: by_rows(p, place, node_size).cut(self._part(p, state)) for p in self.parameters
        }

    def _part(self, parameter: Parameter, state: torch.Tensor) -> torch.Tensor:
        if parameter.held.shape == self.tensor.shape:
            return state
        start = int(parameter.held.storage_offset() - self.tensor.storage_offset())
        return state.view(-1)[start : start + parameter.held.numel()].view_as(parameter.held)


def cut(synchronizer: Synchronizer, saved: Saved) -> Saved:
    """Keep only this rank's rows of the tensors in which no others matter."""
    context, inside = synchronizer.context, synchronizer.context.inside
    by_block = isinstance(synchronizer.method, Blockwise)
    if not (inside and by_block and _is_entrywise(context.optimizers)) or context.engine.nodes:
        return saved
    trained = {parameter.name for parameter in context.trained}

    def own(held: _Held, value: Any) -> Any:
        names = {parameter.name for parameter in held.parameters}
        if not (names and names <= trained and held.fits(value)):
            return value
        rows = held.rows(value, inside.rank, inside.size)
        return {_ROWS: {name: view.to("cpu", copy=True) for name, view in rows.items()}}

    return _each(synchronizer, saved, own)


def padded(synchronizer: Synchronizer, saved: Saved, node_size: int) -> Saved:
    """Return it with whole tensors, which are zero in the other ranks' rows until `join`."""

    def whole(held: _Held, value: Any) -> Any:
        if not _is_cut(value):
            return value
        rows = value[_ROWS]
        if rows.keys() != {parameter.name for parameter in held.parameters}:
            raise ConfigError(
                f"the saved optimizers hold '{next(iter(rows))}' in another place than this run's. "
                "Give slimgrad the same optimizers as before, with their parameters in the same "
                "order."
            )
        state = torch.zeros_like(held.tensor, dtype=next(iter(rows.values())).dtype)
        for name, view in held.rows(state, synchronizer.meter.rank % node_size, node_size).items():
            view.copy_(rows[name])
        return state

    return _each(synchronizer, saved, whole)


@torch.no_grad()
def join(synchronizer: Synchronizer, saved: Saved | None) -> None:
    """Give the loaded optimizers the other ranks' rows. All ranks call it.

    One whose file was missing has None, and gives the rows that the script has loaded.
    """
    context, inside = synchronizer.context, synchronizer.context.inside
    if not inside or context.engine.nodes:
        return
    states = [(i, s) for i, s in saved["state"].items() if isinstance(s, dict)] if saved else []
    own = [(index, key) for index, state in states for key in state if _is_cut(state[key])]
    told = gather_json(context.everyone.transport, "rows", own, context.device)
    every, tensors = list(_held(synchronizer)), []
    for index, key in sorted({(index, key) for each in told for index, key in each}):
        held = every[index]
        state = held.optimizer.state.get(held.tensor, {}).get(key)  # It may never have stepped.
        tensors.append((held, torch.zeros_like(held.tensor) if state is None else state))
    for place in range(inside.size):
        rows = [r for held, state in tensors for r in held.rows(state, place, inside.size).values()]
        objects.spread(inside.transport, context.device, rows, place)


def _is_entrywise(optimizers: Optimizers) -> bool:
    """Only those whose code is known. Lamb and Adafactor, for two, look at whole tensors."""
    members = optimizers.members
    known = all(isinstance(m, _ENTRYWISE) and family_of(m) is not Family.UNKNOWN for m in members)
    return (known and not optimizers.wrappers) or not why_not_plain_adam(optimizers)


def _is_cut(value: Any) -> bool:
    return isinstance(value, dict) and _ROWS in value


def _each(synchronizer: Synchronizer, saved: Saved, change: Callable[[_Held, Any], Any]) -> Saved:
    state = dict(saved["state"])
    for index, held in enumerate(_held(synchronizer)):
        if isinstance(state.get(index), dict):
            state[index] = {key: change(held, value) for key, value in state[index].items()}
    return saved | {"state": state}


def _held(synchronizer: Synchronizer) -> Iterator[_Held]:
    """Give them in the order of a `state_dict`."""
    found: dict[int, list[Parameter]] = {}
    masters = any(p.model is not None for p in synchronizer.parameters.values())
    key = (lambda tensor: tensor.untyped_storage().data_ptr()) if masters else id
    for parameter in synchronizer.parameters.values():
        found.setdefault(key(parameter.held), []).append(parameter)
    for member in synchronizer.optimizers.members:
        for tensor in held_by(member):
            yield _Held(member, tensor, found.get(key(tensor), []))
