"""Where the top-k messages of several shards lie in one tensor.

A message is an int32 count, an int32 check, the words of an `IndexCode`, and the values, padded
with zeros to 8 bytes. What is not finite travels as NaN. The values are one of:

- fp32 or bf16: one number an entry;
- int8: an fp32 scale for each group of 64 entries, then each entry as a multiple of its scale;
- sign: a word of sign bits for each group, then each group's mean magnitude in bf16.

A sign cannot say zero. So a finite group that holds a zero sends only its entries of one sign, that
of the larger sum. Its word flags those, and its scale is their mean magnitude, with the bit SOME
set, and with their sign as the lowest bit.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from slimgrad.errors import MessageError
from slimgrad.kernels.operands import (
    WORD,
    IndexCode,
    Operand,
    Sparse,
    SparseRows,
    Vector,
    ceil_div,
    check_terms,
    check_vector,
    shape_of,
)

HEADER = 8
CHECK_TOTAL = 0x536C696D  # The check makes a message's int32 words add up to this.
VALUES = "fp32", "bf16", "int8", "sign"
FP32, BF16, INT8, SIGN = range(4)
SOME = 0x8000
CORRUPT = "a shard's message does not match its checksum, its count or its range of indices"

# The columns of `Shards.table`. FIRST counts the entries of earlier messages, and AT their bytes.
START, LENGTH, PICKS, COUNT, LOW, STEP, LOW_WORDS, WORDS, FIRST, AT = range(10)


class Shard(NamedTuple):
    """The `picks` largest of `length` entries travel. If `sent` is more, zeros fill the rest."""

    start: int
    length: int
    picks: int
    sent: int

    @property
    def code(self) -> IndexCode:
        return IndexCode.smallest(self.length, self.sent)


class Shards:
    """Shards that follow each other from entry 0 on, and their messages, from each sender in turn.

    `table` has a row for each message, and one for the totals.
    """

    def __init__(self, shards: Sequence[Shard], values: str, senders: int = 1) -> None:
        # Compiled code trusts these numbers.
        if not shards or senders < 1:
            raise ValueError(f"there are no messages in {len(shards)} shards of {senders} senders")
        self.size = 0
        for start, length, picks, sent in shards:
            fits = start == self.size and start + length < 2**31 and sent in (picks, length)
            if not (fits and 0 <= min(length, 1) <= picks <= length):
                raise ValueError(f"cannot send {picks} of {length} entries from {start} on")
            self.size += length
        self.shards, self.senders, self.format = [*shards] * senders, senders, VALUES.index(values)
        codes = [shard.code for shard in self.shards]
        counts = [code.count for code in codes]
        self.sizes = [HEADER + 8 * code.words + self._value_bytes(code.count) for code in codes]
        self.nbytes, self.count = sum(self.sizes), sum(counts)
        self.longest, self.most = max(code.size for code in codes), max(counts)
        self.table = np.zeros((len(codes) + 1, AT + 1), np.int64)
        for row, shard, code in zip(self.table, self.shards, codes, strict=False):
            row[:FIRST] = *shard, code.low, not code.bitmap, code.low_words, code.words
        self.table[1:, FIRST], self.table[1:, AT] = np.cumsum(counts), np.cumsum(self.sizes)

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
            else message.clone()
        )

    def by_sender(self, decoded: Sparse) -> SparseRows:
        shape = self.senders, self.count // self.senders
        return SparseRows(decoded.indices.view(shape), decoded.values.view(shape))

    def _value_bytes(self, count: int) -> int:
        groups = ceil_div(count, WORD)
        size = (4 * count, 2 * count, 4 * groups + count, 10 * groups)[self.format]
        return size + -size % 8
