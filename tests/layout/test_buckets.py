import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from slimgrad import ConfigError
from slimgrad.config.names import matching
from slimgrad.layout.buckets import Parameter, plan

NAMES = ["stem.weight", "stem.bias", "layer.0.norm1.weight", "layer.10.fc.weight", "lm_head.weight"]


def on_meta(sizes):
    return [Parameter(str(i), torch.empty(size, device="meta")) for i, size in enumerate(sizes)]


@given(st.lists(st.integers(0, 50), max_size=8), st.integers(1, 60), st.integers(1, 5))
def test_every_entry_is_in_one_bucket_and_one_shard(sizes, capacity, ranks):
    buckets = plan(on_meta(sizes), capacity, dense={"1", "4"})
    entries = [
        (piece.parameter.name, entry)
        for bucket in buckets
        for rank in range(ranks)
        for piece in bucket.pieces_within(*bucket.shard(rank, ranks))
        for entry in range(piece.start, piece.stop)
    ]
    assert sorted(entries) == [(str(i), j) for i, size in enumerate(sizes) for j in range(size)]
    for bucket in buckets:
        assert 0 < bucket.size <= capacity
        assert {piece.parameter.name in "14" for piece in bucket.pieces} == {bucket.dense}


def test_a_parameter_past_int32_is_split():
    sizes = [bucket.size for bucket in plan(on_meta([2**32 + 5]), 2**28, dense=())]
    assert sizes == [2**28] * 16 + [5]


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        ("bias", [1]),
        ("*.bias", [1]),
        ("lm_head", [4]),
        ("norm*", [2]),
        ("layer.0", [2]),
        ("stem.weight", [0]),
    ],
)
def test_patterns_match_whole_components(pattern, expected):
    assert matching([pattern], NAMES) == {NAMES[i] for i in expected}


def test_a_pattern_that_matches_nothing_is_an_error():
    with pytest.raises(ConfigError, match="'head' matches no parameter"):
        matching(["bias", "head"], NAMES)


def test_a_bucket_of_several_types_is_copied_one_type_at_a_time(monkeypatch):
    """On CUDA, torch 2.8 would write every target as the first one's type."""
    copy, calls = torch._foreach_copy_, []

    def record(targets, sources):
        calls.append([{tensor.dtype for tensor in side} for side in (targets, sources)])
        copy(targets, sources)

    monkeypatch.setattr(torch, "_foreach_copy_", record)
    types = torch.float32, torch.bfloat16, torch.float32, torch.bfloat16
    (bucket,) = plan(
        [Parameter(str(i), torch.ones(3, dtype=t)) for i, t in enumerate(types)], 12, ()
    )
    vector = bucket.read(bucket.weights(), flat := torch.zeros(12))
    flat += torch.arange(12)
    bucket.write(bucket.weights(), vector)
    assert torch.cat(list(bucket.weights().values())).tolist() == list(range(1, 13))
    assert [len(side) for call in calls for side in call] == [1] * 8


def test_a_view_has_the_addresses_of_its_parts_and_never_reaches_past_a_tensor():
    tensors = {"a": torch.arange(40.0)[5:35].view(5, 6), "b": torch.ones(())}
    buckets = plan([Parameter(*item) for item in tensors.items()], 16, dense=())
    views = [bucket.view(tensors) for bucket in buckets]
    assert all(view.addresses == tuple(part.data_ptr() for part in view.parts) for view in views)
    assert torch.cat([view.joined() for view in views]).tolist() == [1, *range(5, 35)]
    assert buckets[-1].view({"a": tensors["a"].t()}) is None
    assert [bucket.view({"a": torch.ones(20)}).sizes for bucket in buckets[1:]] == [[16], [4]]
    assert buckets[0].view({"b": torch.ones(3)}).sizes == [3]  # So that kernels refuse it.


def test_a_view_keeps_its_memory_when_the_tensor_gets_other_data():
    gradient = torch.ones(100)
    (bucket,) = plan([Parameter("a", gradient)], 100, dense=())
    view, address = bucket.view({"a": gradient}), gradient.data_ptr()
    gradient.data = torch.zeros(100)
    assert view.addresses == (view.parts[0].data_ptr(),) == (address,)
    assert view.joined().all()
