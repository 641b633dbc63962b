"""Where the messages of several shards, and of several senders, lie in one tensor.

A message is an int32 count, an int32 check, some words and some values, padded with zeros to 8
bytes. For top-k, the words are an `IndexCode`. For scaled signs they are `Signs`' bits, and the
values are the blocks' scales. What is not finite travels as NaN. The values are one of:

- fp32 or bf16: one number an entry;
- int8: an fp32 scale for each group of 64 entries, then each entry as a multiple of its scale;
- sign: a word of sign bits for each group, then each group's mean magnitude in bf16.

A sign cannot say zero. So a finite group that holds a zero sends only its entries of one sign, that
of the larger sum. Its word flags those, and its scale is their mean magnitude, with the bit SOME
set, and with their sign as the lowest bit.
"""

import copy
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from typing import NamedTuple, TypeVar

import numpy as np
import torch

from slimgrad.errors import MessageError
from slimgrad.kernels.operands import (
    WORD,
    Exchange,
    IndexCode,
    Operand,
    Sum,
    Vector,
    ceil_div,
    check_terms,
    check_vector,
    shape_of,
)

L = TypeVar("L", bound="Layout")

HEADER = 8
CHECK_TOTAL = 0x536C696D  # The check makes a message's int32 words add up to this.
VALUES = "fp32", "bf16", "int8", "sign"
FP32, BF16, INT8, SIGN = range(4)
SOME = 0x8000

# The columns of `Layout.table`. COUNT is the number of values, and STATED the header's count.
# FIRST counts the values of earlier messages, and AT their bytes.
START, LENGTH, PICKS, COUNT, LOW, STEP, LOW_WORDS, WORDS, STATED, FIRST, AT = range(11)


