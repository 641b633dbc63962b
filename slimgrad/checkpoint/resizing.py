"""Carrying state over to other ranks, or to other nodes."""

from collections.abc import Iterable
from dataclasses import replace

import torch

from slimgrad.checkpoint.format import Checkpoint
from slimgrad.layout.shards import Place, Ranges
from slimgrad.layout.state import Role, Roles, Served, Whole


def pool(states: Iterable[Checkpoint], roles: Roles, ranges: Ranges) -> Checkpoint:
    """Return the mean of the nodes' states within `ranges`. They are used up.

    Gradients are averaged over the nodes, so the mean residual is just what is still owed. A
    missing rank counts as zero.
    """
    states = (_recut(state, ranges) for state in states)
    total = next(states)
    for other in states:
        for field, tensors in other.state.items():
            held = total.state.setdefault(field, {})
            for name, tensor in tensors.items():
                if name not in held:
                    held[name] = tensor
                elif roles[field] is Role.COMMON:  # Under ZeRO, all but the owner hold zeros.
                    held[name] = torch.where(held[name] == 0, tensor, held[name])
                else:
                    held[name] += tensor
        for field, by_name in other.served_state.items():
            for name, served in by_name.items():
                total.served_state.setdefault(field, {}).setdefault(name, {}).update(served)
    total.state = {f: held for f, held in total.state.items() if roles[f] is not Role.PRIVATE}
    for field, tensors in total.state.items():
        for tensor in () if roles[field] is Role.COMMON else tensors.values():
            tensor /= total.ranks // total.node_size
    return total


def hand_out(pooled: Checkpoint, place: Place) -> Checkpoint:
    """Served ranges all go to the first node, and find their owners at the next step."""
    own = _recut(pooled, place.ranges)
    served = own.served_state if place.rank < place.node_size else {}
    return replace(own, **place._asdict(), served_state=served, summaries={})


def common_part(other: Checkpoint, roles: Roles, place: Place) -> Checkpoint:
    """Return another rank's state for the same shards, but for what only that rank had."""
    state = {field: held for field, held in other.state.items() if roles[field] is Role.COMMON}
    return replace(other, **place._asdict(), state=state, served_state={}, summaries={})


def _recut(saved: Checkpoint, ranges: Ranges) -> Checkpoint:
    """Return the state within other ranges. It is zero where it had none."""
    if saved.ranges == ranges:
        return saved
    target = replace(saved, ranges=ranges)

    def overlap(name: str, at: int, tensor: torch.Tensor) -> tuple[int, torch.Tensor]:
        start, stop = target.range(name)
        at += saved.range(name)[0]
        return max(at - start, 0), tensor.view(-1)[max(start - at, 0) : max(stop - at, 0)]

    state: Whole = {field: {} for field in saved.state}
    for field, tensors in saved.state.items():
        for name, tensor in tensors.items():
            at, part = overlap(name, 0, tensor)
            if len(part):
                state[field][name] = part.new_zeros(target.held_shape(name))
                state[field][name].view(-1)[at : at + len(part)] = part
    served: Served = {field: {} for field in saved.served_state}
    for field, by_name in saved.served_state.items():
        for name, by_start in by_name.items():
            parts = (overlap(name, at, tensor) for at, tensor in by_start.items())
            served[field][name] = {at: part.clone() for at, part in parts if len(part)}
    return replace(target, state=state, served_state=served)
