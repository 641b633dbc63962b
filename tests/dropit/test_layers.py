"""DropIT itself: exact outputs and gradients, but for the weight's, which follows the paper."""

import pytest
import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

import slimgrad
from tests.dropit.equations import backward, count_saved, expected, thinned
from tests.models import assert_same, seeded


class Scaled(nn.Linear):
    """A subclass whose own arithmetic needs the whole input."""

    def forward(self, x):
        return super().forward(x) * x.square().sum(-1, keepdim=True).detach() + x.square().sum()


LAYERS = {
    "linear": (lambda: nn.Linear(12, 7), (5, 12)),
    "linear, one vector": (lambda: nn.Linear(40, 7), (40,)),
    "linear, 4 dimensions, square": (lambda: nn.Linear(6, 6, bias=False), (1, 2, 3, 6)),
    "Conv1D": (lambda: Conv1D(7, 12), (2, 5, 12)),
    "conv1d": (lambda: nn.Conv1d(4, 6, 3, stride=2, dilation=2, groups=2), (3, 4, 17)),
    "conv2d": (lambda: nn.Conv2d(4, 6, (3, 2), (2, 1), (1, 2), (1, 2), 2), (3, 4, 9, 8)),
    "conv2d, no batch": (lambda: nn.Conv2d(3, 3, 3, padding=1, groups=3), (3, 9, 8)),
    "conv2d, input like the weight": (lambda: nn.Conv2d(3, 2, 3), (2, 3, 3, 3)),
    "conv2d, same and even": (lambda: nn.Conv2d(3, 4, (4, 3), padding="same"), (2, 3, 7, 8)),
    "conv1d, same and even": (lambda: nn.Conv1d(3, 4, 2, padding="same"), (3, 11)),
    "conv3d": (lambda: nn.Conv3d(2, 3, 2, (1, 2, 1), 1), (2, 2, 4, 5, 3)),
} | {
    f"conv{dims}d, {mode}": (
        lambda cls=cls, mode=mode: cls(2, 3, 3, padding=2, padding_mode=mode),
        (2, 2, *[5] * dims),
    )
    for dims, cls in enumerate([nn.Conv1d, nn.Conv2d, nn.Conv3d], 1)
    for mode in ("reflect", "replicate", "circular")
}


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("precision", ["fp32", "fp64", "bf16", "autocast"])
@pytest.mark.parametrize("name", LAYERS)
def test_only_the_weights_gradient_changes(name, precision):
    make, shape = LAYERS[name]
    dtype = {"fp64": torch.double, "bf16": torch.bfloat16}.get(precision, torch.float32)
    layer, x = make().to(dtype), torch.randn(shape, generator=seeded(1), dtype=dtype)
    run = torch.autocast("cpu", enabled=precision == "autocast")(layer)
    wanted = expected(layer, x, 0.8, [""], run)
    slimgrad.apply_dropit(layer, drop=0.8, select="paper")
    assert_same(backward(layer, x, run), wanted)


@pytest.mark.parametrize(
    ("layer", "arrange"),
    [
        (nn.Conv2d(4, 6, 3), lambda x: x.contiguous(memory_format=torch.channels_last)),
        (nn.Linear(8, 5), lambda x: x.transpose(0, 2)),
        (nn.Linear(4, 5), lambda x: x[:, 1:, :, ::2]),
    ],
)
def test_strided_inputs(layer, arrange):
    x = torch.randn(3, 4, 8, 8, generator=seeded(1))
    wanted = expected(layer, x, 0.7, [""], lambda x: layer(arrange(x)))
    slimgrad.apply_dropit(layer, drop=0.7, select="paper")
    torch.testing.assert_close(backward(layer, x, lambda x: layer(arrange(x))), wanted)


def test_a_subclass_keeps_the_gradient_of_its_own_arithmetic():
    layer, x = Scaled(12, 7), torch.randn(5, 12)
    stock = backward(layer, x)
    slimgrad.apply_dropit(layer, drop=0.9)
    ours = backward(layer, x)
    assert not torch.equal(ours.pop("weight"), stock.pop("weight"))
    assert_same(ours, stock)


@pytest.mark.parametrize("older_torch", [False, True])
def test_the_projections_of_multihead_attention_drop_too(older_torch, monkeypatch):
    if older_torch:
        monkeypatch.delattr(torch.overrides, "redispatch_function", raising=False)
    attention, x = nn.MultiheadAttention(16, 2, batch_first=True), torch.randn(3, 5, 16)

    def run(x):
        return attention(x, x, x)[0]

    stock = backward(attention, x, run)
    slimgrad.apply_dropit(attention, drop=0.9)
    ours = backward(attention, x, run)
    for name in ("in_proj_weight", "out_proj.weight"):
        assert not torch.allclose(ours.pop(name), stock.pop(name))
    assert_same(ours, stock)


