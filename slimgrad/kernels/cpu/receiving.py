"""Checking messages and adding them. Few are decoded at a time, however many senders there are."""

import threading
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from numpy import int64

from slimgrad.errors import MessageError
from slimgrad.kernels.cpu import arithmetic, simd, wire
from slimgrad.kernels.cpu.compiling import kernel
from slimgrad.kernels.cpu.launch import share, spread
from slimgrad.kernels.cpu.scattering import add_rows
from slimgrad.kernels.cpu.scratch import MOST_KEPT, scratch
from slimgrad.kernels.cpu.sign_messages import decode_signs
from slimgrad.kernels.operands import (
    Exchange,
    Operand,
    Signs,
    Sparse,
    SparseRows,
    Sum,
    Vector,
    Weight,
    check_terms,
)
from slimgrad.kernels.reports import DAMAGED, PEAK
from slimgrad.kernels.shards import (
    AT,
    COUNT,
    FIRST,
    HEADER,
    WORDS,
    Layout,
    Messages,
    SignShards,
    check_messages,
)

_SIGNS = 8  # Senders whose signs are added in one pass.
_latest = threading.local()  # The messages that this thread has decoded last, and their entries.

Terms = list[tuple[Weight, Operand]]


def receive(message: torch.Tensor, layout: Layout, report: torch.Tensor) -> Messages:
    messages, found = Messages(layout.check_message(message), layout, report), report.numpy()
    try:
        if isinstance(layout, SignShards):
            numbers = (signs.scales.numpy().view(np.int32) for signs in _signs(messages, layout))
        else:
            numbers = (_decoded(group)[1].ravel() for group in _groups(messages))
        found[PEAK] = max(found[PEAK], *map(_largest_key, numbers))
    except MessageError:
        found[DAMAGED] = 1
    return messages


def assign(out: Vector, source: Operand) -> None:
    check_terms(source, Sparse, SparseRows, Signs, Messages)
    layouts = [term.layout for _, term in source.terms if isinstance(term, Messages)]
    if not layouts:
        return arithmetic.assign(out, source)
    check_messages(out, source)
    vectors: Terms = [(weight, term) for weight, term in source.terms if isinstance(term, Vector)]
    coded = [(weight, term) for weight, term in source.terms if _counts(term)]
    if isinstance(layouts[0], SignShards):
        return _add_signs(out, vectors, coded, layouts[0])
    # Messages of several sizes would each take a pass over memory.
    messages = [term for _, term in coded if isinstance(term, Messages)]
    if len(messages) > 1 and (rows := _decoded_together(messages)):
        return arithmetic.assign(out, _with(rows, vectors + coded))
    return _add_sparse(out, vectors, coded)


def assign_in_turn(pairs: Sequence[tuple[Vector, Operand]]) -> None:
    """If the messages are few enough to be decoded together, memory is walked only once."""
    for out, source in pairs:
        check_terms(source, Sparse, SparseRows, Signs, Messages)
        check_messages(out, source)
    terms = [term for _, source in pairs for _, term in source.terms]
    messages = [term for term in terms if isinstance(term, Messages)]
    if (
        any(out.sizes != pairs[0][0].sizes or isinstance(s, Exchange) for out, s in pairs)
        or any(isinstance(term, Signs) for term in terms)
        or (rows := _decoded_together(messages)) is None
    ):
        for out, source in pairs:
            assign(out, source)
    else:
        arithmetic.assign_in_turn([(out, _with(rows, source.terms)) for out, source in pairs])


def _decoded_together(messages: list[Messages]) -> dict[Operand, Operand] | None:
    """Return the entries of each, if all are sparse and whole, and few enough."""
    messages = list(dict.fromkeys(messages))
    size = 2 * sum(each.layout.count for each in messages)
    if size > MOST_KEPT or any(
        isinstance(m.layout, SignShards) or not _counts(m) for m in messages
    ):
        return None
    rows: dict[Operand, Operand] = {}
    memory = scratch("together", size)
    for each in messages:
        rows[each], memory = _rows(*_decode_into(memory, each)), memory[2 * each.layout.count :]
    return rows


def _with(rows: dict[Operand, Operand], terms: Sequence[tuple[Weight, Operand]]) -> Sum:
    return Sum(tuple((weight, rows.get(term, term)) for weight, term in terms))


def _counts(term: Operand) -> bool:
    if isinstance(term, Messages):
        return term.report is None or not term.report.numpy()[DAMAGED]
    return not isinstance(term, Vector)


def _add_signs(out: Vector, vectors: Terms, coded: Terms, layout: SignShards) -> None:
    if any(not isinstance(t, Messages) or t.layout.of(1) is not layout.of(1) for _, t in coded):
        raise ValueError("signs cannot be mixed with terms of another layout")
    terms, out = list(layout.split_terms(Sum(tuple(vectors))).terms), layout.split(out)
    for weight, messages in coded:
        assert isinstance(messages, Messages)
        for signs in _signs(messages, layout):
            if len(terms) > _SIGNS:
                arithmetic.assign(out, Sum(tuple(terms)))
                terms = [(1.0, out)]
            terms.append((weight, signs))
    arithmetic.assign(out, Sum(tuple(terms)))


