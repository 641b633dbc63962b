"""The kernels for `picks`. A program works on one block, and needs nothing from any other."""

import numpy as np
import torch
import triton
import triton.language as tl

from slimgrad.kernels import picks as layout
from slimgrad.kernels import reports, shards
from slimgrad.kernels.caches import on_device
from slimgrad.kernels.cuda import launch, tagged
from slimgrad.kernels.cuda.launch import kernel
from slimgrad.kernels.cuda.segments import key_of
from slimgrad.kernels.cuda.wire import by_halves
from slimgrad.kernels.operands import NAN_BITS, Vector
from slimgrad.kernels.picks import Picks, Units, check_table

# The layout's columns. Its PART gives way to the address of the written Vector, and the address
# of the second moment follows the others.
OUT, SKIP, LENGTH, BLOCK, AT, HEAD, SLOT, ROW, PHASE, WIDTH, SECOND, COLUMNS = map(
    tl.constexpr, range(layout.WIDTH + 3)
)
_LINES, _HALVES = tl.constexpr(32), tl.constexpr(4096)  # That a program takes at once.
_NAN, _TOTAL = tl.constexpr(NAN_BITS), tl.constexpr(shards.CHECK_TOTAL)
_LEAST, _DAMAGED = tl.constexpr(1 / layout.MOST_UNITS), tl.constexpr(reports.DAMAGED)


def extract_picks(residual: Vector, picks: Picks, units: Units, damping: float) -> torch.Tensor:
    picks.check_units(residual, units)
    device, second = residual.device, units.second or residual
    message = torch.zeros(picks.nbytes, dtype=torch.uint8, device=device)
    tables = units.slots, units.slots if units.rows is None else units.rows
    given = message.view(torch.int16), *tables, damping, launch.halt(device)
    kinds = units.rows is not None, units.second is not None
    launch.run(_extract, picks.blocks, *_search(picks, residual, second), *given, *kinds, warps=8)
    return message


def check_picks(messages: torch.Tensor, picks: Picks, report: torch.Tensor) -> None:
    count, senders = len(picks.sizes), picks.senders(messages)
    heads = _heads(launch.queue_of(messages.device), picks)
    given = messages.view(torch.int16), heads, count, picks.words, report
    launch.run(_check, count * senders, *given, warps=8)


def add_picks(
    out: Vector, messages: torch.Tensor, picks: Picks, factors: torch.Tensor, report: torch.Tensor
) -> None:
    picks.check_vector(out)
    check_table(factors, picks.slots, out)
    senders = picks.senders(messages), picks.nbytes // 2
    given = messages.view(torch.int16), *senders, factors, report, launch.halt(out.device)
    launch.run(_add, picks.blocks, *_search(picks, out, out), *given, warps=8)


def _search(picks: Picks, out: Vector, second: Vector) -> tuple[torch.Tensor | int, ...]:
    table = _table(launch.queue_of(out.device), picks, out.tagged, second.tagged)
    depth = max(len(picks.table) - 1, 0).bit_length()
    return table, len(picks.table), depth, picks.group, picks.digits, picks.words


@on_device(1 << 14)  # Four for each bucket of a large model.
def _table(queue: launch.Queue, picks: Picks, *addresses: tuple[int, ...]) -> torch.Tensor:
    out, second = np.array(addresses)[:, picks.table[:, layout.PART]]
    return launch.upload(np.column_stack([out, picks.table[:, 1:], second]), queue.device)


@on_device(1 << 13)
def _heads(queue: launch.Queue, picks: Picks) -> torch.Tensor:
    return launch.upload(picks.heads, queue.device)


@triton.jit
def _locate(table: tl.tensor, rows: tl.tensor, depth: tl.tensor, group: tl.tensor) -> tl.tensor:
    """Return this program's segment, its block there, and that block's start and length."""
    program, row = tl.program_id(0), rows * 0
    for level in range(depth):
        guess = tl.minimum(row + (1 << (depth - 1 - level)), rows - 1)
        row = tl.where(tl.load(table + guess * COLUMNS + BLOCK) <= program, guess, row)
    segment = table + row * COLUMNS
    block = program - tl.load(segment + BLOCK).to(tl.int32)
    length = tl.minimum(tl.load(segment + LENGTH).to(tl.int32) - block * 64 * group, 64 * group)
    return segment, block, tl.load(segment + SKIP).to(tl.int32) + block * 64 * group, length


@triton.jit
def _read(
    segment: tl.tensor,
    at: tl.tensor,
    inside: tl.tensor,
    slots: tl.tensor,
    pairs: tl.tensor,
    ROWS: tl.constexpr,
    MOMENT: tl.constexpr,
) -> tl.tensor:
    """Return the entries, their units, and the one over the other."""
    x, square = tagged.load(tl.load(segment + OUT), at, inside), at * 0.0 + 1.0
    if MOMENT:
        square = tagged.load(tl.load(segment + SECOND), at, inside)
    slot = slots + 2 * tl.load(segment + SLOT)
    square *= tl.load(slot)
    if ROWS:
        within = (tl.load(segment + PHASE).to(tl.int32) + at) // tl.load(segment + WIDTH).to(
            tl.int32
        )
        pair = pairs + 2 * (tl.load(segment + ROW) + within)
        square = square * tl.load(pair, inside, other=0.0) + tl.load(pair + 1, inside, other=0.0)
    unit = tl.sqrt_rn(square) + tl.load(slot + 1)
    if MOMENT:
        unit = tl.where(tl.abs(x) * _LEAST > unit, tl.abs(x) * _LEAST, unit)
    return x, unit, tl.where(inside, tl.div_rn(x, tl.where(inside, unit, 1.0)), 0.0)


