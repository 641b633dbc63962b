"""The reference's kernels for `picks`."""

from collections.abc import Iterator

import torch
from torch.nn.functional import pad

from slimgrad.kernels.operands import NAN_BITS, WORD, Vector, ceil_div
from slimgrad.kernels.picks import LENGTH, MOST_UNITS, Picks, Units, check_table
from slimgrad.kernels.reports import DAMAGED
from slimgrad.kernels.shards import CHECK_TOTAL


def units_of(residual: Vector, picks: Picks, units: Units) -> torch.Tensor:
    """Return every entry's unit, as one tensor."""
    picks.check_units(residual, units)
    slot, row = picks.places(residual.device)
    square = units.slots[slot, 0] * (units.second.joined().float() if units.second else 1)
    if units.rows is not None:
        square = square * units.rows[row, 0] + units.rows[row, 1]
    unit = square.double().sqrt().float() + units.slots[slot, 1]  # torch's in fp32 may be inexact.
    if not units.second:
        return unit
    least = residual.joined().float().abs() * (1 / MOST_UNITS)
    return least.where(least > unit, unit)


def extract_picks(residual: Vector, picks: Picks, units: Units, damping: float) -> torch.Tensor:
    """Return the messages of ``residual / unit``, and subtract what they hold, times the unit.

    NaN ranks highest, and ties go to the first line. A block's magnitude is `damping` times the
    mean of its picks. Twice, those of at most half that mean are dropped, and it is taken anew.
    """
    halves = torch.zeros(picks.nbytes // 2, dtype=torch.int64, device=residual.device)
    every = units_of(residual, picks, units).split(picks.table[:, LENGTH].tolist())
    for (part, skip, length, _, at, *_), unit in zip(picks.table.tolist(), every, strict=True):
        x = residual.parts[part][skip : skip + length]
        wide = x.float()
        symbols, scales = _choose(_as_blocks(wide / unit, picks.group), damping)
        sent = _expand(symbols, scales, picks.group)[:length]
        x.copy_(wide.where(sent == 0, wide - sent * unit))
        digits = pad(symbols, (0, picks.digits * picks.words - WORD))
        words = (digits.view(-1, picks.digits, picks.words) * _powers(picks, x)[:, None]).sum(1)
        blocks = torch.cat([scales, words], 1).flatten()
        halves[at : at + len(blocks)] = blocks
    message = halves.to(torch.int16).view(torch.uint8)
    for head, check in _checks(message, picks):
        message.view(torch.int32)[head] = check
    return message


def check_picks(messages: torch.Tensor, picks: Picks, report: torch.Tensor) -> None:
    """Tell the report if a check is wrong. Any other bytes are a valid message."""
    for message in messages.chunk(picks.senders(messages)):
        for head, check in _checks(message, picks):
            report[DAMAGED].clamp_(min=(message.view(torch.int32)[head] != check).int())


def add_picks(
    out: Vector, messages: torch.Tensor, picks: Picks, factors: torch.Tensor, report: torch.Tensor
) -> None:
    """``out = out*factors[slot, 0] + sum*factors[slot, 1]``, with the senders added in order.

    It does nothing once the report tells of damage.
    """
    picks.check_vector(out)
    check_table(factors, picks.slots, out)
    senders = messages.view(torch.int16).chunk(picks.senders(messages))
    for part, skip, length, _, at, _, slot, *_ in picks.table.tolist():
        x = out.parts[part][skip : skip + length]
        wide = x.float()
        total, count = torch.zeros_like(wide), ceil_div(length, WORD * picks.group)
        for halves in senders:
            blocks = halves[at:][: count * (picks.words + 1)].view(count, -1).long() & 0xFFFF
            digits = blocks[:, None, 1:] // _powers(picks, x)[:, None] % picks.base
            total += _expand(digits.flatten(1)[:, :WORD], blocks[:, :1], picks.group)[:length]
        new = wide * factors[slot, 0] + total * factors[slot, 1]
        x.copy_(wide.where(report[DAMAGED] > 0, new))


def _as_blocks(flat: torch.Tensor, group: int) -> torch.Tensor:
    return pad(flat, (0, -len(flat) % (WORD * group))).view(-1, group, WORD)


def _choose(blocks: torch.Tensor, damping: float) -> tuple[torch.Tensor, torch.Tensor]:
    """Return each column's symbol, and the bits of each block's magnitude."""
    keys = (blocks.view(torch.int32) & 0x7FFFFFFF).clamp(max=NAN_BITS).long() << 16
    lines = -(keys - torch.arange(blocks.shape[1], device=keys.device)[:, None]).amax(1) & 0xFFFF
    picked = blocks.gather(1, lines[:, None])[:, 0]
    mean = picked.new_zeros(len(picked), 1)
    for _ in range(3):
        kept = ~(picked.abs() <= mean * 0.5) & (picked != 0)
        total = picked.abs().where(kept, 0)
        while total.shape[1] > 1:
            total = torch.add(*total.chunk(2, dim=1))
        mean = total / kept.sum(1, keepdim=True).clamp(min=1)
    scales = (mean * damping).bfloat16()
    bits = scales.view(torch.int16).long().where(scales.isfinite(), NAN_BITS >> 16)
    return (1 + 2 * lines + (picked < 0)) * kept, bits


def _expand(symbols: torch.Tensor, scales: torch.Tensor, group: int) -> torch.Tensor:
    magnitudes = scales.to(torch.int16).view(torch.bfloat16).float()
    values = magnitudes.where(symbols % 2 == 1, -magnitudes)[:, None]
    lines = torch.arange(group, device=symbols.device)[:, None]
    return values.where((symbols[:, None] - 1) >> 1 == lines, 0).flatten()


def _powers(picks: Picks, beside: torch.Tensor) -> torch.Tensor:
    return picks.base ** torch.arange(picks.digits, device=beside.device)


def _checks(message: torch.Tensor, picks: Picks) -> Iterator[tuple[int, torch.Tensor]]:
    """Give the place of each shard's check, in int32, and the value that it should have."""
    for head, size in zip(picks.heads.tolist(), picks.sizes, strict=False):
        halves = message.view(torch.int16)[head + 2 : head + size // 2].int() & 0xFFFF
        yield head // 2, (len(halves) // (picks.words + 1) * CHECK_TOTAL - halves.sum()).int()
