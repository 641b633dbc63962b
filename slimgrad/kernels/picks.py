"""Messages that hold the largest entry of each small group, as a sign.

A block is `group` lines of 64 entries, and never spans two parts or two shards. Each of its 64
columns is a group, and has a symbol: 0 for nothing, or else ``1 + 2*line + is negative``.

A shard's message is an int32 check and then its blocks, padded with zeros to 4 bytes. A block is
its magnitude in bf16, and `words` uint16, each of which holds `digits` symbols in base
``2*group + 1``. Column c is digit ``c // words`` of word ``c % words``. The check and all the
uint16 add up to CHECK_TOTAL times the number of blocks.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch

from slimgrad.errors import MessageError
from slimgrad.kernels.operands import WORD, Vector, ceil_div, check_vector, is_plain

LARGEST_GROUP = 32767
# Adam's first moment is seldom above the root of its second. It can be if that has underflowed.
MOST_UNITS = 4.0

# The columns of `Picks.table`, which has a row for each segment: a range within one part and one
# shard. SKIP counts the part's entries before it, and BLOCK the blocks of earlier segments. Its
# blocks are AT, and its shard's check at HEAD, in uint16. The rest is from its `Part`.
PART, SKIP, LENGTH, BLOCK, AT, HEAD, SLOT, ROW, PHASE, WIDTH = range(10)


class Part(NamedTuple):
    """Entry i is in row ``row + (phase + i) // width``. Tables by part are read at `slot`."""

    size: int
    slot: int = 0
    row: int = 0
    phase: int = 0
    width: int = 1 << 30


class Units(NamedTuple):
    """What an entry x is divided by before it is compared. With no `second`, that counts as 1::

    unit = sqrt(second*slots[slot, 0]*rows[row, 0] + rows[row, 1]) + slots[slot, 1]

    With a `second`, it is at least ``|x| / MOST_UNITS``. With no `rows`, those are 1 and 0.
    """

    slots: torch.Tensor
    rows: torch.Tensor | None = None
    second: Vector | None = None


class Picks:
    """Where the blocks of a Vector with these parts lie, in one sender's joined messages."""

    def __init__(self, parts: Sequence[Part], cuts: Sequence[int], group: int) -> None:
        ends = np.cumsum([0, *(part.size for part in parts)])
        rising = len(cuts) > 1 and all(a <= b for a, b in pairwise(cuts))
        if not (rising and cuts[0] == 0 and cuts[-1] == ends[-1]):
            raise ValueError(f"cuts must rise from 0 to {ends[-1]}, unlike {cuts}")
        if max(np.diff(cuts).max(), np.diff(ends).max(), ends[-1] // WORD) >= 1 << 30:
            raise ValueError("kernels count blocks, and a shard's or a part's entries, in int32")
        if not 1 <= group <= LARGEST_GROUP:
            raise ValueError(f"a group cannot have {group} entries")
        if not all(min(part) >= 0 and part.phase < part.width <= 1 << 30 for part in parts):
            raise ValueError("a part does not start within a row")
        self._part_sizes = [part.size for part in parts]
        self.parts, self.group, self.base = list(parts), group, 2 * group + 1
        self.digits = max(d for d in range(1, 11) if self.base**d <= 1 << 16)
        self.words = ceil_div(WORD, self.digits)
        self.slots = 1 + max(part.slot for part in parts)
        self.rows = max(part.row + ceil_div(part.phase + part.size, part.width) for part in parts)

        edges = np.union1d(ends, cuts)
        starts, lengths = edges[:-1], np.diff(edges)
        part, shard = (np.searchsorted(each, starts, "right") - 1 for each in (ends, cuts))
        firsts = np.concatenate([[0], (-(-lengths // (WORD * group))).cumsum()])
        by_shard = firsts[edges.searchsorted(cuts)]
        halves = 2 + np.diff(by_shard) * (self.words + 1)
        self.heads = np.concatenate([[0], (halves + halves % 2).cumsum()])
        at = self.heads[shard] + 2 + (firsts[:-1] - by_shard[shard]) * (self.words + 1)
        columns = part, starts - ends[part], lengths, firsts[:-1], at, self.heads[shard]
        self.table = np.column_stack([*columns, np.array(parts)[part, 1:]]).astype(np.int64)
        self.size, self.blocks = int(ends[-1]), int(firsts[-1])
        self.sizes: list[int] = (2 * np.diff(self.heads)).tolist()
        self.nbytes = sum(self.sizes)
        whole, rest = np.divmod(lengths, WORD * group)
        self.entries = int((WORD * whole + rest.clip(max=WORD)).sum())  # The most that it holds.

    def places(self, device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
        """Return each entry's slot and row."""
        table = torch.tensor(self.parts, device="cpu").to(device, non_blocking=True)
        sizes, slots, rows, phases, widths = table.unbind(1)
        part = torch.repeat_interleave(sizes, output_size=self.size)
        within = torch.arange(self.size, device=device) + (phases + sizes - sizes.cumsum(0))[part]
        return slots[part], rows[part] + within // widths[part]

    def check_vector(self, vector: Vector) -> None:
        check_vector(vector)
        if vector.sizes != self._part_sizes:
            raise ValueError(f"a Vector with parts {vector.sizes} does not fit these picks")

    def check_units(self, residual: Vector, units: Units) -> None:
        """Compiled code trusts these numbers."""
        self.check_vector(residual)
        check_table(units.slots, self.slots, residual)
        if units.rows is not None:
            check_table(units.rows, self.rows, residual)
        if units.second is not None:
            self.check_vector(units.second)

    def senders(self, messages: torch.Tensor) -> int:
        if messages.dtype is not torch.uint8 or messages.dim() != 1:
            raise TypeError("a message must be a flat uint8 tensor")
        if not len(messages) or len(messages) % self.nbytes:
            raise MessageError(f"a message has {len(messages)} bytes, not {self.nbytes}")
        if not messages.is_contiguous() or messages.storage_offset() % 4:
            raise ValueError("a message must be contiguous, and start at a multiple of 4 bytes")
        return len(messages) // self.nbytes


def check_table(table: torch.Tensor, rows: int, beside: Vector) -> None:
    fits = table.dim() == 2 and len(table) >= rows and table.shape[1] == 2
    if not (fits and is_plain(table)):
        raise ValueError(f"expected {rows} contiguous pairs in fp32, not {list(table.shape)}")
    if table.device != beside.device:
        raise ValueError(f"a table is on {table.device}, and not on {beside.device}")