@kernel
def _extract(
    table: tl.tensor,
    rows: tl.int32,
    depth: tl.int32,
    group: tl.int32,
    digits: tl.int32,
    words: tl.int32,
    message: tl.tensor,
    slots: tl.tensor,
    pairs: tl.tensor,
    damping: tl.float32,
    halt: tl.tensor,
    ROWS: tl.constexpr,
    MOMENT: tl.constexpr,
) -> None:
    segment, block, start, length = _locate(table, rows, depth, group)
    lanes, best = tl.arange(0, 64), tl.full([64], -1, tl.int64)
    for first in range(0, tl.cdiv(length, 64), _LINES):
        lines = first + tl.arange(0, _LINES)[:, None]
        at = lines * 64 + lanes[None, :]
        _, _, values = _read(segment, start + at, at < length, slots, pairs, ROWS, MOMENT)
        keys = (tl.minimum(key_of(values), _NAN).to(tl.int64) << 16) + (0xFFFF - lines)
        best = tl.maximum(best, tl.max(keys, axis=0))
    line = 0xFFFF - (best & 0xFFFF).to(tl.int32)
    place = line * 64 + lanes
    x, unit, picked = _read(segment, start + place, place < length, slots, pairs, ROWS, MOMENT)
    mean = tl.zeros([1], tl.float32)
    for _ in tl.static_range(3):
        kept = ~(tl.abs(picked) <= mean * 0.5) & (key_of(picked) != 0)
        count = tl.maximum(tl.sum(kept.to(tl.int32)), 1).to(tl.float32)
        mean = tl.div_rn(by_halves(tl.where(kept, tl.abs(picked), 0.0)[None, :]), count)
    bits = tl.minimum(key_of(mean * damping), _NAN)
    bits = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16
    bits = tl.where(bits < 0x7F80, bits, _NAN >> 16)
    scale = (bits << 16).to(tl.float32, bitcast=True)
    tl.debug_barrier()  # Several threads hold each pick, and all must have read it.
    written = kept & (bits != 0) & (tl.load(halt) == 0)
    left = x - tl.where(picked < 0, -scale, scale) * unit
    tagged.store(tl.load(segment + OUT), start + place, left, written)

    symbols = tl.where(kept, 1 + 2 * line + (picked < 0).to(tl.int32), 0)
    packed = lanes * 0
    for turn in range(digits):
        column = (digits - 1 - turn) * words + lanes
        digit = tl.where(column < 64, tl.gather(symbols, tl.minimum(column, 63), 0), 0)
        packed = tl.where(lanes < words, packed * (2 * group + 1) + digit, 0)
    out = message + tl.load(segment + AT) + block * (words + 1)
    tl.store(out + tl.arange(0, 1), bits.to(tl.int16))
    tl.store(out + 1 + lanes, packed.to(tl.int16), lanes < words)
    check = (message + tl.load(segment + HEAD)).to(tl.pointer_type(tl.int32))
    tl.atomic_add(check, -tl.sum(packed) - tl.sum(bits) + _TOTAL, sem="relaxed")


@kernel
def _check(
    messages: tl.tensor, heads: tl.tensor, count: tl.int32, words: tl.int32, report: tl.tensor
) -> None:
    sender, shard = tl.program_id(0) // count, tl.program_id(0) % count
    own = messages + sender * tl.load(heads + count) + tl.load(heads + shard)
    size = (tl.load(heads + shard + 1) - tl.load(heads + shard)).to(tl.int32)
    sums = tl.zeros([_HALVES], tl.int32)
    for first in range(2, size, _HALVES):
        at = first + tl.arange(0, _HALVES)
        sums += tl.load(own + at, at < size, other=0).to(tl.int32) & 0xFFFF
    if (
        tl.sum(sums) + tl.load(own.to(tl.pointer_type(tl.int32)))
        != (size - 2) // (words + 1) * _TOTAL
    ):
        tl.store(report + _DAMAGED, 1)


@kernel
def _add(
    table: tl.tensor,
    rows: tl.int32,
    depth: tl.int32,
    group: tl.int32,
    digits: tl.int32,
    words: tl.int32,
    messages: tl.tensor,
    senders: tl.int32,
    size: tl.int64,
    factors: tl.tensor,
    report: tl.tensor,
    halt: tl.tensor,
) -> None:
    if (tl.load(halt) != 0) | (tl.load(report + _DAMAGED) != 0):
        return
    segment, block, start, length = _locate(table, rows, depth, group)
    lanes, base = tl.arange(0, 64), 2 * group + 1
    powers, slot = lanes * 0 + 1, factors + 2 * tl.load(segment + SLOT)
    for digit in range(1, digits):
        powers = tl.where(lanes >= digit * words, powers * base, powers)
    for first in range(0, tl.cdiv(length, 64), _LINES):
        lines, total = first + tl.arange(0, _LINES)[:, None], tl.zeros([_LINES, 64], tl.float32)
        for sender in range(senders):
            own = messages + sender * size + tl.load(segment + AT) + block * (words + 1)
            scale = (tl.load(own).to(tl.int32) << 16).to(tl.float32, bitcast=True)
            symbols = (tl.load(own + 1 + lanes % words).to(tl.int32) & 0xFFFF) // powers % base
            values = tl.where(symbols % 2 == 1, scale, -scale)[None, :]
            total += tl.where((symbols[None, :] - 1) >> 1 == lines, values, 0.0)
        at = lines * 64 + lanes[None, :]
        out = tagged.advanced(tl.load(segment + OUT), start.to(tl.int64))
        new = tagged.load(out, at, at < length) * tl.load(slot) + total * tl.load(slot + 1)
        tagged.store(out, at, new, at < length)