def _signs(messages: Messages, layout: SignShards) -> Iterator[Signs]:
    for message in messages.data.chunk(messages.senders):
        if (signs := decode_signs(message, layout.of(1))) is None:
            raise MessageError("a message does not match its checksum or its count")
        yield signs


def _add_sparse(out: Vector, vectors: Terms, coded: Terms) -> None:
    """A pass adds one group at most, since all are decoded into the same memory."""
    terms, holding = vectors, False

    def is_done() -> bool:
        return len(terms) == 1 and terms[0][1] is out and bool(np.all(terms[0][0] == 1))

    for weight, term in coded:
        if not isinstance(term, Messages):
            terms.append((weight, term))
            continue
        if isinstance(term.layout, SignShards):
            raise ValueError("signs cannot be mixed with terms of another layout")
        for group in _groups(term):
            if holding:
                arithmetic.assign(out, Sum(tuple(terms)))
                terms = [(1.0, out)]
            indices, bits = _decoded(group)
            if holding := not is_done():
                terms.append((weight, _rows(indices, bits)))
            else:
                _add_in_place(out, indices, bits, np.float32(weight))
    if not is_done():
        arithmetic.assign(out, Sum(tuple(terms)))


def _rows(indices: np.ndarray, bits: np.ndarray) -> SparseRows:
    return SparseRows(torch.from_numpy(indices), torch.from_numpy(bits.view(np.float32)))


def _add_in_place(out: Vector, indices: np.ndarray, bits: np.ndarray, weight: Any) -> None:
    offsets, target = np.array(out.offsets), np.array(out.addresses)
    rows = indices.ctypes.data, bits.ctypes.data, *indices.shape
    spread(lambda start, stop: add_rows(offsets, target, start, stop, rows, weight), out)


def _groups(messages: Messages) -> Iterator[Messages]:
    senders = messages.senders
    step = max(MOST_KEPT // 2 * senders // max(messages.layout.count, 1), 1)
    for first in range(0, senders, step):
        yield messages if step >= senders else messages.between(first, min(first + step, senders))


def _decoded(messages: Messages) -> tuple[np.ndarray, np.ndarray]:
    """Return each sender's indices, and its values' bits. They are valid until the next call."""
    known, decoded = getattr(_latest, "decoded", (lambda: None, None))
    if known() is not messages or decoded is None:
        _latest.decoded, size = (lambda: None, None), 2 * messages.layout.count
        decoded = _decode_into(scratch("decoded", size), messages)
        if size <= MOST_KEPT:
            _latest.decoded = weakref.ref(messages), decoded
    return decoded


def _decode_into(memory: np.ndarray, messages: Messages) -> tuple[np.ndarray, np.ndarray]:
    count, rows = messages.layout.count, messages.senders
    indices, bits = memory[: 2 * count].reshape(2, rows, count // rows)
    if other := messages.values:
        _decode_to(indices.ctypes.data, bits.ctypes.data, other)
    _decode_to(indices.ctypes.data, 0 if other else bits.ctypes.data, messages)
    return indices, bits


def _decode_to(indices: int, values: int, messages: Messages) -> None:
    layout, data = messages.layout, messages.data.data_ptr()

    def decode(first: int, last: int) -> bool:
        spare = scratch("shard", layout.most + simd.LANES)
        return _decode(data, layout.table[first : last + 1], layout.format, indices, values, spare)

    # An index takes about as long to decode as eight entries take to stream.
    if not all(share(decode, len(layout.sizes), 8 * layout.count)):
        raise MessageError("a message does not match its checksum, its count or its range")


@kernel
def _decode(
    message: int, shards: np.ndarray, form: int, indices: int, values: int, spare: np.ndarray
) -> bool:
    """With no address for the values, they are not read."""
    for number in range(len(shards) - 1):
        shard = simd.int64s(int64(shards.ctypes.data) + number * shards.strides[0])
        count, at = shard[COUNT], message + shard[AT]
        if wire.shortfall(at, shards[number + 1, AT] - shard[AT]) or simd.int32s(at)[0] != count:
            return False
        if not wire.read_indices(at, shard, indices + 4 * shard[FIRST], int64(spare.ctypes.data)):
            return False
        if values:
            wire.read_values(at + HEADER + 8 * shard[WORDS], form, values + 4 * shard[FIRST], count)
    return True


@kernel
def _largest_key(bits: np.ndarray) -> int:
    most = np.int32(0)
    for i in range(len(bits)):
        most = max(most, np.int32(bits[i] & 0x7FFFFFFF))
    return int(most)
