import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from slimgrad import kernels
from slimgrad.codecs.corrected import CorrectedCodec
from slimgrad.codecs.sign import SignCodec
from slimgrad.codecs.sparse import SparseCodec, TopKCodec
from slimgrad.codecs.values import FORMATS
from slimgrad.errors import MessageError
from slimgrad.kernels.operands import IndexCode, Vector
from tests.models import assert_same, seeded

formats = st.sampled_from(sorted(FORMATS))
densities = st.floats(1e-4, 1)
codecs = st.one_of(
    st.builds(TopKCodec, densities, formats),
    st.builds(CorrectedCodec, densities, formats),
    st.builds(SignCodec, st.sampled_from([64, 256]), formats.filter(lambda f: f != "sign")),
)
inputs = st.builds(
    lambda sizes, scale: Vector(
        (torch.randn(sum(sizes), generator=seeded(*sizes)) * scale).split(sizes)
    ),
    st.lists(st.integers(0, 700), min_size=1, max_size=3),
    st.sampled_from([0, 1e-42, 1e-20, 1, 1e30]),
)


def encode(codec, x):
    packet = codec.encode(x)
    if isinstance(codec, CorrectedCodec):
        return codec.correct(packet, lambda sent: sent.values / 3)
    return packet


def expand(operand, shape):
    out = Vector(torch.empty(shape.size).split(shape.sizes))
    kernels.assign(out, operand + operand.correction if hasattr(operand, "correction") else operand)
    return out.joined()


@given(codecs, inputs)
def test_receivers_decode_what_the_sender_subtracts(codec, x):
    packet = encode(codec, x)
    assert len(packet.message) == codec.size(x)
    assert len(packet.message) % 8 == 0
    received = expand(codec.decode(packet.message.clone(), x), x)
    assert_same(received, expand(packet.decoded, x))
    assert received.isfinite().all()


@given(codecs, inputs.filter(lambda x: x.size), st.sampled_from([math.nan, math.inf, -math.inf]))
def test_a_non_finite_input_arrives_as_nan_in_a_message_of_the_usual_size(codec, x, bad):
    next(part for part in x.parts if len(part))[-1] = bad
    packet = encode(codec, x)
    assert len(packet.message) == codec.size(x)
    assert torch.cat(codec.decode(packet.message, x).numbers).isnan().any()


@given(codecs, inputs, st.integers(1, 40), st.integers(0, 10**6))
def test_a_truncated_message_or_a_flipped_bit_is_an_error(codec, x, cut, place):
    message = encode(codec, x).message.clone()
    with pytest.raises(MessageError):
        codec.decode(message[:-cut], x)
    message[place // 8 % len(message)] ^= 1 << place % 8
    with pytest.raises(MessageError):
        codec.decode(message, x)


@pytest.mark.parametrize(("values", "error"), [("fp32", 0), ("bf16", 2**-8), ("int8", 1 / 127)])
def test_values_are_close_even_at_the_edge_of_the_range(values, error):
    for scale in (1e-30, 1, torch.finfo().max):
        x = torch.linspace(0.6, 1, 200) * scale
        decoded = TopKCodec(1, values).encode(Vector([x])).decoded.values
        torch.testing.assert_close(decoded, x, rtol=error, atol=0)


@pytest.mark.parametrize("density", [1e-5, 0.001, 0.004, 0.01, 0.05, 0.13, 0.25, 0.33, 0.5, 0.9])
def test_indices_cost_within_a_bit_of_their_entropy(density):
    size = 2**24
    k = round(density * size)
    entropy = (math.lgamma(size + 1) - math.lgamma(k + 1) - math.lgamma(size - k + 1)) / math.log(2)
    assert entropy / k < 64 * IndexCode.smallest(size, k).words / k < entropy / k + 1


@given(formats.filter(lambda f: f != "sign"), st.floats(1e-6, 5))
def test_no_threshold_makes_a_message_larger_than_dense(values, threshold):
    x = Vector([torch.randn(1024, generator=seeded(0))])
    codec = SparseCodec(values)
    message = codec.pack(kernels.at_least(x, threshold), x).message
    assert len(message) <= 8 + FORMATS[values].size(1024)
    assert not expand(codec.decode(message, x), x)[x.joined().abs() < threshold].any()


@pytest.mark.parametrize(("density", "ratio"), [(0.01, 120), (0.001, 1000)])
def test_message_size(density, ratio):
    x = Vector([torch.empty(1 << 22)])
    assert 4 * x.size / TopKCodec(density, "bf16").size(x) > ratio