class Layout:
    """Shards that follow each other from entry 0 on, and their messages, from each sender in turn.

    `table` has a row for each message, and one for the totals.
    """

    def __init__(self, rows: Sequence[Sequence[int]], values: str) -> None:
        if not rows:
            raise ValueError("there are no messages in 0 shards")
        self.format, self._rows = VALUES.index(values), np.array(rows, np.int64)
        self.size, self.longest = sum(row[LENGTH] for row in rows), max(row[LENGTH] for row in rows)
        self.cuts = (*(row[START] for row in rows), self.size)
        self.most = max(row[COUNT] for row in rows)
        self.entries = sum(row[STATED] for row in rows)  # That one sender's messages hold.
        self._versions = {1: self}
        self._tabulate(1)

    def of(self: L, senders: int) -> L:
        """Return the same shards from so many senders."""
        if senders < 1:
            raise ValueError(f"there are no messages from {senders} senders")
        if senders not in self._versions:
            self._versions[senders] = other = copy.copy(self)
            other._tabulate(senders)
        return self._versions[senders]  # type: ignore[return-value]

    def check_source(self, source: Operand, *residuals: Vector) -> Vector:
        """Return the shape of a Sum of Vectors that is to be encoded."""
        check_terms(source)
        self.check_target(shape := shape_of(source))
        if self.senders != 1:
            raise ValueError(f"one source cannot stand for {self.senders} senders")
        for residual in residuals:
            check_vector(residual)
            if residual.sizes != shape.sizes:
                raise ValueError(f"a residual has parts {residual.sizes}, not {shape.sizes}")
        return shape

    def check_target(self, vector: Vector) -> None:
        check_vector(vector)
        if vector.size != self.size:
            raise ValueError(
                f"shards of {self.size} entries do not cover a Vector of {vector.size}"
            )

    def check_message(self, message: torch.Tensor) -> torch.Tensor:
        """Return the message in memory that can be read as words."""
        if message.dtype is not torch.uint8 or message.dim() != 1:
            raise TypeError("a message must be a flat uint8 tensor")
        if message.numel() != self.nbytes:
            raise MessageError(f"a message has {message.numel()} bytes, not {self.nbytes}")
        return (
            message
            if message.is_contiguous() and not message.storage_offset() % 8
            else message.clone(memory_format=torch.contiguous_format)
        )

    def _tabulate(self, senders: int) -> None:
        rows = np.tile(self._rows, (senders, 1))
        counts, groups = rows[:, COUNT], -(-rows[:, COUNT] // WORD)
        data = (4 * counts, 2 * counts, 4 * groups + counts, 10 * groups)[self.format]
        sizes = HEADER + 8 * rows[:, WORDS] + data + -data % 8
        self.table = np.zeros((len(rows) + 1, AT + 1), np.int64)
        self.table[:-1, :FIRST] = rows
        self.table[1:, FIRST], self.table[1:, AT] = counts.cumsum(), sizes.cumsum()
        self.senders, self.sizes = senders, sizes.tolist()
        self.count, self.nbytes = self.table[-1, FIRST:].tolist()


class Shard(NamedTuple):
    """The `picks` largest of `length` entries travel. If `sent` is more, zeros fill the rest."""

    start: int
    length: int
    picks: int
    sent: int

    @property
    def code(self) -> IndexCode:
        return IndexCode.smallest(self.length, self.sent)


class Shards(Layout):
    """Top-k messages."""

    def __init__(self, shards: Sequence[Shard], values: str) -> None:
        rows, size = [], 0
        for shard in shards:  # Compiled code trusts these numbers.
            start, length, picks, sent = shard
            fits = start == size and start + length < 2**31 and sent in (picks, length)
            if not (fits and min(sent, 1) <= picks and 0 <= picks <= length):
                raise ValueError(f"cannot send {picks} of {length} entries from {start} on")
            size, code = size + length, shard.code
            rows.append((*shard, code.low, not code.bitmap, code.low_words, code.words, sent))
        self.shards = list(shards)
        super().__init__(rows, values)


class SignShards(Layout):
    """Scaled signs of a Vector with these parts. Each part and each shard starts a new block.

    With `unit`, a scale is 1, and serves only to carry NaN.
    """

    def __init__(
        self, parts: Sequence[int], cuts: Sequence[int], block: int, values: str, unit: bool = False
    ) -> None:
        if values == "sign" or block < 1 or block % WORD or cuts[-1] != sum(parts):
            raise ValueError(f"blocks of {block} in {values} do not cover {sum(parts)} entries")
        self.parts, self.block, self.unit = list(parts), block, unit
        ends = list(accumulate(parts, initial=0))
        self._pieces = [_between(start, cuts, stop) for start, stop in pairwise(ends)]
        rows = []
        for start, stop in pairwise(cuts):
            pieces = _between(start, ends, stop)
            words, blocks = (sum(ceil_div(size, n) for size in pieces) for n in (WORD, block))
            rows.append((start, stop - start, blocks, blocks, 0, 0, 0, words, stop - start))
        super().__init__(rows, values)

    def check_target(self, vector: Vector) -> None:
        super().check_target(vector)
        if vector.sizes != self.parts:
            raise ValueError(f"signs of parts {self.parts} do not fit parts {vector.sizes}")

    def split(self, vector: Vector) -> Vector:
        """Cut the parts where shards begin, which gives the Vector that `Signs` stand for."""
        return vector if len(self.cuts) == 2 else vector.split(self._pieces)

    def split_terms(self, source: Operand) -> Operand:
        """The same for a Sum of Vectors."""
        if len(self.cuts) == 2:
            return source
        pieces = list(map(len, self._pieces))
        weights = [np.repeat(w, pieces) if np.ndim(w) else w for w, _ in source.terms]
        vectors = [self.split(term) for _, term in source.terms if isinstance(term, Vector)]
        terms = tuple(zip(weights, vectors, strict=True))
        if not isinstance(source, Exchange):
            return Sum(terms)
        rest = Sum(terms[2:]) if terms[2:] else None
        return Exchange(vectors[0], vectors[1], weights[1], rest, weights[0])


@dataclass(frozen=True, eq=False)
class Messages(Operand):
    """The sum of each sender's messages, in order. They stay as bytes until they are added.

    They add nothing once their `report` tells of damage. This rank's own signs need none.
    """

    data: torch.Tensor
    layout: Layout
    report: torch.Tensor | None = None
    bookmarks: torch.Tensor | None = None  # A backend's own, with a row for each message.
    values: "Messages | None" = None  # Other values for these indices, in shards that hold all.

    @property
    def senders(self) -> int:  # type: ignore[override]
        return self.layout.senders

    def between(self, first: int, last: int) -> "Messages":
        """Return those of a range of senders."""
        size, rows = self.layout.nbytes // self.senders, len(self.layout.cuts) - 1
        marks = None if self.bookmarks is None else self.bookmarks[first * rows : last * rows]
        return replace(
            self,
            data=self.data[first * size : last * size],
            layout=self.layout.of(last - first),
            bookmarks=marks,
            values=self.values and self.values.between(first, last),
        )


def check_messages(out: Vector, source: Operand) -> None:
    """Raise unless the messages in a Sum can be added to this Vector."""
    check_vector(out)
    for _, term in source.terms:
        if isinstance(term, Messages):
            term.layout.check_target(out)
            if term.data.device != out.device:
                raise ValueError(f"a message is on {term.data.device}, and not on {out.device}")
            if term.values and term.values.layout.count != term.layout.count:
                raise ValueError("a message's values are not as many as its indices")
            if isinstance(source, Exchange):
                raise TypeError("an Exchange cannot add Messages")


def _between(start: int, cuts: Sequence[int], stop: int) -> list[int]:
    """Return the sizes into which rising cuts divide a range."""
    inner = cuts[bisect_right(cuts, start) : bisect_left(cuts, stop)]
    return [b - a for a, b in pairwise([start, *inner, stop])]
