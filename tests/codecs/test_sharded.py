"""A codec gives all shards, and takes from all senders, what it would for each alone."""

import math
from itertools import pairwise

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from slimgrad import kernels
from slimgrad.codecs.corrected import CorrectedCodec
from slimgrad.codecs.sign import SignCodec
from slimgrad.codecs.sparse import SparseCodec, TopKCodec, share_of
from slimgrad.codecs.values import FORMATS
from slimgrad.errors import MessageError
from slimgrad.kernels import reference
from slimgrad.kernels.operands import Exchange, Sparse, Vector, mean
from tests.codecs.test_codecs import codecs, encode, expand, receive
from tests.kernels.test_kernels import cases, sources, vectors
from tests.models import assert_same, seeded

settings = st.tuples(
    st.floats(1e-4, 1) | st.sampled_from([0.001, 0.04, 0.97]), st.sampled_from(sorted(FORMATS))
)
ranks = st.sampled_from([1, 2, 3, 7, 20])


def even_cuts(size, count):
    return tuple(size * rank // count for rank in range(count + 1))


def bits(sparse):
    """Unlike the values, these tell the two zeros apart."""
    values = sparse.values.view(torch.int32).where(~sparse.values.isnan(), -1)
    return {"indices": sparse.indices, "values": values}


def one_by_one(setting, flat, cuts):
    """Selection, indices and values are each done by other code than `TopKCodec`'s."""
    shards = [Vector([flat[a:b]]) for a, b in pairwise(cuts)]
    picks = [reference.top_k(shard, share_of(shard.size, setting[0])) for shard in shards]
    packets = list(map(SparseCodec(setting[1]).pack, picks, shards))
    indices = [packet.decoded.indices + at for packet, at in zip(packets, cuts, strict=False)]
    decoded = Sparse(torch.cat(indices), torch.cat([packet.decoded.values for packet in packets]))
    return [packet.message for packet in packets], decoded


@given(settings, cases, ranks, st.integers(0, 4), st.booleans())
def test_each_shard_is_encoded_as_top_k_would(setting, case, count, kind, subtract):
    codec, cuts = TopKCodec(*setting), even_cuts(sum(case[0]), count)
    wanted, (g, e, r) = vectors(*case)
    flat = torch.empty(g.size)
    reference.assign(Vector(flat.split(g.sizes)), sources(g, e, r)[kind])
    messages, decoded = one_by_one(setting, flat, cuts)
    if subtract:
        reference.assign(e, e - decoded)
    reference.assign(r, r + decoded * -0.3)
    memory, (g, e, r) = vectors(*case)
    if subtract:
        message = codec.extract(sources(g, e, r)[kind], e, cuts)
    else:
        message, own = codec.encode(sources(g, e, r)[kind], cuts)
        assert_same(bits(own), bits(decoded))
    assert codec.layout(g, cuts).sizes == [len(message) for message in messages]
    assert_same(message, torch.cat(messages))
    kernels.assign(r, r + receive(codec, message, r, cuts)[0] * -0.3)
    assert_same(memory, wanted)


@given(settings, st.sampled_from([math.nan, -math.nan, math.inf, -math.inf, 3.4e38]), ranks)
def test_what_is_not_finite_arrives_as_nan(setting, odd, count):
    flat, cuts = torch.randn(3000, generator=seeded(count)), even_cuts(3000, count)
    flat[[5, 6, 2999]] = odd
    codec = TopKCodec(*setting)
    packet = codec.encode(Vector(flat.split(700)), cuts)
    assert_same(bits(packet.decoded), bits(one_by_one(setting, flat, cuts)[1]))
    received, peak = receive(codec, packet.message, x := Vector([flat]), cuts)
    assert_same(expand(received, x), expand(packet.decoded, x))
    assert math.isfinite(odd) or math.isnan(peak)


@given(
    st.sampled_from([64, 192]),
    st.sampled_from(["fp32", "bf16", "int8"]),
    cases,
    ranks,
    st.integers(0, 4),
)
def test_each_shard_starts_its_own_blocks_of_signs(block, values, case, count, kind):
    codec, cuts = SignCodec(block, values), even_cuts(sum(case[0]), count)
    wanted, made = vectors(*case)
    total = Vector(torch.empty(cuts[-1]).split(case[0]))
    reference.assign(total, sources(*made)[kind])
    shards = [total.slice(a, b) for a, b in pairwise(cuts)]
    packets = list(map(codec.encode, shards))
    memory, made = vectors(*case)
    message, own = codec.encode(sources(*made)[kind], cuts)
    assert_same(memory, wanted)
    assert_same(message, torch.cat([packet.message for packet in packets]))
    decoded = torch.cat(
        [expand(p.decoded, shard) for p, shard in zip(packets, shards, strict=True)]
    )
    assert_same(expand(own, total), decoded)
    assert_same(expand(receive(codec, message, total, cuts)[0], total), decoded)


def assert_adds_in_order(codec, length, senders):
    *rows, start = torch.randn(senders + 1, length, generator=seeded(length))
    messages, each = zip(*(encode(codec, Vector(row.tensor_split(3))) for row in rows), strict=True)
    fused, wanted = (Vector(start.clone().tensor_split(3)) for _ in range(2))
    received, _ = receive(codec, torch.cat(messages), fused, None, senders)
    kernels.assign(fused, fused * 0.5 + mean([received]))
    terms = [decoded.terms[0][1] for decoded in each]
    reference.assign(wanted, wanted * 0.5 + mean(terms))
    if isinstance(codec, CorrectedCodec):
        kernels.assign(fused, fused + received.correction)
        reference.assign(wanted, sum((decoded.terms[1][1] for decoded in each), wanted))
    assert_same(fused.joined(), wanted.joined())


@given(codecs, st.integers(0, 300) | st.just(20_000), ranks)
def test_the_mean_adds_the_senders_in_order(codec, length, senders):
    assert_adds_in_order(codec, length, senders)


@pytest.mark.parametrize("kind", [TopKCodec, CorrectedCodec])
def test_so_it_does_when_they_are_too_many_to_decode_at_once(kind):
    assert_adds_in_order(kind(0.5, "bf16"), 500_000, 5)


@given(settings, ranks, st.integers(1, 40), st.integers(0, 10**6))
def test_a_truncated_message_or_a_flipped_bit_is_an_error(setting, count, cut, place):
    codec, cuts = TopKCodec(*setting), even_cuts(100 * count, count)
    x = Vector([torch.randn(cuts[-1], generator=seeded(place))])
    message = codec.encode(x, cuts).message
    flipped = message.clone()
    flipped[place // 8 % len(message)] ^= 1 << place % 8
    for damaged in (message[:-cut], flipped, torch.zeros_like(message)):
        with pytest.raises(MessageError):
            receive(codec, damaged, x, cuts)
        with pytest.raises(MessageError):
            receive(codec, damaged, x.slice(0, 100), None, count)


def test_a_message_may_lie_anywhere_in_a_buffer():
    codec, cuts = TopKCodec(0.1, "sign"), (0, 0, 10, 500)
    packet = codec.encode(x := Vector([torch.randn(500, generator=seeded(0))]), cuts)
    shifted = torch.cat([packet.message[:3], packet.message])[3:]
    for message in (shifted, packet.message.repeat_interleave(2)[::2]):
        assert_same(expand(receive(codec, message, x, cuts)[0], x), expand(packet.decoded, x))


def test_what_does_not_fit_is_refused_before_anything_is_written():
    memory, (g, e, _) = vectors([70, 30], "gaussian", 0)
    codec, before = TopKCodec(0.1, "sign"), memory.clone()
    source = Exchange(g, e, 0.5, weight=np.array([2.0, 3.0]))
    for cuts in [(), (0,), (0, 99), (0, 101), (1, 100), (0, 60, 50, 100)]:
        with pytest.raises(ValueError, match=r"cuts must rise|do not cover"):
            codec.encode(source, cuts)
    with pytest.raises(ValueError, match="a residual has parts"):
        codec.extract(source, e.slice(0, 99))
    with pytest.raises(TypeError):
        codec.extract(source, e * 2.0)
    with pytest.raises(TypeError):
        receive(codec, torch.zeros(codec.layout(e).nbytes), e)
    with pytest.raises(ValueError, match="senders"):
        receive(codec, torch.zeros(0, dtype=torch.uint8), e, None, 0)
    with pytest.raises(ValueError, match="do not cover"):
        kernels.assign(e.slice(0, 99), receive(codec, codec.encode(e).message, e)[0])
    assert_same(memory, before)


@given(st.integers(0, 999), st.floats(0, 0.2), st.booleans())
def test_signs_leave_a_zero_alone_and_send_all_else_in_time(seed, share, sharded):
    x = torch.randn(2000, generator=seeded(seed))
    x *= torch.rand(2000, generator=seeded(seed, 1)) < share
    residual, total, cuts = Vector([x.clone()]), Vector([torch.zeros(2000)]), (0, 700, 2000)
    codec = TopKCodec(0.1, "sign")
    for _ in range(40):
        message = codec.encode(residual, cuts if sharded else None).message
        sent, _ = receive(codec, message, residual, cuts if sharded else None)
        reference.assign(residual, residual - sent)
        reference.assign(total, total + sent)
        assert not total.joined()[x == 0].any()
    # One sign alone would leave 0.7 of the norm.
    assert residual.joined().norm() <= 0.2 * x.norm()
