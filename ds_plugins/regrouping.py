"""Moving into nodes a state that a pipeline's stages, or groups of experts, saved without them."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial

import torch
import torch.distributed as dist

from ds_plugins.seams.nodes import InsideNode
from ds_plugins.seams.splits import experts_of
from slimgrad.checkpoint.format import Checkpoint
from slimgrad.checkpoint.resizing import hand_out
from slimgrad.checkpoint.saver import Saver
from slimgrad.errors import ConfigError
from slimgrad.layout.shards import Ranges
from slimgrad.methods.method import GradientMethod
from slimgrad.methods.registry import METHODS

# Given a rank, its group of experts and a function, it applies that to the state that was saved.
Read = Callable[[int, str, Callable[[Checkpoint], Checkpoint]], Checkpoint]


def into_nodes(backend: InsideNode, read: Read) -> Checkpoint:
    """Return this rank's share of what the ranks that hold its tensors had not sent."""
    synchronizer, parts = backend.reduction.synchronizers[""], []
    saver, shapes = Saver(synchronizer), {n: p.shape for n, p in synchronizer.parameters.items()}

    def checked(ranges: Ranges, saved: Checkpoint) -> Checkpoint:
        moved = _as_blocks(saved, ranges, shapes)
        return saver.check_state(moved.to_dict(copy=False), any_rank=True)

    for experts, holders in backend.layout.everywhere.items():
        ranges = {
            block.name: [start := backend.starts[block.name], start + block.size]
            for member, block in backend.blocks.items()
            if experts_of(member.model) == experts
        }
        if not ranges:
            continue
        ranks, check = dist.get_process_group_ranks(holders), partial(checked, ranges)
        place = saver.place_for(read(ranks[0], experts, check))
        parts.append(pooled := saver.pool((read(r, experts, check) for r in ranks), place.ranges))
        # An expert's gradient was scaled down after the method, and now it is before.
        for tensor in (
            _tensors(pooled) if issubclass(METHODS[pooled.method], GradientMethod) else ()
        ):
            tensor.mul_(len(ranks) / backend.replicas)
    total, *others = parts
    for other in others:
        for field, tensors in other.state.items():
            total.state.setdefault(field, {}).update(tensors)
        for field, served in other.served_state.items():
            total.served_state.setdefault(field, {}).update(served)
    return hand_out(total, place)


def _as_blocks(saved: Checkpoint, ranges: Ranges, shapes: Mapping[str, list[int]]) -> Checkpoint:
    for name, (start, stop) in ranges.items():
        if name not in saved.shapes or math.prod(saved.shapes[name]) != stop - start:
            raise ConfigError(
                f"it has no '{name}' of this size. Resume with the stages, the topology and the "
                "experts that saved it."
            )
    state = {
        field: {name: tensor.view(-1) for name, tensor in tensors.items()}
        for field, tensors in saved.state.items()
    }
    return replace(saved, ranges=ranges, shapes=dict(shapes), state=state)


def _tensors(saved: Checkpoint) -> Iterator[torch.Tensor]:
    for tensors in saved.state.values():
        yield from tensors.values()
    for by_name in saved.served_state.values():
        for served in by_name.values():
            yield from served.values()
