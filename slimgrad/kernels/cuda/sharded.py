"""Picking entries, and making messages of them."""

import torch

from slimgrad.kernels import reference
from slimgrad.kernels.caches import on_device
from slimgrad.kernels.cuda import wire
from slimgrad.kernels.cuda.arithmetic import assign
from slimgrad.kernels.cuda.selection import select
from slimgrad.kernels.operands import Operand, Sparse, Vector, check_terms, shape_of
from slimgrad.kernels.shards import Shard, Shards


def top_k(source: Operand, k: int) -> Sparse:
    check_terms(source)
    nothing = (shape := shape_of(source)).parts[0].new_empty(0, dtype=torch.int32)
    if k == 0:
        return Sparse(nothing, nothing.float())
    return select(source, _whole(shape.size, k), shape, nothing)[0]


def at_least(source: Operand, threshold: float) -> Sparse:
    check_terms(source)
    flat = (shape := shape_of(source)).parts[0].new_empty(shape.size)
    assign(Vector(flat.split(shape.sizes)), source)
    return reference.at_least(Vector([flat]), threshold)


def encode_shards(source: Operand, shards: Shards) -> tuple[torch.Tensor, Sparse]:
    return _encoded(source, shards, shards.check_source(source), subtract=False)


def extract_shards(source: Operand, shards: Shards, residual: Vector) -> torch.Tensor:
    shards.check_source(source, residual)
    return _encoded(source, shards, residual, subtract=True)[0]


def _encoded(
    source: Operand, shards: Shards, out: Vector, subtract: bool
) -> tuple[torch.Tensor, Sparse]:
    message = out.parts[0].new_empty(shards.nbytes, dtype=torch.uint8)
    picked, table = select(source, shards, out, message.view(torch.int32))
    wire.write(message, shards, picked, table if subtract else None)
    return message, picked


@on_device(4096)
def _whole(size: int, k: int) -> Shards:
    return Shards([Shard(0, size, k, k)], "fp32")
