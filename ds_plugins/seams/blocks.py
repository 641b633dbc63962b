"""Giving the tensors of a node's ranks their places in one model, which all of them list alike.

Ranks may hold different tensors under one name, as halves of a matrix or as their own experts.
Those blocks lie end to end in the parameter of that name. Ranks with the same block hold copies.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from deepspeed.moe.utils import is_moe_param
from deepspeed.runtime.utils import is_model_parallel_parameter
from deepspeed.utils import groups
from deepspeed.utils.bwc import bwc_tensor_model_parallel_rank

from ds_plugins.gathering import gather
from ds_plugins.support import refuse
from slimgrad.layout.checksums import checksums
from slimgrad.layout.shards import ParameterShard


class Block(NamedTuple):
    name: str
    key: tuple[int, int, int]  # Its stage, its experts and its slice. Copies have the same.
    shape: list[int]
    first: int  # Where it starts in the model's own tensor.
    trained: bool
    dtype: torch.dtype  # Of its master copy.

    @property
    def size(self) -> int:
        return math.prod(self.shape)


class Whole(NamedTuple):
    shape: list[int]
    starts: dict[tuple[int, int, int], int]  # By key.
    example: Block


def blocks_of(
    engine: Any, name: str, p: Any, dtype: torch.dtype, tied: Collection[str]
) -> Iterator[Block]:
    stage = engine.module.stage_id if engine.pipeline_parallelism and name not in tied else 0
    experts = groups._get_expert_parallel_rank(p.group_name) if is_moe_param(p) else 0
    part = bwc_tensor_model_parallel_rank(engine.mpu) if is_model_parallel_parameter(p) else 0
    block = Block(
        name, (stage, experts, part), [*getattr(p, "ds_shape", p.shape)], 0, p.requires_grad, dtype
    )
    if not (reducer := getattr(p, "_ds_replicated_kv_reducer", None)):
        yield block
        return
    # With one head for keys and values, AutoTP splits only the queries' rows of a fused matrix.
    rows, *rest = block.shape
    yield (queries := block._replace(shape=[reducer.kv_start, *rest]))
    shape = [rows - reducer.kv_start, *rest]
    yield block._replace(
        name=f"{name}.kv", key=(stage, experts, 0), shape=shape, first=queries.size
    )


def wholes(own: Sequence[Block], node: Any) -> dict[str, Whole]:
    """All ranks of the node call it, and get the same."""
    by_name: dict[str, dict[tuple[int, int, int], Block]] = defaultdict(dict)
    for block in (block for told in gather(own, node) for block in told):
        if by_name[block.name].setdefault(block.key, block).shape != block.shape:
            raise _unlike(block.name)
    found = {}
    for name, blocks in by_name.items():
        largest = max(blocks.values(), key=lambda block: block.size)
        rows, *rest = largest.shape or [1]
        shape = [len(blocks) * rows, *rest] if len(blocks) > 1 else largest.shape
        starts = {key: place * largest.size for place, key in enumerate(sorted(blocks))}
        found[name] = Whole(shape, starts, largest)
    return found


def check_copies(shards: Sequence[ParameterShard], node: Any) -> None:
    """A slice that is taken for a copy would be overwritten with the other slices."""
    own = [(s.name, *s.range) for s in shards], checksums(shards).tolist()
    seen: dict[tuple[Any, ...], int] = {}
    for places, sums in gather(own, node):
        for place, checksum in zip(places, sums, strict=True):
            if seen.setdefault(place, checksum) != checksum:
                raise _unlike(str(place[0]))


def _unlike(name: str) -> Exception:
    return refuse(
        f"'{name}' differs between tensor-parallel ranks, but is not marked as split. Set "
        "tensor_model_parallel = True on every parameter that is split, biases too, and give the "
        "others the same values on all ranks, as with one seed."
    )