@pytest.mark.parametrize(("values", "least"), [("exact", 8.5), ("bf16", 14.9)])
def test_one_layer_stores_little(values, least):
    layer, x = nn.Linear(256, 4), torch.randn(100, 256, generator=seeded(0))
    slimgrad.apply_dropit(layer, drop=0.9, values=values, select="paper")
    assert x.nbytes / count_saved(layer, x)["Linear"] > least
    layer(x).sum().backward()
    kept = thinned(x, 0.9).to(torch.bfloat16 if values == "bf16" else x.dtype).float()
    torch.testing.assert_close(layer.weight.grad[0], kept.sum(0))


class Projections(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k, self.v = nn.Linear(64, 8), nn.Linear(64, 8), Conv1D(8, 64)

    def forward(self, x, edit=False):
        q = self.q(x)
        return q + self.k(x.mul_(-2) if edit else x) + self.v(x)


@pytest.mark.parametrize("autocast", [False, True])
def test_layers_share_one_copy_until_their_input_changes(autocast):
    model, x = Projections(), torch.randn(4, 30, 64)
    slimgrad.apply_dropit(model, drop=0.9)
    with torch.autocast("cpu", enabled=autocast):
        one = count_saved(model.q, x)
        assert count_saved(model, x) == one
        assert count_saved(model, x, edit=True) == {"Linear": 2 * one["Linear"]}


@pytest.mark.parametrize("layer", [nn.Linear(8, 3), nn.Conv2d(4, 3, 3, padding_mode="reflect")])
@pytest.mark.parametrize("other_layers", ["keep", "lossless"])
def test_a_frozen_layer_stores_no_input(layer, other_layers):
    layer.weight.requires_grad_(False)
    x = torch.randn(2, 4, 8, 8, requires_grad=True)
    stock = backward(layer, x)
    handle = slimgrad.apply_dropit(layer, other_layers=other_layers)
    assert count_saved(layer, x) == {}
    assert_same(backward(layer, x), stock)
    handle.remove()


@pytest.mark.parametrize("bad", [torch.inf, torch.nan])
@pytest.mark.parametrize("values", ["exact", "bf16"])
def test_a_non_finite_input_gives_a_non_finite_gradient(bad, values):
    layer, x = nn.Linear(50, 3), torch.full((20, 50), 1e30)
    x[17, 31] = bad
    slimgrad.apply_dropit(layer, drop=0.999, values=values)
    assert not backward(layer, x)["weight"].isfinite().all()


def test_an_input_is_selected_from_in_slabs_past_the_limit_of_indices(monkeypatch):
    monkeypatch.setattr("slimgrad.dropit.forms._SLAB", 400)
    layer, x = nn.Linear(100, 1), torch.randn(10, 100)
    slimgrad.apply_dropit(layer, drop=0.9, select="paper")
    layer(x).sum().backward()
    kept = torch.cat([thinned(slab, 0.9) for slab in x.split(4)])
    torch.testing.assert_close(layer.weight.grad[0], kept.sum(0))


def weight_gradient(layer, x, **options):
    """Later samples weigh more."""
    handle = slimgrad.apply_dropit(layer, **options)
    by_sample = layer(x).flatten(1).sum(1)
    handle.remove()
    return torch.autograd.grad(by_sample @ torch.linspace(0, 1, len(x)), layer.weight)[0]


@pytest.mark.parametrize(
    ("layer", "shape"), [(nn.Linear(48, 1), (300, 48)), (nn.Conv1d(48, 1, 1), (30, 48, 10))]
)
def test_features_in_small_units_get_their_share(layer, shape):
    x = torch.randn(shape, generator=seeded(0)).abs()
    x[:, :24] *= 1000
    exact = weight_gradient(layer, x, drop=0)
    assert (weight_gradient(layer, x, drop=0.7) / exact).min() > 0.3
    assert not weight_gradient(layer, x, drop=0.7, select="paper")[:, 24:].any()


def test_samples_in_small_units_get_their_share():
    layer, x = nn.Linear(200, 1), torch.randn(40, 200, generator=seeded(0)).abs()
    x[:20] *= 1000
    slimgrad.apply_dropit(layer, drop=0.7)
    (kept,) = torch.autograd.grad(layer(x)[20:].sum(), layer.weight)
    assert kept.sum() > 0.4 * x[20:].sum()


def test_ties_favour_no_part_of_a_batch():
    layer, x = nn.Linear(48, 1), torch.ones(300, 48)
    share = weight_gradient(layer, x, drop=0.7).sum() / weight_gradient(layer, x, drop=0).sum()
    assert share.item() == pytest.approx(0.3, abs=0.02)
