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
from slimgrad.kernels import reports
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
    message, decoded = packet = codec.encode(x)
    if isinstance(codec, CorrectedCodec):
        message, correction = codec.correct(packet, lambda sent: sent.values / 3)
        decoded += correction
    return message, decoded


def receive(codec, message, shape, *where):
    """Return the operand and its peak, or raise MessageError."""
    operand = codec.receive(message, shape, report := reports.blank(message.device), *where)
    ((peak, damaged),) = reports.read(report)
    if damaged:
        assert not expand(operand, shape).any()
        raise MessageError("reported")
    return operand, peak


def expand(operand, shape):
    out = Vector(torch.empty(shape.size).split(shape.sizes))
    kernels.assign(out, operand + operand.correction if hasattr(operand, "correction") else operand)
    return out.joined()


@given(codecs, inputs)
def test_receivers_decode_what_the_sender_subtracts(codec, x):
    message, decoded = encode(codec, x)
    assert len(message) % 8 == 0
    assert isinstance(codec, CorrectedCodec) or len(message) == codec.layout(x).nbytes
    operand, peak = receive(codec, message.clone(), x)
    assert_same(received := expand(operand, x), expand(decoded, x))
    assert received.isfinite().all()
    if not isinstance(codec, CorrectedCodec):
        assert peak == max(received.abs().tolist(), default=0)


@given(codecs, inputs.filter(lambda x: x.size), st.sampled_from([math.nan, math.inf, -math.inf]))
def test_a_non_finite_input_arrives_as_nan_in_a_message_of_the_usual_size(codec, x, bad):
    usual = len(encode(codec, x)[0])
    next(part for part in x.parts if len(part))[-1] = bad
    message, _ = encode(codec, x)
    assert len(message) == usual
    assert math.isnan(receive(codec, message, x)[1])


@given(codecs, inputs, st.integers(1, 40), st.integers(0, 10**6))
def test_a_truncated_message_or_a_flipped_bit_is_an_error(codec, x, cut, place):
    message = encode(codec, x)[0].clone()
    with pytest.raises(MessageError):
        receive(codec, message[:-cut], x)
    message[place // 8 % len(message)] ^= 1 << place % 8
    with pytest.raises(MessageError):
        receive(codec, message, x)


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
    assert not expand(receive(codec, message, x)[0], x)[x.joined().abs() < threshold].any()


@pytest.mark.parametrize(("density", "ratio"), [(0.01, 120), (0.001, 1000)])
def test_message_size(density, ratio):
    x = Vector([torch.empty(1 << 22)])
    assert 4 * x.size / TopKCodec(density, "bf16").layout(x).nbytes > ratio
