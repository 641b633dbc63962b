"""The sharded codec equals `TopKCodec` on each shard."""

import math
from itertools import pairwise

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from slimgrad.codecs.sharded import ShardedTopKCodec
from slimgrad.codecs.sparse import TopKCodec
from slimgrad.codecs.values import FORMATS
from slimgrad.errors import MessageError
from slimgrad.kernels import reference
from slimgrad.kernels.operands import Exchange, Sparse, Vector, mean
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
    packets = [TopKCodec(*setting).encode(Vector([flat[a:b]])) for a, b in pairwise(cuts)]
    indices = [packet.decoded.indices + at for packet, at in zip(packets, cuts, strict=False)]
    decoded = Sparse(torch.cat(indices), torch.cat([packet.decoded.values for packet in packets]))
    return [packet.message for packet in packets], decoded


@given(settings, cases, ranks, st.integers(0, 4), st.booleans())
def test_each_shard_is_encoded_as_top_k_would(setting, case, count, kind, subtract):
    codec, cuts = ShardedTopKCodec(*setting), even_cuts(sum(case[0]), count)
    wanted, (g, e, r) = vectors(*case)
    flat = torch.empty(g.size)
    reference.assign(Vector(flat.split(g.sizes)), sources(g, e, r)[kind])
    messages, decoded = one_by_one(setting, flat, cuts)
    if subtract:
        reference.assign(e, e - decoded)
    reference.assign(r, r + decoded * -0.3)
    memory, (g, e, r) = vectors(*case)
    if subtract:
        message = codec.extract(sources(g, e, r)[kind], cuts, e)
    else:
        message, own = codec.encode(sources(g, e, r)[kind], cuts)
        assert_same(bits(own), bits(decoded))
    assert codec.sizes(cuts) == [len(message) for message in messages]
    assert_same(message, torch.cat(messages))
    assert_same(bits(codec.decode(message, cuts)), bits(decoded))
    codec.add(r, message, cuts, -0.3)
    assert_same(memory, wanted)


@given(settings, st.sampled_from([math.nan, -math.nan, math.inf, -math.inf, 3.4e38]), ranks)
def test_what_is_not_finite_arrives_as_nan(setting, odd, count):
    flat, cuts = torch.randn(3000, generator=seeded(count)), even_cuts(3000, count)
    flat[[5, 6, 2999]] = odd
    codec = ShardedTopKCodec(*setting)
    packet = codec.encode(Vector(flat.split(700)), cuts)
    assert_same(bits(packet.decoded), bits(one_by_one(setting, flat, cuts)[1]))
    assert_same(bits(codec.decode(packet.message, cuts)), bits(packet.decoded))
    assert math.isfinite(odd) or packet.decoded.values.isnan().any()


@given(settings, st.integers(0, 300) | st.just(20_000), ranks)
def test_the_mean_adds_the_senders_in_order(setting, length, senders):
    *rows, start = torch.randn(senders + 1, length, generator=seeded(length))
    packets = [TopKCodec(*setting).encode(Vector([row])) for row in rows]
    fused, wanted = (Vector(start.clone().tensor_split(3)) for _ in range(2))
    received = torch.cat([packet.message for packet in packets])
    ShardedTopKCodec(*setting).add_mean(fused, received, senders)
    reference.assign(wanted, wanted + mean([packet.decoded for packet in packets]))
    assert_same(fused.joined(), wanted.joined())


@given(settings, ranks, st.integers(1, 40), st.integers(0, 10**6))
def test_a_truncated_message_or_a_flipped_bit_is_an_error(setting, count, cut, place):
    codec, cuts = ShardedTopKCodec(*setting), even_cuts(100 * count, count)
    message = codec.encode(Vector([torch.randn(cuts[-1], generator=seeded(place))]), cuts).message
    flipped = message.clone()
    flipped[place // 8 % len(message)] ^= 1 << place % 8
    for damaged in (message[:-cut], flipped, torch.zeros_like(message)):
        with pytest.raises(MessageError):
            codec.decode(damaged, cuts)
        with pytest.raises(MessageError):
            codec.add_mean(Vector([torch.zeros(100)]), damaged, count)
        with pytest.raises(MessageError):
            codec.add(out := Vector([torch.zeros(cuts[-1])]), damaged, cuts)
        assert not out.joined().any()


def test_a_message_may_lie_anywhere_in_a_buffer():
    codec, cuts = ShardedTopKCodec(0.1, "sign"), (0, 0, 10, 500)
    packet = codec.encode(Vector([torch.randn(500, generator=seeded(0))]), cuts)
    shifted = torch.cat([packet.message[:3], packet.message])[3:]
    for message in (shifted, packet.message.repeat_interleave(2)[::2]):
        assert_same(bits(codec.decode(message, cuts)), bits(packet.decoded))


def test_what_does_not_fit_is_refused_before_anything_is_written():
    memory, (g, e, _) = vectors([70, 30], "gaussian", 0)
    codec, before = ShardedTopKCodec(0.1, "sign"), memory.clone()
    source = Exchange(g, e, 0.5, weight=np.array([2.0, 3.0]))
    for cuts in [(), (0,), (0, 99), (0, 101), (1, 100), (0, 60, 50, 100)]:
        with pytest.raises(ValueError, match=r"cuts must rise|do not cover"):
            codec.encode(source, cuts)
    with pytest.raises(ValueError, match="a residual has parts"):
        codec.extract(source, (0, 100), e.slice(0, 99))
    with pytest.raises(TypeError):
        codec.extract(source, (0, 100), e * 2.0)
    with pytest.raises(TypeError):
        codec.decode(torch.zeros(codec.sizes((0, 100))[0]), (0, 100))
    with pytest.raises(ValueError, match="senders"):
        codec.add_mean(e, torch.zeros(0, dtype=torch.uint8), 0)
    assert_same(memory, before)


@given(st.integers(0, 999), st.floats(0, 0.2), st.booleans())
def test_signs_leave_a_zero_alone_and_send_all_else_in_time(seed, share, sharded):
    x = torch.randn(2000, generator=seeded(seed))
    x *= torch.rand(2000, generator=seeded(seed, 1)) < share
    residual, total, cuts = Vector([x.clone()]), Vector([torch.zeros(2000)]), (0, 700, 2000)
    codec = (ShardedTopKCodec if sharded else TopKCodec)(0.1, "sign")
    for _ in range(40):
        message = codec.encode(residual, *[cuts] * sharded).message
        sent = codec.decode(message, cuts if sharded else residual)
        reference.assign(residual, residual - sent)
        reference.assign(total, total + sent)
        assert not total.joined()[x == 0].any()
    # One sign alone would leave 0.7 of the norm.
    assert residual.joined().norm() <= 0.2 * x.norm()
