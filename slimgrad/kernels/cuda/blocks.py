"""Taking the signs of a Sum, and each block's mean magnitude."""

import torch
import triton
import triton.language as tl

from slimgrad.kernels.caches import on_device
from slimgrad.kernels.cuda import launch, segments, wire
from slimgrad.kernels.cuda.launch import as_word, kernel
from slimgrad.kernels.cuda.segments import FIRST_BLOCK, FIRST_WORD, SHARD, evaluate, locate, within
from slimgrad.kernels.operands import WORD, Operand, Signs, Sparse, Vector, check_terms, shape_of
from slimgrad.kernels.shards import WORDS, Messages, SignShards

_BLOCKS = tl.constexpr(16)  # For one program.


def signs(source: Operand, block: int) -> Signs:
    check_terms(source)
    layout = _whole(tuple(shape_of(source).sizes), block)
    message, scales = _measured(source, layout)
    return Signs(message.view(torch.int64)[1 : 1 + layout.table[0, WORDS]], scales, block)


def encode_signs(source: Operand, layout: SignShards) -> torch.Tensor:
    message, scales = _measured(source, layout)
    wire.write(message, layout, Sparse(message[:0].view(torch.int32), scales), None)
    return message


def as_messages(packed: Signs, shape: Vector) -> Messages:
    layout = _whole(tuple(shape.sizes), packed.block)
    if (len(packed.words), len(packed.scales)) != (layout.table[0, WORDS], layout.count):
        raise ValueError("Signs must fit the Vector")
    sections = packed.words.new_empty(1), packed.words, packed.scales
    return Messages(torch.cat([s.view(torch.uint8) for s in sections if len(s)]), layout)


@on_device(4096)
def _whole(parts: tuple[int, ...], block: int) -> SignShards:
    return SignShards(parts, (0, sum(parts)), block, "fp32")


def _measured(source: Operand, layout: SignShards) -> tuple[torch.Tensor, torch.Tensor]:
    """Return a message that has its words, and the scales."""
    shape = layout.check_source(source)
    table = segments.tabulate(shape, source, _BLOCKS.value * layout.block, layout)
    scales = shape.parts[0].new_empty(layout.count)
    message = scales.new_zeros(layout.nbytes, dtype=torch.uint8)
    rows, halt = wire.table_of(layout, shape.device), launch.halt(shape.device)
    arguments = rows, message, scales, layout.block // WORD, int(layout.unit), halt
    launch.run(_signs, table.programs, *table.search, *arguments, *segments.kinds(source))
    return message, scales


@kernel
def _signs(
    table: tl.tensor,
    rows: tl.int32,
    depth: tl.int32,
    shards: tl.tensor,
    message: tl.tensor,
    scales: tl.tensor,
    lines: tl.int32,
    unit: tl.int32,
    halt: tl.tensor,
    VECTORS: tl.constexpr,
    EXCHANGE: tl.constexpr,
) -> None:
    """A block is so many lines of 64 entries."""
    block = lines.to(tl.int64) * 64
    row, skipped, length = locate(table, rows, depth, tl.program_id(0), block * _BLOCKS)
    shard, writing = shards + tl.load(row + SHARD) * wire.COLUMNS, tl.load(halt) == 0
    words = wire.words_of(message, shard) + tl.load(row + FIRST_WORD) + skipped // 64
    if segments.is_wide(row, length):
        sums, written = _lines(row, skipped, length, lines, words, writing, VECTORS, EXCHANGE, True)
    else:
        sums, written = _lines(
            row, skipped, length, lines, words, writing, VECTORS, EXCHANGE, False
        )
    tl.atomic_add(wire.header_of(message, shard) + 1, -written, sem="relaxed")
    number = tl.arange(0, _BLOCKS)
    size = tl.minimum(length - number * block, block)
    mean = tl.div_rn(wire.by_halves(sums), tl.maximum(size, 1).to(tl.float32))
    first = tl.load(shard + wire.FIRST) + tl.load(row + FIRST_BLOCK) + skipped // block
    tl.store(scales + first + number, tl.where(unit > 0, mean * 0 + 1, mean), size > 0)


@triton.jit
def _lines(
    row: tl.tensor,
    skipped: tl.tensor,
    length: tl.tensor,
    lines: tl.tensor,
    words: tl.tensor,
    writing: tl.tensor,
    VECTORS: tl.constexpr,
    EXCHANGE: tl.constexpr,
    WIDE: tl.constexpr,
) -> tl.tensor:
    """Write the words. Return the sums of each block's magnitudes by column, and of the words."""
    sums, written = tl.zeros([_BLOCKS, 64], tl.float32), length * 0
    for step in range(tl.minimum(lines, tl.cdiv(length, 64))):
        line = tl.arange(0, _BLOCKS).to(tl.int64) * lines + step
        at = line[:, None] * 64 + tl.arange(0, 64)[None, :]
        inside = within(at, length, WIDE)
        x = tl.where(
            inside, evaluate(row, skipped, at, inside, writing, VECTORS, EXCHANGE, WIDE), 0.0
        )
        word = as_word(x.to(tl.int32, bitcast=True) < 0)
        tl.store(words + line, word, line * 64 < length)
        sums, written = sums + tl.abs(x), written + wire.sum_of_halves(word)
    return sums, written
